//! Inspecting a running RNIC: `rnic stat`, `rnic capture`, `rnic query` and the metrics.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;
use serde_json::Value;

use crate::attach::{LOOPBACK_LOAD, get_array_len, get_statistics, start_long_attached_load};
use crate::environment::{TestEnvironment, VERIFY_FLAGS, expect_verified};
use crate::process::{Process, wait_until};

#[test]
fn stat_shows_applications_connections_rates_and_failures() {
    let env = TestEnvironment::with_settings("", "[rdma]\nmax_ird = 1");
    let _server = env.start_server();
    let load = start_long_attached_load(&env);
    let (text, pid) = (
        env.spawn_rnic("stat").expect_success(),
        load.id().to_string(),
    );
    for expected in ["memif", "[::]:7471", "established", &pid] {
        assert!(text.contains(expected), "no {expected} in {text}");
    }
    let rates = get_statistics(&env, "--watch 200ms --count 1");
    assert!(rates["bytes_in_per_second"].as_f64() > Some(0.0), "{rates}");
    drop(load);

    env.spawn_rnic("load --to 127.0.0.1:9")
        .expect_failure("refused");
    assert!(
        env.spawn_rnic("stat")
            .expect_success()
            .contains("connection refused, from 127.0.0.1:9")
    );
    assert!(get_statistics(&env, "")["shards"][0]["endings"]["refused"].as_u64() > Some(0));
}

#[test]
fn embedded_rnic_can_be_inspected() {
    let env = TestEnvironment::new();
    let _server = env.start_server();
    let load = env.start_write_load("--idle-connections 1");
    assert_eq!(
        get_statistics(&env, &format!("--pid {}", load.id()))["connections"][0]["remote"],
        "192.0.2.1:7471"
    );
    env.spawn_rnic("stat --pid 1")
        .expect_failure("process 1 has no RNIC");
}

#[test]
fn capture_includes_port_and_loopback_frames() {
    let env = TestEnvironment::new();
    let _server = env.start_server();
    let capture = env
        .spawn_rnic("capture -w both.pcap")
        .wait_for_output("capturing");
    let second = env.spawn_rnic("capture -w second.pcap --count 3");
    let second = second.wait_for_output("capturing");
    env.run_verified_load("--count 3");
    second.wait_for_output("3 frames written").expect_success();
    expect_verified(env.spawn_rnic(&format!("{LOOPBACK_LOAD} {VERIFY_FLAGS} --count 2")));
    capture.send_signal(Signal::INT);
    capture.expect_success();
    let mode = env.path("both.pcap").metadata().unwrap().mode();
    assert_eq!(mode & 0o777, 0o600);

    let mut tshark = env.create_command("tshark");
    tshark.args(
        "-r both.pcap -o tcp.try_heuristic_first:TRUE -Y iwarp_rdma.opcode==3 -T fields -e ip.dst"
            .split(' '),
    );
    let sends = Process::spawn("tshark", &mut tshark).expect_success();
    assert_eq!(
        ["192.0.2.1", "192.0.2.2", "127.0.0.1"].map(|to| sends.matches(to).count()),
        [3, 3, 4]
    );
}

#[test]
fn metrics_pass_promtool() {
    let address = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let env = TestEnvironment::with_settings("", &format!("[metrics]\nlisten = '{address}'"));
    let _server = env.start_server();
    env.run_verified_load("--count 7");
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    let (_, body) = response.split_once("\r\n\r\n").unwrap();
    assert!(
        body.contains("rnic_messages_total{direction=\"in\",kind=\"send\",shard=\"0\"} 7\n"),
        "{body}"
    );
    env.write_file("metrics", body);
    let mut check = std::process::Command::new("sh");
    Process::spawn(
        "promtool",
        check
            .args(["-c", "promtool check metrics <metrics"])
            .current_dir(env.path("")),
    )
    .expect_success();
}

#[test]
fn query_reads_node_counters_and_selected_connections() {
    let env = TestEnvironment::with_settings(
        "",
        "[management]\nallow = ['192.0.2.0/24', '2001:db8::/64']",
    );
    let _server = env.start_server();
    let _idle = env.spawn_rnic(&format!(
        "{LOOPBACK_LOAD} --idle-connections 299 --rate 1 --duration 10m"
    ));
    wait_until("the connections", || {
        (get_array_len(&get_statistics(&env, "")["connections"]) == 600).then_some(())
    });
    let run_query = |arguments: &str| {
        env.spawn_rnic(&format!("query client.toml --to {arguments}"))
            .expect_success()
    };
    let query_json = |arguments: &str| {
        serde_json::from_str::<Value>(&run_query(&format!("{arguments} --json"))).unwrap()
    };

    assert!(run_query("192.0.2.1 node").contains("2001:db8::1/64"));
    assert_eq!(
        query_json("2001:db8::1 counters")["shards"][0]["connections"],
        600
    );
    let list_ids = |list: Value| {
        list.as_array()
            .unwrap()
            .iter()
            .map(|it| it["conn"].to_string())
            .collect::<Vec<_>>()
    };
    let all = list_ids(query_json("192.0.2.1 connections"));
    assert_eq!(all.len(), 600);
    assert_eq!(
        list_ids(query_json(&format!(
            "192.0.2.1 connections --only {}",
            all[100..400].join(",")
        ))),
        all[100..400]
    );
}

#[test]
fn query_from_disallowed_host_times_out() {
    for management in ["", "[management]\nallow = '192.0.2.77/32'"] {
        let env = TestEnvironment::with_settings("", management);
        let _server = env.start_server();
        env.spawn_rnic("query client.toml --to 192.0.2.1 node")
            .expect_failure("timed out");
        assert_eq!(
            get_statistics(&env, "")["shards"][0]["drops"]["management_not_allowed"].is_u64(),
            !management.is_empty()
        );
    }
}

#[test]
fn connections_are_distributed_over_two_shards() {
    let cores: Vec<_> = core_affinity::get_core_ids()
        .unwrap()
        .iter()
        .take(2)
        .map(|core| core.id)
        .collect();
    let env = TestEnvironment::with_settings(
        &format!("[dataplane]\ncores = {cores:?}\nidle = 'sleep'"),
        "shared_receives = 64",
    );
    let _server = env.start_server();
    for op in ["send", "mix", "fetch-add"] {
        env.run_verified_load(&format!(
            "--op {op} --size 5000 --connections 24 --depth 2 --count 2000"
        ));
    }
    let shards = get_statistics(&env, "")["shards"].take();
    assert!(
        shards
            .as_array()
            .unwrap()
            .iter()
            .all(|it| it["engine"]["received"]["atomics"] != 0),
        "{shards}"
    );
}
