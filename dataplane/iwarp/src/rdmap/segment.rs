//! The RDMAP control byte in a DDP header (RFC 5040 §4.1).

use rnic_queues::{Remote, Stag};

use super::opcode::Opcode;
use crate::ddp::{DdpSegment, Msn, TaggedHeader, UntaggedHeader};
use crate::error::StreamError;

const VERSION_MASK: u8 = 0xC0;
const VERSION: u8 = 0x40;
const OPCODE_MASK: u8 = 0x0F;

/// A received segment whose DDP and RDMAP headers are valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Segment<'a> {
    /// Of a Write or a Read Response.
    Tagged(TaggedSegment<'a>),
    /// Of any other message.
    Untagged(UntaggedSegment<'a>),
}

/// A segment for a tagged buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaggedSegment<'a> {
    /// The RDMAP opcode.
    pub opcode: Opcode,
    /// The DDP header.
    pub header: TaggedHeader,
    /// The bytes after the header.
    pub payload: &'a [u8],
}

/// A segment for an untagged queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UntaggedSegment<'a> {
    /// The RDMAP opcode.
    pub opcode: Opcode,
    /// The DDP header.
    pub header: UntaggedHeader,
    /// The bytes after the header.
    pub payload: &'a [u8],
}

impl<'a> Segment<'a> {
    /// Parses a ULPDU. The queue of rnic's control messages is valid only if `is_peer_rnic`.
    #[inline(always)]
    pub fn parse(ulpdu: &'a [u8], is_peer_rnic: bool) -> Result<Self, StreamError> {
        let queue_count = Opcode::STANDARD_QUEUE_COUNT + u32::from(is_peer_rnic);
        Ok(match DdpSegment::parse(ulpdu, queue_count)? {
            DdpSegment::Tagged(header, payload) => {
                let opcode = parse_control(header.ulp_control, None)?;
                Self::Tagged(TaggedSegment {
                    opcode,
                    header,
                    payload,
                })
            }
            DdpSegment::Untagged(header, payload) => {
                let opcode = parse_control(header.ulp_control, Some(header.queue))?;
                Self::Untagged(UntaggedSegment {
                    opcode,
                    header,
                    payload,
                })
            }
        })
    }
}

impl<'a> UntaggedSegment<'a> {
    /// The STag that a Send with Invalidate names.
    #[inline]
    pub(crate) fn invalidate_stag(&self) -> Stag {
        Stag(self.header.ulp_data)
    }

    /// The payload of a fixed-size message, which fits any MULPDU and so must be one segment.
    #[inline]
    pub(crate) fn get_whole_payload(&self) -> Result<&'a [u8], StreamError> {
        if self.header.is_whole_message() {
            return Ok(self.payload);
        }
        let len = self.header.offset.saturating_add(self.payload.len() as u32);
        Err(StreamError::MessageSize {
            opcode: self.opcode as u8,
            len,
        })
    }
}

impl Opcode {
    /// The header of a tagged segment with this opcode.
    #[inline]
    pub(crate) fn create_tagged_header(self, sink: Remote, is_last: bool) -> TaggedHeader {
        TaggedHeader {
            is_last,
            ulp_control: VERSION | self as u8,
            sink,
        }
    }

    /// The header of a single-segment untagged message with this opcode.
    #[inline]
    pub(crate) fn create_untagged_header(self, msn: Msn) -> UntaggedHeader {
        UntaggedHeader {
            is_last: true,
            ulp_control: VERSION | self as u8,
            ulp_data: 0,
            queue: self.queue().unwrap_or(0),
            msn,
            offset: 0,
        }
    }
}

#[inline]
fn parse_control(control: u8, queue: Option<u32>) -> Result<Opcode, StreamError> {
    if control & VERSION_MASK != VERSION {
        return Err(StreamError::RdmapVersion);
    }
    let code = control & OPCODE_MASK;
    Opcode::from_code(code)
        .filter(|opcode| opcode.queue() == queue)
        .ok_or(StreamError::Opcode(code))
}
