//! Invalid input gets an error that names its cause, and starts nothing.

use crate::environment::{TARGET_ADDRESS, TestEnvironment};

#[test]
fn config_errors_name_the_file_and_the_key() {
    let env = TestEnvironment::new();
    let cases = [
        ("colour = 'red'", "colour"),
        ("mtu = 70000", "port.mtu"),
        ("[dataplane]\ncores = [1023]", "dataplane.cores"),
        ("[faults]\ndrop = 2", "faults.drop"),
        ("[attach]\ngroup = 'no-such-group'", "attach.group"),
        ("[metrics]\nlisten = '192.0.2.77:9471'", "metrics.listen"),
        ("[mpa]\nearly_placement = true", "mpa.early_placement"),
    ];
    for (settings, key) in cases {
        env.write_config("server", 1, settings);
        for command in ["check", "run"] {
            let mut process = env.spawn_rnic(&format!("{command} server.toml"));
            process.wait();
            assert!(process.read_stderr().contains("server.toml"));
            process.expect_failure(key);
        }
    }
    env.spawn_rnic("check missing.toml")
        .expect_failure("missing.toml");
    assert!(!env.path("link.sock").exists());
}

#[test]
fn check_accepts_bom_and_crlf_and_creates_no_socket() {
    let env = TestEnvironment::new();
    let text = env.read_file("server.toml").replace('\n', "\r\n");
    env.write_file("server.toml", &format!("\u{feff}{text}"));
    assert!(
        env.spawn_rnic("check server.toml")
            .expect_success()
            .contains("ok")
    );
    assert!(!env.path("link.sock").exists());
}

#[test]
fn load_rejects_invalid_flags() {
    let env = TestEnvironment::new();
    let cases = [
        ("--depth 0", "--depth"),
        ("--size 2GiB", "the maximum size is 1GiB"),
        ("--duration soon", "--duration"),
        ("--rate 0", "--rate"),
        ("--op write --echo", "--echo does not apply"),
        ("--op read --read-percent 10", "only to --op mix"),
        ("--op shout", "fetch-add"),
        ("--verify --size 1GiB --depth 2", "lower --size"),
        ("--plot nowhere/a.svg", "nowhere/a.svg"),
        ("--core 1023", "cannot set CPU affinity to core 1023"),
    ];
    for (flags, expected) in cases {
        env.start_load(flags).expect_failure(expected);
    }
}

#[test]
fn load_reports_the_cause_of_a_connect_failure() {
    let env = TestEnvironment::new();
    env.start_load("--timeout 100ms")
        .expect_failure("is the peer running?");
    let _server = env.start_server();
    env.spawn_rnic("load client.toml --to 192.0.2.1:7472")
        .expect_failure("refused");
    env.write_config("client", 2, "");
    env.write_file(
        "client.toml",
        &env.read_file("client.toml").replace("/24", "/31"),
    );
    env.start_load("")
        .expect_failure(&format!("cannot reach {TARGET_ADDRESS}"));
}

#[test]
fn dpdk_log_is_off_by_default() {
    let env = TestEnvironment::new();
    let server = env.start_server();
    let mut load = env.start_load("--count 10");
    assert!(load.wait().success());
    for text in [
        server.read_stdout(),
        server.read_stderr(),
        load.read_stdout(),
        load.read_stderr(),
    ] {
        assert!(!text.contains("EAL"), "{text}");
    }
}
