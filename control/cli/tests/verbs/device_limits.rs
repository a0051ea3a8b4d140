//! The device's reported limits, with and without resource limits on the process.

use crate::environment::{Mode, TestEnvironment, assert_contains};
use crate::process::{Process, wait_until};

/// Hard and soft limits of 8 GiB of address space and 1 GiB for each file.
const ULIMIT: &str = "ulimit -v $((8 << 20)) -f $((1 << 20))";

/// As `Process::expect_success`, with a timeout that restarts whenever the program reports progress.
fn wait_for_success(mut program: Process) {
    while program.try_wait().is_none() {
        let output_len = program.read_stdout().len();
        wait_until("progress", || {
            (program.try_wait().is_some() || program.read_stdout().len() > output_len).then_some(())
        });
    }
    program.expect_success();
}

/// Runs `cases` under [`ULIMIT`]. `exec` is the command that runs a program.
fn run_under_ulimit(env: &TestEnvironment, exec: &str, cases: &[&str]) {
    env.compile("device_limits");
    for case in cases {
        wait_for_success(env.start_shell(&format!("{ULIMIT}; {exec} ./device_limits {case}")));
    }
}

fn start_dataplane_under_ulimit(env: &TestEnvironment) -> Process {
    let script = format!("{ULIMIT}; exec $RNIC run server.toml");
    env.start_shell(&script).wait_for_output("ready")
}

#[test]
fn default_quotas_hold_max_qp_qps() {
    let env = TestEnvironment::new(Mode::Attached);
    env.compile("device_limits");
    wait_for_success(env.start("./device_limits max_qp_is_65536"));
}

#[test]
fn limits_of_small_quotas_are_reachable() {
    let quotas = "[attach]\nmax_queue_memory = '4MiB'\nmax_regions = 1000\nmax_registered = '1MiB'";
    let env = TestEnvironment::with_config(Mode::Attached, quotas);
    env.compile("device_limits");
    wait_for_success(env.start("./device_limits queue_limits"));
    wait_for_success(env.start("./device_limits memory_limits"));
}

#[test]
fn embedded_limits_are_reachable_under_ulimit() {
    let env = TestEnvironment::new(Mode::Embedded);
    // `memory_limits` would create 1.5 million objects here. The attached tests have lower quotas.
    run_under_ulimit(
        &env,
        &env.get_exec_prefix("server"),
        &["transfer", "queue_limits"],
    );
}

#[test]
fn attached_limits_are_reachable_under_ulimit() {
    let env = TestEnvironment::with_config(Mode::Embedded, "[attach]\nmax_regions = 4096");
    let _dataplane = start_dataplane_under_ulimit(&env);
    let cases = ["transfer", "queue_limits", "memory_limits"];
    run_under_ulimit(&env, "$RNIC exec", &cases);
}

#[test]
fn program_under_ulimit_attaches_to_unlimited_dataplane() {
    run_under_ulimit(
        &TestEnvironment::new(Mode::Attached),
        "$RNIC exec",
        &["transfer"],
    );
}

#[test]
fn private_dataplane_works_under_ulimit() {
    let env = TestEnvironment::new(Mode::Embedded);
    run_under_ulimit(&env, "A=127.0.0.1 $RNIC exec", &["transfer"]);
}

#[test]
fn dataplane_under_ulimit_serves_16_programs_at_once() {
    let env = TestEnvironment::new(Mode::Embedded);
    let _dataplane = start_dataplane_under_ulimit(&env);
    let start_server = |index| {
        let exec = "RNIC_LOG=rnic_verbs=debug exec $RNIC exec";
        let script = format!("{exec} rping -s -C 1 -p {}", 7000 + index);
        env.start_shell(&script).wait_for_output("listening on")
    };
    let _servers: Vec<_> = (0..15).map(start_server).collect();
    let client = env.start_shell("$RNIC exec rping -c -a $A -p 7014 -C 1 -Vv");
    assert_contains(&client.expect_success(), "rdma-ping-0:");
}
