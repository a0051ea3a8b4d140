//! A best-fit allocator of byte ranges that coalesces adjacent free ranges.

use std::collections::{BTreeMap, BTreeSet};

/// The free ranges of a heap. Each operation takes logarithmic time in their number.
#[derive(Debug, Default)]
pub(super) struct FreeList {
    /// Lengths by offset. No two ranges are adjacent.
    by_offset: BTreeMap<usize, usize>,
    /// The same ranges, as `(len, offset)`.
    by_len: BTreeSet<(usize, usize)>,
    free_bytes: usize,
}

impl FreeList {
    /// Creates a list in which `0..len` is free.
    pub(super) fn new(len: usize) -> Self {
        let mut list = Self::default();
        list.insert_range(0, len);
        list
    }

    pub(super) fn free_bytes(&self) -> usize {
        self.free_bytes
    }

    /// Allocates `len` bytes from the smallest free range that has them, and returns their offset.
    pub(super) fn allocate(&mut self, len: usize) -> Option<usize> {
        let &(range_len, offset) = self.by_len.range((len, 0)..).next()?;
        self.remove_range(offset, range_len);
        self.insert_range(offset + len, range_len - len);
        Some(offset)
    }

    /// Frees a range that `allocate` returned.
    pub(super) fn free(&mut self, offset: usize, len: usize) {
        let (mut start, mut end) = (offset, offset + len);
        if let Some((&previous, &previous_len)) = self.by_offset.range(..start).next_back()
            && previous + previous_len == start
        {
            self.remove_range(previous, previous_len);
            start = previous;
        }
        if let Some(&next_len) = self.by_offset.get(&end) {
            self.remove_range(end, next_len);
            end += next_len;
        }
        self.insert_range(start, end - start);
    }

    fn insert_range(&mut self, offset: usize, len: usize) {
        if len > 0 {
            self.by_offset.insert(offset, len);
            self.by_len.insert((len, offset));
            self.free_bytes += len;
        }
    }

    fn remove_range(&mut self, offset: usize, len: usize) {
        self.by_offset.remove(&offset);
        self.by_len.remove(&(len, offset));
        self.free_bytes -= len;
    }
}
