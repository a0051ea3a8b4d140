//! `rnic exec` with `--require-rdma`, `--capture` and `--stat`.

use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;

use crate::environment::{Mode, TestEnvironment, assert_contains};
use crate::process::wait_until;

const NO_PAYLOAD: &str = "--require-rdma: no payload went through the RNIC";

/// The program is a grandchild that cannot run its exit handlers.
fn check_killed_descendant(env: &TestEnvironment) {
    env.compile("faults");
    let script = "./faults write_and_kill_self; true";
    let program = env.start(&format!("--require-rdma --stat sh -c '{script}' 2>&1"));
    let summary = program.expect_success();
    assert_contains(
        &summary,
        "sent                3 payload bytes; messages: 3 write",
    );
    assert_contains(
        &summary,
        "received            3 payload bytes; messages: 3 write",
    );
    let objects = "2 QP, 2 CQ, 2 completion channel, 2 MR, 2 PD, 2 CM id";
    assert_contains(&summary, &format!("never destroyed     {objects}\n"));
}

test_both_modes! {
    fn require_rdma_needs_payload_of_its_own_program(env) {
        // The server only receives Writes, and gets no completion.
        env.run_pair_over_tcp("--require-rdma ib_write_bw -F -n 5 -s 64");
        env.start("--require-rdma true").expect_failure(NO_PAYLOAD);
        env.compile("faults");
        let script = "--require-rdma --fault-loss 1 ./faults total_loss";
        env.start(script).expect_failure(NO_PAYLOAD);
    }

    fn stat_counts_a_killed_descendant(env) {
        check_killed_descendant(env);
    }

    fn capture_has_the_first_and_the_last_message(env) {
        env.run_pair(
            "--capture server.pcap rping -s -C 3 -V",
            "--capture client.pcap rping -c -a $A -C 3 -V",
        );
        for file in ["server.pcap", "client.pcap"] {
            let bytes = std::fs::read(env.get_path(file)).unwrap();
            let text = String::from_utf8_lossy(&bytes);
            assert!(text.contains("MPA ID Req Frame"), "{file}");
            // The server reads the buffer, and writes it back.
            assert!(text.matches("rdma-ping-2:").count() >= 2, "{file}");
        }
    }
}

#[test]
fn stat_counts_traffic_on_the_dataplanes_shard() {
    check_killed_descendant(&TestEnvironment::new(Mode::AttachedOverTcp));
}

#[test]
fn stat_reports_failures_and_a_clean_exit() {
    let env = TestEnvironment::new(Mode::Attached);
    env.compile("faults");
    let program = env.start("--stat --fault-error-after 3 ./faults error_after_3 2>&1");
    let summary = program.expect_success();
    assert_contains(&summary, "failed connections  2; the first was QP ");
    assert_contains(&summary, "1 transport retry count exceeded");
    let summary = env.run_pair("rping -s -C 1", "--stat rping -c -a $A -C 1 2>&1");
    assert_contains(&summary, "failed connections  none\n");
    assert_contains(&summary, "never destroyed     none\n");
}

#[test]
fn supervisor_passes_on_signals_and_the_exit_status() {
    let env = TestEnvironment::new(Mode::Embedded);
    let start = |program| env.start(&format!("--require-rdma --stat {program}"));
    assert_eq!(start("sh -c 'exit 7'").wait().code(), Some(7));
    assert_eq!(start("no-such-program").wait().code(), Some(127));

    let script = "bash -c 'trap \"exit 9\" USR1; echo ready; while :; do sleep 0.01; done'";
    let mut program = start(script).wait_for_output("ready");
    program.send_signal(Signal::USR1);
    assert_eq!(program.wait().code(), Some(9));

    for signal in [Signal::TERM, Signal::KILL] {
        let mut program = start("sh -c 'echo $$ ready; exec sleep 100'").wait_for_output("ready");
        program.send_signal(signal);
        assert_eq!(program.wait().signal(), Some(signal.as_raw()));
        let has_summary = program.read_stderr().contains("rnic: summary");
        assert_eq!(has_summary, signal == Signal::TERM);
        let path = format!(
            "/proc/{}/stat",
            program.read_stdout().split(' ').next().unwrap()
        );
        wait_until("the program to end", || {
            let state = std::fs::read_to_string(&path).ok();
            state.is_none_or(|it| it.contains(") Z")).then_some(())
        });
    }
}
