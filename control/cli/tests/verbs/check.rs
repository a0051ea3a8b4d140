//! `rnic exec --check`: each kind of bug in `programs/bugs.c`, and no report on correct programs.

use crate::environment::{Mode, TestEnvironment, assert_contains};

const BUG_ID: &str = "wr_id 1234 (0x4d2)";

/// Runs `case`, which prints the name of the faulty object. Returns the only report.
#[track_caller]
fn expect_report(env: &TestEnvironment, case: &str, title: &str) -> String {
    let mut process = env.start(&format!("--check ./bugs {case}"));
    assert_eq!(process.wait().code(), Some(1));
    let (report, object) = (process.read_stderr(), process.read_stdout());
    assert!(!object.is_empty());
    assert_contains(&report, &format!("rnic: check: {title}: {object}"));
    assert_contains(&report, "rnic: --check: bugs reported: 1\n");
    report
}

const CHANGED: &str = "send buffer changed before its completion";
const TWICE: &str = "receive buffer posted twice";
const DEREGISTERED: &str = "MR deregistered under a posted request";

#[rustfmt::skip]
const REQUEST_BUGS: [(&str, &str); 12] = [
    ("changed_send_buffer", CHANGED),
    ("changed_unsignaled_send_buffer", CHANGED),
    ("changed_buffer_of_extended_qp", CHANGED),
    ("receive_posted_twice", TWICE),
    ("pool_buffer_posted_twice", TWICE),
    ("overlapping_srq_receives", "receive buffer overlaps another"),
    ("deregistered_under_receive", DEREGISTERED),
    ("deregistered_under_send", DEREGISTERED),
    ("unmapped_under_receive", "MR unmapped under a posted request"),
    ("cq_smaller_than_one_qp", "CQ smaller than its queues"),
    ("cq_smaller_than_two_qps", "CQ smaller than its queues"),
    ("only_unsignaled_sends", "send queue is full of unsignaled requests"),
];

test_both_modes! {
    fn each_bug_is_reported_with_wr_id_queue_and_call_site(env) {
        env.compile("bugs");
        for (case, title) in REQUEST_BUGS {
            let report = expect_report(env, case, title);
            assert_contains(&report, BUG_ID);
            assert_contains(&report, "/bugs+0x");
        }
    }

    fn correct_cases_have_no_report(env) {
        env.compile("bugs");
        for case in ["correct_reuse_after_reply", "correct_teardown"] {
            env.start(&format!("--check ./bugs {case}")).expect_success();
        }
    }
}

#[test]
fn unacknowledged_events_are_reported_at_destroy_and_at_exit() {
    let env = TestEnvironment::new(Mode::Attached);
    env.compile("bugs");
    let title = "events never acknowledged";
    let report = expect_report(&env, "cq_event_unacknowledged_at_destroy", title);
    assert_contains(&report, "destroyed by cq_event_unacknowledged_at_destroy");
    let report = expect_report(&env, "cm_event_unacknowledged_at_exit", title);
    assert_contains(&report, "received by take_event");
}

#[test]
fn call_site_is_the_callers_line_at_any_optimization_level() {
    let env = TestEnvironment::new(Mode::Attached);
    let is_post = |line: &str| line.contains("OK(ibv_post_send(client.qp");
    let line = include_str!("programs/bugs.c").lines().position(is_post);
    for level in ["-O0", "-O2"] {
        env.compile_with(&format!("cc -g {level}"), "bugs");
        let report = expect_report(&env, "changed_send_buffer", CHANGED);
        assert_contains(&report, "posted by post_write at ");
        assert_contains(&report, &format!("bugs.c:{}\n", line.unwrap() + 1));
    }
}

#[test]
fn bug_is_not_reported_without_the_flag() {
    let env = TestEnvironment::new(Mode::Attached);
    env.compile("bugs");
    let mut process = env.start("./bugs changed_send_buffer");
    assert!(process.wait().success());
    assert_eq!(process.read_stderr(), "");
}

/// These reuse buffers on purpose. With `--check`, a report makes either side fail.
#[test]
fn benchmarks_have_no_report() {
    let env = TestEnvironment::new(Mode::Attached);
    env.run_pair("--check rping -s -C 5 -V", "--check rping -c -a $A -C 5 -V");
    env.run_pair("--check ucmatose -b $A", "--check ucmatose -s $A");
    let fio = "--check fio --name=j --ioengine=rdma --port=8999 --bs=4k --size=32k";
    env.run_pair(
        &format!("{fio} --rw=read --iodepth=4"),
        &format!("{fio} --rw=write --hostname=$A --verb=send"),
    );
    for program in [
        "ibv_rc_pingpong -g 0 -c -n 20",
        "ib_send_bw -F -q 2 --use-srq -s 64 -n 600",
        "ib_write_lat -F -s 2000 -n 20",
    ] {
        env.run_pair_over_tcp(&format!("--check {program}"));
    }
}
