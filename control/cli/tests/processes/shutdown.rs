//! Shutdown on a signal, and detection of a killed or stopped target.

use rustix::process::Signal;
use serde_json::Value;

use crate::environment::{TARGET_ADDRESS, TestEnvironment};
use crate::process::Process;

/// Starts one measurement of 10 minutes, and returns once all of its connections are established.
fn start_long_load(env: &TestEnvironment, flags: &str) -> Process {
    let arguments = format!("load client.toml --to {TARGET_ADDRESS} --json --duration 10m {flags}");
    let mut command = env.create_command("./rnic");
    command.args(arguments.split_whitespace());
    Process::spawn("load", command.env("RNIC_LOG", "rnic_load=debug")).wait_for_output("measuring")
}

#[test]
fn signal_closes_connections_gracefully() {
    // A Write is confirmed by a Read. A close with that Read outstanding has a different error
    // message.
    for (signal, flags, expected) in [
        (Signal::INT, "--op send", "closed a connection"),
        (Signal::TERM, "--op send", "closed a connection"),
        (
            Signal::TERM,
            "--op write --size 64KiB --depth 8",
            " closed ",
        ),
    ] {
        let env = TestEnvironment::new();
        let server = env.start_server();
        let load = start_long_load(&env, flags);
        server.send_signal(signal);
        server.expect_success();
        load.expect_failure(expected);
        assert!(!env.path("link.sock").exists());
    }
}

#[test]
fn interrupted_load_prints_its_report() {
    let env = TestEnvironment::new();
    let _server = env.start_server();
    let load = start_long_load(&env, "");
    load.send_signal(Signal::INT);
    let report: Value = serde_json::from_str(&load.expect_success()).unwrap();
    assert!(report["errors"] == 0 && report["ops"] != 0, "{report}");
}

#[test]
fn load_fails_when_target_is_killed() {
    let env = TestEnvironment::new();
    let server = env.start_server();
    let load = env.start_write_load("--timeout 1s");
    server.send_signal(Signal::KILL);
    load.expect_failure("192.0.2.1:7471");
}

#[test]
fn stopped_target_times_out_and_recovers_after_sigcont() {
    let env = TestEnvironment::new();
    let server = env.start_server();
    let load = env.start_write_load("--timeout 1s");
    server.send_signal(Signal::STOP);
    load.expect_failure("192.0.2.1:7471");
    server.send_signal(Signal::CONT);
    env.run_verified_load("--count 100");
}
