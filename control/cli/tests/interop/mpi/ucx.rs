//! The tools of Debian's UCX and of conda-forge's newest. `mpi` verifies the data that UCX transfers.

use std::fs;

use crate::support::cluster::{Cluster, Layout, expect_no_warning, find_newest_ucx};
use crate::support::create_topology_or_skip;
use crate::support::process::wait_until;
use crate::support::topology::Host;

const ITERATION_COUNT: u64 = 20;

/// Each test of `ucx_perftest`, its message size, and the counter of the server that must show it.
/// UCX sends its atomics as messages, unless the device has Mellanox's extended atomics.
const TESTS: [(&str, u64, &str); 9] = [
    ("tag_lat", 64, "sends"),
    ("tag_bw", 1 << 18, "sends"),
    ("ucp_am_lat", 64, "sends"),
    ("ucp_am_bw", 4096, "sends"),
    ("ucp_put_lat", 64, "writes"),
    ("ucp_put_bw", 1 << 16, "writes"),
    ("ucp_get", 1 << 16, "reads"),
    ("ucp_fadd", 8, "sends"),
    ("ucp_cswap", 8, "sends"),
];

fn run_tools(prefix: &str, layout: Layout) {
    let topology = create_topology_or_skip!();
    let names = ["one", "two"];
    let (cluster, address, exec_flags) = match layout {
        Layout::OneHost => (Cluster::create_single_host(&topology), "127.0.0.1", ""),
        Layout::DpdkPorts => (
            Cluster::create_bridged(&topology, &names),
            "192.0.2.201",
            "",
        ),
        Layout::HostNetwork => (
            Cluster::create_without_ports(&topology, &names),
            "192.0.2.201",
            "--network host",
        ),
    };
    let (server_host, client_host) = (cluster.hosts[0], *cluster.hosts.last().unwrap());
    let devices = expect_no_warning(
        server_host.spawn(&format!("$RNIC exec {exec_flags} {prefix}/bin/ucx_info -d")),
    );
    for transport in ["rc_verbs", "ud_verbs"] {
        let entry = format!("Transport: {transport}\n#         Device: rnic0:1");
        assert!(devices.contains(&entry), "{devices}");
    }

    let batch = TESTS.map(|(test, size, _)| format!("{test} -t {test} -s {size}\n"));
    fs::write(topology.directory().join("batch"), batch.concat()).unwrap();
    let perftest = format!(
        "$RNIC exec {exec_flags} {prefix}/bin/ucx_perftest -b ../batch -n {ITERATION_COUNT} -w 1 -f"
    );
    let server = server_host.spawn(&perftest);
    wait_until("the side channel", || {
        (!server_host.run("ss -Htln").is_empty()).then_some(())
    });
    let output = expect_no_warning(client_host.spawn(&format!("{perftest} {address}")));
    expect_no_warning(server);

    let mut expected_bytes = 0;
    for (test, size, counter) in TESTS {
        assert!(output.contains(test), "{output}");
        let count = server_host.read_counter(&format!("/engine/received/{counter}"));
        assert!(count >= ITERATION_COUNT, "{test}: {count} {counter}");
        expected_bytes += size * ITERATION_COUNT;
    }
    let read_bytes = |host: &_| Host::read_counter(host, "/engine/received/payload_bytes");
    let bytes: u64 = cluster.hosts.iter().map(read_bytes).sum();
    assert!(
        bytes >= expected_bytes,
        "{bytes} bytes, expected {expected_bytes}"
    );
}

#[test]
fn system_ucx_on_one_host() {
    run_tools("/usr", Layout::OneHost);
}

#[test]
fn system_ucx_on_two_hosts() {
    run_tools("/usr", Layout::DpdkPorts);
}

#[test]
fn newest_ucx_on_one_host() {
    find_newest_ucx().inspect(|prefix| run_tools(prefix, Layout::OneHost));
}

#[test]
fn newest_ucx_on_two_hosts() {
    find_newest_ucx().inspect(|prefix| run_tools(prefix, Layout::DpdkPorts));
}

#[test]
fn newest_ucx_on_the_host_network() {
    find_newest_ucx().inspect(|prefix| run_tools(prefix, Layout::HostNetwork));
}
