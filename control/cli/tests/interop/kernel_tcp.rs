//! Linux's TCP/IP as the peer, over links with the default settings of `ip link add`.

use std::os::linux::net::TcpStreamExt;
use std::time::{Duration, Instant};

use crate::support::create_topology_or_skip;
use crate::support::peer::{Peer, READ_RESPONSE, SEND, make_pattern};
use crate::support::process::Process;
use crate::support::topology::{Host, NamespaceTopology};

const TARGET: &str = "192.0.2.1:7471";
const TARGET_V6: &str = "[2001:db8::1]:7471";
const BOTH_FAMILIES: &str = "address = ['192.0.2.1/25', '2001:db8::1/64']";

/// Starts the target on one host, and links it to a second host that uses the kernel's stack.
fn create_link<'a>(
    topology: &'a NamespaceTopology,
    kind: &str,
    mtu: usize,
    extra_toml: &str,
) -> (Host<'a>, Host<'a>, Process) {
    let (rnic_host, linux) = (topology.add_host("ours"), topology.add_host("linux"));
    let config = format!("{BOTH_FAMILIES}\nmtu = {mtu}\n{extra_toml}\n[target]");
    let server = if kind == "tap" {
        rnic_host.write_config(kind, "ours", &config);
        let server = rnic_host.start_rnic();
        rnic_host.run("ip link set dev ours netns linux; ip -n linux link set dev ours up");
        server
    } else {
        rnic_host.connect_veth(&linux, mtu);
        rnic_host.write_config(kind, "linux", &config);
        rnic_host.start_rnic()
    };
    linux.run("ip address add 192.0.2.2/25 dev ours; ip address add 2001:db8::2/64 dev ours nodad");
    (rnic_host, linux, server)
}

fn verify_ping_and_transfers(kind: &str, mtu: usize) {
    let topology = create_topology_or_skip!();
    let (_, linux, _server) = create_link(&topology, kind, mtu, "");
    for (address, headers, target) in [("192.0.2.1", 28, TARGET), ("2001:db8::1", 48, TARGET_V6)] {
        let size = mtu - headers;
        let output = linux.run(&format!("ping -c 2 -i 0.1 -w 30 -M do -s {size} {address}"));
        assert!(
            !output.contains("wrong") && !output.contains("DUP"),
            "{output}"
        );
        Peer::connect(linux, target).verify_transfers();
    }
}

#[test]
fn transfers_over_af_packet() {
    verify_ping_and_transfers("af_packet", 1500);
}

#[test]
fn transfers_over_af_packet_with_jumbo_frames() {
    verify_ping_and_transfers("af_packet", 9000);
}

#[test]
fn transfers_over_af_xdp() {
    verify_ping_and_transfers("af_xdp", 1500);
}

#[test]
fn transfers_over_tap() {
    verify_ping_and_transfers("tap", 1500);
}

/// Runs transfers from a third host, to which the Linux host routes over a link with MTU `mtu`.
fn verify_transfers_through_router(mtu: usize) {
    let topology = create_topology_or_skip!();
    let gateways = "gateway = ['192.0.2.2', '2001:db8::2']";
    let (_, router, _server) = create_link(&topology, "af_packet", 1500, gateways);
    let far = topology.add_host("far");
    router.connect_veth(&far, 1500);
    // The far host still announces a full-sized MSS, so only the router's ICMP reports the MTU.
    router.run(&format!(
        "ip address add 192.0.2.129/25 dev far; ip address add 2001:db8:1::1/64 dev far nodad
         ip link set dev far mtu {mtu}
         echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding"
    ));
    far.run(&format!(
        "ip address add 192.0.2.130/25 dev linux; ip address add 2001:db8:1::2/64 dev linux nodad
         ip route add 192.0.2.0/25 via 192.0.2.129 mtu {mtu} advmss 1460
         ip route add 2001:db8::/64 via 2001:db8:1::1 mtu {mtu} advmss 1440"
    ));
    Peer::connect(far, TARGET).verify_transfers();
    Peer::connect(far, TARGET_V6).verify_transfers();
}

#[test]
fn transfers_through_gateway() {
    verify_transfers_through_router(1500);
}

#[test]
fn path_mtu_discovery_through_gateway() {
    verify_transfers_through_router(1300);
}

#[test]
fn transfers_survive_loss_reordering_duplication_and_corruption() {
    let topology = create_topology_or_skip!();
    let faults = "[faults]\ndrop = 0.01\nreorder = 0.01\nduplicate = 0.01\ncorrupt = 0.01";
    let (rnic_host, linux, _server) = create_link(&topology, "af_packet", 1500, faults);
    rnic_host.run("ethtool --offload linux gro off");
    // With TSO, few of our packets carry data, and the second rule may drop only ACKs. The first
    // rule drops data packets, starting with the first one that is longer than 1000 bytes.
    linux.run(
        "ethtool --offload ours tso off
         nft 'table inet faults { chain loss {
             type filter hook prerouting priority raw
             meta length > 1000 numgen inc mod 31 == 0 drop
             numgen inc mod 97 == 96 drop; }; }'",
    );
    let mut peer = Peer::connect(linux, TARGET);
    (0..3).for_each(|_| peer.verify_transfers());
    assert!(rnic_host.read_counter("/retransmissions") > 0);
}

#[test]
fn delayed_acks_cause_no_spurious_retransmissions() {
    const DELAYED_ACKS: u64 = 25;
    const MIN_RTO: Duration = Duration::from_millis(100);
    let topology = create_topology_or_skip!();
    let (rnic_host, linux, _server) = create_link(&topology, "af_packet", 1500, "");
    let mut peer = Peer::connect(linux, TARGET);
    let (mut probe_count, mut stall_count) = (0, 0);
    for _ in 0..DELAYED_ACKS {
        // These round trips lower our RTT estimate to microseconds. Their probes are not counted,
        // because any preemption of this thread delays an ACK and justifies one.
        for seed in 0..100 {
            let start = Instant::now();
            peer.send(&make_pattern(seed, 64));
            assert_eq!(peer.receive(SEND), make_pattern(seed, 64));
            stall_count += u64::from(start.elapsed() >= MIN_RTO);
        }
        // Linux delays the ACK of the next echo by 40 ms, and answers a probe without this thread.
        let probes_before = rnic_host.read_counter("/retransmissions/probe");
        peer.stream.set_quickack(false).unwrap();
        peer.send(&make_pattern(0, 64));
        std::thread::sleep(Duration::from_millis(50));
        assert_eq!(peer.receive(SEND), make_pattern(0, 64));
        probe_count += rnic_host.read_counter("/retransmissions/probe") - probes_before;
    }
    // At most one probe for the echo before each delayed ACK, and one for the delayed ACK itself.
    println!("{probe_count} probes for {DELAYED_ACKS} delayed ACKs");
    assert!(probe_count <= 2 * DELAYED_ACKS);
    assert_eq!(rnic_host.read_counter("/retransmissions/fast"), 0);
    // RFC 6298 §5 requires a retransmission if a round trip does exceed the RTO.
    let timeout_count = rnic_host.read_counter("/retransmissions/timeout");
    assert!(
        timeout_count <= stall_count,
        "{timeout_count} RTOs in {stall_count} stalls"
    );
}

#[test]
fn read_response_resumes_after_zero_window() {
    let topology = create_topology_or_skip!();
    let (_, linux, _server) = create_link(&topology, "af_packet", 1500, "");
    linux.run("echo 4096 16384 16384 >/proc/sys/net/ipv4/tcp_rmem");
    let mut peer = Peer::connect(linux, TARGET);
    let message = make_pattern(1, 1 << 20);
    peer.write(peer.base, &message);
    peer.send_read_request(peer.stag, peer.base, message.len());
    std::thread::sleep(Duration::from_secs(3));
    assert!(peer.receive(READ_RESPONSE) == message);
}
