//! `rnic load` against the built-in target.

use serde_json::Value;

use crate::environment::{TestEnvironment, VERIFY_FLAGS, expect_verified};

const VARIABLE_SIZE_OPS: [&str; 5] = ["send", "write", "read", "mix", "write-imm"];
const FIXED_SIZE_OPS: [&str; 3] = ["fetch-add", "cmp-swap", "immediate"];

fn parse_reports(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Verifies every operation, with sizes below and above the inline limit and the MTU.
#[track_caller]
fn verify_all_operations(env: &TestEnvironment) {
    let _server = env.start_server();
    let common_flags = "--depth 8 --connections 2 --count 50";
    for op in VARIABLE_SIZE_OPS {
        let sizes = "--size 0,1,64,65,1459,4097,64KiB --offset 3";
        let load = env.start_load(&format!("{VERIFY_FLAGS} {common_flags} --op {op} {sizes}"));
        let reports = parse_reports(&load.expect_success());
        assert_eq!(reports.len(), 7);
        for report in reports {
            assert!(
                report["verified"] == true && report["ops"] == 50,
                "{report}"
            );
        }
    }
    for op in FIXED_SIZE_OPS {
        assert_eq!(
            env.run_verified_load(&format!("{common_flags} --op {op}"))["ops"],
            50
        );
    }
}

#[test]
fn all_operations_verify() {
    verify_all_operations(&TestEnvironment::new());
}

#[test]
fn all_operations_verify_with_markers() {
    verify_all_operations(&TestEnvironment::with_settings("[mpa]\nmarkers = true", ""));
}

#[test]
fn all_operations_verify_with_jumbo_frames_and_no_crc() {
    verify_all_operations(&TestEnvironment::with_settings(
        "mtu = 65000\n[mpa]\ncrc = false",
        "",
    ));
}

#[test]
fn all_operations_verify_with_srq() {
    verify_all_operations(&TestEnvironment::with_settings("", "shared_receives = 16"));
}

#[test]
fn all_operations_verify_with_frame_loss() {
    verify_all_operations(&TestEnvironment::with_settings("[faults]\ndrop = 0.01", ""));
}

#[test]
fn unverified_operations_are_counted_once() {
    let env = TestEnvironment::new();
    let _server = env.start_server();
    for op in VARIABLE_SIZE_OPS.into_iter().chain(FIXED_SIZE_OPS) {
        let load = env.start_load(&format!("--json --op {op} --depth 64 --count 1001"));
        assert_eq!(
            parse_reports(&load.expect_success())[0]["ops"],
            1001,
            "{op}"
        );
    }
}

#[test]
fn large_messages_ipv6_and_connection_cycles_verify() {
    let env = TestEnvironment::new();
    let _server = env.start_server();
    env.run_verified_load("--op send --size 16MiB --count 2");
    env.run_verified_load("--op connect --connections 4 --count 500");
    expect_verified(env.spawn_rnic(&format!(
        "load client.toml --to [2001:db8::1]:7471 {VERIFY_FLAGS} --count 10"
    )));
}

#[test]
fn json_fields_are_consistent() {
    let env = TestEnvironment::with_settings("", "ports = 3");
    let _server = env.start_server();
    let report = env.run_verified_load(
        "--op write --size 1000 --connections 3 --idle-connections 500 --duration 200ms",
    );
    assert!(
        report["connections"] == 503 && report["errors"] == 0,
        "{report}"
    );
    let get_number = |path: &str| report.pointer(path).unwrap().as_f64().unwrap();
    let rate = get_number("/ops") / get_number("/seconds");
    assert!((get_number("/ops_per_second") / rate - 1.0).abs() < 1e-9);
    assert!((get_number("/gbit_per_second") / (rate * 8e-6) - 1.0).abs() < 1e-9);
    let latency =
        ["p50", "p99", "p999", "max"].map(|key| get_number(&format!("/latency_ns/{key}")));
    assert!(latency[0] > 0.0 && latency.is_sorted(), "{report}");
}

#[test]
fn rate_paces_operations() {
    let env = TestEnvironment::new();
    let _server = env.start_server();
    let report = env.run_verified_load("--rate 100 --count 31 --depth 4");
    assert!(report["seconds"].as_f64().unwrap() >= 0.3, "{report}");
}

#[test]
fn sweep_writes_hdr_log_and_plot() {
    let env = TestEnvironment::new();
    let _server = env.start_server();
    let table = env
        .start_load("--size 64..256 --count 100 --hdr-log a.hlog --plot a.svg")
        .expect_success();
    assert_eq!(table.lines().count(), 4, "{table}");
    assert_eq!(env.read_file("a.hlog").matches("Tag=send-").count(), 3);
    assert!(env.read_file("a.svg").contains("send 128 B, depth 1"));
}

#[test]
fn target_rejects_requests_beyond_its_memory_limit() {
    let env = TestEnvironment::with_settings("", "memory = '8MiB'");
    let _server = env.start_server();
    env.start_load("--op write --size 64MiB")
        .expect_failure("target.memory");
    env.run_verified_load("--op write --size 4MiB --count 2");
}
