//! DDP segment headers (RFC 5041 §4). The RsvdULP fields are opaque at this layer.

use rnic_queues::{Remote, Stag};

use super::msn::Msn;
use crate::bytes::{be32, be64, put};
use crate::error::StreamError;

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const VERSION_MASK: u8 = 0x03;
const VERSION: u8 = 0x01;

/// The header of a segment for a tagged buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaggedHeader {
    /// The L flag: the segment ends its message.
    pub is_last: bool,
    /// RsvdULP.
    pub ulp_control: u8,
    /// The STag and the tagged offset of the payload.
    pub sink: Remote,
}

impl TaggedHeader {
    /// Its length on the wire.
    pub const LEN: usize = 14;

    /// Returns its wire format.
    #[inline]
    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        put(
            &mut bytes,
            0,
            [TAGGED | encode_control(self.is_last), self.ulp_control],
        );
        put(&mut bytes, 2, self.sink.stag.0.to_be_bytes());
        put(&mut bytes, 6, self.sink.offset.to_be_bytes());
        bytes
    }
}

/// The header of a segment for an untagged buffer queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UntaggedHeader {
    /// The L flag: the segment ends its message.
    pub is_last: bool,
    /// The first byte of RsvdULP.
    pub ulp_control: u8,
    /// The other four bytes of RsvdULP.
    pub ulp_data: u32,
    /// The queue number.
    pub queue: u32,
    /// The message's sequence number on that queue.
    pub msn: Msn,
    /// The message offset of the payload.
    pub offset: u32,
}

impl UntaggedHeader {
    /// Its length on the wire.
    pub const LEN: usize = 18;

    /// Whether the segment is the only one of its message.
    #[inline]
    pub fn is_whole_message(&self) -> bool {
        self.is_last && self.offset == 0
    }

    /// Returns its wire format.
    #[inline]
    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        put(
            &mut bytes,
            0,
            [encode_control(self.is_last), self.ulp_control],
        );
        put(&mut bytes, 2, self.ulp_data.to_be_bytes());
        put(&mut bytes, 6, self.queue.to_be_bytes());
        put(&mut bytes, 10, self.msn.0.to_be_bytes());
        put(&mut bytes, 14, self.offset.to_be_bytes());
        bytes
    }
}

#[inline]
fn encode_control(is_last: bool) -> u8 {
    if is_last { LAST | VERSION } else { VERSION }
}

/// A received segment: its header and its payload.
pub(crate) enum DdpSegment<'a> {
    Tagged(TaggedHeader, &'a [u8]),
    Untagged(UntaggedHeader, &'a [u8]),
}

impl<'a> DdpSegment<'a> {
    /// Splits `ulpdu`, and checks its version and that its queue number is below `queue_count`.
    #[inline(always)]
    pub fn parse(ulpdu: &'a [u8], queue_count: u32) -> Result<Self, StreamError> {
        let ([control, ulp_control], _) = load_control(ulpdu).ok_or(StreamError::ShortSegment)?;
        let (is_tagged, is_last) = (control & TAGGED != 0, control & LAST != 0);
        if control & VERSION_MASK != VERSION {
            return Err(StreamError::DdpVersion { is_tagged });
        }
        if is_tagged {
            let sink = Remote {
                stag: Stag(be32(ulpdu, 2)),
                offset: be64(ulpdu, 6),
            };
            let header = TaggedHeader {
                is_last,
                ulp_control,
                sink,
            };
            return Ok(Self::Tagged(header, &ulpdu[TaggedHeader::LEN..]));
        }
        let queue = be32(ulpdu, 6);
        if queue >= queue_count {
            return Err(StreamError::Queue(queue));
        }
        let header = UntaggedHeader {
            is_last,
            ulp_control,
            ulp_data: be32(ulpdu, 2),
            queue,
            msn: Msn(be32(ulpdu, 10)),
            offset: be32(ulpdu, 14),
        };
        Ok(Self::Untagged(header, &ulpdu[UntaggedHeader::LEN..]))
    }
}

/// The length of the header at the start of `ulpdu`, if `ulpdu` contains all of it.
#[inline]
pub(crate) fn get_header_len(ulpdu: &[u8]) -> Option<usize> {
    load_control(ulpdu).map(|(_, len)| len)
}

/// Loads the DDP and ULP control bytes once. Returns them with the header's length, if `ulpdu`
/// contains the whole header.
#[inline(always)]
fn load_control(ulpdu: &[u8]) -> Option<([u8; 2], usize)> {
    let control = rnic_queues::load_field(ulpdu.first_chunk()?);
    let len = if control[0] & TAGGED != 0 {
        TaggedHeader::LEN
    } else {
        UntaggedHeader::LEN
    };
    (ulpdu.len() >= len).then_some((control, len))
}
