//! Buffers that let the segments of a message share one system call on another process's memory.
//!
//! They replace only the copy. The caller still checks the STag, the bounds and the mapping guard for
//! each segment.

use std::cell::{Cell, RefCell};
use std::mem;

use super::words::WORD_SIZE;
use super::{AccessError, PartialWord, SegmentEnd, Span};
use crate::QpId;

/// The number of bytes that one system call copies, unless the message has fewer left.
const CHUNK_SIZE: usize = 64 << 10;
/// The maximum number of unused buffers that a shard keeps.
const MAX_FREE_BUFFERS: usize = 32;

/// The last bytes received of a message, which have not been stored yet.
#[derive(Debug, Default)]
pub struct DeferredBytes {
    /// The start of a word that the next segment completes. Empty unless `buffer` is.
    word: PartialWord,
    /// Whole segments, which must be flushed before the poll iteration ends.
    buffer: Vec<u8>,
}

impl DeferredBytes {
    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.word.len() + self.buffer.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether [`SegmentEnd::Flush`] would store any.
    #[inline]
    pub fn needs_flush(&self) -> bool {
        !self.buffer.is_empty()
    }
}

/// The bytes of an outbound message that were loaded ahead of their segments. Each message must start
/// with the default value.
#[derive(Debug, Default)]
pub struct ReadAhead {
    bytes: Vec<u8>,
    /// The distance from the first of `bytes` to the end of the message.
    remaining: u32,
}

/// A shard's buffers.
#[derive(Debug, Default)]
pub struct CopyBuffers {
    free: RefCell<Vec<Vec<u8>>>,
    /// The QPs that have buffered inbound segments since the last flush.
    unflushed_qps: RefCell<Vec<QpId>>,
    has_unflushed_qps: Cell<bool>,
}

impl CopyBuffers {
    /// Whether any [`DeferredBytes`] may need a flush.
    #[inline]
    pub fn has_unflushed_qps(&self) -> bool {
        self.has_unflushed_qps.get()
    }

    /// Removes and returns a QP whose [`DeferredBytes`] the caller must flush.
    pub fn pop_unflushed_qp(&self) -> Option<QpId> {
        let qp = self.unflushed_qps.borrow_mut().pop();
        self.has_unflushed_qps.set(qp.is_some());
        qp
    }

    /// Stores `deferred` and then `payload` at the start of `span`, as [`Span::write_segment`] does. In
    /// another process's memory, a [`SegmentEnd::Continued`] segment may be deferred entirely.
    #[inline(always)]
    pub fn write_segment(
        &self,
        qp: QpId,
        span: Span,
        deferred: &mut DeferredBytes,
        payload: &[u8],
        end: SegmentEnd,
    ) -> Result<(), AccessError> {
        if deferred.needs_flush() || span.is_foreign() && end == SegmentEnd::Continued {
            return self.buffer_segment(qp, span, deferred, payload, end);
        }
        span.write_segment(&mut deferred.word, payload, end)
    }

    #[inline(never)]
    fn buffer_segment(
        &self,
        qp: QpId,
        span: Span,
        DeferredBytes { word, buffer }: &mut DeferredBytes,
        payload: &[u8],
        end: SegmentEnd,
    ) -> Result<(), AccessError> {
        if buffer.is_empty() {
            *buffer = self.allocate_buffer();
            buffer.extend_from_slice(mem::take(word).as_slice());
            self.unflushed_qps.borrow_mut().push(qp);
            self.has_unflushed_qps.set(true);
        }
        buffer.extend_from_slice(payload);
        if end == SegmentEnd::Continued && buffer.len() < CHUNK_SIZE {
            return Ok(());
        }
        let result = span.write_segment(word, buffer, end);
        self.free_buffer(mem::take(buffer));
        result
    }

    /// Fills `output` with the next segment of a message that has `remaining` bytes left, the first of
    /// them at the tagged offset `address`. `load` fills its buffer from the given number of bytes after
    /// that one.
    pub fn read_segment<E>(
        &self,
        chunk: &mut ReadAhead,
        (address, remaining): (u64, u32),
        output: &mut [u8],
        mut load: impl FnMut(u32, &mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let loaded = (chunk.remaining.checked_sub(remaining))
            .and_then(|offset| chunk.bytes.get(offset as usize..))
            .unwrap_or_default();
        let (head, rest) = output.split_at_mut(loaded.len().min(output.len()));
        head.copy_from_slice(&loaded[..head.len()]);
        if head.len() < loaded.len() {
            return Ok(());
        }
        if !chunk.bytes.is_empty() {
            self.free_buffer(mem::take(&mut chunk.bytes));
        }
        if rest.is_empty() {
            return Ok(());
        }
        let skip = head.len() as u32;
        let remaining = remaining - skip;
        // A chunk ends at a word boundary, because a split word costs further system calls.
        let padding = address.wrapping_add(skip.into()).wrapping_neg() as usize % WORD_SIZE;
        let len = (CHUNK_SIZE + padding).min(remaining as usize);
        if len > rest.len() {
            let mut bytes = self.allocate_buffer();
            bytes.resize(len, 0);
            // An error in the bytes of a later segment is reported for that segment.
            if load(skip, &mut bytes).is_ok() {
                rest.copy_from_slice(&bytes[..rest.len()]);
                *chunk = ReadAhead { bytes, remaining };
                return Ok(());
            }
        }
        load(skip, rest)
    }

    fn allocate_buffer(&self) -> Vec<u8> {
        self.free.borrow_mut().pop().unwrap_or_default()
    }

    fn free_buffer(&self, mut buffer: Vec<u8>) {
        let mut free = self.free.borrow_mut();
        if free.len() < MAX_FREE_BUFFERS {
            buffer.clear();
            free.push(buffer);
        }
    }
}
