//! A host under test, and builders for its peer's frames.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rnic_link::testing::{self, Wire};
use rnic_link::{DropCause, Link, LinkParams, Packet, Port, Route, RouteStatus, create_links};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::*;

pub const LOCAL_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const PEER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

pub fn parse_ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn parse_endpoint(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// The local and remote endpoints of one IPv4 flow and one IPv6 flow.
pub fn get_flows() -> [(SocketAddr, SocketAddr); 2] {
    [
        (
            parse_endpoint("192.0.2.1:7471"),
            parse_endpoint("192.0.2.2:40000"),
        ),
        (
            parse_endpoint("[2001:db8::1]:7471"),
            parse_endpoint("[2001:db8::2]:40000"),
        ),
    ]
}

pub fn create_params(shards: usize) -> LinkParams {
    let mut params = testing::create_params("192.0.2.1/25", shards);
    params.addresses.push("2001:db8::1/64".parse().unwrap());
    params
}

#[derive(Clone, Debug, PartialEq)]
pub enum Delivered {
    Tcp(SocketAddr, SocketAddr, Vec<u8>),
    TooBig(SocketAddr, SocketAddr, u32, usize),
    Datagram(SocketAddr, SocketAddr, Vec<u8>),
}

pub struct Host {
    pub links: Vec<Link>,
    pub wires: Vec<Wire>,
    pub now: Duration,
}

impl Host {
    pub fn new(params: &LinkParams) -> Self {
        Self::with_port(params, testing::create_port(LOCAL_MAC, 1))
    }

    /// Creates a host and discards its initial address announcements.
    pub fn with_port(params: &LinkParams, (port, wires): (Port, Vec<Wire>)) -> Self {
        let mut host = Self {
            links: create_links(params, Some(port), 7),
            wires,
            now: Duration::ZERO,
        };
        host.poll();
        host.take_sent_frames();
        host
    }

    /// Runs one poll iteration on each shard. Returns the delivered packets with their shard
    /// indices.
    pub fn poll(&mut self) -> Vec<(usize, Delivered)> {
        let mut delivered = Vec::new();
        for (shard, link) in self.links.iter_mut().enumerate() {
            link.receive(self.now, |_, packet| {
                let packet = match packet {
                    Packet::Tcp {
                        local,
                        remote,
                        ip,
                        tcp_offset,
                    } => Delivered::Tcp(local, remote, ip[tcp_offset + 20..].to_vec()),
                    Packet::TooBig {
                        local,
                        remote,
                        sequence,
                        mtu,
                    } => Delivered::TooBig(local, remote, sequence, mtu),
                    Packet::Datagram {
                        local,
                        remote,
                        ip,
                        udp_offset,
                    } => Delivered::Datagram(local, remote, ip[udp_offset + 8..].to_vec()),
                };
                delivered.push((shard, packet));
            });
            link.tx().flush();
        }
        delivered
    }

    pub fn run_for_millis(&mut self, millis: u64) {
        for _ in 0..millis {
            self.now += Duration::from_millis(1);
            self.poll();
        }
    }

    pub fn receive_frame(&mut self, frame: &[u8]) -> Vec<Delivered> {
        assert!(self.wires[0].inject(frame));
        self.poll()
            .into_iter()
            .map(|(_, delivered)| delivered)
            .collect()
    }

    pub fn take_sent_frames(&self) -> Vec<Vec<u8>> {
        drain_wire(&self.wires[0])
    }

    pub fn dropped(&self, cause: DropCause) -> u64 {
        self.links
            .iter()
            .map(|link| link.counters().dropped(cause))
            .sum()
    }

    pub fn find_route(&mut self, shard: usize, remote: IpAddr) -> Route {
        let link = &mut self.links[shard];
        let local = link.addresses().select_source(remote).unwrap();
        link.tx().find_route(local, remote).unwrap()
    }

    pub fn check_route(&mut self, shard: usize, route: &mut Route) -> RouteStatus {
        self.links[shard].tx().check_route(self.now, route)
    }

    /// Sends a segment whose checksum fields are invalid until the link fills them in.
    pub fn send_segment(
        &mut self,
        shard: usize,
        route: &mut Route,
        from: SocketAddr,
        to: SocketAddr,
        data: &[u8],
    ) {
        assert!(matches!(self.check_route(shard, route), RouteStatus::Ready));
        let mut packet = build_tcp(from, to, data);
        let fields: &[usize] = if from.is_ipv4() { &[10, 36] } else { &[56] };
        fields.iter().for_each(|&offset| packet[offset] ^= 0x5A);
        let headers = &packet[..packet.len() - data.len()];
        let write = |buffer: &mut [u8]| buffer[..headers.len()].copy_from_slice(headers);
        assert!((self.links[shard].tx()).send_tcp(route, headers.len(), data, 0, write));
    }
}

pub fn drain_wire(wire: &Wire) -> Vec<Vec<u8>> {
    std::iter::from_fn(|| wire.take()).collect()
}

pub fn build_ip(from: IpAddr, to: IpAddr, protocol: IpProtocol, payload: &[u8]) -> Vec<u8> {
    let header = IpRepr::new(from.into(), to.into(), protocol, payload.len(), 255);
    let mut bytes = vec![0; header.header_len()];
    header.emit(&mut bytes[..], &ChecksumCapabilities::default());
    [&bytes, payload].concat()
}

pub fn build_tcp(from: SocketAddr, to: SocketAddr, data: &[u8]) -> Vec<u8> {
    let mut segment = TcpPacket::new_unchecked([&[0; 20], data].concat());
    segment.set_src_port(from.port());
    segment.set_dst_port(to.port());
    segment.set_seq_number(TcpSeqNumber(-2000));
    segment.set_header_len(20);
    segment.set_psh(true);
    segment.fill_checksum(&from.ip().into(), &to.ip().into());
    build_ip(from.ip(), to.ip(), IpProtocol::Tcp, segment.as_ref())
}

pub fn build_udp(from: SocketAddr, to: SocketAddr, data: &[u8]) -> Vec<u8> {
    let mut datagram = UdpPacket::new_unchecked([&[0; 8], data].concat());
    datagram.set_src_port(from.port());
    datagram.set_dst_port(to.port());
    datagram.set_len(8 + data.len() as u16);
    datagram.fill_checksum(&from.ip().into(), &to.ip().into());
    build_ip(from.ip(), to.ip(), IpProtocol::Udp, datagram.as_ref())
}

/// Builds an ICMP or ICMPv6 packet and computes its checksum.
pub fn build_icmp(from: IpAddr, to: IpAddr, message: &[u8]) -> Vec<u8> {
    let mut message = message.to_vec();
    let protocol = if let (IpAddr::V6(from), IpAddr::V6(to)) = (from, to) {
        Icmpv6Packet::new_unchecked(&mut message).fill_checksum(&from, &to);
        IpProtocol::Icmpv6
    } else {
        Icmpv4Packet::new_unchecked(&mut message).fill_checksum();
        IpProtocol::Icmp
    };
    build_ip(from, to, protocol, &message)
}

pub fn build_frame(to: [u8; 6], from: [u8; 6], packet: &[u8]) -> Vec<u8> {
    let ether_type = if packet[0] >> 4 == 4 {
        [8, 0]
    } else {
        [0x86, 0xDD]
    };
    [&to[..], &from, &ether_type, packet].concat()
}

pub fn build_peer_frame(packet: &[u8]) -> Vec<u8> {
    build_frame(LOCAL_MAC, PEER_MAC, packet)
}

/// Builds a padded ARP frame: a reply to `to`, or a broadcast request if `to` is `None`.
pub fn build_arp(to: Option<[u8; 6]>, from: [u8; 6], source: [u8; 4], target: [u8; 4]) -> Vec<u8> {
    let fixed = [8, 6, 0, 1, 8, 0, 6, 4, 0, if to.is_some() { 2 } else { 1 }];
    let (destination, target_mac) = (to.unwrap_or([0xFF; 6]), to.unwrap_or_default());
    [
        &destination[..],
        &from,
        &fixed,
        &from,
        &source,
        &target_mac,
        &target,
        &[0; 18],
    ]
    .concat()
}

/// Builds a frame as a veth peer sends it, with only the pseudo-header sum in its TCP checksum
/// field.
pub fn build_partial_checksum_frame(from: SocketAddr, to: SocketAddr, data: &[u8]) -> Vec<u8> {
    let mut bytes = build_peer_frame(&build_tcp(from, to, data));
    let addresses = if from.is_ipv4() { 26..34 } else { 22..54 };
    let rest = [6, 20 + data.len() as u16].map(u16::to_be_bytes).concat();
    let sum = rnic_link::checksum::sum(&[&bytes[addresses.clone()], &rest].concat());
    bytes[addresses.end + 16..][..2].copy_from_slice(&sum.to_be_bytes());
    bytes
}
