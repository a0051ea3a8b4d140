//! The `--fault` flags of `rnic exec`.

use crate::environment::{Mode, TestEnvironment, assert_contains};

fn run_connected_cases(env: &TestEnvironment) {
    let log = env.run_case("--fault-error-after 3", "faults", "error_after_3");
    assert_contains(&log, "wr_id 0x4 failed: the error was injected");
    for (flags, case) in [
        ("--fault-disconnect-after 3", "disconnect_after_3"),
        ("--iwarp --fault-disconnect-after 3", "disconnect_after_3"),
        ("--iwarp --fault-error-after 3", "error_after_3"),
        ("--fault-delay 100ms", "delay_of_100_ms"),
        ("--fault-loss 0.3", "reliable_delivery"),
        ("--fault-loss 1", "total_loss"),
    ] {
        env.run_case(flags, "faults", case);
    }
}

test_both_modes! {
    fn faults_apply_to_connected_qps(env) {
        run_connected_cases(env);
    }

    fn seed_selects_the_lost_messages(env) {
        env.compile("faults");
        for case in ["print_ud_messages", "print_uc_messages"] {
            let run = |flags| env.start(&format!("{flags} ./faults {case}")).expect_success();
            let delivered = run("--fault-loss 0.5 --fault-seed 7");
            assert!((4..28).contains(&delivered.split_whitespace().count()), "{delivered}");
            assert_eq!(run("--fault-loss 0.5 --fault-seed 7 --fault-delay 1ms"), delivered);
            assert_ne!(run("--fault-loss 0.5 --fault-seed 8"), delivered);
        }
    }
}

#[test]
fn faults_apply_on_the_dataplanes_shard() {
    run_connected_cases(&TestEnvironment::new(Mode::AttachedOverTcp));
}

#[test]
fn faults_leave_other_programs_alone() {
    let env = TestEnvironment::new(Mode::AttachedOverTcp);
    env.compile("faults");
    let faulty = env.start("--fault-loss 1 ./faults stall_without_rtr");
    let _faulty = faulty.wait_for_output("stalled");
    env.run_case("", "faults", "reliable_delivery");
}

#[test]
fn fault_values_are_validated() {
    let env = TestEnvironment::new(Mode::Embedded);
    (env.start("--fault-loss 1.5 true")).expect_failure("expected a number from 0 to 1");
    (env.start("--fault-delay 11s true")).expect_failure("the limit is 10s");
}
