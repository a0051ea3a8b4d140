//! Generic receive offload: merges the consecutive segments of one TCP flow in a burst, so that the
//! layers above handle one packet. Each payload is copied in the pass that verifies its checksum.

use crate::device::RxChecksum;
use crate::ethernet::ParsedHeader;
use crate::ip::{self, IpPacket, TCP_CHECKSUM_OFFSET, TCP_FLAGS_OFFSET, TCP_SEQUENCE_OFFSET};

/// The maximum length of a merged frame. It is still in the L1 cache when its payload is placed.
const CAPACITY: usize = 12 << 10;
/// A shorter frame is not full-sized on any path, so no further segment is expected after it.
const MIN_FIRST_FRAME_LEN: usize = 512;
/// The maximum length of the headers: Ethernet with a VLAN tag, IPv6, and TCP with timestamps.
const MAX_HEADERS_LEN: usize = 96;

/// The positions of a frame's headers.
#[derive(Clone, Copy, Default)]
struct Layout {
    ether_type: u16,
    ip_offset: usize,
    tcp_offset: usize,
    payload_offset: usize,
}

pub struct Coalescer {
    /// The first frame, followed by the payloads of the others.
    buffer: Box<[u8; CAPACITY]>,
    /// The length of the merged frame, or 0 if there is none.
    len: usize,
    layout: Layout,
    /// The header bits in which a frame must equal the first.
    mask: [u8; MAX_HEADERS_LEN],
    next_sequence: u32,
}

impl Coalescer {
    pub fn new() -> Self {
        Self {
            buffer: Box::new([0; _]),
            len: 0,
            layout: Layout::default(),
            mask: [0; _],
            next_sequence: 0,
        }
    }

    /// Merges `frame` with its predecessors, or passes it to `deliver` after them.
    #[inline(always)]
    pub fn push(
        &mut self,
        frame: &mut [u8],
        status: RxChecksum,
        deliver: &mut impl FnMut(&mut [u8], RxChecksum),
    ) {
        if self.len > 0 && self.has_same_headers(frame) && self.try_append(frame, status).is_some()
        {
            return;
        }
        self.flush(deliver);
        let is_candidate = (MIN_FIRST_FRAME_LEN..=CAPACITY / 2).contains(&frame.len());
        if !is_candidate || self.try_start(frame, status).is_none() {
            deliver(frame, status);
        }
    }

    /// Passes the merged frame, if there is one, to `deliver`. Its TCP checksum field is stale.
    #[inline(always)]
    pub fn flush(&mut self, deliver: &mut impl FnMut(&mut [u8], RxChecksum)) {
        if self.len > 0 {
            deliver(self.take_frame(), RxChecksum::Verified);
        }
    }

    #[inline(never)]
    fn take_frame(&mut self) -> &mut [u8] {
        let frame = &mut self.buffer[..std::mem::take(&mut self.len)];
        if let Ok(mut ip) = IpPacket::from_prefix(&mut frame[self.layout.ip_offset..]) {
            ip.set_total_len(ip.bytes.len());
            ip.fill_header_checksum();
        }
        frame
    }

    #[inline(always)]
    fn has_same_headers(&self, frame: &[u8]) -> bool {
        let Some(headers) = frame.first_chunk::<MAX_HEADERS_LEN>() else {
            return false;
        };
        let get_difference =
            |index: usize| (headers[index] ^ self.buffer[index]) & self.mask[index];
        (0..MAX_HEADERS_LEN).fold(0, |bits, index| bits | get_difference(index)) == 0
    }

    /// Starts a merged frame if `frame` is a valid data segment that announces more data.
    #[inline(never)]
    fn try_start(&mut self, frame: &mut [u8], status: RxChecksum) -> Option<()> {
        let ethernet = ParsedHeader::parse(frame).ok()?;
        let ip = IpPacket::parse(ethernet.ether_type, &mut frame[ethernet.len..]).ok()?;
        let tcp_offset = ethernet.len + ip.header_len;
        let payload_offset = tcp_offset + ip.tcp_header_len().ok()?;
        let is_mergeable = ip.protocol() == ip::TCP
            && !ip.is_fragment()
            && ip.payload()[TCP_FLAGS_OFFSET] & !ip::TCP_ECE == ip::TCP_ACK
            && payload_offset <= MAX_HEADERS_LEN;
        is_mergeable.then_some(())?;

        self.mask = [0; _];
        self.mask[..payload_offset].fill(0xFF);
        let ip_mask = &mut self.mask[ethernet.len..];
        if ip.is_ipv6 {
            ip_mask[4..6].fill(0);
        } else {
            // The length and the ID, and the checksum.
            ip_mask[2..6].fill(0);
            ip_mask[10..12].fill(0);
        }
        let tcp_mask = &mut self.mask[tcp_offset..];
        tcp_mask[TCP_SEQUENCE_OFFSET..][..4].fill(0);
        tcp_mask[TCP_CHECKSUM_OFFSET..][..2].fill(0);
        tcp_mask[TCP_FLAGS_OFFSET] = !ip::TCP_PSH;

        self.layout = Layout {
            ether_type: ethernet.ether_type,
            ip_offset: ethernet.len,
            tcp_offset,
            payload_offset,
        };
        (self.len, self.next_sequence) = (payload_offset, ip.tcp_sequence());
        self.buffer[..MAX_HEADERS_LEN].copy_from_slice(&frame[..MAX_HEADERS_LEN]);
        let result = self.try_append(frame, status);
        if result.is_none() {
            self.len = 0;
        }
        result
    }

    /// Appends the payload of `frame`, which has the first frame's headers, if it is valid, is next
    /// in sequence and fits.
    #[inline(never)]
    fn try_append(&mut self, frame: &mut [u8], status: RxChecksum) -> Option<()> {
        let Layout {
            ether_type,
            ip_offset,
            tcp_offset,
            payload_offset,
        } = self.layout;
        let ip = IpPacket::parse(ether_type, &mut frame[ip_offset..]).ok()?;
        let payload_len = (ip_offset + ip.bytes.len()).checked_sub(payload_offset)?;
        let output = self.buffer.get_mut(self.len..self.len + payload_len)?;
        let is_next = payload_len > 0 && ip.tcp_sequence() == self.next_sequence;
        (is_next && ip.verify_and_copy(status, output)).then_some(())?;
        self.len += payload_len;
        self.next_sequence = self.next_sequence.wrapping_add(payload_len as u32);
        self.buffer[tcp_offset + TCP_FLAGS_OFFSET] |= ip.payload()[TCP_FLAGS_OFFSET];
        Some(())
    }
}
