//! A checked view of an IPv4 or IPv6 packet, and the checksums that cover it.

use std::net::{IpAddr, SocketAddr};

use crate::checksum::Checksum;
use crate::counters::DropCause;
use crate::device::RxChecksum;
use crate::ethernet;

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;

pub const IPV4_HEADER_LEN: usize = 20;
pub const IPV6_HEADER_LEN: usize = 40;
pub const TCP_HEADER_LEN: usize = 20;
pub const UDP_HEADER_LEN: usize = 8;

pub const TCP_FIN: u8 = 0x01;
pub const TCP_PSH: u8 = 0x08;
pub const TCP_ACK: u8 = 0x10;
pub const TCP_ECE: u8 = 0x40;

/// The "more fragments" flag and the offset.
const FRAGMENT_MASK: u16 = 0x3FFF;
const IPV4_CHECKSUM_OFFSET: usize = 10;
pub const TCP_SEQUENCE_OFFSET: usize = 4;
pub const TCP_FLAGS_OFFSET: usize = 13;
pub const TCP_CHECKSUM_OFFSET: usize = 16;
const UDP_CHECKSUM_OFFSET: usize = 6;

/// A packet with a complete IP header, trimmed to the header's total length.
pub struct IpPacket<'a> {
    pub bytes: &'a mut [u8],
    pub header_len: usize,
    pub is_ipv6: bool,
}

impl<'a> IpPacket<'a> {
    /// Parses the payload of an Ethernet frame of type `ether_type`.
    #[inline(always)]
    pub fn parse(ether_type: u16, bytes: &'a mut [u8]) -> Result<Self, DropCause> {
        if ether_type != ethernet::IPV4 && ether_type != ethernet::IPV6 {
            return Err(DropCause::Unsupported);
        }
        let mut ip = Self::from_prefix(bytes)?;
        let len = ip.total_len();
        if ip.is_ipv6 != (ether_type == ethernet::IPV6) || len < ip.header_len {
            return Err(DropCause::Malformed);
        }
        ip.bytes = ip.bytes.get_mut(..len).ok_or(DropCause::Malformed)?;
        Ok(ip)
    }

    /// Returns the total length if `bytes` is a complete, unfragmented IPv4 packet with no IP
    /// options and a TCP header. Code inlined after this check is specialized for that layout.
    #[inline(always)]
    pub fn get_fast_path_len(bytes: &[u8]) -> Option<usize> {
        const MIN_LEN: usize = IPV4_HEADER_LEN + TCP_HEADER_LEN;
        let head: &[u8; MIN_LEN] = bytes.first_chunk()?;
        let len = usize::from(u16::from_be_bytes([head[2], head[3]]));
        let is_unfragmented = u16::from_be_bytes([head[6], head[7]]) & FRAGMENT_MASK == 0;
        (head[0] == 0x45
            && head[9] == TCP
            && is_unfragmented
            && len >= MIN_LEN
            && len <= bytes.len())
        .then_some(len)
    }

    /// Wraps a packet that passed [`Self::get_fast_path_len`].
    #[inline(always)]
    pub fn from_fast_path(bytes: &'a mut [u8]) -> Self {
        Self {
            bytes,
            header_len: IPV4_HEADER_LEN,
            is_ipv6: false,
        }
    }

    /// Parses a possibly truncated packet, such as an ICMP error contains. Ignores the length
    /// field.
    #[inline(always)]
    pub fn from_prefix(bytes: &'a mut [u8]) -> Result<Self, DropCause> {
        let (is_ipv6, header_len) = match bytes.first() {
            Some(first @ 0x45..=0x4F) => (false, usize::from(first & 0xF) * 4),
            Some(0x60..=0x6F) => (true, IPV6_HEADER_LEN),
            _ => return Err(DropCause::Malformed),
        };
        if bytes.len() < header_len {
            return Err(DropCause::Malformed);
        }
        Ok(Self {
            bytes,
            header_len,
            is_ipv6,
        })
    }

    #[inline(always)]
    fn read_array<const N: usize>(&self, offset: usize) -> [u8; N] {
        let mut array = [0; N];
        array.copy_from_slice(&self.bytes[offset..offset + N]);
        array
    }

    #[inline(always)]
    fn read_u16(&self, offset: usize) -> u16 {
        u16::from_be_bytes(self.read_array(offset))
    }

    #[inline(always)]
    fn total_len(&self) -> usize {
        match self.is_ipv6 {
            false => self.read_u16(2).into(),
            true => usize::from(self.read_u16(4)) + IPV6_HEADER_LEN,
        }
    }

    /// Sets the header's length field for a packet of `total_len` bytes.
    pub fn set_total_len(&mut self, total_len: usize) {
        let (offset, len) = match self.is_ipv6 {
            false => (2, total_len),
            true => (4, total_len - IPV6_HEADER_LEN),
        };
        self.bytes[offset..offset + 2].copy_from_slice(&(len as u16).to_be_bytes());
    }

    #[inline(always)]
    pub fn source(&self) -> IpAddr {
        match self.is_ipv6 {
            false => self.read_array::<4>(12).into(),
            true => self.read_array::<16>(8).into(),
        }
    }

    #[inline(always)]
    pub fn destination(&self) -> IpAddr {
        match self.is_ipv6 {
            false => self.read_array::<4>(16).into(),
            true => self.read_array::<16>(24).into(),
        }
    }

    #[inline(always)]
    pub fn protocol(&self) -> u8 {
        self.bytes[if self.is_ipv6 { 6 } else { 9 }]
    }

    pub fn hop_limit(&self) -> u8 {
        self.bytes[if self.is_ipv6 { 7 } else { 8 }]
    }

    /// Whether this is an IPv4 fragment. An IPv6 fragment appears as an unsupported next header.
    #[inline(always)]
    pub fn is_fragment(&self) -> bool {
        !self.is_ipv6 && self.read_u16(6) & FRAGMENT_MASK != 0
    }

    #[inline(always)]
    pub fn payload(&self) -> &[u8] {
        &self.bytes[self.header_len..]
    }

    /// The source and destination socket addresses. The payload must be at least 4 bytes long.
    #[inline(always)]
    pub fn endpoints(&self) -> (SocketAddr, SocketAddr) {
        (
            SocketAddr::new(self.source(), self.read_u16(self.header_len)),
            SocketAddr::new(self.destination(), self.read_u16(self.header_len + 2)),
        )
    }

    /// The TCP sequence number. The TCP header must be complete.
    #[inline(always)]
    pub fn tcp_sequence(&self) -> u32 {
        u32::from_be_bytes(self.read_array(self.header_len + TCP_SEQUENCE_OFFSET))
    }

    /// The length of the TCP header including options. Fails if the header is truncated.
    #[inline(always)]
    pub fn tcp_header_len(&self) -> Result<usize, DropCause> {
        let len = self
            .payload()
            .get(12)
            .map(|&byte| usize::from(byte >> 4) * 4);
        len.filter(|len| (TCP_HEADER_LEN..=self.payload().len()).contains(len))
            .ok_or(DropCause::Malformed)
    }

    #[inline(always)]
    fn header_sum(&self) -> Checksum {
        let (fixed, options) = self.bytes[..self.header_len].split_at(IPV4_HEADER_LEN);
        match options {
            [] => Checksum::default().add_bytes(fixed),
            _ => Checksum::default().add_bytes(fixed).add_bytes(options),
        }
    }

    #[inline(always)]
    fn pseudo_header_sum(&self) -> Checksum {
        let sum = Checksum::default()
            .add_word(self.protocol().into())
            .add_word(self.payload().len() as u16);
        match self.is_ipv6 {
            false => sum.add_bytes(&self.bytes[12..IPV4_HEADER_LEN]),
            true => sum.add_bytes(&self.bytes[8..IPV6_HEADER_LEN]),
        }
    }

    /// The sum over the pseudo-header and the payload, as TCP, UDP and ICMPv6 use it.
    #[inline(always)]
    pub fn payload_sum(&self) -> Checksum {
        self.pseudo_header_sum().add_bytes(self.payload())
    }

    #[inline(always)]
    pub fn is_header_checksum_valid(&self) -> bool {
        self.is_ipv6 || self.header_sum().is_valid()
    }

    /// The offset of the TCP or UDP checksum field, if the packet has one.
    #[inline(always)]
    fn checksum_offset(&self) -> Option<usize> {
        let offset = match self.protocol() {
            TCP => self.header_len + TCP_CHECKSUM_OFFSET,
            UDP => self.header_len + UDP_CHECKSUM_OFFSET,
            _ => return None,
        };
        (offset + 2 <= self.bytes.len() && !self.is_fragment()).then_some(offset)
    }

    /// Whether the TCP or UDP checksum field holds only the pseudo-header sum, as a sender with
    /// checksum offload leaves it.
    #[inline(always)]
    pub fn has_partial_checksum(&self) -> bool {
        matches!(self.checksum_offset(), Some(offset) if self.read_u16(offset) == self.pseudo_header_sum().fold())
    }

    /// Verifies the checksums of a TCP or UDP packet, unless `checksum_status` already decides the
    /// result.
    #[inline(always)]
    pub fn verify(&self, checksum_status: RxChecksum) -> Result<(), DropCause> {
        let is_valid =
            (self.verify_headers(checksum_status)).unwrap_or_else(|| self.payload_sum().is_valid());
        is_valid.then_some(()).ok_or(DropCause::Checksum)
    }

    /// Like [`Self::verify`], and fills `output` with the packet's last bytes in the same pass.
    /// They must start at an even offset.
    #[inline(always)]
    pub fn verify_and_copy(&self, checksum_status: RxChecksum, output: &mut [u8]) -> bool {
        let (header, data) = (self.payload()).split_at(self.payload().len() - output.len());
        if let Some(is_valid) = self.verify_headers(checksum_status) {
            output.copy_from_slice(data);
            return is_valid;
        }
        let sum = Checksum::from_copy(data, output).add_sum(self.pseudo_header_sum());
        sum.add_bytes(header).is_valid()
    }

    /// Returns whether the packet is valid, or `None` if that depends on the sum of its payload.
    #[inline(always)]
    fn verify_headers(&self, checksum_status: RxChecksum) -> Option<bool> {
        match checksum_status {
            RxChecksum::Verified => Some(true),
            RxChecksum::Bad => Some(false),
            _ if !self.is_header_checksum_valid() => Some(false),
            RxChecksum::MayBePartial if self.has_partial_checksum() => Some(true),
            RxChecksum::MayBePartial | RxChecksum::Unchecked => None,
        }
    }

    #[inline(always)]
    pub fn fill_header_checksum(&mut self) {
        if !self.is_ipv6 {
            // Subtract the old field value instead of zeroing it, which would cause a
            // store-forwarding stall.
            let field = self
                .header_sum()
                .add_word(!self.read_u16(IPV4_CHECKSUM_OFFSET))
                .to_field();
            self.bytes[IPV4_CHECKSUM_OFFSET..IPV4_CHECKSUM_OFFSET + 2].copy_from_slice(&field);
        }
    }

    /// Computes the TCP or UDP checksum, ignoring the field's old value. `tail_sum` is the length
    /// and precomputed sum of the packet's last bytes, which must start at an even offset.
    #[inline(always)]
    pub fn fill_payload_checksum(&mut self, tail_sum: Option<(usize, Checksum)>) {
        let (summed_len, sum) = tail_sum.unwrap_or_default();
        if let Some(offset) = self.checksum_offset() {
            let rest = &self.bytes[self.header_len..self.bytes.len() - summed_len];
            let sum = self.pseudo_header_sum().add_sum(sum).add_bytes(rest);
            let field = match sum.add_word(!self.read_u16(offset)).to_field() {
                // RFC 768: a zero field means that the datagram has no checksum.
                [0, 0] if self.protocol() == UDP => [0xFF; 2],
                field => field,
            };
            self.bytes[offset..offset + 2].copy_from_slice(&field);
        }
    }
}
