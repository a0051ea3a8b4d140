//! The flags of `rnic load`, observed at the target or in /proc.

use serde_json::Value;

use crate::environment::{TestEnvironment, read_memory_kib};
use crate::observe::*;
use crate::process::wait_until;

/// Runs each load against one server, and asserts how much it adds to a counter of the engine.
#[track_caller]
fn assert_counter_increments(cases: &[(&str, &str, u64)]) {
    let env = TestEnvironment::new();
    let _server = env.start_server();
    for (flags, counter, expected) in cases {
        let path = format!("/engine/{counter}");
        let before = get_counter(&env, &path);
        run_load(&env, flags);
        assert_eq!(
            get_counter(&env, &path) - before,
            *expected,
            "{flags}: {counter}"
        );
    }
}

/// The tagged offset of each 64-byte Write in a load of five.
fn list_write_offsets(env: &TestEnvironment, flags: &str) -> Vec<u64> {
    // The ULPDU length, then the control bytes of the last segment of a Write. The STag follows.
    const FPDU_START: [u8; 4] = [0, 14 + 64, 0xC1, 0x40];
    let frames = capture_load(env, &format!("--op write --size 64 --count 5 {flags}"));
    let mut offsets: Vec<_> = (frames.iter().flat_map(|frame| frame.windows(16)))
        .filter(|fpdu| fpdu.starts_with(&FPDU_START))
        .map(|fpdu| u64::from_be_bytes(fpdu[8..].try_into().unwrap()))
        .collect();
    // A retransmission repeats an offset.
    offsets.dedup();
    offsets
}

setting_tests! {
    #[covers("load --op", "load --count", "load --size", "load --read-percent")]
    fn target_receives_the_requested_operations() {
        assert_counter_increments(&[
            ("--op send --count 7", "received/sends", 7),
            // One more Read confirms that the target's buffer has been filled.
            ("--op read --count 8", "received/reads", 8 + 1),
            ("--op fetch-add --count 9", "received/atomics", 9),
            ("--op immediate --count 10", "received/immediates", 10),
            ("--op write --count 3 --size 1000", "received/payload_bytes", 3000),
            // Only Read Responses carry payload from the target.
            ("--op mix --count 20 --read-percent 0", "sent/payload_bytes", 0),
            ("--op mix --count 20 --read-percent 100", "sent/payload_bytes", 20 * 64),
        ]);
    }

    #[covers("load --verify", "load --echo", "load --exercise-idle")]
    fn target_returns_payloads_on_request() {
        const SENT: &str = "sent/payload_bytes";
        assert_counter_increments(&[
            ("--op write --count 5", SENT, 0),
            ("--op write --count 5 --verify", SENT, 5 * 64),
            ("--count 5 --depth 1 --echo=false", SENT, 0),
            ("--count 5 --depth 2 --echo", SENT, 5 * 64),
            ("--op write --count 1 --idle-connections 2", SENT, 0),
            ("--op write --count 1 --idle-connections 2 --exercise-idle", SENT, 2 << 20),
        ]);
    }

    #[covers("load --warmup", "load --json")]
    fn warmup_operations_reach_the_target_and_are_not_reported() {
        let env = TestEnvironment::new();
        let _server = env.start_server();
        assert_eq!(run_load(&env, "--count 10")["ops"], 10);
        assert_eq!(get_counter(&env, "/engine/received/sends"), 10);
        // --count ends the warmup too.
        let text = env.start_load("--count 10 --warmup 10m --timeout 60s").expect_success();
        assert!(text.contains(" 10 operations in "), "{text}");
        assert_eq!(get_counter(&env, "/engine/received/sends"), 30);
    }

    #[covers("load --duration", "load --rate")]
    fn duration_and_rate_bound_the_operation_count() {
        let env = TestEnvironment::new();
        let _server = env.start_server();
        let report = run_load(&env, "--rate 100 --duration 200ms --count 100");
        assert!((1..=21).contains(&report["ops"].as_u64().unwrap()), "{report}");
    }

    #[covers("load --connections", "load --idle-connections")]
    fn idle_connections_carry_no_load() {
        let env = TestEnvironment::new();
        let _server = env.start_server();
        let _load = env.start_load("--connections 3 --idle-connections 4 --rate 50 --duration 10m");
        wait_until("3 active and 4 idle connections", || {
            let statistics = get_statistics(&env);
            let connections = statistics["connections"].as_array().unwrap();
            let is_active = |it: &&Value| it["bytes_received"].as_u64() > Some(300);
            (connections.len() == 7 && connections.iter().filter(is_active).count() == 3).then_some(())
        });
    }

    #[covers("load --working-set", "load --offset")]
    fn working_set_and_offset_select_the_tagged_offsets() {
        let env = TestEnvironment::new();
        let _server = env.start_server();
        assert_eq!(list_write_offsets(&env, "--working-set 256"), [0, 64, 128, 192, 0]);
        assert_eq!(list_write_offsets(&env, "--offset 3"), [3]);
    }

    #[covers("load --memory")]
    fn memory_selects_shared_or_private_buffers() {
        let env = TestEnvironment::new();
        let _server = env.start_server();
        for (kind, is_shared) in [("allocator", true), ("heap", false)] {
            let flags = format!("--op write --working-set 8MiB --memory {kind}");
            let shared_kib = read_memory_kib(&hold_attached_load(&env, 1, &flags), "RssShmem");
            assert_eq!(shared_kib >= 8 << 10, is_shared, "{kind}: {shared_kib} KiB");
        }
    }

    #[covers("load --inline")]
    fn inline_puts_payloads_in_the_send_queue() {
        let env = TestEnvironment::new();
        let _server = env.start_server();
        let [by_reference, inline] = [999, 1000].map(|max_inline| {
            let flags = format!("--op write --size 1000 --depth 256 --inline {max_inline}");
            let load = hold_attached_load(&env, 1, &flags);
            let statistics = get_statistics(&env);
            let mut applications = statistics["applications"].as_array().unwrap().iter();
            let generator = applications.find(|it| it["pid"] == load.id()).unwrap();
            generator["queue_bytes"].as_u64().unwrap()
        });
        assert!(inline > by_reference + 256 * 1000, "{by_reference} and {inline} bytes");
    }

    #[covers("load --probe")]
    fn probe_runs_concurrently_with_the_load() {
        let env = TestEnvironment::new();
        let _server = env.start_server();
        let report = run_load(&env, "--op write --count 200 --probe");
        let probe_count = report["probe"]["ops"].as_u64().unwrap();
        let send_count = get_counter(&env, "/engine/received/sends");
        assert!(probe_count > 0 && send_count >= probe_count, "{send_count} Sends, {report}");
    }

    #[covers("load --timeout")]
    fn timeout_bounds_the_wait_for_the_target() {
        let env = TestEnvironment::new();
        env.start_load("--timeout 20ms").expect_failure("still down after 40ms");

        let server = env.start_server();
        let load = env.start_load("--duration 10m --timeout 1500ms");
        wait_until("a Send", || (get_counter(&env, "/engine/received/sends") > 0).then_some(()));
        server.send_signal(rustix::process::Signal::STOP);
        load.expect_failure("1.5s");
    }

    #[covers("load --size", "load --working-set", "load --echo", "load --exercise-idle")]
    fn flag_without_effect_is_reported() {
        let env = TestEnvironment::new();
        let _server = env.start_server();
        for (op, flag) in [
            ("fetch-add", "--size 16"),
            ("cmp-swap", "--working-set 1MiB"),
            ("connect", "--echo=false"),
            ("send", "--exercise-idle"),
        ] {
            let expected = format!("{} is ignored", flag.split(' ').next().unwrap());
            let load = start_attached_load(&env, &format!("--count 1 --op {op} {flag}"));
            load.wait_for_output(&expected).expect_success();
        }
    }

    #[covers("load --core")]
    fn core_pins_the_generator() {
        let env = TestEnvironment::new();
        let _server = env.start_server();
        for core in list_cores().into_iter().take(2) {
            let load = hold_attached_load(&env, 1, &format!("--core {core}"));
            assert_eq!(read_thread_status(&load, "Cpus_allowed_list")[0], core.to_string());
        }
    }
}
