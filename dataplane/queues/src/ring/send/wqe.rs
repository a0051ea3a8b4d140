//! The format of a send WQE.
//!
//! | Word | Contents |
//! |---|---|
//! | 0 | stamp (32 bits), opcode (8), flags (8), SGE count or inline length (16) |
//! | 1 | `wr_id` |
//! | 2 | tagged offset |
//! | 3 | STag; for a bind, the MW's and the MR's |
//! | 4 | first operand |
//! | from 5 | SGEs of two words each, or inline data |
//! | after the SGEs | optionally, a copy of the payload of a Send or RDMA Write |
//! | last 3 | remaining operands |
//!
//! A Send, RDMA Write or RDMA Read with one SGE therefore occupies one cache line. UD and XRC QPs add a
//! [`destination`](super::destination).

use std::sync::atomic::Ordering::Relaxed;

use super::SendLayout;
use crate::ring::{
    CACHE_LINE_WORDS, PostError, RingError, WqeDefect, load_sges, pack_halves, store_sges,
    sum_sge_lengths,
};
use crate::shared_words::{load_bytes, store_bytes};
use crate::sync::AtomicU64;
use crate::{
    Access, AccessContext, AccessError, Bind, MAX_INLINE, MemoryTable, Payload, Remote, SendFlags,
    SendOp, SendWork, Sge, Stag,
};

const WR_ID: usize = 1;
pub(super) const OFFSET: usize = 2;
pub(super) const STAGS: usize = 3;
pub(super) const OPERAND: usize = 4;
const PAYLOAD: usize = 5;
const TAIL_WORDS: usize = 3;

/// The bit in the flags byte that marks inline data.
const INLINE: u8 = 0x80;
/// The bit in the flags byte that marks a copy of the payload after the SGEs.
const HAS_COPY: u8 = 0x40;

const SEND: u8 = 1;
const SEND_INVALIDATE: u8 = 2;
const SEND_IMMEDIATE: u8 = 3;
const WRITE: u8 = 4;
const WRITE_IMMEDIATE: u8 = 5;
const IMMEDIATE: u8 = 6;
const READ: u8 = 7;
const READ_INVALIDATE: u8 = 8;
const FETCH_ADD: u8 = 9;
const CMP_SWAP: u8 = 10;
const BIND: u8 = 11;
const LOCAL_INVALIDATE: u8 = 12;
const ATOMIC_WRITE: u8 = 13;

/// Returns the size in words of a slot that holds `max_sges` SGEs or `max_inline` bytes.
pub(super) fn get_stride(max_sges: u32, max_inline: u32) -> usize {
    let payload = (2 * max_sges as usize + TAIL_WORDS).max((max_inline as usize).div_ceil(8));
    (PAYLOAD + payload).next_multiple_of(CACHE_LINE_WORDS)
}

/// Returns the number of inline bytes that fit in a slot of `stride` words.
pub(super) fn get_inline_capacity(stride: usize) -> usize {
    (stride - PAYLOAD) * 8
}

/// Checks `payload` against the limits in `layout`. Returns the SGE count or the inline length.
#[inline(always)]
pub(super) fn check_payload(
    op: &SendOp,
    payload: Payload<'_>,
    layout: &SendLayout,
) -> Result<u16, PostError> {
    let inline = match payload {
        Payload::Sges(sges) if sges.len() > layout.max_sges as usize => {
            return Err(PostError::TooManySges);
        }
        Payload::Sges(sges) => {
            sum_sge_lengths(sges.iter().copied()).ok_or(PostError::TooLong)?;
            return Ok(sges.len() as u16);
        }
        Payload::Inline(bytes) => bytes.len(),
        Payload::InlinePieces(pieces) => pieces.iter().map(|piece| piece.len()).sum(),
    };
    if !op.may_be_inline() {
        Err(PostError::InlineNotAllowed)
    } else if inline > layout.max_inline as usize {
        Err(PostError::InlineTooLong)
    } else {
        Ok(inline as u16)
    }
}

/// Stores a WQE whose payload passed [`check_payload`], and returns the header bits to publish.
#[inline(always)]
pub(super) fn store(slot: &[AtomicU64], work: &SendWork, payload: Payload<'_>, count: u16) -> u32 {
    let body = &slot[PAYLOAD..];
    let store_pieces = |pieces: &[&[u8]]| {
        let mut offset = 0;
        for piece in pieces {
            store_bytes(body, offset, piece);
            offset += piece.len();
        }
        INLINE
    };
    let inline = match payload {
        Payload::Sges(sges) => {
            store_sges(body, sges);
            0
        }
        Payload::Inline(bytes) => store_pieces(&[bytes]),
        Payload::InlinePieces(pieces) => store_pieces(pieces),
    };
    slot[WR_ID].store(work.wr_id, Relaxed);
    let [low, high] = count.to_le_bytes();
    u32::from_le_bytes([
        store_op(slot, &work.op),
        work.flags.bits() & !(INLINE | HAS_COPY) | inline,
        low,
        high,
    ])
}

/// Stores the payload that `gather` supplies after `sges`, if it fits in the slot and `gather` returns
/// true. Returns the header bits to add.
#[inline(never)]
pub(super) fn store_copy(
    slot: &[AtomicU64],
    sges: &[Sge],
    gather: impl FnOnce(&[Sge], &mut [u8]) -> bool,
) -> u32 {
    let spare_words = &slot[PAYLOAD + 2 * sges.len()..];
    let len = sges.iter().map(|sge| sge.len as usize).sum();
    if !(1..=size_of_val(spare_words).min(MAX_INLINE)).contains(&len) {
        return 0;
    }
    let copy = &mut [0; MAX_INLINE][..len];
    match gather(sges, copy) && store_bytes(spare_words, 0, copy) {
        true => u32::from_le_bytes([0, HAS_COPY, 0, 0]),
        false => 0,
    }
}

#[inline(always)]
fn store_op(slot: &[AtomicU64], op: &SendOp) -> u8 {
    let tail =
        |index: usize, value: u64| slot[slot.len() - TAIL_WORDS + index].store(value, Relaxed);
    let encode_remote = |remote: Remote| (remote.offset, u64::from(remote.stag.0));
    let (opcode, (offset, stags), operand) = match *op {
        SendOp::Send => (SEND, (0, 0), 0),
        SendOp::SendInvalidate(stag) => (SEND_INVALIDATE, (0, stag.0.into()), 0),
        SendOp::SendImmediate(value) => (SEND_IMMEDIATE, (0, 0), value),
        SendOp::Write(remote) => (WRITE, encode_remote(remote), 0),
        SendOp::WriteImmediate(remote, value) => (WRITE_IMMEDIATE, encode_remote(remote), value),
        SendOp::AtomicWrite(remote, value) => (ATOMIC_WRITE, encode_remote(remote), value),
        SendOp::Immediate(value) => (IMMEDIATE, (0, 0), value),
        SendOp::Read(remote) => (READ, encode_remote(remote), 0),
        SendOp::ReadInvalidate(remote) => (READ_INVALIDATE, encode_remote(remote), 0),
        SendOp::FetchAdd { target, add, mask } => {
            tail(0, mask);
            (FETCH_ADD, encode_remote(target), add)
        }
        SendOp::CmpSwap {
            target,
            compare,
            compare_mask,
            swap,
            swap_mask,
        } => {
            tail(0, swap_mask);
            tail(1, compare);
            tail(2, compare_mask);
            (CMP_SWAP, encode_remote(target), swap)
        }
        SendOp::Bind(bind) => {
            tail(0, bind.access.bits().into());
            (
                BIND,
                (bind.addr, pack_halves(bind.window.0, bind.region.0)),
                bind.len,
            )
        }
        SendOp::LocalInvalidate(stag) => (LOCAL_INVALIDATE, (0, stag.0.into()), 0),
    };
    slot[OFFSET].store(offset, Relaxed);
    slot[STAGS].store(stags, Relaxed);
    slot[OPERAND].store(operand, Relaxed);
    opcode
}

/// Extracts the flags from a WQE's header bits.
#[inline]
pub(super) fn decode_flags(header_bits: u32) -> SendFlags {
    SendFlags::from_bits_truncate(header_bits.to_le_bytes()[1])
}

#[inline(always)]
fn load_op(slot: &[AtomicU64], opcode: u8) -> Option<SendOp> {
    let tail = |index: usize| slot[slot.len() - TAIL_WORDS + index].load(Relaxed);
    let stags = slot[STAGS].load(Relaxed);
    let stag = Stag(stags as u32);
    let target = Remote {
        stag,
        offset: slot[OFFSET].load(Relaxed),
    };
    let operand = slot[OPERAND].load(Relaxed);
    Some(match opcode {
        SEND => SendOp::Send,
        SEND_INVALIDATE => SendOp::SendInvalidate(stag),
        SEND_IMMEDIATE => SendOp::SendImmediate(operand),
        WRITE => SendOp::Write(target),
        WRITE_IMMEDIATE => SendOp::WriteImmediate(target, operand),
        ATOMIC_WRITE => SendOp::AtomicWrite(target, operand),
        IMMEDIATE => SendOp::Immediate(operand),
        READ => SendOp::Read(target),
        READ_INVALIDATE => SendOp::ReadInvalidate(target),
        FETCH_ADD => SendOp::FetchAdd {
            target,
            add: operand,
            mask: tail(0),
        },
        CMP_SWAP => SendOp::CmpSwap {
            target,
            swap: operand,
            swap_mask: tail(0),
            compare: tail(1),
            compare_mask: tail(2),
        },
        BIND => SendOp::Bind(Bind {
            window: stag,
            region: Stag((stags >> 32) as u32),
            addr: target.offset,
            len: operand,
            access: Access::from_bits_truncate(tail(0) as u8),
        }),
        LOCAL_INVALIDATE => SendOp::LocalInvalidate(stag),
        _ => return None,
    })
}

/// A validated copy of a send WQE's header, with a reference to its SGEs or inline data.
///
/// Those stay in the ring, where the application can change them, so every use is checked.
#[derive(Clone, Copy, Debug)]
pub struct SendWqe<'a> {
    /// The work request.
    pub work: SendWork,
    /// The payload length in bytes: that of the inline data, or the total of the SGEs.
    pub len: u32,
    inline: bool,
    has_copy: bool,
    /// The number of words at the start of `body` that hold SGEs.
    sge_word_count: u16,
    body: &'a [AtomicU64],
}

impl<'a> SendWqe<'a> {
    #[inline(always)]
    pub(super) fn load(
        slot: &'a [AtomicU64],
        header_bits: u32,
        layout: &SendLayout,
    ) -> Result<Self, RingError> {
        let wr_id = slot[WR_ID].load(Relaxed);
        let malformed = |defect| RingError { wr_id, defect };
        let [opcode, flags, ..] = header_bits.to_le_bytes();
        let count = header_bits >> 16;
        let op = load_op(slot, opcode).ok_or(malformed(WqeDefect::UnknownOpcode(opcode)))?;
        let inline = flags & INLINE != 0;
        let body = &slot[PAYLOAD..];
        let (sge_word_count, len) = if inline {
            if !op.may_be_inline() {
                return Err(malformed(WqeDefect::InlineNotAllowed));
            }
            if count > layout.max_inline {
                return Err(malformed(WqeDefect::InlineTooLong {
                    len: count,
                    limit: layout.max_inline,
                }));
            }
            (0, count)
        } else {
            if count > layout.max_sges {
                return Err(malformed(WqeDefect::TooManySendSges {
                    sge_count: count,
                    limit: layout.max_sges,
                }));
            }
            let sges = &body[..2 * count as usize];
            let len = sum_sge_lengths(load_sges(sges));
            (sges.len() as u16, len.ok_or(malformed(WqeDefect::TooLong))?)
        };
        let work = SendWork {
            wr_id,
            op,
            flags: decode_flags(header_bits),
        };
        Ok(Self {
            work,
            len,
            inline,
            has_copy: flags & HAS_COPY != 0,
            sge_word_count,
            body,
        })
    }

    /// Whether the payload is inline data.
    #[inline]
    pub fn is_inline(&self) -> bool {
        self.inline
    }

    /// The scatter/gather list, which is empty for an inline payload.
    #[inline]
    pub fn sges(&self) -> impl Iterator<Item = Sge> + Clone + use<'a> {
        load_sges(&self.body[..self.sge_word_count.into()])
    }

    /// Copies `out.len()` bytes of the payload, starting at `offset`, into `out`.
    #[inline(always)]
    pub fn read(
        &self,
        memory: &MemoryTable,
        offset: u32,
        out: &mut [u8],
        access_context: AccessContext,
    ) -> Result<(), AccessError> {
        if !self.inline {
            return memory.gather(self.sges(), offset, out, access_context);
        }
        self.read_from_slot(offset, out)
    }

    /// Whether the application has stored a copy of the payload in the WQE, besides the SGEs.
    #[inline]
    pub fn has_copy(&self) -> bool {
        self.has_copy
    }

    /// Like [`read`](Self::read), from the inline data or the copy. It does not check the SGEs.
    #[inline(always)]
    pub fn read_from_slot(&self, offset: u32, out: &mut [u8]) -> Result<(), AccessError> {
        let (offset, start) = (offset as usize, usize::from(self.sge_word_count) * 8);
        if offset + out.len() <= self.len as usize && load_bytes(self.body, start + offset, out) {
            Ok(())
        } else {
            Err(AccessError::ListTooShort)
        }
    }
}
