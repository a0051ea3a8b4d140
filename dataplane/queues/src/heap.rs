//! The shared memory from which one application's rings, doorbells and mapping guards are allocated.

mod free_list;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use self::free_list::FreeList;
use crate::SharedMemory;
use crate::shared_words::Words;

const CACHE_LINE_SIZE: usize = 64;
pub(crate) const PAGE_SIZE: usize = 4096;

/// An error from creating or resizing a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueueAllocationError {
    /// A requested capacity exceeds the device limit.
    #[error("{parameter} is {requested}, but the limit is {limit}")]
    TooLarge {
        /// The name of the verbs parameter.
        parameter: &'static str,
        /// The requested value.
        requested: u32,
        /// The maximum value.
        limit: u32,
    },
    /// The heap has no free range that is large enough.
    #[error("the application's queue memory is exhausted")]
    Full,
}

/// A shared mapping, with a private free list.
#[derive(Debug)]
pub(crate) struct Heap {
    memory: Arc<SharedMemory>,
    /// Set by [`close`](Self::close).
    is_closed: AtomicBool,
    free_list: Mutex<FreeList>,
}

/// An allocated block of a heap, which is freed on drop.
#[derive(Debug)]
pub(crate) struct QueueAllocation {
    heap: Arc<Heap>,
    offset: usize,
    size: usize,
}

impl Heap {
    pub(crate) fn new(memory: Arc<SharedMemory>) -> Arc<Self> {
        Arc::new(Self {
            is_closed: AtomicBool::new(false),
            free_list: Mutex::new(FreeList::new(memory.len())),
            memory,
        })
    }

    pub(crate) fn memory(&self) -> &Arc<SharedMemory> {
        &self.memory
    }

    pub(crate) fn get_used_bytes(&self) -> usize {
        self.memory.len() - self.free_list.lock().free_bytes()
    }

    /// Allocates `word_count` zeroed 64-bit words, aligned to a cache line.
    pub(crate) fn allocate(
        self: &Arc<Self>,
        word_count: usize,
    ) -> Result<(QueueAllocation, Words), QueueAllocationError> {
        let size = (word_count * 8).next_multiple_of(CACHE_LINE_SIZE);
        let offset = self.free_list.lock().allocate(size);
        let offset = offset.ok_or(QueueAllocationError::Full)?;
        let allocation = QueueAllocation {
            heap: Arc::clone(self),
            offset,
            size,
        };
        let words = Words::new(&self.memory, offset as u64, word_count)
            .map_err(|_| QueueAllocationError::Full)?;
        #[cfg(test)]
        words.init_loom_atomics();
        Ok((allocation, words))
    }

    /// Ends allocation. Blocks that are dropped afterwards are neither zeroed nor reused.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }
}

impl QueueAllocation {
    pub(crate) fn offset(&self) -> u64 {
        self.offset as u64
    }
}

impl Drop for QueueAllocation {
    fn drop(&mut self) {
        if self.heap.is_closed.load(Relaxed) {
            return;
        }
        let memory = &self.heap.memory;
        if self.size >= 2 * PAGE_SIZE {
            memory.discard(self.offset, self.size);
        } else {
            // SAFETY: `allocate` checked that the block lies within the mapping, which `heap` keeps
            // alive.
            unsafe { memory.as_ptr().add(self.offset).write_bytes(0, self.size) };
        }
        self.heap.free_list.lock().free(self.offset, self.size);
    }
}
