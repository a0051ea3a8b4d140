//! The shared memory of a group of byte streams between the same two processes.
//!
//! The headers of all slots come first, and then their buffers. Pages are allocated on first access.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::{ACKED, HEAD, HEADER_WORDS, RingEnd};
use crate::shared_words::Words;
use crate::{LayoutError, SharedMemory};

const END_COUNT: usize = 2 * RingSegment::SLOT_COUNT as usize;
/// A multiple of every page size.
const BUFFERS_OFFSET: usize = (END_COUNT * HEADER_WORDS * 8).next_multiple_of(64 << 10);

/// One of the two processes that share a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the sides are symmetric")]
pub enum Side {
    First = 0,
    Second = 1,
}

impl Side {
    /// Returns the other side.
    #[must_use]
    pub fn to_opposite(self) -> Self {
        match self {
            Self::First => Self::Second,
            Self::Second => Self::First,
        }
    }
}

/// The rings of [`Self::SLOT_COUNT`] streams. Each `slot` argument is taken modulo that count.
#[derive(Clone, Debug)]
pub struct RingSegment(Arc<SharedMemory>);

impl RingSegment {
    /// The number of streams in a segment.
    pub const SLOT_COUNT: u32 = 32;

    /// The size of a segment in bytes. One that is all zeros has only unused slots.
    pub const LEN: usize = BUFFERS_OFFSET + END_COUNT * RingEnd::CAPACITY;

    /// Maps a memfd of [`Self::LEN`] bytes, and closes it.
    pub fn map(memfd: OwnedFd) -> io::Result<Self> {
        let memory = SharedMemory::map_and_close(memfd)?;
        match memory.len() {
            Self::LEN => Ok(Self(memory)),
            _ => Err(io::Error::other(LayoutError)),
        }
    }

    /// Opens one end of an unused slot. Each end may be opened once until [`Self::clear_slot`].
    pub fn open_end(&self, slot: u32, side: Side) -> RingEnd {
        let sides = [side, side.to_opposite()];
        RingEnd::new(
            sides.map(|side| self.get_header(slot, side)),
            sides.map(|side| self.get_buffer(slot, side)),
        )
    }

    /// Makes a slot unused, and frees its buffers' pages. Both ends must have been dropped.
    pub fn clear_slot(&self, slot: u32) {
        for side in [Side::First, Side::Second] {
            (self.get_header(slot, side).iter()).for_each(|word| word.store(0, Relaxed));
            self.get_buffer(slot, side).free_pages();
        }
    }

    /// Returns how many bytes of `side` its peer has acknowledged, and how many the peer has written.
    pub fn load_byte_counts(&self, slot: u32, side: Side) -> (u64, u64) {
        let peer_header = self.get_header(slot, side.to_opposite());
        (
            peer_header[ACKED].load(Relaxed),
            peer_header[HEAD].load(Relaxed),
        )
    }

    /// Returns the number of bytes that `side` has written and its peer has not consumed.
    pub fn count_unconsumed_bytes(&self, slot: u32, side: Side) -> u64 {
        let consumed = self.get_header(slot, side.to_opposite())[super::CONSUMED].load(Relaxed);
        (self.get_header(slot, side)[HEAD].load(Relaxed)).saturating_sub(consumed)
    }

    pub(super) fn get_header(&self, slot: u32, side: Side) -> Words {
        let offset = get_end_index(slot, side) * HEADER_WORDS * 8;
        Words::new(&self.0, offset as u64, HEADER_WORDS).expect("the mapping has LEN bytes")
    }

    fn get_buffer(&self, slot: u32, side: Side) -> Buffer {
        Buffer {
            memory: self.0.clone(),
            offset: BUFFERS_OFFSET + get_end_index(slot, side) * RingEnd::CAPACITY,
        }
    }
}

/// A single stream, whose memory is the start of a segment.
impl RingEnd {
    /// The size of its memory in bytes.
    pub const MEMORY_LEN: usize = BUFFERS_OFFSET + 2 * Self::CAPACITY;

    /// Maps a zeroed memfd of [`Self::MEMORY_LEN`] bytes, closes it, and opens one end.
    pub fn map(memfd: OwnedFd, side: Side) -> io::Result<Self> {
        let memory = SharedMemory::map_and_close(memfd)?;
        match memory.len() {
            // Slot 0 lies within this length, and no other slot is opened.
            Self::MEMORY_LEN => Ok(RingSegment(memory).open_end(0, side)),
            _ => Err(io::Error::other(LayoutError)),
        }
    }
}

fn get_end_index(slot: u32, side: Side) -> usize {
    (slot % RingSegment::SLOT_COUNT) as usize * 2 + side as usize
}

/// The [`RingEnd::CAPACITY`] bytes of one direction.
///
/// The ring's protocol gives a range to one process at a time. A peer that violates it changes only
/// the values of the bytes.
pub(super) struct Buffer {
    memory: Arc<SharedMemory>,
    offset: usize,
}

impl Buffer {
    #[inline(always)]
    fn locate(&self, range: Range<usize>) -> Option<*mut [u8]> {
        let start = self.memory.as_ptr().wrapping_add(self.offset + range.start);
        (range.start <= range.end && range.end <= RingEnd::CAPACITY)
            .then(|| std::ptr::slice_from_raw_parts_mut(start, range.len()))
    }

    #[inline(always)]
    pub fn get(&self, range: Range<usize>) -> Option<&[u8]> {
        // SAFETY: the range is within the mapping, which `memory` keeps alive. The writer does not
        // reuse it until the reader has consumed it.
        self.locate(range).map(|bytes| unsafe { &*bytes })
    }

    #[inline(always)]
    pub fn get_mut(&mut self, range: Range<usize>) -> Option<&mut [u8]> {
        // SAFETY: the range is within the mapping, which `memory` keeps alive. The reader does not
        // access it until the writer has published it.
        self.locate(range).map(|bytes| unsafe { &mut *bytes })
    }

    pub fn free_pages(&self) {
        self.memory.free_pages(self.offset, RingEnd::CAPACITY);
    }
}
