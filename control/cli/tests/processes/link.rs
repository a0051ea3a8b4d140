//! The ends of a memif link can start in any order, and each survives the other's exit.

use rustix::process::Signal;

use crate::environment::{
    TARGET_ADDRESS, TestEnvironment, VERIFY_FLAGS, count_open_fds, expect_verified, read_memory_kib,
};
use crate::process::wait_until;

#[test]
fn client_can_start_before_server() {
    let env = TestEnvironment::new();
    let load = env
        .start_load(&format!("{VERIFY_FLAGS} --count 100"))
        .wait_for_output("waiting for the link");
    let _server = env.start_server();
    expect_verified(load);
}

#[test]
fn target_can_run_on_the_memif_client() {
    let env = TestEnvironment::new();
    env.write_config("client", 1, "[target]");
    env.write_config("server", 2, "");
    let _client = env.spawn_rnic("run client.toml").wait_for_output("ready");
    for _ in 0..2 {
        expect_verified(env.spawn_rnic(&format!(
            "load server.toml --to {TARGET_ADDRESS} {VERIFY_FLAGS} --count 100"
        )));
    }
}

#[test]
fn stale_sockets_are_replaced() {
    let env = TestEnvironment::new();
    let mut first = env.start_server();
    first.send_signal(Signal::KILL);
    first.wait();
    assert!(env.path("link.sock").exists());
    let _second = env.start_server();
    env.run_verified_load("--count 100");
}

#[test]
fn socket_in_use_is_rejected() {
    let env = TestEnvironment::new();
    let _server = env.start_server();
    env.spawn_rnic("run server.toml")
        .expect_failure("in use by a running server");
    env.run_verified_load("--count 100");
}

#[test]
fn dataplane_survives_200_peers_killed_under_load() {
    let env = TestEnvironment::new();
    let mut server = env.start_server();
    let fd_count = count_open_fds(&server);
    for _ in 0..200 {
        // Dropping the process sends SIGKILL.
        drop(env.start_write_load(""));
        assert_eq!(server.try_wait(), None);
    }
    env.run_verified_load("--op write --size 64KiB --depth 8 --count 100");
    wait_until("the peers' descriptors to be closed", || {
        (count_open_fds(&server) <= fd_count).then_some(())
    });
    let peak_kib = read_memory_kib(&server, "VmHWM");
    assert!(peak_kib < 200 << 10, "{peak_kib} KiB");
}

#[test]
fn one_active_connection_uses_under_100_mib() {
    let env = TestEnvironment::new();
    let server = env.start_server();
    let report = env.run_verified_load("--op send --size 64KiB --depth 16 --count 4000");
    for peak_kib in [
        read_memory_kib(&server, "VmHWM"),
        report["max_rss_kib"].as_u64().unwrap(),
    ] {
        assert!(peak_kib < 100 << 10, "{peak_kib} KiB");
    }
}

#[test]
fn local_address_is_reachable_while_link_is_down() {
    let env = TestEnvironment::new();
    expect_verified(env.spawn_rnic(&format!(
        "load server.toml --to {TARGET_ADDRESS} {VERIFY_FLAGS} --count 100"
    )));
}
