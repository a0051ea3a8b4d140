//! How two rnic ends of a connection-manager stream recognize each other (`docs/protocol.md`).
//!
//! The signature is the tagged offset of a zero-length Write, which a receiver does not check.
//! The reserved bits of the MPA frames stay zero, and the private data stays the application's.

use rnic_queues::QpId;
use serde::{Deserialize, Serialize};

use super::opcode::Opcode;
use super::segment::{Segment, TaggedSegment};
use crate::mpa::RtrForms;

/// The options that apply if the peer is identified as rnic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extensions {
    /// `rnr_retry_count` is 7: a Send waits for a receive WQE without a timeout, in both directions.
    pub has_infinite_rnr_retry: bool,
    /// Local Sends and Writes complete once the peer has accepted them, as on InfiniBand.
    pub requests_acks: bool,
}

/// What is known about the implementation at the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PeerKind {
    /// Its first FPDU has not been received.
    Unknown,
    /// It is sent only what the RFCs define.
    Standard,
    /// It understands control messages.
    Rnic,
}

/// The tagged offset of an rnic end's first FPDU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    /// The sender's QP number.
    pub qp: QpId,
    pub has_infinite_rnr_retry: bool,
}

impl Signature {
    /// The high 32 bits. The 24-bit QP number and a byte of flags follow. Unknown flags are ignored.
    const MAGIC: u32 = u32::from_be_bytes(*b"rnic");
    const QP_SHIFT: u32 = 8;
    const INFINITE_RNR_RETRY: u64 = 1;

    /// Whether a Reply that allows `forms` may be rnic's, which allows both of these.
    /// siw's allows one form, so siw is never sent a signature.
    pub fn is_possible(forms: RtrForms) -> bool {
        forms.send && forms.write
    }

    pub fn encode(self) -> u64 {
        let flags = u64::from(self.has_infinite_rnr_retry) * Self::INFINITE_RNR_RETRY;
        u64::from(Self::MAGIC) << 32 | u64::from(self.qp.0 << Self::QP_SHIFT) | flags
    }

    pub fn parse(segment: &Segment) -> Option<Self> {
        let Segment::Tagged(TaggedSegment {
            opcode,
            header,
            payload: [],
        }) = segment
        else {
            return None;
        };
        let is_write = *opcode == Opcode::Write && header.is_last;
        (is_write && header.sink.offset >> 32 == Self::MAGIC.into()).then_some(Self {
            qp: QpId(header.sink.offset as u32 >> Self::QP_SHIFT),
            has_infinite_rnr_retry: header.sink.offset & Self::INFINITE_RNR_RETRY != 0,
        })
    }
}
