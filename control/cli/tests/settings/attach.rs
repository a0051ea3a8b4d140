//! `[attach]`.

use crate::environment::{TestEnvironment, VERIFY_FLAGS, expect_verified};
use crate::observe::*;
use crate::process::Process;

setting_tests! {
    #[covers("attach.socket", "stat --socket", "capture --socket")]
    fn programs_attach_only_at_the_configured_socket() {
        let env = TestEnvironment::with_settings("", "[attach]\nsocket = 'other.sock'");
        let _server = env.start_server();
        for command in ["stat", "capture --write a.pcap --duration 1ms"] {
            env.spawn_rnic(&format!("{command} --socket other.sock")).expect_success();
            assert_eq!(env.spawn_rnic(command).wait().code(), Some(1));
        }
        let mut load = env.create_command("./rnic");
        load.env("RNIC_SOCKET", env.path("other.sock"));
        load.args(format!("load --to 127.0.0.1:7471 {VERIFY_FLAGS} --count 1").split(' '));
        expect_verified(Process::spawn("load", &mut load));
    }

    #[covers("attach.max_applications")]
    fn max_applications_refuses_the_next_program() {
        let env = TestEnvironment::with_settings("", "[attach]\nmax_applications = 1");
        let _server = env.start_server();
        let _first = hold_attached_load(&env, 1, "");
        start_attached_load(&env, "--count 1").expect_failure("attach.max_applications");
    }

    #[covers(
        "attach.max_queue_pairs",
        "attach.max_regions",
        "attach.max_registered",
        "attach.max_queue_memory"
    )]
    fn load_succeeds_only_within_quota() {
        // The generator registers a source and a sink of --size each.
        for (key, [too_small, sufficient], flags, expected) in [
            ("max_queue_pairs", ["2", "3"], "--connections 3", "2 queue pairs"),
            ("max_regions", ["1", "2"], "", "1 memory regions"),
            ("max_registered", ["'1MiB'", "'2MiB'"], "--size 1MiB", "1048576"),
            ("max_queue_memory", ["'4MiB'", "'64MiB'"], "--depth 4096 --connections 8", "queue memory is exhausted"),
        ] {
            for value in [too_small, sufficient] {
                let env = TestEnvironment::with_settings("", &format!("[attach]\n{key} = {value}"));
                let _server = env.start_server();
                let load = start_attached_load(&env, &format!("--op write --count 1 {flags}"));
                match value == sufficient {
                    true => drop(load.expect_success()),
                    false => load.expect_failure(expected),
                }
            }
        }
    }
}
