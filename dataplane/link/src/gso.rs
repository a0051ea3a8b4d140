//! Generic segmentation offload: builds the frames of one TCP packet from one copy of its headers.

use crate::checksum::Checksum;
use crate::device::{TcpOffload, TxFrame};
use crate::ethernet::{self, Header};
use crate::ip::{self, IpPacket, TCP_CHECKSUM_OFFSET, TCP_FLAGS_OFFSET, TCP_SEQUENCE_OFFSET};

/// The maximum length of an IPv4 or a TCP header with options.
const MAX_HEADER_LEN: usize = 60;

/// Who computes the TCP checksum of a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChecksumMode {
    Software,
    Offload,
    /// Loopback frames need none.
    Omit,
}

/// The Ethernet, IP and TCP headers of an outgoing packet.
pub struct HeaderTemplate {
    bytes: [u8; ethernet::VLAN_HEADER_LEN + 2 * MAX_HEADER_LEN],
    len: usize,
    /// The offsets of the headers.
    layout: TcpOffload,
}

impl HeaderTemplate {
    /// `write_headers` writes the first `headers_len` bytes of its argument: an IP and a TCP
    /// header. Returns `None` if those are malformed.
    #[inline(always)]
    pub fn new(
        ethernet: &Header,
        headers_len: usize,
        write_headers: impl FnOnce(&mut [u8]),
    ) -> Option<Self> {
        let mut bytes = [0; _];
        let packet = ethernet.write(&mut bytes);
        write_headers(packet);
        let ip = IpPacket::from_prefix(packet.get_mut(..headers_len)?).ok()?;
        let layout = TcpOffload {
            l2_len: ethernet.len() as u8,
            l3_len: ip.header_len as u8,
            ipv6: ip.is_ipv6,
            segment_size: 0,
        };
        (ip.payload().len() >= ip::TCP_HEADER_LEN).then_some(())?;
        let len = ethernet.len() + headers_len;
        Some(Self { bytes, len, layout })
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    /// Returns the request for checksum offload, and for TSO if `segment_size` is nonzero.
    #[inline]
    pub fn create_offload(&self, segment_size: u16) -> TcpOffload {
        TcpOffload {
            segment_size,
            ..self.layout
        }
    }

    /// Sets the IP header's length and checksum for `payload_len` bytes after the TCP header.
    /// Returns the sum of the pseudo-header and the TCP header.
    pub fn set_payload_len(&mut self, payload_len: usize) -> Checksum {
        let mut ip = IpPacket {
            bytes: &mut self.bytes[self.layout.l2_len.into()..self.len],
            header_len: self.layout.l3_len.into(),
            is_ipv6: self.layout.ipv6,
        };
        ip.set_total_len(ip.bytes.len() + payload_len);
        ip.fill_header_checksum();
        ip.payload_sum().add_word(payload_len as u16)
    }

    #[inline]
    fn get_tcp_offset(&self) -> usize {
        usize::from(self.layout.l2_len + self.layout.l3_len)
    }
}

/// Yields the frames of one packet.
pub struct Segmenter<'a> {
    /// Its sequence number and checksum are zero.
    headers: HeaderTemplate,
    /// The sum of the pseudo-header and of the TCP header in `headers`.
    header_sum: Checksum,
    sequence: u32,
    last_flags: u8,
    data: &'a [u8],
    segment_size: usize,
    checksum_mode: ChecksumMode,
}

impl<'a> Segmenter<'a> {
    /// `segment_size` is not 0.
    pub fn new(
        mut headers: HeaderTemplate,
        data: &'a [u8],
        segment_size: usize,
        checksum_mode: ChecksumMode,
    ) -> Self {
        let tcp_offset = headers.get_tcp_offset();
        let tcp = &mut headers.bytes[tcp_offset..];
        let sequence = std::mem::take(&mut tcp[TCP_SEQUENCE_OFFSET..].as_chunks_mut().0[0]);
        tcp[TCP_CHECKSUM_OFFSET..][..2].fill(0);
        let last_flags = tcp[TCP_FLAGS_OFFSET];
        tcp[TCP_FLAGS_OFFSET] &= !(ip::TCP_FIN | ip::TCP_PSH);
        Self {
            header_sum: headers.set_payload_len(segment_size),
            headers,
            sequence: u32::from_be_bytes(sequence),
            last_flags,
            data,
            segment_size,
            checksum_mode,
        }
    }

    /// The length of the longest frame.
    #[inline]
    pub fn max_frame_len(&self) -> usize {
        self.headers.len + self.segment_size.min(self.data.len())
    }

    /// Writes the next frame into `buffer`, which it never reads. The payload is summed as it is
    /// copied.
    #[inline(always)]
    pub fn write_frame(&mut self, buffer: &mut [u8]) -> TxFrame {
        let (payload, rest) = self.data.split_at(self.segment_size.min(self.data.len()));
        let tcp_offset = self.headers.get_tcp_offset();
        self.data = rest;
        if self.data.is_empty() {
            self.headers.bytes[tcp_offset + TCP_FLAGS_OFFSET] = self.last_flags;
            self.header_sum = self.headers.set_payload_len(payload.len());
        }
        let len = self.headers.len + payload.len();
        let (headers, output) = buffer[..len].split_at_mut(self.headers.len);
        headers.copy_from_slice(self.headers.as_bytes());
        let (tcp, sequence) = (&mut headers[tcp_offset..], self.sequence.to_be_bytes());
        tcp[TCP_SEQUENCE_OFFSET..][..4].copy_from_slice(&sequence);
        self.sequence = self.sequence.wrapping_add(payload.len() as u32);
        if self.checksum_mode == ChecksumMode::Software {
            let sum = Checksum::from_copy(payload, output).add_sum(self.header_sum);
            tcp[TCP_CHECKSUM_OFFSET..][..2].copy_from_slice(&sum.add_bytes(&sequence).to_field());
        } else {
            output.copy_from_slice(payload);
        }
        let is_offloaded = self.checksum_mode == ChecksumMode::Offload;
        let offload = is_offloaded.then_some(self.headers.layout);
        TxFrame { len, offload }
    }
}
