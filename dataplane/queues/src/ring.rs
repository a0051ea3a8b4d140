//! The ring buffer that underlies SQs, RQs and CQs.
//!
//! A ring is a header of two cache lines, followed by a power-of-two number of slots. Indices are
//! free-running and wrap at 2^32. The first word of a slot is stored last and holds a sequence
//! stamp derived from the index. The consumer polls that stamp, so there is no producer index to
//! transfer between cores. The header's first word is the consumer index, which the producer
//! reloads only when its cached copy shows a full ring.

pub(crate) mod completion;
pub(crate) mod doorbell;
#[cfg(test)]
mod models;
mod producer;
pub(crate) mod receive;
pub(crate) mod send;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::heap::{Heap, QueueAllocation};
use crate::shared_words::Words;
use crate::sync::AtomicU64;
use crate::{LayoutError, QueueAllocationError, Sge, SharedMemory, Stag};

const CACHE_LINE_WORDS: usize = 8;
const HEADER_WORDS: usize = 2 * CACHE_LINE_WORDS;

/// Whether several shards may use a queue concurrently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShardSharing {
    /// Only one shard does, which saves a compare-and-swap for each entry.
    OneShard,
    /// Any number of shards do.
    ManyShards,
}

/// The reason that a work request could not be posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PostError {
    /// Every slot holds a work request whose completion has not been polled.
    #[error("the queue is full")]
    Full,
    /// The work request has more SGEs than the queue's `max_sges`.
    #[error("num_sge exceeds the queue's max_send_sge or max_recv_sge")]
    TooManySges,
    /// The inline data is longer than the queue's `max_inline`.
    #[error("the inline data is longer than the QP's max_inline_data")]
    InlineTooLong,
    /// The operation does not transmit a payload.
    #[error("inline data is valid only for Sends and RDMA Writes")]
    InlineNotAllowed,
    /// The total length of the SGEs exceeds the maximum message size.
    #[error("the total length of the SGEs must be less than 4 GiB")]
    TooLong,
    /// The QP's type does not support the operation, or needs another kind of destination.
    #[error("the opcode or the destination is invalid for the QP's type")]
    WrongQpType,
    /// The caller is a forked child, which cannot use its parent's queues.
    #[error("the RNIC belongs to the parent process")]
    Stopped,
}

/// A posted WQE is malformed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed WQE: wr_id {wr_id:#x} has {defect}")]
pub struct RingError {
    /// The contents of the WQE's `wr_id` field.
    pub wr_id: u64,
    defect: WqeDefect,
}

/// The invalid field of a malformed WQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
enum WqeDefect {
    #[error("the unknown opcode {0}")]
    UnknownOpcode(u8),
    #[error("num_sge {sge_count}, max_send_sge is {limit}")]
    TooManySendSges { sge_count: u32, limit: u32 },
    #[error("num_sge {sge_count}, max_recv_sge is {limit}")]
    TooManyReceiveSges { sge_count: u32, limit: u32 },
    #[error("{len} bytes of inline data, max_inline_data is {limit}")]
    InlineTooLong { len: u32, limit: u32 },
    #[error("inline data, which is valid only for Sends and RDMA Writes")]
    InlineNotAllowed,
    #[error("SGEs with a total length of 4 GiB or more")]
    TooLong,
}

#[derive(Clone, Debug)]
struct Ring {
    words: Words,
    mask: u32,
    stride: usize,
}

impl Ring {
    fn create(
        heap: &Arc<Heap>,
        depth: u32,
        stride: usize,
    ) -> Result<(QueueAllocation, Self), QueueAllocationError> {
        let (allocation, words) = heap.allocate(Self::get_word_count(depth, stride))?;
        Ok((
            allocation,
            Self {
                words,
                mask: depth - 1,
                stride,
            },
        ))
    }

    fn open(
        heap: &Arc<SharedMemory>,
        offset: u64,
        depth: u32,
        stride: usize,
    ) -> Result<Self, LayoutError> {
        if !depth.is_power_of_two() {
            return Err(LayoutError);
        }
        Ok(Self {
            words: Words::new(heap, offset, Self::get_word_count(depth, stride))?,
            mask: depth - 1,
            stride,
        })
    }

    fn get_word_count(depth: u32, stride: usize) -> usize {
        (depth as usize)
            .saturating_mul(stride)
            .saturating_add(HEADER_WORDS)
    }

    #[inline]
    fn depth(&self) -> u32 {
        self.mask + 1
    }

    #[inline]
    fn consumer_index(&self) -> &AtomicU64 {
        &self.words[0]
    }

    #[inline]
    fn load_consumer_index(&self) -> u32 {
        self.consumer_index().load(Acquire) as u32
    }

    #[inline]
    fn store_consumer_index(&self, index: u32) {
        self.consumer_index().store(index.into(), Release);
    }

    /// The control word `index`. These rarely change, and do not share the consumer index's cache
    /// line.
    #[inline]
    fn get_control_word(&self, index: usize) -> &AtomicU64 {
        &self.words[CACHE_LINE_WORDS + index]
    }

    #[inline(always)]
    fn get_slot(&self, index: u32) -> &[AtomicU64] {
        let start = HEADER_WORDS + (index & self.mask) as usize * self.stride;
        &self.words[start..start + self.stride]
    }

    /// Returns the slot of `index` and the 32 header bits stored with its stamp, if it is
    /// published.
    #[inline(always)]
    fn get_published(&self, index: u32) -> Option<(&[AtomicU64], u32)> {
        let slot = self.get_slot(index);
        let first = slot[0].load(Acquire);
        (first as u32 == make_stamp(index)).then_some((slot, (first >> 32) as u32))
    }

    /// Counts the consecutive published entries that start at `index`.
    fn count_published(&self, index: u32) -> u32 {
        (0..self.depth())
            .take_while(|&n| self.get_published(index.wrapping_add(n)).is_some())
            .count() as u32
    }

    /// Counts the unconsumed entries in logarithmic time. The result is approximate while they change.
    fn count_unconsumed(&self) -> u32 {
        let (oldest, mut count) = (self.load_consumer_index(), 0);
        for step in (0..=self.depth().ilog2()).rev().map(|bit| 1 << bit) {
            if (self.get_published(oldest.wrapping_add(count + step - 1))).is_some() {
                count += step;
            }
        }
        count.min(self.depth())
    }

    /// Advances the consumer index past every published entry.
    fn discard(&self) {
        let oldest = self.load_consumer_index();
        self.store_consumer_index(oldest.wrapping_add(self.count_published(oldest)));
    }
}

/// The sequence stamp of `index`. It is never 0, so a zeroed slot is unpublished.
#[inline]
fn make_stamp(index: u32) -> u32 {
    index | 1 << 31
}

#[inline]
fn publish(slot: &[AtomicU64], index: u32, header_bits: u32) {
    slot[0].store(pack_halves(make_stamp(index), header_bits), Release);
}

#[inline]
fn pack_halves(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

#[inline]
fn store_sges(words: &[AtomicU64], sges: &[Sge]) {
    for ([addr, rest], sge) in words.as_chunks().0.iter().zip(sges) {
        addr.store(sge.addr, Relaxed);
        rest.store(pack_halves(sge.len, sge.lkey.0), Relaxed);
    }
}

#[inline]
fn load_sges(words: &[AtomicU64]) -> impl Iterator<Item = Sge> + Clone {
    words.as_chunks().0.iter().map(|[addr, rest]| {
        let rest = rest.load(Relaxed);
        Sge {
            addr: addr.load(Relaxed),
            len: rest as u32,
            lkey: Stag((rest >> 32) as u32),
        }
    })
}

#[inline]
fn sum_sge_lengths(mut sges: impl Iterator<Item = Sge>) -> Option<u32> {
    sges.try_fold(0_u32, |total, sge| total.checked_add(sge.len))
}
