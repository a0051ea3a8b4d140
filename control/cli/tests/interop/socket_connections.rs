//! Connections on the kernel's TCP: the wire format, limits and timeouts, stopped and killed peers,
//! and inspection.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::capture::CaptureFile;
use crate::support::create_topology_or_skip;
use crate::support::peer::{Peer, SEND, TERMINATE, build_fpdu, build_untagged_segment};
use crate::support::process::{Process, TEST_TIMEOUT, wait_until};
use crate::support::topology::{Host, NamespaceTopology};

const TARGET: &str = "192.0.2.1:7471";
const SHORT_STALL_TIMEOUTS: &str = "[tcp]\nstall_timeout = '1s'\n[rdma]\nmessage_timeout = '1s'";

/// Returns a server at 192.0.2.1 and 2001:db8::1, and a client.
fn create_hosts(topology: &NamespaceTopology) -> [Host<'_>; 2] {
    let [server, client] = ["server", "client"].map(|name| topology.add_host(name));
    server.connect_veth(&client, 1500);
    for (number, host, peer) in [(1, server, "client"), (2, client, "server")] {
        host.run(&format!(
            "ip address add 192.0.2.{number}/24 dev {peer}
             ip address add 2001:db8::{number}/64 dev {peer} nodad"
        ));
    }
    [server, client]
}

fn start_rnic(host: Host, extra_toml: &str) -> Process {
    let text = format!("[port]\nkind = 'socket'\n{extra_toml}\n");
    fs::write(host.directory().join("rnic.toml"), text).unwrap();
    host.start_rnic()
}

fn compile_peer(topology: &NamespaceTopology) -> String {
    topology.compile("cc", "socket-peer", &["-lrdmacm", "-libverbs"])
}

/// The shell remains as the program's parent, because `nsenter` stops when its own child does.
fn spawn_program(host: Host, arguments: &str) -> Process {
    host.spawn(&format!("$RNIC exec --network host {arguments}; exit"))
}

/// Drops the TCP segments that arrive at `host` and match the nftables `condition`.
fn drop_segments(host: Host, condition: &str) {
    host.run(&format!(
        "nft 'table inet loss {{ chain input {{
             type filter hook input priority 0; meta l4proto tcp {condition} drop; }}; }}'"
    ));
}

/// Returns the process ID that `socket-peer` has printed after `label`.
fn wait_for_pid(process: &Process, label: &str) -> u32 {
    wait_until(label, || {
        let output = process.read_stdout();
        let (pid, _) = output.split_once(label)?.1.split_once('\n')?;
        pid.trim().parse().ok()
    })
}

fn wait_until_stopped(host: Host, pid: u32) {
    wait_until("the process to stop", || {
        let status = host.run(&format!("cat /proc/{pid}/status"));
        status.contains("(stopped)").then_some(())
    });
}

fn wait_for_close(host: Host, label: &str) {
    wait_until(&format!("a close with the reason {label}"), || {
        let statistics: Value = serde_json::from_str(&host.run("$RNIC stat --json")).unwrap();
        statistics["shards"][0]["endings"].get(label).map(drop)
    });
}

fn connect_raw(from: Host) -> TcpStream {
    let stream = from.run_in_namespace(|| TcpStream::connect(TARGET).unwrap());
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    stream
}

#[test]
fn foreign_peer_transfers_and_is_listed_and_captured() {
    let topology = create_topology_or_skip!();
    let [server, client] = create_hosts(&topology);
    let _rnic = start_rnic(server, "[target]");
    Peer::connect(client, "[2001:db8::1]:7471").verify_transfers();
    let capture = server.spawn("echo $$ >pid; exec $RNIC capture -w capture.pcap");
    let capture = capture.wait_for_output("apturing");
    let mut peer = Peer::connect(client, TARGET);
    peer.verify_transfers();

    let output = server.run("$RNIC stat --connections --json");
    let remote = peer.stream.local_addr().unwrap().to_string();
    assert!(output.contains(&remote), "{output}");
    for path in ["/link/received_bytes", "/link/sent_bytes"] {
        assert!(server.read_counter(path) > 2 << 20, "{path}");
    }
    server.run("kill -INT $(<pid)");
    capture.expect_success();
    let file = CaptureFile::new(server, "capture.pcap");
    let text = file.assert_well_formed("iwarp_mpa && tcp.seq < 20000");
    for expected in ["Request frame", "Reply frame", "Send", "Read Response"] {
        assert!(text.contains(expected), "{expected}: {text}");
    }
}

#[test]
fn incomplete_and_invalid_input_closes_only_its_connection() {
    let topology = create_topology_or_skip!();
    let [server, client] = create_hosts(&topology);
    let settings = "[target]\n[tcp]\nstall_timeout = '1s'\n[mpa]\nsetup_timeout = '2s'";
    let _rnic = start_rnic(server, settings);
    let mut idle_peer = Peer::connect(client, TARGET);
    let mut streams = [
        &b"MPA ID Req"[..],
        b"GET / HTTP/1.1\r\nHost: server\r\n\r\n",
    ]
    .map(|bytes| {
        let mut stream = connect_raw(client);
        stream.write_all(bytes).unwrap();
        stream
    });
    let mut partial_peer = Peer::connect(client, TARGET);
    let fpdu = build_fpdu(&build_untagged_segment(SEND, true, [0, 1, 0], &[0; 64]));
    partial_peer.stream.write_all(&fpdu[..40]).unwrap();
    // This peer reads none of the responses, which exceed the kernel's buffers.
    let mut stalled_peer = Peer::connect(client, TARGET);
    for _ in 0..16 {
        stalled_peer.send_read_request(stalled_peer.stag, stalled_peer.base, 1 << 20);
    }
    for label in ["setup_timed_out", "stalled", "peer_stalled"] {
        wait_for_close(server, label);
    }
    for stream in streams.iter_mut().chain([&mut partial_peer.stream]) {
        let result = stream.read(&mut [0; 1]).map_err(|error| error.kind());
        let is_closed = matches!(result, Ok(0) | Err(std::io::ErrorKind::ConnectionReset));
        assert!(is_closed, "{result:?}");
    }
    idle_peer.verify_transfers();
}

#[test]
fn faults_delay_and_corrupt_the_byte_stream() {
    let topology = create_topology_or_skip!();
    let [server, client] = create_hosts(&topology);
    let _target = start_rnic(server, "[target]\n[faults]\ndelay = '20ms'");
    let (mut peer, start) = (Peer::connect(client, TARGET), Instant::now());
    peer.send(b"echo");
    assert_eq!(peer.receive(SEND), b"echo");
    assert!(start.elapsed() >= Duration::from_millis(20));
    peer.verify_transfers();

    let _corrupting_target = start_rnic(client, "[target]\n[faults]\ncorrupt = 1.0");
    let mut peer = Peer::connect(server, "192.0.2.2:7471");
    peer.send(&[0; 1000]);
    // RFC 5044 §8: layer LLP, error type MPA, and the code of a CRC error.
    assert_eq!(peer.receive(TERMINATE)[..2], [0x20, 0x02]);
}

#[test]
fn stopped_peers_keep_their_connections() {
    let topology = create_topology_or_skip!();
    let (hosts @ [server, client], program) = (create_hosts(&topology), compile_peer(&topology));
    let _rnics = hosts.map(|host| start_rnic(host, SHORT_STALL_TIMEOUTS));
    let start_pair = |address: &str, flags: &str, options: &str| {
        let arguments = format!("{address} 20 1000000");
        let receiver = spawn_program(
            server,
            &format!("{flags} {program} receive {arguments} {options}"),
        );
        wait_for_pid(&receiver, "listening");
        let sender = spawn_program(client, &format!("{flags} {program} send {arguments}"));
        let pids = [
            wait_for_pid(&receiver, "stopping"),
            wait_for_pid(&sender, "connected"),
        ];
        wait_until_stopped(server, pids[0]);
        ([receiver, sender], pids)
    };
    let pairs = [
        start_pair("192.0.2.1", "--", "srq stop"),
        start_pair("2001:db8::1", "--iwarp --", "stop"),
    ];
    // Each wait outlasts the timeouts. In the second, a sender is stopped in the middle of an FPDU.
    let outlast_timeouts = || std::thread::sleep(Duration::from_millis(1600));
    outlast_timeouts();
    for (_, [receiver, sender]) in &pairs {
        client.run(&format!("kill -STOP {sender}"));
        wait_until_stopped(client, *sender);
        server.run(&format!("kill -CONT {receiver}"));
    }
    outlast_timeouts();
    for (processes, [_, sender]) in pairs {
        client.run(&format!("kill -CONT {sender}"));
        for process in processes {
            assert!(process.expect_success().contains("done 20\n"));
        }
    }
}

#[test]
fn responder_stopped_after_accept_keeps_its_connection() {
    let topology = create_topology_or_skip!();
    let ([server, client], program) = (create_hosts(&topology), compile_peer(&topology));
    let receiver = spawn_program(
        server,
        &format!("-- {program} receive :: 40 100 stop-at-accept"),
    );
    wait_for_pid(&receiver, "listening");
    // The initiator's signature has this length. It arrives after the responder has stopped.
    drop_segments(server, "ip length 72");
    let sender = spawn_program(client, &format!("-- {program} send 192.0.2.1 40 100"));
    let pid = wait_for_pid(&receiver, "stopping");
    wait_until_stopped(server, pid);
    server.run("nft flush ruleset");
    // This outlasts the initiator's wait for the responder's signature.
    std::thread::sleep(Duration::from_millis(1500));
    server.run(&format!("kill -CONT {pid}"));
    for process in [receiver, sender] {
        assert!(process.expect_success().contains("done 40\n"));
    }
}

#[test]
fn completed_sends_survive_the_senders_death() {
    let topology = create_topology_or_skip!();
    let ([server, client], program) = (create_hosts(&topology), compile_peer(&topology));
    let arguments = "192.0.2.1 12 1500";
    let receiver = spawn_program(
        server,
        &format!("--iwarp -- {program} receive {arguments} late"),
    );
    wait_for_pid(&receiver, "listening");
    // The messages are still in the sender's kernel when it dies.
    drop_segments(server, "ip length > 1000");
    let mut sender = spawn_program(
        client,
        &format!("--iwarp -- {program} send {arguments} kill"),
    );
    assert!(!sender.wait().success());
    assert!(sender.read_stdout().contains("done 12\n"));
    server.run("nft flush ruleset");
    assert!(receiver.expect_success().contains("done 12\n"));
}

#[test]
fn exit_waits_for_the_acks_of_completed_sends() {
    let topology = create_topology_or_skip!();
    let ([server, client], program) = (create_hosts(&topology), compile_peer(&topology));
    let arguments = "192.0.2.1 12 1500";
    let receiver = spawn_program(server, &format!("--iwarp -- {program} receive {arguments}"));
    wait_for_pid(&receiver, "listening");
    drop_segments(server, "ip length > 1000");
    let start = Instant::now();
    let sender = spawn_program(client, &format!("--iwarp -- {program} send {arguments}"));
    assert!(sender.expect_success().contains("done 12\n"));
    assert!(start.elapsed() >= Duration::from_secs(2));
    server.run("nft flush ruleset");
    assert!(receiver.expect_success().contains("done 12\n"));
}

#[test]
fn idle_program_sleeps_and_dead_peers_time_out() {
    let topology = create_topology_or_skip!();
    let ([server, client], program) = (create_hosts(&topology), compile_peer(&topology));
    let _rnic = start_rnic(client, "[tcp]\nkeepalive = '1s'\npeer_timeout = '2s'");
    let start_pair = |address: &str, count: usize, options: &str| {
        let receiver = spawn_program(
            server,
            &format!("-- {program} receive {address} 99 100000 stop"),
        );
        wait_for_pid(&receiver, "listening");
        let sender = spawn_program(
            client,
            &format!("-- {program} send {address} {count} 100000 {options}"),
        );
        (receiver, wait_for_pid(&sender, "connected"), sender)
    };
    let (_receiver, pid, idle_sender) = start_pair("192.0.2.1", 0, "idle");
    let count_context_switches =
        || client.run(&format!("grep -h ctxt_switches /proc/{pid}/task/*/status"));
    wait_until("a second without a wakeup", || {
        let counts = count_context_switches();
        std::thread::sleep(Duration::from_secs(1));
        (count_context_switches() == counts).then_some(())
    });
    let (receiver, _, blocked_sender) = start_pair("2001:db8::1", 99, "");
    wait_until_stopped(server, wait_for_pid(&receiver, "stopping"));

    drop_segments(server, "");
    assert!(!blocked_sender.expect_success().contains("done 99\n"));
    idle_sender.expect_success();
    assert_eq!(client.read_counter("/endings/peer_silent"), 2);
}

#[test]
fn out_of_band_qps_of_several_programs_connect() {
    let topology = create_topology_or_skip!();
    let hosts @ [server, client] = create_hosts(&topology);
    let _rnics = hosts.map(|host| start_rnic(host, ""));
    let commands = [
        "ibv_rc_pingpong -g 0 -c -e -n 20 -p 7001",
        "ibv_uc_pingpong -g 0 -c -e -n 20 -p 7002",
        "ib_write_bw -F -x 0 -q 8 -n 20 -b -p 7003",
        "ib_read_bw -F -x 0 -n 20 -p 7004",
    ];
    let servers = commands.map(|command| spawn_program(server, &format!("-- {command}")));
    wait_until("the side channels", || {
        (server.run("ss -Htln").lines().count() >= commands.len()).then_some(())
    });
    let clients = commands.map(|command| spawn_program(client, &format!("-- {command} 192.0.2.1")));
    for process in clients.into_iter().chain(servers) {
        assert!(!process.expect_success().contains("invalid data"));
    }
    assert!(server.read_counter("/link/received_bytes") > 8 * 20 * 65536);
    assert_eq!(server.run("ss -Htln"), "");
}
