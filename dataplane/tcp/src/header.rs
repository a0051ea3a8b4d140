//! IP and TCP headers of outgoing segments.

use std::net::SocketAddr;

use rnic_link::{Route, Transmitter};
use smoltcp::wire::{Ipv4Packet, Ipv6Packet};

use crate::segment::{SackBlocks, Segment, TIMESTAMP_PREFIX};

pub(crate) const FIN: u8 = 0x01;
pub(crate) const SYN: u8 = 0x02;
pub(crate) const RST: u8 = 0x04;
pub(crate) const PSH: u8 = 0x08;
pub(crate) const ACK: u8 = 0x10;
pub(crate) const ECE: u8 = 0x40;
pub(crate) const CWR: u8 = 0x80;
/// ECT(0) in the IP header's ECN field.
const ECN_CAPABLE: u8 = 0b10;

pub(crate) const TIMESTAMP_LEN: usize = 12;
const TCP_HEADER_LEN: usize = 20;
const PROTOCOL: u8 = 6;
const HOP_LIMIT: u8 = 64;
/// The length of an IPv6 header plus a TCP header with the maximum length of options.
const MAX_LEN: usize = 40 + TCP_HEADER_LEN + 40;
/// The length of an IPv6 header plus a TCP header with timestamps.
const DATA_HEADER_LEN: usize = 40 + TCP_HEADER_LEN + TIMESTAMP_LEN;

/// An IP and TCP header template. Consecutive segments differ only in length, sequence number and
/// flags.
#[derive(Clone, Copy)]
pub(crate) struct Header {
    bytes: [u8; MAX_LEN],
    tcp_offset: u8,
    len: u8,
    // These fields change often. Storing them in `bytes` would cause a store-forwarding stall when
    // `bytes` is copied.
    ack: u32,
    window: u16,
    timestamp: Option<(u32, u32)>,
    /// The flags that every segment carries.
    common_flags: u8,
    /// The ECN field's bits in the second byte of the IP header.
    ecn_bits: u8,
}

impl Header {
    pub fn new(local: SocketAddr, remote: SocketAddr) -> Self {
        let mut bytes = [0; MAX_LEN];
        let tcp_offset = match (local, remote) {
            (SocketAddr::V4(local), SocketAddr::V4(remote)) => {
                let mut ip = Ipv4Packet::new_unchecked(&mut bytes[..]);
                ip.set_version(4);
                ip.set_header_len(20);
                ip.set_dont_frag(true);
                ip.set_hop_limit(HOP_LIMIT);
                ip.set_next_header(PROTOCOL.into());
                ip.set_src_addr(*local.ip());
                ip.set_dst_addr(*remote.ip());
                20
            }
            _ => {
                let address = |endpoint: SocketAddr| match endpoint {
                    SocketAddr::V4(endpoint) => endpoint.ip().to_ipv6_mapped(),
                    SocketAddr::V6(endpoint) => *endpoint.ip(),
                };
                let mut ip = Ipv6Packet::new_unchecked(&mut bytes[..]);
                ip.set_version(6);
                ip.set_hop_limit(HOP_LIMIT);
                ip.set_next_header(PROTOCOL.into());
                ip.set_src_addr(address(local));
                ip.set_dst_addr(address(remote));
                40
            }
        };
        let mut header = Self {
            bytes,
            tcp_offset,
            len: tcp_offset + TCP_HEADER_LEN as u8,
            ack: 0,
            window: 0,
            timestamp: None,
            common_flags: 0,
            ecn_bits: 0,
        };
        header.write_field(0, local.port().to_be_bytes());
        header.write_field(2, remote.port().to_be_bytes());
        header
    }

    #[inline]
    fn write_field<const N: usize>(&mut self, offset: usize, field: [u8; N]) {
        self.bytes[usize::from(self.tcp_offset) + offset..][..N].copy_from_slice(&field);
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len.into()
    }

    /// The length of the IP and TCP headers without options.
    pub fn fixed_len(&self) -> usize {
        usize::from(self.tcp_offset) + TCP_HEADER_LEN
    }

    #[inline]
    pub fn set_ack(&mut self, ack: u32, window: u16) {
        (self.ack, self.window) = (ack, window);
    }

    #[inline]
    pub fn set_ece(&mut self, has_ece: bool) {
        self.common_flags = if has_ece { ECE } else { 0 };
    }

    #[inline]
    pub fn set_ecn_capable(&mut self) {
        self.ecn_bits = if self.tcp_offset == 20 {
            ECN_CAPABLE
        } else {
            ECN_CAPABLE << 4
        };
    }

    /// Sets the DSCP to the upper six bits of `traffic_class`.
    pub fn set_traffic_class(&mut self, traffic_class: u8) {
        match self.tcp_offset {
            20 => Ipv4Packet::new_unchecked(&mut self.bytes[..]).set_dscp(traffic_class >> 2),
            _ => {
                Ipv6Packet::new_unchecked(&mut self.bytes[..]).set_traffic_class(traffic_class & !3)
            }
        }
    }

    #[inline]
    fn add_option_word(&mut self, word: [u8; 4]) {
        self.write_field(usize::from(self.len - self.tcp_offset), word);
        self.len += 4;
    }

    /// Adds the timestamps option. Call it before adding any other option.
    #[inline]
    pub fn add_timestamp(&mut self, value: u32, echo_reply: u32) {
        self.timestamp = Some((value, echo_reply));
        self.len += TIMESTAMP_LEN as u8;
    }

    /// Adds the SACK option, unless `blocks` is empty.
    pub fn add_sack(&mut self, blocks: SackBlocks) {
        let block_count = blocks.iter().flatten().count() as u8;
        if block_count > 0 {
            self.add_option_word([1, 1, 5, 2 + 8 * block_count]);
        }
        for (left, right) in blocks.into_iter().flatten() {
            self.add_option_word(left.to_be_bytes());
            self.add_option_word(right.to_be_bytes());
        }
    }

    pub fn add_syn_options(&mut self, mss: u16, scale: Option<u8>, sack_permitted: bool) {
        let [high, low] = mss.to_be_bytes();
        self.add_option_word([2, 4, high, low]);
        if let Some(shift) = scale {
            self.add_option_word([1, 3, 3, shift]);
        }
        if sack_permitted {
            self.add_option_word([1, 1, 4, 2]);
        }
    }

    /// Sends one segment. `control` is its sequence number and flags. Returns false if the port is
    /// full.
    #[inline]
    pub fn send(
        &self,
        tx: &mut Transmitter,
        route: &Route,
        control: (u32, u8),
        payload: &[u8],
    ) -> bool {
        self.send_segments(tx, route, control, payload, 0)
    }

    /// Like [`Self::send`]. A nonzero `segment_size` requests TSO or GSO with that payload size.
    #[inline]
    pub fn send_segments(
        &self,
        tx: &mut Transmitter,
        route: &Route,
        (sequence, flags): (u32, u8),
        payload: &[u8],
        segment_size: u16,
    ) -> bool {
        let (tcp_offset, len) = (usize::from(self.tcp_offset), usize::from(self.len));
        let total_len = len + payload.len();
        tx.send_tcp(route, len, payload, segment_size, |packet| {
            match packet.first_chunk_mut::<DATA_HEADER_LEN>() {
                // A fixed-size copy compiles to a few moves. The payload overwrites the excess.
                Some(start) if len <= DATA_HEADER_LEN => {
                    start.copy_from_slice(&self.bytes[..DATA_HEADER_LEN])
                }
                _ => packet[..len].copy_from_slice(&self.bytes[..len]),
            }
            packet[1] = self.bytes[1] | self.ecn_bits;
            let (field, field_value) = if tcp_offset == 20 {
                (2, total_len)
            } else {
                (4, total_len - tcp_offset)
            };
            packet[field..field + 2].copy_from_slice(&(field_value as u16).to_be_bytes());
            let [high, low] = self.window.to_be_bytes();
            let words = packet[tcp_offset..len].as_chunks_mut().0;
            words[1] = sequence.to_be_bytes();
            words[2] = self.ack.to_be_bytes();
            words[3] = [
                ((len - tcp_offset) << 2) as u8,
                flags | self.common_flags,
                high,
                low,
            ];
            if let Some((value, echo_reply)) = self.timestamp {
                words[5] = TIMESTAMP_PREFIX;
                words[6] = value.to_be_bytes();
                words[7] = echo_reply.to_be_bytes();
            }
        })
    }
}

/// Sends an RST in reply to a segment that matches no connection (RFC 9293 §3.10.7.1).
pub fn send_reset(tx: &mut Transmitter, local: SocketAddr, remote: SocketAddr, segment: &Segment) {
    if segment.rst {
        return;
    }
    let mut header = Header::new(local, remote);
    let control = match segment.ack {
        Some(ack) => (ack, RST),
        None => {
            let len =
                segment.payload_len() as u32 + u32::from(segment.syn) + u32::from(segment.fin);
            header.set_ack(segment.sequence.wrapping_add(len), 0);
            (0, RST | ACK)
        }
    };
    let route = tx.create_reply_route(local.ip(), remote.ip());
    header.send(tx, &route, control, &[]);
}
