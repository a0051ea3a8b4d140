//! What `rnic stat` shows for a stalled QP, and the log line of a Send that waits for a receive.

use rustix::process::Signal;
use serde_json::Value;

use crate::environment::{Mode, TestEnvironment, assert_contains};
use crate::process::{Process, wait_until};

/// Returns the report of a QP once it is waiting for `reason`.
fn wait_for_stall(env: &TestEnvironment, reason: &str) -> Value {
    wait_until(reason, || {
        let text = env.start_shell("$RNIC stat --json").expect_success();
        let statistics: Value = serde_json::from_str(&text).unwrap();
        let mut reports = statistics["queue_pairs"].as_array().unwrap().iter();
        reports.find(|qp| qp["waiting_for"] == reason).cloned()
    })
}

fn start_case(env: &TestEnvironment, flags: &str, case: &str) -> Process {
    env.compile("faults");
    (env.start(&format!("{flags} ./faults {case}"))).wait_for_output("stalled")
}

fn check_stall_reasons(env: &TestEnvironment) {
    let program = start_case(env, "", "stall_without_receive");
    let sender = wait_for_stall(env, "peer_receive");
    let depths = ["sends", "send_capacity", "receives", "receive_capacity"];
    assert_eq!(depths.map(|key| sender[key].clone()), [3, 64, 1, 64]);
    assert_eq!(wait_for_stall(env, "receive")["receives"], 0);
    // As in a debugger.
    program.send_signal(Signal::STOP);
    let text = env.start_shell("$RNIC stat").expect_success();
    for part in [
        "3/64",
        "the peer to post a receive",
        "a receive to be posted",
    ] {
        assert_contains(&text, part);
    }
    drop(program);

    let _program = start_case(env, "", "stall_without_rtr");
    assert_eq!(wait_for_stall(env, "peer_rtr")["sends"], 1);
    let _program = start_case(env, "--iwarp", "stall_behind_window");
    wait_for_stall(env, "window");
}

#[test]
fn stat_shows_the_stall_reasons_of_local_connections() {
    check_stall_reasons(&TestEnvironment::new(Mode::Attached));
}

#[test]
fn stat_shows_the_stall_reasons_of_tcp_connections() {
    check_stall_reasons(&TestEnvironment::new(Mode::AttachedOverTcp));
}

#[test]
fn send_that_waits_for_a_receive_logs_one_line() {
    let env = TestEnvironment::new(Mode::Attached);
    env.compile("faults");
    let mut program = (env.start("./faults late_receive")).wait_for_output("for a receive");
    std::fs::write(env.get_path("logged"), "").unwrap();
    assert!(program.wait().success());
    let (log, qp) = (program.read_stderr(), program.read_stdout());
    assert_contains(&log, &format!("{qp}: a Send has waited 1 s for a receive"));
    assert_eq!(log.lines().count(), 1, "{log}");
}
