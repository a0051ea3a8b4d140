//! Event descriptors, and the events of a lost link, a killed dataplane and a panic.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use crate::environment::{Mode, TestEnvironment, assert_contains};
use crate::process::Process;

test_c_cases! {
    events {
        cm_channel_signals_each_event
        completion_channel_signals_each_event
        async_fd_signals_each_event
        each_channel_uses_one_descriptor
        blocked_threads_restart_after_signals_and_take_one_event_each
        program_that_stops_polling_gets_events_in_epoll
        intercepted_waits_keep_their_semantics
        signal_handler_can_exit_during_a_poll
        signal_handler_can_exit_during_an_intercepted_wait
    }
}

#[test]
fn eventfd_fallback_signals_each_event() {
    let env = TestEnvironment::new(Mode::Embedded);
    env.compile("events");
    let strace = "strace -o trace -e trace=timerfd_create -e inject=timerfd_create:error=ENOSYS";
    env.start(&format!(
        "{strace} ./events eventfd_fallback_signals_each_event"
    ))
    .expect_success();
}

/// Returns an environment without a dataplane. Each test starts the ones that it needs.
fn create_environment() -> TestEnvironment {
    let env = TestEnvironment::new(Mode::Embedded);
    env.compile("device_events");
    env
}

fn start_dataplane(env: &TestEnvironment, variables: &str, role: &str) -> Process {
    env.start_shell(&format!("{variables} exec $RNIC run {role}.toml"))
        .wait_for_output("ready")
}

fn start_attached(env: &TestEnvironment, case: &str) -> Process {
    env.start_shell(&format!("exec $RNIC exec ./device_events {case}"))
}

/// Returns the environment variables with which the thread `thread_name` panics once the file `panic` exists.
fn build_panic_injector(env: &TestEnvironment, thread_name: &str) -> String {
    let library = env.get_path("inject_panic.so");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-Wall", "-Werror", "-o"])
        .arg(&library)
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/verbs/programs/inject_panic.c"
        ));
    Process::spawn("cc", &mut cc).expect_success();
    format!(
        "PANIC_THREAD={thread_name} LD_PRELOAD={}",
        library.display()
    )
}

#[test]
fn killed_dataplane_removes_the_device() {
    let env = create_environment();
    let dataplane = start_dataplane(&env, "", "server");
    let program = start_attached(&env, "removal_while_sleeping").wait_for_output("waiting");
    dataplane.send_signal(Signal::KILL);
    program.expect_success();
}

#[test]
fn shard_panic_ends_the_dataplane_with_a_failure_status() {
    let env = create_environment();
    let variables = build_panic_injector(&env, "rnic-shard-0");
    let mut dataplane = start_dataplane(&env, &variables, "server");
    let program = start_attached(&env, "removal_while_sleeping").wait_for_output("waiting");
    fs::write(env.get_path("panic"), "").unwrap();
    assert_eq!(dataplane.wait().code(), Some(101));
    assert_contains(&dataplane.read_stderr(), "panicked");
    program.expect_success();
}

#[test]
fn embedded_panic_removes_the_device() {
    let env = create_environment();
    for (thread_name, case) in [
        ("rnic-shard-0", "removal_while_sleeping"),
        ("poller", "removal_while_polling"),
    ] {
        let (variables, exec) = (
            build_panic_injector(&env, thread_name),
            env.get_exec_prefix("server"),
        );
        let script = format!("{variables} exec {exec} ./device_events {case}");
        let mut program = env.start_shell(&script).wait_for_output("waiting");
        fs::write(env.get_path("panic"), "").unwrap();
        assert!(program.wait().success());
        assert_contains(&program.read_stderr(), "panicked");
    }
}

#[test]
fn port_without_outside_link_is_active() {
    let env = create_environment();
    start_attached(&env, "port_is_active").expect_success();
}

mod link {
    use super::*;

    test_both_modes! {
        fn memif_peer_exit_and_restart_raise_port_events(env) {
            env.compile("device_events");
            let start_peer = || start_dataplane(env, "RNIC_RUNTIME_DIR=$PWD/peer", "client");
            let program = env.start("./device_events link_is_lost_and_regained");
            let program = program.wait_for_output("waiting for the link");
            let peer = start_peer();
            let program = program.wait_for_output("waiting for PORT_ERR");
            drop(peer);
            let program = program.wait_for_output("waiting for PORT_ACTIVE");
            let peer = start_peer();
            program.expect_success();
            drop(peer);
            // A server may start before its next peer.
            env.start("./device_events port_is_active").expect_success();
        }
    }
}

#[test]
fn af_packet_port_follows_the_carrier() {
    let env = create_environment();
    let config = "[port]\nkind = 'af_packet'\ndevice = 'near'\naddress = '192.0.2.1/24'";
    fs::write(env.get_path("packet.toml"), config).unwrap();
    let run_script = |script: &str| env.start_privileged(script).expect_success();
    let exec = "exec $RNIC exec --config packet.toml ./device_events";
    run_script("ip link add near type veth peer far; ip link set near up");
    run_script(&format!("{exec} port_is_down"));
    run_script("ip link set far up");
    let program = env.start_privileged(&format!("{exec} link_is_lost_and_regained"));
    let program = program.wait_for_output("waiting for PORT_ERR");
    run_script("ip link set far down");
    let program = program.wait_for_output("waiting for PORT_ACTIVE");
    run_script("ip link set far up");
    program.expect_success();
}
