//! Debian's programs that connect QPs out of band, with `ibv_modify_qp` and without rdma_cm.

use crate::environment::{Mode, TestEnvironment, assert_contains};

/// qperf's RC tests, each with the name of the metric that it prints.
pub const QPERF: [(&str, &str); 12] = [
    ("rc_lat", "latency  ="),
    ("rc_bw", "bw  ="),
    ("rc_bi_bw", "bw  ="),
    ("rc_rdma_read_lat", "latency  ="),
    ("rc_rdma_read_bw", "bw  ="),
    ("rc_rdma_write_lat", "latency  ="),
    ("rc_rdma_write_poll_lat", "latency  ="),
    ("rc_rdma_write_bw", "bw  ="),
    ("rc_compare_swap_mr", "msg_rate  ="),
    ("rc_fetch_add_mr", "msg_rate  ="),
    ("ver_rc_compare_swap", "msg_rate  ="),
    ("ver_rc_fetch_add", "msg_rate  ="),
];

#[test]
fn dropped_uc_messages_are_counted() {
    let env = TestEnvironment::new(Mode::Attached);
    env.run_case("", "uc", "unacceptable_messages_are_dropped");
    let statistics = env.start_shell("$RNIC stat --json").expect_success();
    let statistics: serde_json::Value = serde_json::from_str(&statistics).unwrap();
    assert_eq!(statistics["shards"][0]["drops"]["uc_dropped"], 6);
}

#[test]
fn sharing_an_xrc_domain_between_processes_fails_with_the_reason() {
    let env = TestEnvironment::new(Mode::Attached);
    let log = env.run_case("", "xrc", "sharing_between_processes_fails");
    assert_contains(
        &log,
        "ibv_open_xrcd: rnic does not support sharing an XRC domain",
    );
    assert_contains(
        &log,
        "ibv_open_qp: rnic does not support sharing an XRC receive QP",
    );
}

test_both_modes! {
    fn rc_pingpong(env) {
        for flags in ["", "-e", "-N", "-g 1"] {
            let program = format!("ibv_rc_pingpong -g 0 -c -n 100 {flags}");
            let output = env.run_pair_over_tcp(&program);
            assert_contains(&output, "100 iters in");
        }
    }

    fn srq_pingpong(env) {
        assert_contains(&env.run_pair_over_tcp("ibv_srq_pingpong -g 0 -c -n 200"), "200 iters in");
    }

    fn strict_mode_rejects_out_of_band_connection(env) {
        let _server = env.start_tcp_listener("ibv_rc_pingpong -g 0");
        let exec = env.get_exec_prefix("client");
        let client = env.start_shell(&format!("{exec} --strict ibv_rc_pingpong -g 0 127.0.0.1"));
        client.expect_failure("iWARP adapters do not connect QPs without rdma_cm");
    }
}
