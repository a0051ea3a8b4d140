//! Parsing of received segments.

use smoltcp::wire::{TcpOption, TcpPacket};

/// NOP, NOP, and the kind and length of the timestamps option: the layout of RFC 7323 appendix A.
pub(crate) const TIMESTAMP_PREFIX: [u8; 4] = [1, 1, 8, 10];

/// The left and right edge of each SACK block. Three fit beside the timestamps option.
pub(crate) type SackBlocks = [Option<(u32, u32)>; 3];

/// The TCP options that this implementation uses.
#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    /// TSval and TSecr.
    pub timestamp: Option<(u32, u32)>,
    pub sack: SackBlocks,
    pub mss: Option<u16>,
    pub scale: Option<u8>,
    pub sack_permitted: bool,
}

impl Options {
    /// Parses `bytes`, stopping at the first malformed option.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Self {
        match bytes.as_chunks() {
            ([TIMESTAMP_PREFIX, value, echo], []) => Self {
                timestamp: Some((u32::from_be_bytes(*value), u32::from_be_bytes(*echo))),
                ..Self::default()
            },
            _ => Self::parse_slow_path(bytes),
        }
    }

    fn parse_slow_path(mut bytes: &[u8]) -> Self {
        let mut options = Self::default();
        while let Ok((rest, option)) = TcpOption::parse(bytes) {
            match option {
                TcpOption::EndOfList => break,
                TcpOption::MaxSegmentSize(mss) => options.mss = Some(mss),
                // RFC 7323 §2.3: a larger shift counts as 14.
                TcpOption::WindowScale(shift) => options.scale = Some(shift.min(14)),
                TcpOption::SackPermitted => options.sack_permitted = true,
                TcpOption::SackRange(blocks) => options.sack = blocks,
                TcpOption::TimeStamp { tsval, tsecr } => options.timestamp = Some((tsval, tsecr)),
                TcpOption::NoOperation | TcpOption::Unknown { .. } => {}
            }
            bytes = rest;
        }
        options
    }
}

/// A parsed TCP header and the IP packet that contains it.
pub struct Segment<'a> {
    pub(crate) sequence: u32,
    pub(crate) ack: Option<u32>,
    pub(crate) window: u16,
    pub(crate) syn: bool,
    pub(crate) fin: bool,
    pub(crate) rst: bool,
    pub(crate) ece: bool,
    pub(crate) cwr: bool,
    pub(crate) options: Options,
    pub(crate) packet: &'a [u8],
    pub(crate) payload_offset: usize,
}

impl<'a> Segment<'a> {
    /// Parses `packet`, whose IP header is `tcp_offset` bytes long. Returns `None` if a header is
    /// truncated.
    #[inline]
    pub fn parse(packet: &'a [u8], tcp_offset: usize) -> Option<Self> {
        let tcp = TcpPacket::new_checked(packet.get(tcp_offset.max(20)..)?).ok()?;
        Some(Self {
            sequence: tcp.seq_number().0 as u32,
            ack: tcp.ack().then(|| tcp.ack_number().0 as u32),
            window: tcp.window_len(),
            syn: tcp.syn(),
            fin: tcp.fin(),
            rst: tcp.rst(),
            ece: tcp.ece(),
            cwr: tcp.cwr(),
            options: Options::parse(tcp.options()),
            payload_offset: packet.len() - tcp.payload().len(),
            packet,
        })
    }

    /// Whether this is a SYN without ACK, RST or FIN.
    pub fn is_connection_request(&self) -> bool {
        self.syn && self.ack.is_none() && !self.rst && !self.fin
    }

    /// The whole IP packet.
    pub fn packet(&self) -> &[u8] {
        self.packet
    }

    /// Whether the IP header's ECN field is CE (RFC 3168 §5).
    #[inline]
    pub(crate) fn is_congestion_experienced(&self) -> bool {
        let mask = if self.packet[0] >> 4 == 4 { 0x03 } else { 0x30 };
        self.packet[1] & mask == mask
    }

    #[inline]
    pub(crate) fn payload(&self) -> &'a [u8] {
        &self.packet[self.payload_offset..]
    }

    #[inline]
    pub(crate) fn payload_len(&self) -> usize {
        self.packet.len() - self.payload_offset
    }
}

/// Returns the 64-bit stream position nearest to `reference` whose low 32 bits are `low_bits`.
#[inline]
pub(crate) fn unwrap_sequence(low_bits: u32, reference: i64) -> i64 {
    reference + i64::from(low_bits.wrapping_sub(reference as u32) as i32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequence_unwraps_across_32_bit_boundary() {
        assert_eq!(unwrap_sequence(5, 0xFFFF_FFF0), 0x1_0000_0005);
        assert_eq!(unwrap_sequence(0xFFFF_FFF0, 0x1_0000_0005), 0xFFFF_FFF0);
        assert_eq!(unwrap_sequence(u32::MAX, 0), -1);
    }

    #[test]
    fn linux_syn_options_are_parsed() {
        let bytes = [
            2, 4, 5, 180, 4, 2, 8, 10, 0, 0, 1, 2, 0, 0, 0, 0, 1, 3, 3, 7,
        ];
        let options = Options::parse(&bytes);
        assert_eq!((options.mss, options.scale), (Some(1460), Some(7)));
        assert_eq!(
            (options.timestamp, options.sack_permitted),
            (Some((258, 0)), true)
        );
    }
}
