//! The exception path to the kernel tap.

use rnic_link::testing::{self, Wire};
use rnic_link::{Packet, RxChecksum};
use smoltcp::wire::{TcpPacket, TcpSeqNumber};

use crate::host::*;

fn create_host_with_tap(shards: usize) -> (Host, Wire) {
    let (mut port, wires) = testing::create_port(LOCAL_MAC, 1);
    let (mut tap, mut kernel) = testing::create_port(LOCAL_MAC, 1);
    port.kernel = tap.queues.pop();
    (
        Host::with_port(&create_params(shards), (port, wires)),
        kernel.remove(0),
    )
}

/// Polls each link like a shard with no connection or listener, and asserts that forwarding returns
/// `expected`.
fn forward_all_to_kernel(host: &mut Host, expected: bool) {
    for link in &mut host.links {
        link.receive(host.now, |tx, packet| {
            let Packet::Tcp { ip, .. } = packet else {
                panic!("{packet:?}")
            };
            assert_eq!(tx.forward_to_kernel(ip), expected);
        });
    }
    host.poll();
}

#[test]
fn tap_receives_arp_and_other_protocols_and_transmits_to_port() {
    let (mut host, kernel) = create_host_with_tap(1);
    let dns = build_peer_frame(&build_udp(
        parse_endpoint("192.0.2.2:53"),
        parse_endpoint("192.0.2.1:999"),
        b"answer",
    ));
    let reply = build_arp(Some(LOCAL_MAC), PEER_MAC, [192, 0, 2, 2], [192, 0, 2, 1]);
    let (local, remote) = get_flows()[0];
    for frame in [
        &dns,
        &reply,
        &build_peer_frame(&build_tcp(remote, local, b"ours")),
    ] {
        host.receive_frame(frame);
    }
    assert_eq!(drain_wire(&kernel), [dns, reply]);

    let ssh = build_frame(
        PEER_MAC,
        LOCAL_MAC,
        &build_tcp(parse_endpoint("192.0.2.1:22"), remote, b"ssh"),
    );
    kernel.inject(&ssh);
    host.run_for_millis(1);
    assert_eq!(host.take_sent_frames(), [ssh]);
}

#[test]
fn unmatched_segments_reach_tap_with_complete_checksums() {
    let (mut host, kernel) = create_host_with_tap(4);
    for (local, mut remote) in get_flows() {
        for port in 1..20 {
            remote.set_port(port);
            host.wires[0].inject_with_status(
                &build_partial_checksum_frame(remote, local, b"ssh"),
                RxChecksum::MayBePartial,
            );
            forward_all_to_kernel(&mut host, true);
            assert_eq!(
                drain_wire(&kernel),
                [build_peer_frame(&build_tcp(remote, local, b"ssh"))]
            );
        }
    }
}

#[test]
fn gso_packet_is_segmented_to_mtu() {
    let (mut host, kernel) = create_host_with_tap(1);
    let data: Vec<u8> = (0..60_000).map(|offset| (offset % 251) as u8).collect();
    for ((local, remote), tcp_offset) in get_flows().into_iter().zip([34, 54]) {
        host.wires[0].inject_with_status(
            &build_partial_checksum_frame(remote, local, &data),
            RxChecksum::MayBePartial,
        );
        forward_all_to_kernel(&mut host, true);
        let (mut reassembled, mut checker) = (Vec::new(), Host::new(&create_params(1)));
        for frame in drain_wire(&kernel) {
            assert!(frame.len() <= 1514);
            assert_eq!(checker.receive_frame(&frame).len(), 1);
            let segment = TcpPacket::new_checked(&frame[tcp_offset..]).unwrap();
            assert_eq!(
                segment.seq_number(),
                TcpSeqNumber(-2000) + reassembled.len()
            );
            reassembled.extend_from_slice(segment.payload());
            assert_eq!(segment.psh(), reassembled.len() == data.len());
        }
        assert!(reassembled == data);
    }
}

#[test]
fn loopback_segments_are_not_forwarded() {
    let (mut host, kernel) = create_host_with_tap(1);
    let local = get_flows()[0].0;
    let mut route = host.find_route(0, local.ip());
    host.send_segment(0, &mut route, local, local, b"");
    forward_all_to_kernel(&mut host, false);
    assert_eq!(kernel.take(), None);
}
