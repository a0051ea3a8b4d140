//! Validation and dispatch of one received frame.

use std::net::SocketAddr;

use crate::counters::DropCause;
use crate::device::RxChecksum;
use crate::ethernet::{self, ParsedHeader};
use crate::handoff::HandoffAction;
use crate::icmp::{self, MessageKind, TooBig};
use crate::ip::{self, IpPacket};
use crate::params::ROCE_PORT;
use crate::steering::Steering;
use crate::transmitter::Transmitter;

/// A packet that the link delivers to its shard, with padding removed and checksums verified.
#[derive(Debug)]
pub enum Packet<'a> {
    /// A TCP segment, with a complete header, of a flow that this shard owns.
    Tcp {
        /// The local address and port.
        local: SocketAddr,
        /// The remote address and port.
        remote: SocketAddr,
        /// The whole IP packet.
        ip: &'a mut [u8],
        /// The offset of the TCP header in `ip`.
        tcp_offset: usize,
    },
    /// An unauthenticated ICMP report that a segment of one of this shard's flows exceeded the path
    /// MTU.
    TooBig {
        /// The local address and port.
        local: SocketAddr,
        /// The remote address and port.
        remote: SocketAddr,
        /// The segment's sequence number. Ignore the report unless that segment is in flight.
        sequence: u32,
        /// The reported path MTU.
        mtu: usize,
    },
    /// A UDP datagram to [`ROCE_PORT`] of a local or multicast address. It is delivered on shard 0.
    Datagram {
        /// The local address and port.
        local: SocketAddr,
        /// The remote address and port.
        remote: SocketAddr,
        /// The whole IP packet.
        ip: &'a [u8],
        /// The offset of the UDP header in `ip`.
        udp_offset: usize,
    },
}

/// The source of a frame, which determines the checks that it needs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Port(RxChecksum),
    /// Received from the port and validated by another shard.
    Shard,
    Local,
}

/// Validates `frame`, then delivers it, replies to it, forwards it or drops it.
pub fn process_frame(
    tx: &mut Transmitter,
    steering: &Steering,
    frame: &mut [u8],
    origin: Origin,
    on_packet: &mut impl FnMut(&mut Transmitter, Packet<'_>),
) {
    let outcome = dispatch_frame(tx, steering, frame, origin, on_packet);
    if !matches!(outcome, Ok(FrameAction::None)) {
        forward_or_drop(tx, frame, origin, outcome);
    }
}

/// The action that remains after a valid frame has been dispatched.
enum FrameAction {
    None,
    HandOff(usize),
    /// Forward the frame to the kernel tap, and also to the given shard if there is one.
    CopyToKernel(Option<usize>),
}

fn forward_or_drop(
    tx: &mut Transmitter,
    frame: &mut [u8],
    origin: Origin,
    outcome: Result<FrameAction, DropCause>,
) {
    let (owner, for_kernel) = match outcome {
        Ok(FrameAction::None) => (None, false),
        Ok(FrameAction::HandOff(shard)) => (Some(shard), false),
        Ok(FrameAction::CopyToKernel(shard)) => (shard, true),
        Err(cause) if cause.is_forwardable_to_kernel() && tx.has_kernel_tap() => (None, true),
        Err(cause) => return tx.egress_mut().counters_mut().count_drop(cause),
    };
    if let Some(shard) = owner {
        match tx
            .egress_mut()
            .handoff_mut()
            .post_copy(shard, HandoffAction::Deliver, frame)
        {
            Ok(()) => tx.egress_mut().counters_mut().handed_over += 1,
            Err(cause) => tx.egress_mut().counters_mut().count_drop(cause),
        }
    }
    if for_kernel && let Origin::Port(checksum_status) = origin {
        tx.forward_frame_to_kernel(frame, checksum_status);
    }
}

#[inline(always)]
fn dispatch_frame(
    tx: &mut Transmitter,
    steering: &Steering,
    frame: &mut [u8],
    origin: Origin,
    on_packet: &mut impl FnMut(&mut Transmitter, Packet<'_>),
) -> Result<FrameAction, DropCause> {
    let header = ParsedHeader::parse(frame)?;
    let checksum_status = match origin {
        Origin::Port(checksum_status) => tx
            .interface()
            .l2_address
            .filter_frame(&header)
            .map(|()| checksum_status)?,
        Origin::Local if tx.checksums_loopback() => RxChecksum::Unchecked,
        Origin::Local | Origin::Shard => RxChecksum::Verified,
    };
    tx.begin_delivery(header.source, origin == Origin::Local);
    let packet = &mut frame[header.len..];
    match IpPacket::get_fast_path_len(packet) {
        Some(len) if header.ether_type == ethernet::IPV4 => dispatch_tcp(
            tx,
            steering,
            IpPacket::from_fast_path(&mut packet[..len]),
            origin,
            checksum_status,
            on_packet,
        ),
        _ => dispatch_slow_path(
            tx,
            steering,
            header.ether_type,
            packet,
            origin,
            checksum_status,
            on_packet,
        ),
    }
}

#[inline(never)]
fn dispatch_slow_path(
    tx: &mut Transmitter,
    steering: &Steering,
    ether_type: u16,
    packet: &mut [u8],
    origin: Origin,
    checksum_status: RxChecksum,
    mut on_packet: &mut dyn FnMut(&mut Transmitter, Packet<'_>),
) -> Result<FrameAction, DropCause> {
    if ether_type == ethernet::ARP {
        return tx
            .discovery()
            .handle_arp(packet)
            .map(|()| FrameAction::CopyToKernel(None));
    }
    let ip = IpPacket::parse(ether_type, packet)?;
    match ip.protocol() {
        _ if ip.is_fragment() => Err(DropCause::Fragment),
        ip::TCP => dispatch_tcp(tx, steering, ip, origin, checksum_status, &mut on_packet),
        _ => dispatch_icmp_or_udp(tx, steering, ip, origin, checksum_status, on_packet),
    }
}

#[inline(always)]
fn dispatch_tcp(
    tx: &mut Transmitter,
    steering: &Steering,
    ip: IpPacket,
    origin: Origin,
    checksum_status: RxChecksum,
    on_packet: &mut impl FnMut(&mut Transmitter, Packet<'_>),
) -> Result<FrameAction, DropCause> {
    check_addresses(tx, &ip, origin)?;
    ip.tcp_header_len()?;
    ip.verify(checksum_status)?;
    // Both ends of a loopback flow are on one shard, so only port traffic is steered.
    if tx.egress().handoff().shard_count() > 1 && matches!(origin, Origin::Port(_)) {
        let owner = steering.steer_packet(&ip);
        if owner != tx.egress().handoff().index() {
            return Ok(FrameAction::HandOff(owner));
        }
    }
    let (remote, local) = ip.endpoints();
    let segment = Packet::Tcp {
        local,
        remote,
        tcp_offset: ip.header_len,
        ip: ip.bytes,
    };
    on_packet(tx, segment);
    Ok(FrameAction::None)
}

/// Rejects a packet from the port unless it has a local destination and a valid remote source. This
/// prevents spoofing of loopback connections.
#[inline(always)]
fn check_addresses(tx: &Transmitter, ip: &IpPacket, origin: Origin) -> Result<(), DropCause> {
    match origin {
        Origin::Port(_) if !tx.interface().addresses.is_port_address(ip.destination()) => {
            Err(DropCause::OtherAddress)
        }
        Origin::Port(_) if !tx.interface().addresses.is_valid_source(ip.source()) => {
            Err(DropCause::ImpossibleSource)
        }
        _ => Ok(()),
    }
}

fn dispatch_icmp_or_udp(
    tx: &mut Transmitter,
    steering: &Steering,
    mut ip: IpPacket,
    origin: Origin,
    checksum_status: RxChecksum,
    on_packet: &mut dyn FnMut(&mut Transmitter, Packet<'_>),
) -> Result<FrameAction, DropCause> {
    let kind = match (ip.protocol(), ip.is_ipv6) {
        (ip::ICMP, false) | (ip::ICMPV6, true) if origin != Origin::Local => {
            icmp::classify_message(&ip)?
        }
        (ip::UDP, _) => {
            match check_addresses(tx, &ip, origin) {
                Err(DropCause::OtherAddress)
                    if ip.destination().is_multicast()
                        && tx.interface().addresses.is_valid_source(ip.source()) => {}
                result => result?,
            }
            let datagram = parse_datagram(tx, &ip, checksum_status)?;
            if tx.egress().handoff().index() != 0 {
                return Ok(FrameAction::HandOff(0));
            }
            on_packet(tx, datagram);
            return Ok(FrameAction::None);
        }
        _ => return Err(DropCause::Unsupported),
    };
    if kind != MessageKind::NeighborDiscovery {
        check_addresses(tx, &ip, origin)?;
    }
    match kind {
        MessageKind::NeighborDiscovery => tx
            .discovery()
            .handle_ndisc(&ip)
            .map(|()| FrameAction::CopyToKernel(None)),
        MessageKind::EchoRequest => tx.send_echo_reply(&ip).map(|()| FrameAction::None),
        MessageKind::TooBig => {
            let TooBig {
                local,
                remote,
                sequence,
                mtu,
            } = TooBig::parse(&mut ip)?;
            let owner = Some(steering.steer_remote_flow(local, remote))
                .filter(|&shard| shard != tx.egress().handoff().index());
            if owner.is_none() {
                on_packet(
                    tx,
                    Packet::TooBig {
                        local,
                        remote,
                        sequence,
                        mtu,
                    },
                );
            }
            Ok(FrameAction::CopyToKernel(owner))
        }
    }
}

fn parse_datagram<'a>(
    tx: &Transmitter,
    ip: &'a IpPacket,
    checksum_status: RxChecksum,
) -> Result<Packet<'a>, DropCause> {
    let header = ip.payload().first_chunk::<{ ip::UDP_HEADER_LEN }>();
    let &[.., len_high, len_low, sum_high, sum_low] = header.ok_or(DropCause::Malformed)?;
    let (remote, local) = ip.endpoints();
    if local.port() != ROCE_PORT || !tx.egress().handoff().shared().accepts_datagrams() {
        return Err(DropCause::Unsupported);
    }
    if usize::from(u16::from_be_bytes([len_high, len_low])) != ip.payload().len() {
        return Err(DropCause::Malformed);
    }
    // RoCEv2 relies on its ICRC and sends a zero UDP checksum, also over IPv6.
    if [sum_high, sum_low] != [0, 0] {
        ip.verify(checksum_status)?;
    } else if !ip.is_header_checksum_valid() {
        return Err(DropCause::Checksum);
    }
    Ok(Packet::Datagram {
        local,
        remote,
        ip: ip.bytes,
        udp_offset: ip.header_len,
    })
}
