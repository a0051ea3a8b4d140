//! The storage of received bytes that the reader cannot take from the frame: those beyond a gap,
//! and those that it has not consumed.

use std::ops::Range;
use std::sync::Arc;

use smoltcp::storage::Assembler;

use crate::buffers::{Block, Pool};

/// A ring that starts at the first unread byte.
pub(crate) struct ReceiveBuffer {
    block: Block,
    /// The index in `block` of the first unread byte.
    head: usize,
    /// The number of unread bytes that are in order.
    unread_len: usize,
    /// The ranges received beyond those, as offsets from their end.
    assembler: Assembler,
}

impl ReceiveBuffer {
    /// Returns `None` if no memory can be allocated.
    pub fn new(pool: &Arc<Pool>, capacity: usize) -> Option<Self> {
        Some(Self {
            block: pool.allocate(capacity)?,
            head: 0,
            unread_len: 0,
            assembler: Assembler::new(),
        })
    }

    pub fn capacity(&self) -> usize {
        self.block.len()
    }

    pub fn unread_len(&self) -> usize {
        self.unread_len
    }

    pub fn has_gap(&self) -> bool {
        !self.assembler.is_empty()
    }

    /// Yields the ranges beyond the first gap, as offsets from the end of the in-order bytes.
    pub fn iter_out_of_order(&self) -> impl Iterator<Item = Range<usize>> {
        self.assembler.iter_data().map(|(start, end)| start..end)
    }

    /// Doubles the capacity until it is `min_capacity` or more. Returns false if no memory can be
    /// allocated.
    #[cold]
    pub fn grow(&mut self, pool: &Arc<Pool>, min_capacity: usize) -> bool {
        let old_capacity = self.capacity();
        let capacity = old_capacity * min_capacity.div_ceil(old_capacity).next_power_of_two();
        let Some(mut block) = pool.allocate(capacity) else {
            return false;
        };
        self.copy_prefix(&mut block[..old_capacity]);
        (self.block, self.head) = (block, 0);
        true
    }

    /// Stores `bytes` at `offset` from the end of the in-order bytes. They must fit the capacity.
    /// Returns the number of bytes that became in order, or `None` if there are too many gaps.
    pub fn store(&mut self, offset: usize, bytes: &[u8]) -> Option<usize> {
        let in_order_len = (self.assembler.add_then_remove_front(offset, bytes.len())).ok()?;
        let index = (self.head + self.unread_len + offset) % self.capacity();
        let (first, second) = bytes.split_at(bytes.len().min(self.capacity() - index));
        self.block[index..][..first.len()].copy_from_slice(first);
        self.block[..second.len()].copy_from_slice(second);
        self.unread_len += in_order_len;
        Some(in_order_len)
    }

    /// Returns the first `min_len` or more unread bytes, of which there must be that many. Copies
    /// them to `scratch` if they wrap around the end of the ring.
    pub fn peek<'a>(&'a self, min_len: usize, scratch: &'a mut [u8]) -> &'a [u8] {
        let contiguous = &self.block[self.head..self.capacity().min(self.head + self.unread_len)];
        if contiguous.len() >= min_len {
            return contiguous;
        }
        self.copy_prefix(&mut scratch[..min_len]);
        &scratch[..min_len]
    }

    fn copy_prefix(&self, output: &mut [u8]) {
        let (first, second) = output.split_at_mut(output.len().min(self.capacity() - self.head));
        first.copy_from_slice(&self.block[self.head..][..first.len()]);
        second.copy_from_slice(&self.block[..second.len()]);
    }

    /// Removes the first `len` unread bytes.
    pub fn consume(&mut self, len: usize) {
        self.unread_len -= len;
        self.head = match self.unread_len > 0 || self.has_gap() {
            true => (self.head + len) % self.capacity(),
            false => 0,
        };
    }
}
