//! UD QPs, multicast and `RDMA_PS_UDP`.

use crate::environment::{Mode, TestEnvironment, assert_contains};
use crate::rdma_core::{CONDA_PREFIX, has_conda_rdma_core};

test_c_cases! {
    datagram {
        reply_reaches_the_sender_through_an_ah_from_the_completion
        invalid_requests_are_rejected
        local_error_halts_only_the_send_queue
        extended_qp_sends_to_an_srq_and_wakes_its_channel
        udp_port_space_resolves_the_qp_or_reports_a_rejection
        multicast_join_attaches_the_qp_unless_it_is_send_only
    }
}

/// Runs rdma-core's UD programs. `directory` is empty, or ends with a slash.
fn run_rdma_core_programs(env: &TestEnvironment, directory: &str) {
    for flags in ["", "-g 1 -e"] {
        let pingpong = format!("{directory}ibv_ud_pingpong -c -s 1024 -n 50 {flags}");
        assert_contains(&env.run_pair_over_tcp(&pingpong), "50 iters in");
    }
    let udaddy = format!("{directory}udaddy -c 2");
    let output = env.run_pair(&format!("{udaddy} -b $A"), &format!("{udaddy} -s $A"));
    assert_contains(&output, "data transfers complete");
}

test_both_modes! {
    fn rdma_core_programs_run(env) {
        run_rdma_core_programs(env, "");
    }

    fn newest_rdma_core_programs_run(env) {
        if has_conda_rdma_core() {
            run_rdma_core_programs(env, &format!("{CONDA_PREFIX}/bin/"));
        }
    }

    fn qperf_runs(env) {
        let _server = env.start_tcp_listener("qperf");
        for (test, metric) in [("ud_lat", "latency  ="), ("ud_bw", "recv_bw  ="), ("ud_bi_bw", "recv_bw  =")] {
            assert_contains(&env.run_client(&format!("qperf 127.0.0.1 -t 1 -m 1024 {test}")), metric);
        }
    }

    fn perftest_runs(env) {
        for program in ["ib_send_lat -n 50 -e", "ib_send_bw -n 200 --use-srq"] {
            assert_contains(&env.run_pair_over_tcp(&format!("{program} -c UD")), "#bytes");
        }
        let program = "ib_send_lat -n 50 -c UD -R";
        assert_contains(&env.run_pair(program, &format!("{program} $A")), "#bytes");
    }
}

#[test]
fn cq_resize_counts_datagrams_that_waited_for_a_route() {
    let env = TestEnvironment::new(Mode::Attached);
    env.run_case("", "datagram", "cq_resize_counts_the_first_datagrams");
}

#[test]
fn pingpong_between_two_programs_uses_no_frames_and_is_counted() {
    let env = TestEnvironment::new(Mode::Attached);
    assert_contains(
        &env.run_pair_over_tcp("ibv_ud_pingpong -s 100 -n 50"),
        "50 iters in",
    );
    let statistics: serde_json::Value =
        serde_json::from_str(&env.start_shell("$RNIC stat --json").expect_success()).unwrap();
    let shard = &statistics["shards"][0];
    let counts = [
        &shard["engine"]["sent"]["datagrams"],
        &shard["engine"]["received"]["datagrams"],
        &shard["link"]["local"],
    ];
    assert_eq!(counts, [100, 100, 0]);
}

/// mckey sleeps for 3 s, so the programs of both releases run at once, each in its own group.
fn run_mckey(env: &TestEnvironment, directories: &[&str]) {
    let create_command = |index: usize| {
        format!(
            "stdbuf -oL {}mckey -m 233.252.0.{}",
            directories[index],
            index + 1
        )
    };
    let indexes = 0..directories.len();
    let receivers = Vec::from_iter(indexes.clone().map(|index| {
        env.start(&create_command(index))
            .wait_for_output("joined dgid")
    }));
    let exec = env.get_exec_prefix("client");
    let senders = Vec::from_iter(
        indexes.map(|index| env.start_shell(&format!("exec {exec} {} -s", create_command(index)))),
    );
    for process in receivers.into_iter().chain(senders) {
        assert_contains(&process.expect_success(), "data transfers complete");
    }
}

#[test]
fn mckey_runs_on_one_rnic() {
    let newest = format!("{CONDA_PREFIX}/bin/");
    let count = if has_conda_rdma_core() { 2 } else { 1 };
    run_mckey(
        &TestEnvironment::new(Mode::Attached),
        &["", &newest][..count],
    );
}

#[test]
fn mckey_runs_between_two_rnics() {
    run_mckey(&TestEnvironment::new(Mode::Embedded), &[""]);
}

#[test]
fn newest_mckey_runs_between_two_rnics() {
    if has_conda_rdma_core() {
        run_mckey(
            &TestEnvironment::new(Mode::Embedded),
            &[&format!("{CONDA_PREFIX}/bin/")],
        );
    }
}

#[test]
fn first_ud_qp_fails_without_descriptors_and_can_be_retried() {
    let case = "first_ud_qp_fails_without_descriptors_and_can_be_retried";
    let stderr = TestEnvironment::new(Mode::Attached).run_case("", "datagram", case);
    assert_contains(&stderr, "RLIMIT_NOFILE");
}
