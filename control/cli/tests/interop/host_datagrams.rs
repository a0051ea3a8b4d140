//! UD and management over the kernel's UDP.

use std::fs;

use serde_json::Value;

use crate::support::container::Container;
use crate::support::create_topology_or_skip;
use crate::support::process::Process;

const MULTICAST_QPN: &str = "0xffffff";

/// Waits for `ud-peer receive`, and returns it with its QP number.
fn wait_for_receiver(process: Process) -> (Process, String) {
    let process = process.wait_for_output("is ready");
    let qp_number = process.read_stdout().split(' ').next().unwrap().to_owned();
    (process, qp_number)
}

/// Asserts that `ud-peer receive` gets exactly the datagrams `expected`, in any order.
#[track_caller]
fn expect_datagrams(mut receiver: Process, expected: &[&str]) {
    for line in expected {
        receiver = receiver.wait_for_output(line);
    }
    let output = receiver.read_stdout();
    assert_eq!(output.lines().count(), 1 + expected.len(), "{output}");
}

#[test]
fn datagrams_from_other_hosts_reach_only_programs_with_the_flag() {
    let topology = create_topology_or_skip!();
    let [server, client] = Container::create_pair(&topology, &["ud-peer"]);
    let (hidden, hidden_qp) =
        wait_for_receiver(server.spawn("rnic exec ud-peer receive 233.252.0.1"));
    assert_eq!(server.list_bound_sockets(), [""; 0]);
    let [(first, first_qp), (second, second_qp)] = ["233.252.0.1", "ff3e::db8:0:1"].map(|group| {
        wait_for_receiver(server.spawn_on_host_network(&format!("ud-peer receive {group}")))
    });
    assert_eq!(
        server.list_bound_sockets(),
        ["udp 0.0.0.0:4791", "udp [::]:4791"]
    );

    for arguments in [
        format!("192.0.2.1 {hidden_qp} forbidden"),
        format!("192.0.2.1 {first_qp} unicast"),
        format!("2001:db8::1 {second_qp} unicast"),
        format!("233.252.0.1 {MULTICAST_QPN} multicast"),
        format!("ff3e::db8:0:1 {MULTICAST_QPN} multicast"),
    ] {
        (client.spawn_on_host_network(&format!("ud-peer send {arguments}"))).expect_success();
    }
    (client.spawn(&format!(
        "rnic exec ud-peer send 192.0.2.1 {first_qp} forbidden"
    )))
    .expect_failure("rnic exec --network host");
    expect_datagrams(
        second,
        &["unicast from 2001:db8::2", "multicast from 2001:db8::2"],
    );

    server.run(&format!(
        "rnic exec ud-peer send 192.0.2.1 {first_qp} local"
    ));
    let from_client = [
        "unicast from ::ffff:192.0.2.2",
        "multicast from ::ffff:192.0.2.2",
    ];
    expect_datagrams(
        first,
        &[
            from_client[0],
            from_client[1],
            "local from ::ffff:127.0.0.1",
        ],
    );
    // Its datagram takes the same path as the forbidden ones, and follows them.
    (server.spawn_on_host_network(&format!("ud-peer send 233.252.0.1 {MULTICAST_QPN} group")))
        .expect_success();
    (server.spawn_on_host_network(&format!("ud-peer send 127.0.0.1 {hidden_qp} local")))
        .expect_success();
    server.wait_until_nothing_is_bound();
    expect_datagrams(
        hidden,
        &["group from ::ffff:192.0.2.1", "local from ::ffff:192.0.2.1"],
    );
}

#[test]
fn udp_port_space_resolves_only_programs_with_the_flag() {
    let topology = create_topology_or_skip!();
    let [server, client] = Container::create_pair(&topology, &[]);
    let [exposed, _hidden] =
        ["--network host udaddy -b 2001:db8::1", "udaddy -b 0.0.0.0"].map(|arguments| {
            (server.spawn(&format!(
                "env RNIC_LOG=rnic_verbs=debug rnic exec {arguments}"
            )))
            .wait_for_output("listening on")
        });
    let mut refused = client.spawn_on_host_network("udaddy -s 192.0.2.1");
    assert!(!refused.wait().success());
    assert!(refused.read_stdout().contains("RDMA_CM_EVENT_UNREACHABLE"));
    client
        .spawn_on_host_network("udaddy -s 2001:db8::1")
        .expect_success();
    exposed.expect_success();
}

#[test]
fn second_user_gets_the_udp_port_with_an_offset() {
    let topology = create_topology_or_skip!();
    let [server, client] = Container::create_pair(&topology, &["ud-peer"]);
    let _first = wait_for_receiver(server.spawn_on_host_network("ud-peer receive"));
    let second_user = Container {
        uid: 1000,
        ..server
    };
    let mut failed = second_user.spawn_on_host_network("ud-peer receive");
    failed.wait();
    assert!(failed.read_stderr().contains("cannot bind UDP port 4791"));
    failed.expect_failure("--port-offset");
    (server.spawn_on_host_network("--port-offset 100 ud-peer receive"))
        .expect_failure("RNIC_RUNTIME_DIR");

    let (second, qp) =
        wait_for_receiver(second_user.spawn_on_host_network("--port-offset 100 ud-peer receive"));
    assert!(
        server
            .list_bound_sockets()
            .contains(&"udp 0.0.0.0:4891".into())
    );
    client
        .spawn_on_host_network(&format!(
            "--port-offset 100 ud-peer send 192.0.2.1 {qp} text"
        ))
        .expect_success();
    expect_datagrams(second, &["text from ::ffff:192.0.2.2"]);
}

#[test]
fn socket_port_exchanges_datagrams_and_queries_with_a_dpdk_port() {
    let topology = create_topology_or_skip!();
    let [server, client] = Container::create_pair(&topology, &["ud-peer"]);
    let management = "[management]\nallow = ['192.0.2.0/24', '2001:db8::/32']";
    let socket_config = format!(
        "[port]\nkind = 'socket'\naddress = ['192.0.2.1/25', '2001:db8::1/64']\n{management}"
    );
    fs::write(server.host.directory().join("rnic.toml"), socket_config).unwrap();
    let dpdk_settings = format!("address = ['192.0.2.9/25', '2001:db8::9/64']\n{management}");
    client
        .host
        .write_config("af_packet", "server", &dpdk_settings);
    let expect_first_address = |output: String, expected: &str| {
        assert_eq!(
            serde_json::from_str::<Value>(&output).unwrap()["addresses"][0],
            expected
        );
    };

    let dpdk_rnic = client.host.start_rnic();
    for address in ["192.0.2.9", "2001:db8::9"] {
        expect_first_address(
            server.run(&format!("rnic query rnic.toml --json --to {address} node")),
            "192.0.2.9/25",
        );
    }
    let (receiver, qp) = wait_for_receiver(client.host.spawn("exec $RNIC exec ../ud-peer receive"));
    server.run(&format!(
        "rnic exec --config rnic.toml ud-peer send 192.0.2.9 {qp} embedded"
    ));
    expect_datagrams(receiver, &["embedded from ::ffff:192.0.2.1"]);

    let _socket_rnic = server.spawn("rnic run rnic.toml").wait_for_output("ready");
    assert_eq!(
        server.list_bound_sockets(),
        ["udp 192.0.2.1:4791", "udp [2001:db8::1]:4791"]
    );
    let (receiver, qp) = wait_for_receiver(server.spawn("rnic exec ud-peer receive 233.252.0.1"));
    client.host.run(&format!(
        "$RNIC exec ../ud-peer send 2001:db8::1 {qp} unicast
         $RNIC exec ../ud-peer send 233.252.0.1 {MULTICAST_QPN} multicast"
    ));
    expect_datagrams(
        receiver,
        &[
            "unicast from 2001:db8::9",
            "multicast from ::ffff:192.0.2.9",
        ],
    );
    client
        .host
        .spawn("$RNIC exec --network host ../ud-peer receive")
        .expect_failure("port of kind af_packet");
    drop(dpdk_rnic);
    expect_first_address(
        client
            .host
            .run("$RNIC query rnic.toml --json --to 192.0.2.1 node"),
        "192.0.2.1/25",
    );
}
