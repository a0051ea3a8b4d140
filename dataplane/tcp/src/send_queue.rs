//! The storage of written bytes until they are acknowledged, addressed by stream position.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use rnic_link::TxBuffer;

use crate::buffers::{Block, FIRST_PAGE_LEN, Pool, Reservation};

/// A chunk holds the largest record.
const CHUNK_LEN: usize = 65_520;
/// A shorter remainder of a chunk is left unused.
const MIN_REMAINDER_LEN: usize = 256;

/// The memory of a chunk.
enum Storage {
    Heap(Block),
    /// The port transmits from it without a copy. Each of its bytes is written only once.
    Port(Box<dyn TxBuffer>),
}

impl Deref for Storage {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(block) => block,
            Self::Port(buffer) => buffer,
        }
    }
}

impl DerefMut for Storage {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(block) => block,
            Self::Port(buffer) => buffer,
        }
    }
}

struct Chunk {
    /// The position of the first byte of `storage`.
    start: i64,
    storage: Storage,
}

/// A list of chunks. The bytes of one call to [`Self::append`] are contiguous.
pub(crate) struct SendQueue {
    /// The stored positions.
    range: Range<i64>,
    /// The chunk that holds the end of `range`. An empty queue holds no buffer of the port.
    tail: Chunk,
    /// The chunks before `tail`, oldest first.
    full_chunks: VecDeque<Chunk>,
    /// The most recently freed block is last, and is reused first.
    spare_blocks: Vec<Block>,
    capacity: usize,
    initial_capacity: usize,
    reservation: Reservation,
    /// Whether more than the first page of `tail` may be resident.
    has_extra_pages: bool,
}

impl SendQueue {
    /// Returns `None` if no memory can be allocated.
    pub fn new(pool: &Arc<Pool>, capacity: usize) -> Option<Self> {
        let storage = Storage::Heap(pool.allocate(CHUNK_LEN)?);
        Some(Self {
            range: 0..0,
            tail: Chunk { start: 0, storage },
            full_chunks: VecDeque::new(),
            spare_blocks: Vec::new(),
            capacity,
            initial_capacity: capacity,
            reservation: Reservation::new(pool),
            has_extra_pages: false,
        })
    }

    /// The position after the last byte written.
    #[inline]
    pub fn end(&self) -> i64 {
        self.range.end
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline]
    pub fn free_len(&self) -> usize {
        self.capacity - (self.range.end - self.range.start) as usize
    }

    /// Whether [`Self::shrink`] would release memory.
    #[inline]
    pub fn can_shrink(&self) -> bool {
        self.has_extra_pages && self.range.is_empty()
    }

    /// Appends records of `record_len` bytes, `max_len` bytes at most. `fill` writes them at the
    /// start of its argument and returns their total length, which this function returns too.
    /// Bulk data goes to buffers from `allocate` while it has any.
    #[inline(always)]
    pub fn append(
        &mut self,
        record_len: usize,
        max_len: usize,
        mut allocate: impl FnMut() -> Option<Box<dyn TxBuffer>>,
        mut fill: impl FnMut(&mut [u8]) -> usize,
    ) -> usize {
        if self.can_shrink()
            && let Some(buffer) = allocate()
        {
            self.replace_tail_storage(Storage::Port(buffer));
        }
        loop {
            let offset = (self.range.end - self.tail.start) as usize;
            let free = &mut self.tail.storage[offset..];
            let usable_len = free.len().min(max_len);
            let is_remainder = free.len() < record_len;
            // The remainder of a chunk may still hold small messages.
            let len = match is_remainder {
                false => fill(&mut free[..usable_len - usable_len % record_len]),
                true if usable_len >= MIN_REMAINDER_LEN => fill(&mut free[..usable_len]),
                true => 0,
            };
            self.range.end += len as i64;
            self.has_extra_pages |= offset + len > FIRST_PAGE_LEN;
            if len > 0 {
                return len;
            }
            if !is_remainder || !self.start_chunk(allocate()) {
                self.release(self.range.start);
                return 0;
            }
        }
    }

    /// Replaces `tail` with an empty chunk, in `buffer` if there is one. Returns false if no memory
    /// can be allocated.
    #[inline(never)]
    fn start_chunk(&mut self, buffer: Option<Box<dyn TxBuffer>>) -> bool {
        let allocate_block = || {
            let spare = self.spare_blocks.pop();
            (spare.or_else(|| self.reservation.pool().allocate(CHUNK_LEN))).map(Storage::Heap)
        };
        let Some(storage) = buffer.map(Storage::Port).or_else(allocate_block) else {
            return false;
        };
        let start = self.range.end;
        let full_chunk = std::mem::replace(&mut self.tail, Chunk { start, storage });
        self.full_chunks.push_back(full_chunk);
        true
    }

    /// The queue must be empty.
    #[inline(never)]
    fn replace_tail_storage(&mut self, storage: Storage) {
        let previous = std::mem::replace(&mut self.tail.storage, storage);
        self.free_storage(previous);
    }

    #[inline]
    fn free_storage(&mut self, storage: Storage) {
        if let Storage::Heap(block) = storage {
            self.spare_blocks.push(block);
        }
    }

    /// Returns the stored bytes of `range`, up to the end of the chunk in which it starts.
    #[inline(always)]
    pub fn get(&self, range: Range<i64>) -> &[u8] {
        let (chunk, end) = match range.start >= self.tail.start {
            true => (&self.tail, range.end),
            false => self.find_full_chunk(range.clone()),
        };
        &chunk.storage[(range.start - chunk.start) as usize..(end - chunk.start) as usize]
    }

    /// Returns the chunk in which `range` starts, and the end of the range within it.
    fn find_full_chunk(&self, range: Range<i64>) -> (&Chunk, i64) {
        let next_index = (self.full_chunks).partition_point(|chunk| chunk.start <= range.start);
        let next = self.full_chunks.get(next_index).unwrap_or(&self.tail);
        (&self.full_chunks[next_index - 1], range.end.min(next.start))
    }

    /// Frees the bytes before `position`.
    #[inline]
    pub fn release(&mut self, position: i64) {
        self.range.start = position.min(self.range.end);
        while !self.full_chunks.is_empty()
            && self.full_chunks.get(1).unwrap_or(&self.tail).start <= position
            && let Some(chunk) = self.full_chunks.pop_front()
        {
            self.free_storage(chunk.storage);
        }
        if self.range.is_empty() {
            // Small messages reuse the same cache lines.
            self.tail.start = self.range.end;
            // The queue's first block is spare whenever no chunk has it.
            if matches!(self.tail.storage, Storage::Port(_))
                && let Some(block) = self.spare_blocks.pop()
            {
                self.replace_tail_storage(Storage::Heap(block));
            }
        }
    }

    /// Raises the capacity to `capacity`. Returns false if the shard's budget does not cover that.
    pub fn grow(&mut self, capacity: usize) -> bool {
        let is_granted = self.reservation.resize(capacity - self.initial_capacity);
        if is_granted {
            self.capacity = capacity;
        }
        is_granted
    }

    /// Releases all memory but one page, and the reserved budget. The queue must be empty.
    pub fn shrink(&mut self) {
        (self.full_chunks, self.spare_blocks) = Default::default();
        if let Storage::Heap(block) = &mut self.tail.storage {
            block.release_pages(1);
        }
        self.reservation.resize(0);
        (self.capacity, self.has_extra_pages) = (self.initial_capacity, false);
    }
}
