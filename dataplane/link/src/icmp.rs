//! ICMP and ICMPv6: echo and Packet Too Big.

use std::net::SocketAddr;

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, IpRepr};

use crate::checksum::Checksum;
use crate::counters::DropCause;
use crate::egress::Egress;
use crate::ethernet::{self, Mac};
use crate::interface::Interface;
use crate::ip::{self, IpPacket};

const HEADER_LEN: usize = 8;
const HOP_LIMIT: u8 = 64;

/// The supported message types.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MessageKind {
    EchoRequest,
    TooBig,
    NeighborDiscovery,
}

/// Verifies the message's checksums and returns its type.
pub fn classify_message(ip: &IpPacket) -> Result<MessageKind, DropCause> {
    let Some(&[kind, code, ..]) = ip.payload().first_chunk::<HEADER_LEN>() else {
        return Err(DropCause::Malformed);
    };
    if !ip.is_header_checksum_valid() || !sum_message(ip).is_valid() {
        return Err(DropCause::Checksum);
    }
    match (ip.is_ipv6, kind, code) {
        (false, 8, 0) | (true, 128, 0) => Ok(MessageKind::EchoRequest),
        (false, 3, 4) | (true, 2, _) => Ok(MessageKind::TooBig),
        (true, 135 | 136, _) => Ok(MessageKind::NeighborDiscovery),
        _ => Err(DropCause::Unsupported),
    }
}

fn sum_message(ip: &IpPacket) -> Checksum {
    match ip.is_ipv6 {
        false => Checksum::default().add_bytes(ip.payload()),
        true => ip.payload_sum(),
    }
}

pub fn send_echo_reply(
    interface: &Interface,
    egress: &mut Egress,
    requester_mac: Mac,
    request: &IpPacket,
) -> Result<(), DropCause> {
    let (protocol, kind) = match request.is_ipv6 {
        false => (IpProtocol::Icmp, 0),
        true => (IpProtocol::Icmpv6, 129),
    };
    let (from, to, message) = (request.destination(), request.source(), request.payload());
    let ip = IpRepr::new(from.into(), to.into(), protocol, message.len(), HOP_LIMIT);
    if ip.buffer_len() > interface.mtu.into() {
        return Err(DropCause::Unsupported);
    }
    let header = interface
        .l2_address
        .header(requester_mac, ethernet::get_ether_type(to));
    egress.send_packet(false, &header, ip.buffer_len(), |bytes| {
        let header_len = ip.header_len();
        ip.emit(&mut *bytes, &ChecksumCapabilities::default());
        bytes[header_len] = kind;
        bytes[header_len + 4..].copy_from_slice(&message[4..]);
        let reply = IpPacket {
            bytes,
            header_len,
            is_ipv6: request.is_ipv6,
        };
        let field = sum_message(&reply).to_field();
        reply.bytes[header_len + 2..][..2].copy_from_slice(&field);
    });
    Ok(())
}

/// An ICMP Fragmentation Needed or ICMPv6 Packet Too Big message for a TCP segment.
pub struct TooBig {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub sequence: u32,
    pub mtu: usize,
}

impl TooBig {
    /// Parses a message of type [`MessageKind::TooBig`] (RFC 1191 §4, RFC 4443 §3.2).
    pub fn parse(ip: &mut IpPacket) -> Result<Self, DropCause> {
        let (is_ipv6, local_ip) = (ip.is_ipv6, ip.destination());
        let message = ip.bytes[ip.header_len..].split_first_chunk_mut::<HEADER_LEN>();
        let (&mut [.., a, b, c, d], original) = message.ok_or(DropCause::Malformed)?;
        // Clamp to the packet size that every host must support, so that a forged message cannot
        // force a smaller one.
        let mtu = match is_ipv6 {
            false => u32::from_be_bytes([0, 0, c, d]).max(576),
            true => u32::from_be_bytes([a, b, c, d]).max(1280),
        };
        let original = IpPacket::from_prefix(original)?;
        let Some(&[_, _, _, _, a, b, c, d]) = original.payload().first_chunk() else {
            return Err(DropCause::Malformed);
        };
        if original.protocol() != ip::TCP || original.source() != local_ip {
            return Err(DropCause::Unsupported);
        }
        let (local, remote) = original.endpoints();
        Ok(Self {
            local,
            remote,
            sequence: u32::from_be_bytes([a, b, c, d]),
            mtu: mtu as usize,
        })
    }
}
