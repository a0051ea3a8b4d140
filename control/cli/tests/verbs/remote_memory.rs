//! The dataplane's access to the memory of an attached program that has a remote peer.

use crate::environment::{Mode, TestEnvironment};

/// Runs a case of `programs/remote_memory.c` in an attached program and in its embedded peer.
fn run_with_remote_peer(case: &str, settings: &str) {
    let env = TestEnvironment::with_config(Mode::Attached, settings);
    env.compile("remote_memory");
    (env.start_shell("mkfifo to_attached to_embedded")).expect_success();
    let (pid, program) = (env.get_dataplane_id(), format!("./remote_memory {case}"));
    let mut attached = env.start(&format!("env DATAPLANE_PID={pid} {program}"));
    let peer = env.start_shell(&format!("exec $RNIC exec --config client.toml {program}"));
    assert!(attached.wait().success());
    eprint!("{}", attached.read_stderr());
    peer.expect_success();
}

#[test]
fn memory_system_calls_are_coalesced() {
    let settings = "[dataplane]\nidle = 'spin'";
    run_with_remote_peer("memory_system_calls_are_coalesced", settings);
}

#[test]
fn unaligned_transfers_are_intact() {
    for settings in ["mtu = 1500", "mtu = 65000"] {
        run_with_remote_peer("unaligned_transfers_are_intact", settings);
    }
}

#[test]
fn sends_behind_fence_carry_read_result() {
    run_with_remote_peer("sends_behind_fence_carry_read_result", "");
}

#[test]
fn small_send_from_protected_page_fails() {
    run_with_remote_peer("small_send_from_protected_page_fails", "");
}

#[test]
fn small_send_with_invalid_lkey_fails() {
    run_with_remote_peer("small_send_with_invalid_lkey_fails", "");
}
