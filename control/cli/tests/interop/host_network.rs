//! `rnic exec --network host` and the socket port, between hosts that resemble containers.

use std::fs;

use serde_json::Value;

use crate::support::container::Container;
use crate::support::create_topology_or_skip;
use crate::support::process::{Process, wait_until};

const FLAG_ADVICE: &str = "rnic exec --network host";
const LOAD_FLAGS: &str = "--json --verify --warmup 0s --timeout 60s --size 100001 --count 3";

/// Returns the values of `key` in the example's compose file.
fn list_compose_values(key: &str) -> Vec<&'static str> {
    let lines = include_str!("../../../../examples/compose/compose.yaml").lines();
    lines
        .filter_map(|line| line.trim().strip_prefix(key)?.strip_prefix(": "))
        .collect()
}

fn get_statistics(container: Container) -> Value {
    serde_json::from_str(&container.run("rnic stat --json")).unwrap()
}

#[track_caller]
fn expect_verified_load(output: String) {
    let report: Value = serde_json::from_str(&output).unwrap();
    assert!(report["verified"] == true && report["ops"] == 3, "{report}");
}

/// Waits for a failure whose standard error has each of `parts`. Programs differ in their exit status.
#[track_caller]
fn expect_error(mut process: Process, parts: &[&str]) {
    assert!(!process.wait().success());
    let errors = process.read_stderr();
    assert!(parts.iter().all(|part| errors.contains(part)), "{errors}");
}

#[test]
fn compose_example_runs_without_privilege() {
    let topology = create_topology_or_skip!();
    let [server, client] = Container::create_pair(&topology, &[]);
    let (commands, health_checks) = (list_compose_values("command"), list_compose_values("test"));
    let server_process = server.spawn(commands[0]);
    wait_until("the health check", || {
        server
            .spawn(health_checks[0])
            .wait()
            .success()
            .then_some(())
    });
    assert!(client.run(commands[1]).contains("rdma-ping-9:"));
    server_process.expect_success();
    assert!(
        include_str!("../../../../examples/github-actions.yml")
            .contains("examples/compose/compose.yaml")
    );
}

#[test]
fn listener_binds_only_its_address_and_transfers_verified_data() {
    let topology = create_topology_or_skip!();
    let [server, client] = Container::create_pair(&topology, &["verbs-peer"]);
    for (address, expected) in [
        ("192.0.2.1", "tcp 192.0.2.1:7471"),
        ("2001:db8::1", "tcp [2001:db8::1]:7471"),
    ] {
        let process = server.spawn_on_host_network(&format!("verbs-peer serve {address} 2"));
        let process = process.wait_for_output("listening");
        assert_eq!(server.list_bound_sockets(), [expected]);
        // A program on the same host needs no flag.
        server.run(&format!("rnic exec verbs-peer transfer {address}"));
        client
            .spawn_on_host_network(&format!("verbs-peer transfer {address}"))
            .expect_success();
        process.expect_success();
        server.wait_until_nothing_is_bound();
    }
}

#[test]
fn program_without_the_flag_is_reachable_only_from_its_host() {
    let topology = create_topology_or_skip!();
    let [server, client] = Container::create_pair(&topology, &["verbs-peer"]);
    let hidden = server
        .spawn("rnic exec verbs-peer serve 0.0.0.0 1")
        .wait_for_output("listening");
    let _exposed = server.spawn_on_host_network("rping -s -a 192.0.2.1");
    server.wait_for_tcp_listener(7174);
    assert_eq!(server.list_bound_sockets(), ["tcp 192.0.2.1:7174"]);

    expect_error(
        client.spawn_on_host_network("verbs-peer transfer 192.0.2.1"),
        &["refused"],
    );
    expect_error(
        client.spawn("rnic exec rping -c -a server -C 1"),
        &[FLAG_ADVICE],
    );
    expect_error(
        server.spawn("rnic exec rping -s -a 192.0.2.1 -p 7175"),
        &[FLAG_ADVICE],
    );
    server
        .spawn_on_host_network("verbs-peer transfer 192.0.2.1")
        .expect_success();
    hidden.expect_success();
}

#[test]
fn out_of_band_qps_connect_by_gid_and_by_lid() {
    let topology = create_topology_or_skip!();
    let [server, client] = Container::create_pair(&topology, &[]);
    // Several programs on each host at once. The last ones share a host, and only one has the flag.
    let flagged = "--network host";
    let cases = [
        ("-g 0", client, flagged),
        ("-g 1", client, flagged),
        ("", client, flagged),
        ("-g 0", server, ""),
        ("", server, ""),
    ];
    let pairs = Vec::from_iter(
        (18515..)
            .zip(cases)
            .map(|(port, (path, client, client_flag))| {
                let program = format!("ibv_rc_pingpong -e -c -n 5 -p {port} {path}");
                let server_process = server.spawn_on_host_network(&program);
                server.wait_for_tcp_listener(port);
                (
                    server_process,
                    client,
                    format!("rnic exec {client_flag} {program} server"),
                )
            }),
    );
    let processes = pairs
        .into_iter()
        .flat_map(|(server, client, command)| [server, client.spawn(&command)]);
    for process in Vec::from_iter(processes) {
        assert!(process.expect_success().contains("5 iters in"));
    }

    // Without the flag, both ends have the GID 127.0.0.1.
    for (port, path) in [(18600, "-g 0"), (18601, "")] {
        let program = format!("rnic exec ibv_rc_pingpong -e -p {port} {path}");
        let server_process = server.spawn(&program);
        server.wait_for_tcp_listener(port);
        let _client_process = client.spawn(&format!("{program} server"));
        expect_error(server_process, &[FLAG_ADVICE]);
    }
}

#[test]
fn socket_port_follows_the_interfaces_and_the_default_route() {
    let topology = create_topology_or_skip!();
    let [server, client] = Container::create_pair(&topology, &["verbs-peer"]);
    fs::write(
        server.host.directory().join("rnic.toml"),
        "[port]\nkind = 'socket'",
    )
    .unwrap();
    let _rnic = server.spawn("rnic run rnic.toml").wait_for_output("ready");
    assert_eq!(get_statistics(server)["port"]["kind"], "socket");
    assert_eq!(server.list_bound_sockets(), [""; 0]);
    let expect_port = |expected_gids: &[&str], expected_mtu: &str| {
        let output = server.run("rnic exec ibv_devinfo -v");
        let get_value = |line: &str| line.split(['\t', ',']).rev().nth(1).unwrap().to_owned();
        let gids = Vec::from_iter(
            output
                .lines()
                .filter(|line| line.contains("GID["))
                .map(get_value),
        );
        assert_eq!(gids, expected_gids, "{output}");
        assert!(
            output.contains(&format!("active_mtu:\t\t{expected_mtu}")),
            "{output}"
        );
    };
    expect_port(&["::ffff:192.0.2.1", "2001:db8::1"], "1024");

    server.host.run(
        "ip link add name uplink up mtu 9000 type veth peer name uplink mtu 9000 netns client
         ip address add 192.0.2.129/25 dev uplink; ip route add default dev uplink
         ip address delete 192.0.2.1/25 dev client",
    );
    client
        .host
        .run("ip link set dev uplink up; ip address add 192.0.2.130/25 dev uplink");
    expect_port(&["::ffff:192.0.2.129", "2001:db8::1"], "4096");
    expect_error(
        server.spawn("rnic exec rping -s -a 192.0.2.1"),
        &["not an address of this RNIC"],
    );
    let process = server
        .spawn("rnic exec verbs-peer serve 192.0.2.129 1")
        .wait_for_output("listening");
    client
        .spawn_on_host_network("verbs-peer transfer 192.0.2.129")
        .expect_success();
    process.expect_success();

    server
        .host
        .run("ip address add 192.0.2.1/25 dev client; ip route replace default dev client");
    expect_port(
        &["::ffff:192.0.2.1", "2001:db8::1", "::ffff:192.0.2.129"],
        "1024",
    );
}

#[test]
fn socket_port_interoperates_with_a_dpdk_port() {
    let topology = create_topology_or_skip!();
    let [server, client] = Container::create_pair(&topology, &[]);
    let write_socket_config = |settings: &str| {
        let text = format!("[port]\nkind = 'socket'\n{settings}");
        fs::write(server.host.directory().join("rnic.toml"), text).unwrap();
    };
    client.host.write_config(
        "af_packet",
        "server",
        "address = ['192.0.2.9/25', '2001:db8::9/64']\n[target]",
    );
    let dpdk_rnic = client.host.start_rnic();
    write_socket_config("");
    for (address, op) in [("192.0.2.9", "write"), ("[2001:db8::9]", "read")] {
        expect_verified_load(server.run(&format!(
            "rnic load rnic.toml --to {address}:7471 --op {op} {LOAD_FLAGS}"
        )));
    }
    let server_process = client
        .host
        .spawn("exec $RNIC exec ibv_rc_pingpong -e -c -n 5 -g 0");
    client.wait_for_tcp_listener(18515);
    server
        .spawn_on_host_network("ibv_rc_pingpong -e -c -n 5 -g 0 client")
        .expect_success();
    server_process.expect_success();
    drop(dpdk_rnic);

    write_socket_config("address = '192.0.2.77/25'");
    server
        .spawn("rnic check rnic.toml")
        .expect_failure("port.address");
    write_socket_config("address = '192.0.2.1/25'\nport_offset = 100\n[target]\nports = 1");
    let _socket_rnic = server.spawn("rnic run rnic.toml").wait_for_output("ready");
    assert_eq!(server.list_bound_sockets(), ["tcp 192.0.2.1:7571"]);
    for op in ["send", "write", "read"] {
        expect_verified_load(client.host.run(&format!(
            "$RNIC load rnic.toml --to 192.0.2.1:7571 --op {op} {LOAD_FLAGS}"
        )));
    }
}

#[test]
fn port_offset_resolves_a_conflict_with_the_programs_tcp_port() {
    let topology = create_topology_or_skip!();
    let [server, _] = Container::create_pair(&topology, &["shared-port"]);
    for order in ["tcp rdma", "rdma tcp"] {
        let process = server.spawn_on_host_network(&format!("shared-port {order}"));
        expect_error(process, &["TCP port 6379", "--port-offset"]);
        server.wait_until_nothing_is_bound();
        server.run(&format!("rnic exec shared-port {order}"));
    }
    let second_user = Container {
        uid: 1000,
        ..server
    };
    second_user
        .spawn_on_host_network("--port-offset 100 shared-port tcp rdma")
        .expect_success();
}

#[test]
fn port_offset_resolves_a_conflict_with_another_user() {
    let topology = create_topology_or_skip!();
    let [server, client] = Container::create_pair(&topology, &[]);
    let _first_server = server.spawn_on_host_network("rping -s");
    server.wait_for_tcp_listener(7174);
    let second_user = Container {
        uid: 1000,
        ..server
    };
    expect_error(
        second_user.spawn_on_host_network("rping -s"),
        &["TCP port 7174", "--port-offset"],
    );
    for (program, port, server_flags, client_flags) in [
        ("rping -C 1 -V", 7274, "-s", "-c -a server"),
        ("ibv_rc_pingpong -e -n 5 -g 0", 18515, "", "server"),
    ] {
        let command = format!("--port-offset 100 {program}");
        let second_server = second_user.spawn_on_host_network(&format!("{command} {server_flags}"));
        server.wait_for_tcp_listener(port);
        client
            .spawn_on_host_network(&format!("{command} {client_flags}"))
            .expect_success();
        second_server.expect_success();
    }
}

#[test]
fn debugging_flags_cover_connections_on_kernel_sockets() {
    let topology = create_topology_or_skip!();
    let [server, client] = Container::create_pair(&topology, &[]);
    let process = server.spawn_on_host_network("--check --require-rdma rping -s -a 192.0.2.1 -C 2");
    server.wait_for_tcp_listener(7174);
    let flags = "--check --stat --capture - --fault-delay 1ms";
    let mut ping = client.spawn_on_host_network(&format!("{flags} rping -c -a 192.0.2.1 -C 2"));
    assert!(ping.wait().success());
    process.expect_success();
    let (capture, summary) = (ping.read_stdout(), ping.read_stderr());
    assert!(capture.contains("MPA ID Req Frame") && capture.contains("rdma-ping-1:"));
    assert!(summary.contains("4 send, 2 write, 2 read"), "{summary}");

    let _process = server.spawn_on_host_network("rping -s -a 192.0.2.1 -p 7175");
    server.wait_for_tcp_listener(7175);
    let program = "--stat --fault-error-after 2 rping -c -a 192.0.2.1 -p 7175";
    (client.spawn_on_host_network(program)).wait_for_output("the error was injected");
}
