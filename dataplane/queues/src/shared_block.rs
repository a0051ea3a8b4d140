//! A few words in an application's heap, through which it shares state with the RNIC.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use crate::heap::{Heap, QueueAllocation};
use crate::shared_words::Words;
use crate::{LayoutError, QueueAllocationError, SharedMemory};

/// The location of a [`SharedBlock`] in the heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockLayout {
    offset: u64,
    word_count: usize,
}

/// Words that the other process may change at any time. Clones refer to the same words.
#[derive(Clone, Debug)]
pub struct SharedBlock {
    pub(crate) words: Words,
    offset: u64,
    /// `None` in the application, which does not own the heap.
    _allocation: Option<Arc<QueueAllocation>>,
}

impl SharedBlock {
    pub(crate) fn new(heap: &Arc<Heap>, word_count: usize) -> Result<Self, QueueAllocationError> {
        let (allocation, words) = heap.allocate(word_count)?;
        Ok(Self {
            words,
            offset: allocation.offset(),
            _allocation: Some(Arc::new(allocation)),
        })
    }

    /// Opens the block that `layout` describes.
    pub fn open(heap: &Arc<SharedMemory>, layout: BlockLayout) -> Result<Self, LayoutError> {
        Ok(Self {
            words: Words::new(heap, layout.offset, layout.word_count)?,
            offset: layout.offset,
            _allocation: None,
        })
    }

    /// The layout from which the application opens the block.
    pub fn layout(&self) -> BlockLayout {
        BlockLayout {
            offset: self.offset,
            word_count: self.words.len(),
        }
    }

    /// Overwrites the first `N` words, one at a time.
    #[inline]
    pub fn store<const N: usize>(&self, values: [u64; N]) {
        for (word, value) in self.words[..N].iter().zip(values) {
            word.store(value, Relaxed);
        }
    }

    /// The number of words.
    pub fn word_count(&self) -> usize {
        self.words.len()
    }

    /// Atomically adds `value` to the word at `index`, with wraparound. Returns its previous value.
    pub fn add_to_word(&self, index: usize, value: u64) -> u64 {
        self.words[index].fetch_add(value, Relaxed)
    }

    /// Returns the first `N` words, loaded one at a time.
    pub fn load<const N: usize>(&self) -> [u64; N] {
        std::array::from_fn(|index| self.words[index].load(Relaxed))
    }
}
