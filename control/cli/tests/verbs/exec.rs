//! The `rnic exec` command: exit status, configuration, the embedded library and dataplane selection.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;

use crate::environment::{Mode, RNIC, TestEnvironment, assert_contains};

#[test]
fn exit_status_and_signals_are_preserved() {
    let env = TestEnvironment::new(Mode::Embedded);
    assert_eq!(env.start("-- sh -c 'exit 7'").wait().code(), Some(7));
    assert_eq!(env.start("no-such-program").wait().code(), Some(127));
    let mut server = env.start_listener("rping -s");
    server.send_signal(Signal::TERM);
    assert_eq!(server.wait().signal(), Some(Signal::TERM.as_raw()));
}

#[test]
fn invalid_config_is_reported_before_exec() {
    let env = TestEnvironment::with_config(Mode::Embedded, "[mpa]\ncrcc = true");
    env.start("touch ran").expect_failure("crcc");
    assert!(!env.get_path("ran").exists());
}

#[test]
fn standalone_binary_embeds_the_library() {
    let env = TestEnvironment::new(Mode::Embedded);
    fs::copy(RNIC, env.get_path("rnic")).unwrap();
    let devices = env.start_shell("./rnic exec --config server.toml ibv_devices");
    assert_contains(&devices.expect_success(), "rnic0");
}

#[test]
fn programs_connect_without_config_or_running_dataplane() {
    let env = TestEnvironment::new(Mode::Embedded);
    let rping = "exec $RNIC exec rping -a 127.0.0.1 -C 3 -V";
    let server = env.start_shell(&format!("RNIC_LOG=rnic_verbs=debug {rping} -s"));
    let server = server.wait_for_output("listening on");
    assert_contains(
        &env.start_shell(&format!("{rping} -c -v")).expect_success(),
        "rdma-ping-2:",
    );
    server.expect_success();
}

#[test]
fn programs_connect_across_two_dataplanes() {
    let env = TestEnvironment::new(Mode::Attached);
    let other = "RNIC_RUNTIME_DIR=$PWD/other exec $RNIC";
    let _other = (env.start_shell(&format!("{other} run client.toml"))).wait_for_output("ready");
    let client = |program| {
        env.start_shell(&format!("{other} exec {program}"))
            .expect_success()
    };

    let server = env.start_listener("rping -s -C 3 -V");
    assert_contains(&client("rping -c -a $A -C 3 -Vv"), "rdma-ping-2:");
    server.expect_success();
    let server = env.start_tcp_listener("ibv_rc_pingpong -g 0 -c -n 20");
    assert_contains(
        &client("ibv_rc_pingpong -g 0 -c -n 20 127.0.0.1"),
        "20 iters in",
    );
    server.expect_success();
}

#[test]
fn middleware_variables_are_set_unless_the_user_has_set_them() {
    let env = TestEnvironment::new(Mode::Embedded);
    let script = "UCX_TLS=tcp $RNIC exec --config server.toml printenv UCX_TLS FI_PROVIDER";
    assert_eq!(env.start_shell(script).expect_success(), "tcp\nverbs\n");
}
