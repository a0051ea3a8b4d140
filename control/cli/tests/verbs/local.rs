//! Connections between programs of one RNIC. The cases are in `programs/local.c`.

use rustix::process::Signal;
use serde_json::Value;

use crate::environment::{Mode, TestEnvironment};

/// Defines a test for each case, which runs it with both presentations of the device.
macro_rules! test_local_cases {
    ($($case:ident)*) => {$(
        #[test]
        fn $case() {
            let env = TestEnvironment::new(Mode::Attached);
            for flags in ["", "--iwarp"] {
                env.run_case(flags, "local", stringify!($case));
            }
        }
    )*};
}

test_local_cases! {
    completed_write_is_placed_at_a_target_that_has_stopped_polling
    posted_requests_leave_without_a_further_call
    end_of_a_batched_stream_leaves_without_a_further_call
    end_of_a_batched_stream_leaves_at_exit
    send_succeeds_if_the_receiver_exits_at_once
    work_waits_for_a_stopped_peer
    write_that_a_killed_peer_never_placed_fails
    established_event_precedes_the_initiators_first_completion
    killed_peer_ends_only_its_connection
    garbage_in_a_ring_ends_only_its_connection
    atomics_are_atomic_against_the_owners_cpu
}

const RPING_SERVER: &str = "rping -s -a $A -C 20 -S 50000 -V";
const RPING_CLIENT: &str = "rping -c -a $A -C 20 -S 50000 -V";

fn get_shard_statistics(env: &TestEnvironment) -> Value {
    let json = env.start_shell("$RNIC stat --json").expect_success();
    serde_json::from_str::<Value>(&json).unwrap()["shards"][0].take()
}

#[test]
fn program_that_cannot_find_the_socket_or_open_its_memory_connects_locally() {
    let env = TestEnvironment::new(Mode::Attached);
    env.compile("local");
    for case in [
        "undumpable_program_without_proc_connects_locally",
        "program_connects_locally_after_chroot",
    ] {
        (env.start_privileged(&format!("exec $RNIC exec ./local {case}"))).expect_success();
    }
}

#[test]
fn private_rnic_starts_without_proc() {
    let env = TestEnvironment::new(Mode::Embedded);
    env.compile("local");
    let command = "A=127.0.0.1 exec $RNIC exec ./local work_waits_for_a_stopped_peer";
    let script = format!("exec unshare --mount sh -ec 'mount -t tmpfs none /proc; {command}'");
    env.start_privileged(&script).expect_success();
}

#[test]
fn idle_connections_take_under_32_kib() {
    let env = TestEnvironment::new(Mode::Attached);
    let pid = env.get_dataplane_id();
    let variables = format!("env CONNECTION_COUNT=1000 DATAPLANE_PID={pid}");
    env.run_case(&variables, "local", "idle_connections_take_under_32_kib");
}

#[test]
fn one_cq_srq_and_mw_serve_local_and_remote_qps() {
    let env = TestEnvironment::new(Mode::Attached);
    env.compile("local");
    let server = (env.start("./local serve_local_and_remote_peers"))
        .wait_for_output("awaiting the remote peer");
    env.start_shell("exec $RNIC exec --config client.toml ./local act_as_remote_peer")
        .expect_success();
    server.expect_success();
}

#[test]
fn stat_counts_local_traffic_after_the_programs_have_ended() {
    let env = TestEnvironment::new(Mode::Attached);
    env.run_pair(RPING_SERVER, RPING_CLIENT);
    let shard = crate::process::wait_until("both ends to be released", || {
        Some(get_shard_statistics(&env)).filter(|shard| shard["connections"] == 0)
    });
    for direction in ["sent", "received"] {
        let counters = &shard["engine"][direction];
        assert_eq!([&counters["writes"], &counters["reads"]], [20, 20]);
        assert!(counters["payload_bytes"].as_u64() > Some(2 * 20 * 50_000));
    }
    let close_counts = shard["endings"].as_object().unwrap().values();
    assert_eq!(close_counts.filter_map(Value::as_u64).sum::<u64>(), 2);
    assert_eq!(shard["link"]["local"], 0, "no frame is looped back");
}

#[test]
fn capture_includes_local_connections() {
    let env = TestEnvironment::new(Mode::Attached);
    let capture =
        (env.start_shell("exec $RNIC capture -w local.pcap")).wait_for_output("capturing");
    env.run_pair(RPING_SERVER, RPING_CLIENT);
    crate::process::wait_until("both ends to be released", || {
        (get_shard_statistics(&env)["connections"] == 0).then_some(())
    });
    capture.send_signal(Signal::INT);
    capture.expect_success();
    let count_frames = |filter: &str| {
        let options = "-o tcp.try_heuristic_first:TRUE -o tcp.check_checksum:TRUE";
        let tshark = format!("tshark -r local.pcap {options} -Y '{filter}'");
        env.start_shell(&tshark).expect_success().lines().count()
    };
    assert_eq!(count_frames("iwarp_rdma.opcode == 1"), 20, "Read Requests");
    let faults = "tcp.analysis.lost_segment || tcp.analysis.ack_lost_segment \
                  || tcp.analysis.retransmission || tcp.checksum.status != 1";
    assert_eq!(count_frames(faults), 0);
}

#[test]
fn faults_apply_to_local_connections() {
    let env = TestEnvironment::with_config(Mode::Attached, "[faults]\ndrop = 0.05");
    env.run_pair(RPING_SERVER, RPING_CLIENT);
    let retransmissions = get_shard_statistics(&env)["retransmissions"].take();
    let counts = retransmissions.as_object().unwrap().values();
    assert!(counts.filter_map(Value::as_u64).sum::<u64>() > 0);
}
