//! `[target]`.

use crate::environment::{TestEnvironment, VERIFY_FLAGS, expect_verified};
use crate::observe::*;
use crate::process::wait_until;

const PER_STREAM_LIMIT_SETTINGS: &str = "shared_receives = 16\nper_stream_limit = 4";

setting_tests! {
    #[covers("target.port", "target.ports")]
    fn target_listens_on_exactly_its_ports() {
        let env = TestEnvironment::with_settings("", "port = 7000\nports = 3");
        let _server = env.start_server();
        let start_load = |port| {
            env.spawn_rnic(&format!("load --to 127.0.0.1:{port} {VERIFY_FLAGS} --count 1"))
        };
        for port in [7000, 7002] {
            expect_verified(start_load(port));
        }
        for port in [7003, 7471] {
            start_load(port).expect_failure("refused");
        }
    }

    #[covers("target.shared_receives")]
    fn shared_receives_is_the_number_of_buffers_in_one_srq() {
        let [unshared, shared] = ["", "shared_receives = 48"].map(|setting| {
            let env = TestEnvironment::with_settings("", setting);
            let _server = env.start_server();
            env.run_verified_load("--connections 3 --count 100");
            wait_until("the connections to be freed", || {
                Some(get_statistics(&env)["applications"][0].take()).filter(|it| it["qps"] == 0)
            })
        });
        assert!(unshared["srqs"] == 0 && shared["srqs"] == 1, "{unshared} {shared}");
        // Echoes add a group of 16 spare buffers.
        let [unshared, shared] = [unshared, shared].map(|it| it["region_bytes"].as_u64().unwrap());
        assert_eq!(shared - unshared, (48 + 16) * (64 << 10));
    }

    #[covers("target.per_stream_limit")]
    fn client_within_per_stream_limit_runs_indefinitely() {
        let env = TestEnvironment::with_settings("", PER_STREAM_LIMIT_SETTINGS);
        let _server = env.start_server();
        for flags in [
            "--depth 1 --echo=false",
            "--depth 1",
            "--depth 4 --connections 4 --size 5000 --verify",
            "--depth 4 --op write-imm --verify",
            "--depth 4 --op immediate",
        ] {
            assert_eq!(run_load(&env, &format!("{flags} --count 100"))["ops"], 100, "{flags}");
        }
        assert_eq!(run_load(&env, "--depth 4 --count 100")["confirmed_by"], "echo");
    }

    #[covers("target.per_stream_limit", "load --depth")]
    fn client_beyond_per_stream_limit_is_terminated_alone() {
        let env = TestEnvironment::with_settings("", PER_STREAM_LIMIT_SETTINGS);
        let _server = env.start_server();
        let sizes = ["64"; 1200].join(",");
        let flags = format!("--json --depth 4 --size {sizes} --duration 200ms");
        let mut compliant = start_attached_load(&env, &flags).wait_for_output("ops");

        // The Sends of one batch share a frame, so all arrive before the target reposts any.
        for _ in 0..3 {
            let noncompliant = env.start_load("--depth 64 --size 8 --timeout 60s");
            noncompliant
                .wait_for_output("exceeds the target's per_stream_limit of 4")
                .expect_failure("terminated");
        }
        wait_until("three terminations", || {
            (get_counter(&env, "/endings/share_exceeded") == 3).then_some(())
        });
        let report_count = compliant.read_stdout().lines().count();
        wait_until("another report", || {
            assert_eq!(compliant.try_wait(), None);
            (compliant.read_stdout().lines().count() > report_count + 1).then_some(())
        });
        env.run_verified_load("--depth 4 --connections 4 --count 100");
    }
}
