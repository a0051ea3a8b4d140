//! Unmodified programs on UC and XRC QPs, on one RNIC and between two in different namespaces.

use rnic_test_support::{CONDA_PREFIX, has_conda_rdma_core};

use crate::support::create_topology_or_skip;
use crate::support::process::{Process, wait_until};
use crate::support::topology::Host;

const ITERATION_COUNT: u64 = 20;

/// Each pingpong, with the text that its client prints after the last iteration.
const PINGPONGS: [(&str, &str); 2] = [
    ("ibv_uc_pingpong -e -c", "iters in"),
    ("ibv_xsrq_pingpong -e", "success"),
];

const PERFTEST_PROGRAMS: [&str; 7] = [
    "ib_send_lat -c UC",
    "ib_send_bw -c UC",
    "ib_write_bw -c UC -b",
    "ib_send_bw -c XRC -b",
    "ib_write_lat -c XRC",
    "ib_read_bw -c XRC -q 2",
    "ib_atomic_lat -c XRC",
];

/// Starts a program on the RNIC of `host`, and waits until it listens on a kernel TCP port.
fn start_server(host: Host, program: &str) -> Process {
    let server = host.spawn(&format!("exec $RNIC exec -- {program}"));
    wait_until("the side channel", || {
        (!host.run("ss -Htln").is_empty()).then_some(())
    });
    server
}

fn count_received_messages(host: Host) -> u64 {
    let read_count = |kind| host.read_counter(&format!("/engine/received/{kind}"));
    ["sends", "writes", "reads", "atomics"]
        .map(read_count)
        .iter()
        .sum()
}

/// Runs every program as a server and a client. The server's kernel has `server_address`.
fn run_programs(server_host: Host, client_host: Host, server_address: &str) {
    let newest = has_conda_rdma_core().then(|| format!("{CONDA_PREFIX}/bin/"));
    let pingpongs = ([String::new()].into_iter().chain(newest)).flat_map(|bin: String| {
        PINGPONGS.map(|(program, text)| (format!("{bin}{program} -g 0"), text))
    });
    let perftest = PERFTEST_PROGRAMS.map(|program| (format!("{program} -F -x 0"), "#iterations"));
    let mut message_count = 0;
    for (program, expected) in pingpongs.chain(perftest) {
        let program = format!("{program} -n {ITERATION_COUNT}");
        let server = start_server(server_host, &program);
        let output = client_host.run(&format!("$RNIC exec -- {program} {server_address} 2>&1"));
        let output = output + &server.expect_success();
        assert!(output.contains(expected), "{program}: {output}");
        assert!(
            !output.contains("invalid data") && !output.contains("rnic:"),
            "{program}: {output}"
        );
        let previous_count =
            std::mem::replace(&mut message_count, count_received_messages(server_host));
        assert!(
            message_count >= previous_count + ITERATION_COUNT,
            "{program}"
        );
    }
}

#[test]
fn programs_run_on_one_rnic() {
    let topology = create_topology_or_skip!();
    let host = topology.add_host("host");
    let _rnic = host.spawn("exec $RNIC run").wait_for_output("ready");
    run_programs(host, host, "127.0.0.1");

    // qperf addresses UC QPs by LID, so it cannot reach another RNIC.
    let server = start_server(host, "qperf");
    for (test, metric) in [
        ("uc_lat", "latency  ="),
        ("uc_bw", "recv_bw  ="),
        ("uc_bi_bw", "recv_bw  ="),
        ("uc_rdma_write_lat", "latency  ="),
        ("uc_rdma_write_poll_lat", "latency  ="),
        ("uc_rdma_write_bw", "recv_bw  ="),
    ] {
        let output = host.run(&format!("$RNIC exec -- qperf 127.0.0.1 -t 1 {test} 2>&1"));
        assert!(
            output.contains(metric) && !output.contains("rnic:"),
            "{output}"
        );
    }
    assert_eq!(server.read_stderr(), "");
}

#[test]
fn programs_run_across_namespaces() {
    let topology = create_topology_or_skip!();
    let hosts @ [server, client] = ["server", "client"].map(|name| topology.add_host(name));
    server.connect_veth(&client, 1500);
    let _rnics = [(1, server, client), (2, client, server)].map(|(number, host, peer)| {
        host.run(&format!(
            "ip address add 192.0.2.10{number}/24 dev {}",
            peer.name
        ));
        host.write_config(
            "af_packet",
            peer.name,
            &format!("address = '192.0.2.{number}/24'"),
        );
        host.start_rnic()
    });
    run_programs(server, client, "192.0.2.101");
    for host in hosts {
        assert!(host.read_counter("/link/received_bytes") > ITERATION_COUNT * 65536);
    }
}
