//! Delivery and error reporting between two rnic endpoints. The cases are in `programs/connections.c`.

use crate::environment::{Mode, TestEnvironment};

fn run_case(env: &TestEnvironment, flags: &str, case: &str) {
    env.start(&format!("{flags} ./connections {case}"))
        .expect_success();
}

test_both_modes! {
    fn completed_sends_are_delivered_after_the_sender_exits(env) {
        env.compile("connections");
        // On RoCE, a Send does not complete until it has found a receive.
        env.run_pair(
            "--iwarp ./connections receive_after_sender_exits",
            "--iwarp ./connections send_and_exit",
        );
    }

    fn send_with_immediate_works_through_rdma_cm(env) {
        env.compile("connections");
        run_case(env, "", "send_with_immediate");
        run_case(env, "--iwarp", "send_with_immediate");
    }

    fn bad_rkey_fails_that_write(env) {
        env.compile("connections");
        run_case(env, "", "bad_rkey_fails_that_write");
    }

    fn staggered_pairs_connect(env) {
        env.compile("connections");
        run_case(env, "", "staggered_pairs_connect");
    }
}

#[test]
fn rnr_retry_count_7_overrides_receive_wait() {
    for mode in [Mode::Embedded, Mode::Attached] {
        let env = TestEnvironment::with_config(mode, "[rdma]\nreceive_wait = '50ms'");
        env.compile("connections");
        run_case(&env, "", "rnr_retry_count_7_waits");
        run_case(&env, "--iwarp", "rnr_retry_count_7_waits");
    }
}
