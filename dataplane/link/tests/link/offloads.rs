//! GSO, TSO and GRO.

use std::net::SocketAddr;

use rnic_link::testing::{self, RING_SIZE};
use rnic_link::{DropCause, Packet, Route, RouteStatus};
use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpPacket, TcpSeqNumber};

use crate::host::*;

const SEGMENT_SIZE: usize = 1001;

fn create_data(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

/// Builds the IP packet with the bytes of `data` from `offset` on. The sequence numbers wrap.
fn build_segment(
    (from, to): (SocketAddr, SocketAddr),
    data: &[u8],
    (offset, max_len): (usize, usize),
    customize: impl Fn(&mut TcpPacket<Vec<u8>>),
) -> Vec<u8> {
    let end = data.len().min(offset + max_len);
    let mut segment = TcpPacket::new_unchecked([&[0; 20], &data[offset..end]].concat());
    segment.set_src_port(from.port());
    segment.set_dst_port(to.port());
    segment.set_seq_number(TcpSeqNumber(-2000) + offset);
    segment.set_header_len(20);
    segment.set_ack(true);
    segment.set_psh(end == data.len());
    customize(&mut segment);
    segment.fill_checksum(&from.ip().into(), &to.ip().into());
    build_ip(from.ip(), to.ip(), IpProtocol::Tcp, segment.as_ref())
}

fn build_segments(flow: (SocketAddr, SocketAddr), data: &[u8]) -> Vec<Vec<u8>> {
    (0..data.len())
        .step_by(SEGMENT_SIZE)
        .map(|offset| build_segment(flow, data, (offset, SEGMENT_SIZE), |_| {}))
        .collect()
}

fn create_route(host: &mut Host, (local, remote): (SocketAddr, SocketAddr)) -> Route {
    host.wires[0].inject(&build_peer_frame(&build_tcp(remote, local, b"")));
    let mut route = None;
    host.links[0].receive(host.now, |tx, _| {
        route = Some(tx.create_reply_route(local.ip(), remote.ip()));
    });
    let mut route = route.unwrap();
    assert_eq!(host.check_route(0, &mut route), RouteStatus::Ready);
    route
}

fn send_packet(
    host: &mut Host,
    route: &Route,
    flow: (SocketAddr, SocketAddr),
    data: &[u8],
) -> bool {
    let packet = build_segment(flow, data, (0, data.len()), |_| {});
    let headers = &packet[..packet.len() - data.len()];
    let write = |buffer: &mut [u8]| buffer[..headers.len()].copy_from_slice(headers);
    (host.links[0].tx()).send_tcp(route, headers.len(), data, SEGMENT_SIZE as u16, write)
}

/// Receives `packets` in one burst, and returns the payloads that the link delivers.
fn receive_burst(host: &mut Host, packets: &[Vec<u8>]) -> Vec<Vec<u8>> {
    for packet in packets {
        host.wires[0].inject(&build_peer_frame(packet));
    }
    let get_payload = |(_, delivered)| match delivered {
        Delivered::Tcp(_, _, payload) => payload,
        other => panic!("{other:?}"),
    };
    host.poll().into_iter().map(get_payload).collect()
}

#[test]
fn gso_builds_the_same_frames_as_separate_segments() {
    let mut host = Host::new(&create_params(1));
    for flow in get_flows() {
        let route = create_route(&mut host, flow);
        for len in [1002, 3 * SEGMENT_SIZE, 65_000] {
            let data = create_data(len);
            assert!(send_packet(&mut host, &route, flow, &data));
            let expected: Vec<_> = (build_segments(flow, &data).iter())
                .map(|packet| build_frame(PEER_MAC, LOCAL_MAC, packet))
                .collect();
            assert!(host.take_sent_frames() == expected, "{len} bytes");
        }
    }
}

#[test]
fn gso_sends_nothing_unless_every_frame_fits() {
    let (mut host, flow) = (Host::new(&create_params(1)), get_flows()[0]);
    let (route, data) = (create_route(&mut host, flow), create_data(10_000));
    while send_packet(&mut host, &route, flow, &data) {}
    let max_len = (host.links[0].tx()).get_max_data_len(&route, 40, SEGMENT_SIZE);
    assert_eq!(max_len, RING_SIZE % 10 * SEGMENT_SIZE);
    assert_eq!(host.take_sent_frames().len(), RING_SIZE - RING_SIZE % 10);
}

#[test]
fn gro_merges_consecutive_segments() {
    let mut host = Host::new(&create_params(1));
    for (local, remote) in get_flows() {
        let data = create_data(30_000);
        let payloads = receive_burst(&mut host, &build_segments((remote, local), &data));
        assert_eq!(payloads.len(), 3);
        assert!(payloads.concat() == data);
    }
}

#[test]
fn gro_does_not_merge_a_segment_that_differs_or_is_corrupt() {
    let mut host = Host::new(&create_params(1));
    let (local, remote) = get_flows()[0];
    let (flow, data) = ((remote, local), create_data(3 * SEGMENT_SIZE));
    let mut packets = build_segments(flow, &data);
    let variants: [fn(&mut TcpPacket<Vec<u8>>); 7] = [
        |segment| segment.set_src_port(9),
        |segment| segment.set_seq_number(TcpSeqNumber(5)),
        |segment| segment.set_ack_number(TcpSeqNumber(1)),
        |segment| segment.set_window_len(1),
        |segment| segment.set_fin(true),
        |segment| segment.set_ece(true),
        |segment| segment.set_cwr(true),
    ];
    let mut marked = Ipv4Packet::new_unchecked(packets[1].clone());
    marked.set_ecn(3);
    marked.fill_checksum();
    let mut corrupt = packets[1].clone();
    corrupt[500] ^= 1;
    let expected: Vec<_> = data.chunks(SEGMENT_SIZE).collect();

    let build = |variant| build_segment(flow, &data, (SEGMENT_SIZE, SEGMENT_SIZE), variant);
    for packet in variants.map(build).into_iter().chain([marked.into_inner()]) {
        packets[1] = packet;
        assert!(receive_burst(&mut host, &packets) == expected);
    }
    packets[1] = corrupt;
    assert!(receive_burst(&mut host, &packets) == [expected[0], expected[2]]);
    assert_eq!(host.dropped(DropCause::Checksum), 1);
}

#[test]
fn merged_segments_reach_the_kernel_with_valid_checksums() {
    let (mut port, wires) = testing::create_port(LOCAL_MAC, 1);
    let (mut tap, kernel) = testing::create_port(LOCAL_MAC, 1);
    port.kernel = tap.queues.pop();
    let mut host = Host::with_port(&create_params(1), (port, wires));
    let (local, remote) = get_flows()[0];
    let data = create_data(2 * SEGMENT_SIZE);
    for packet in build_segments((remote, local), &data) {
        host.wires[0].inject(&build_peer_frame(&packet));
    }
    host.links[0].receive(host.now, |tx, packet| {
        assert!(matches!(packet, Packet::Tcp { ip, .. } if tx.forward_to_kernel(ip)));
    });
    let build = |offset| build_segment((remote, local), &data, (offset, 1460), |_| {});
    assert!(drain_wire(&kernel[0]) == [0, 1460].map(|offset| build_peer_frame(&build(offset))));
}
