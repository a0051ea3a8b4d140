//! Copies to and from a range of registered memory that has passed the access checks.

use std::mem;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::MappedRecursiveRwLockReadGuard;
use rnic_crc::{compute_crc32c, try_copy_with_crc32c};

use super::guard::AccessMark;
use super::words::{self, PartialWord, WORD_SIZE};
use super::{AccessError, ProcessMemory};

/// A copy whose length is in this range prefetches the bytes `PREFETCH_DISTANCE` ahead of it.
const FRAME_SIZES: Range<usize> = 1024..words::LONG_COPY_LEN;
const PREFETCH_DISTANCE: usize = 4096;

/// In another process's memory, a split word is copied together with up to this many adjacent
/// bytes, which saves a system call for an MTU-sized segment.
const MERGE_SIZE: usize = 2048;

/// The position of a segment in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SegmentEnd {
    /// Another segment follows, so the bytes of an incomplete last word are deferred.
    Continued,
    /// Like `Continued`, but no other bytes are deferred.
    Flush,
    /// All bytes are stored, in any order.
    Last,
    /// All bytes are stored, and a program that sees the last word also sees all earlier stores.
    LastOrdered,
}

/// A range of registered memory that may be accessed. No operation tears a naturally aligned word
/// of up to 8 bytes.
///
/// The application may modify the bytes at any time, so no reference to them is ever created.
#[derive(Debug)]
pub struct Span<'a> {
    start: *mut u8,
    len: usize,
    process: Option<&'a ProcessMemory>,
    /// Prevents the application from changing the mapping during a copy.
    _mark: Option<AccessMark<'a>>,
    /// Prevents the MW from being rebound or invalidated during a copy.
    _window_lock: Option<MappedRecursiveRwLockReadGuard<'a, ()>>,
}

impl<'a> Span<'a> {
    /// # Safety
    ///
    /// If `process` is `None`, `len` bytes at `start` must stay mapped for the lifetime of the
    /// span.
    #[inline]
    pub(super) unsafe fn new(
        start: *mut u8,
        len: usize,
        process: Option<&'a ProcessMemory>,
        mark: Option<AccessMark<'a>>,
    ) -> Self {
        Self {
            start,
            len,
            process,
            _mark: mark,
            _window_lock: None,
        }
    }

    pub(super) fn with_window_lock(self, window: MappedRecursiveRwLockReadGuard<'a, ()>) -> Self {
        Self {
            _window_lock: Some(window),
            ..self
        }
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether it lies in another process's private memory, where each access costs a system call.
    #[inline]
    pub fn is_foreign(&self) -> bool {
        self.process.is_some()
    }

    /// Fills `output` from the start of the span.
    #[inline(always)]
    pub fn read(&self, output: &mut [u8]) -> Result<(), AccessError> {
        self.check_len(output.len())?;
        self.load(0, output)
    }

    /// Fills `output` with one segment of a message. On entry, `partial` holds the first bytes of
    /// the span if the previous segment ended inside a word. On return, it holds the rest of the
    /// word in which this segment ends, up to the end of the span.
    #[inline(always)]
    pub fn read_segment(
        &self,
        partial: &mut PartialWord,
        output: &mut [u8],
    ) -> Result<(), AccessError> {
        self.check_len(output.len())?;
        let previous = mem::take(partial);
        let (loaded, surplus) = previous
            .as_slice()
            .split_at(previous.len().min(output.len()));
        let end_address = self.start.addr() + output.len();
        let read_ahead = (end_address.wrapping_neg() % WORD_SIZE).min(self.len - output.len());
        let (head, rest) = output.split_at_mut(loaded.len());
        head.iter_mut()
            .zip(loaded)
            .for_each(|(byte, loaded)| *byte = *loaded);
        match self.process {
            _ if rest.is_empty() => {
                partial.append(surplus);
                Ok(())
            }
            _ if read_ahead == 0 => self.load(head.len(), rest),
            None if rest.len() >= WORD_SIZE
                && (end_address + read_ahead).is_multiple_of(WORD_SIZE) =>
            {
                let (body, tail) = rest.split_at_mut(rest.len() + read_ahead - WORD_SIZE);
                self.load(head.len(), body)?;
                let word = self
                    .start
                    .wrapping_add(head.len() + body.len())
                    .cast::<u64>();
                // SAFETY: the word is aligned, and ends `read_ahead` bytes after the output's
                // range, which is within the span.
                let word = unsafe { word.read_volatile() }.to_ne_bytes();
                tail.iter_mut()
                    .zip(word)
                    .for_each(|(byte, loaded)| *byte = loaded);
                *partial = PartialWord::from_suffix(word, read_ahead);
                Ok(())
            }
            _ => self.load_merged(head.len(), rest, read_ahead, partial),
        }
    }

    /// Fills `buffer[payload]` as [`Self::read_segment`] does, and removes those bytes from the span.
    /// Returns the CRC32C of all of `buffer`, which matches it even if the source is changing.
    #[inline(always)]
    pub fn consume_with_crc32c(
        &mut self,
        partial: &mut PartialWord,
        buffer: &mut [u8],
        payload: Range<usize>,
    ) -> Result<u32, AccessError> {
        let len = payload.len();
        self.check_len(len)?;
        let crc = match self.try_read_in_one_pass(partial, buffer, payload.clone()) {
            Some(crc) => crc,
            None => self.read_in_two_passes(partial, buffer, payload)?,
        };
        (self.start, self.len) = (self.start.wrapping_add(len), self.len - len);
        Ok(crc)
    }

    #[inline(never)]
    fn read_in_two_passes(
        &self,
        partial: &mut PartialWord,
        buffer: &mut [u8],
        payload: Range<usize>,
    ) -> Result<u32, AccessError> {
        self.read_segment(partial, &mut buffer[payload])?;
        Ok(compute_crc32c(buffer))
    }

    /// `payload` is no longer than the span. `partial` is unchanged if the result is `None`.
    #[inline(always)]
    fn try_read_in_one_pass(
        &self,
        partial: &mut PartialWord,
        buffer: &mut [u8],
        payload: Range<usize>,
    ) -> Option<u32> {
        let head_len = self.start.addr().wrapping_neg() % WORD_SIZE;
        let body_len = payload.len().checked_sub(head_len)? & !(WORD_SIZE - 1);
        if self.is_foreign() || !(partial.is_empty() || partial.len() == head_len) {
            return None;
        }
        let body = payload.start + head_len..payload.start + head_len + body_len;
        let tail_offset = head_len + body_len;
        let head = &mut buffer[payload.start..body.start];
        match partial.is_empty() {
            true => self.load(0, head).ok()?,
            false => words::store_prefix(head, partial.to_word()),
        }
        let (tail, mut next_partial) = (&mut buffer[body.end..payload.end], PartialWord::default());
        if !tail.is_empty() && tail_offset + WORD_SIZE <= self.len {
            // SAFETY: the word is aligned and within the span, which is mapped (`new`).
            let word = unsafe { self.start.add(tail_offset).cast::<u64>().read_volatile() };
            words::store_prefix(tail, word.to_ne_bytes());
            next_partial = PartialWord::from_suffix(word.to_ne_bytes(), WORD_SIZE - tail.len());
        } else if tail_offset + tail.len() == self.len || tail.is_empty() {
            self.load(tail_offset, tail).ok()?;
        } else {
            return None;
        }
        // SAFETY: the body lies within the span, which is mapped (`new`).
        let crc = unsafe { try_copy_with_crc32c(self.start.add(head_len), buffer, body) }?;
        *partial = next_partial;
        Some(crc)
    }

    /// Stores `bytes` at the start of the span, in any order.
    #[inline(always)]
    pub fn write(&self, bytes: &[u8]) -> Result<(), AccessError> {
        self.write_segment(&mut PartialWord::default(), bytes, SegmentEnd::Last)
    }

    /// Stores the deferred bytes in `partial` and then `payload`, at the start of the span.
    #[inline(always)]
    pub fn write_segment(
        &self,
        partial: &mut PartialWord,
        payload: &[u8],
        end: SegmentEnd,
    ) -> Result<(), AccessError> {
        let len = partial.len() + payload.len();
        self.check_len(len)?;
        let deferred_len = match end {
            SegmentEnd::Continued | SegmentEnd::Flush => (self.start.addr() + len) % WORD_SIZE,
            SegmentEnd::Last | SegmentEnd::LastOrdered => 0,
        };
        if deferred_len > payload.len() && len < WORD_SIZE {
            partial.append(payload);
            return Ok(());
        }
        // `deferred_len` still exceeds the payload if a rebind has moved the sink since the last segment.
        let (bytes, deferred) = payload.split_at(payload.len().saturating_sub(deferred_len));
        let (previous, is_ordered) = (mem::take(partial), end == SegmentEnd::LastOrdered);
        match payload.last_chunk() {
            _ if deferred.is_empty() => {}
            Some(&word) => *partial = PartialWord::from_suffix(word, deferred.len()),
            None => partial.append(deferred),
        }
        let offset = match bytes.first_chunk() {
            _ if previous.is_empty() => 0,
            Some(&next)
                if self.process.is_none() && self.start.addr().is_multiple_of(WORD_SIZE) =>
            {
                let word = u64::from_ne_bytes(previous.complete_word(next));
                // SAFETY: the span is mapped (`new`), aligned, and longer than a word (`check_len`).
                unsafe { self.start.cast::<u64>().write_volatile(word) };
                WORD_SIZE
            }
            _ => return self.store_merged(previous, bytes, is_ordered),
        };
        self.store(offset, &bytes[offset - previous.len()..], is_ordered)
    }

    /// Replaces the native-endian `u64` at the start of the span with `f` of it, and returns the
    /// original value.
    ///
    /// This is atomic across shards. `f` may be called more than once.
    #[inline]
    pub fn update(&self, f: impl Fn(u64) -> u64) -> Result<u64, AccessError> {
        self.check_len(WORD_SIZE)?;
        if !self.start.addr().is_multiple_of(WORD_SIZE) {
            return Err(AccessError::Misaligned);
        }
        if let Some(process) = self.process {
            return process.update(self.start.addr(), f);
        }
        // SAFETY: the 8 bytes at `start` are mapped (`new`, `check_len`), and were checked to be
        // aligned.
        let word = unsafe { AtomicU64::from_ptr(self.start.cast()) };
        Ok(word.update(Ordering::AcqRel, Ordering::Acquire, f))
    }

    /// Stores `previous` and a prefix of `bytes` in one copy of up to `MERGE_SIZE` bytes, and then the rest.
    #[inline(never)]
    fn store_merged(
        &self,
        previous: PartialWord,
        bytes: &[u8],
        is_ordered: bool,
    ) -> Result<(), AccessError> {
        let capacity = (MERGE_SIZE - self.start.addr() % WORD_SIZE).saturating_sub(previous.len());
        let (first, rest) = bytes.split_at(capacity.min(bytes.len()));
        let (mut merged, len) = ([0; MERGE_SIZE], previous.len() + first.len());
        merged[..previous.len()].copy_from_slice(previous.as_slice());
        merged[previous.len()..len].copy_from_slice(first);
        self.store(0, &merged[..len], is_ordered && rest.is_empty())?;
        self.store(len, rest, is_ordered)
    }

    /// Loads the end of `output` and `read_ahead` further bytes in one copy of up to `MERGE_SIZE` bytes.
    #[inline(never)]
    fn load_merged(
        &self,
        offset: usize,
        output: &mut [u8],
        read_ahead: usize,
        partial: &mut PartialWord,
    ) -> Result<(), AccessError> {
        let capacity =
            MERGE_SIZE - WORD_SIZE + (self.start.addr() + offset + output.len()) % WORD_SIZE;
        let (first, last) = output.split_at_mut(output.len().saturating_sub(capacity));
        self.load(offset, first)?;
        let merged = &mut [0; MERGE_SIZE][..last.len() + read_ahead];
        self.load(offset + first.len(), merged)?;
        last.copy_from_slice(&merged[..last.len()]);
        partial.append(&merged[last.len()..]);
        Ok(())
    }

    #[inline(always)]
    fn store(&self, offset: usize, bytes: &[u8], is_ordered: bool) -> Result<(), AccessError> {
        debug_assert!(offset + bytes.len() <= self.len);
        let start = self.start.wrapping_add(offset);
        if let Some(process) = self.process {
            return process.write(start.addr(), bytes, is_ordered);
        }
        prefetch_next(start, bytes.len());
        // SAFETY: the span is mapped (`new`), each public method has checked that its range lies
        // within it (`check_len`), and no reference covers it.
        unsafe { words::store(start, bytes) };
        Ok(())
    }

    #[inline(always)]
    fn load(&self, offset: usize, output: &mut [u8]) -> Result<(), AccessError> {
        debug_assert!(offset + output.len() <= self.len);
        let start = self.start.wrapping_add(offset);
        if let Some(process) = self.process {
            return process.read(start.addr(), output);
        }
        prefetch_next(start, output.len());
        // SAFETY: the span is mapped (`new`), and each public method has checked that its range
        // lies within it (`check_len`).
        unsafe { words::load(start, output) };
        Ok(())
    }

    #[inline]
    fn check_len(&self, len: usize) -> Result<(), AccessError> {
        if len > self.len {
            return Err(AccessError::PastEnd {
                by: (len - self.len) as u64,
            });
        }
        Ok(())
    }
}

/// Prefetches for the next segment. Frame-sized copies are too short for the hardware prefetcher.
#[inline(always)]
fn prefetch_next(start: *const u8, len: usize) {
    if FRAME_SIZES.contains(&len) {
        crate::prefetch_bytes(start.wrapping_add(PREFETCH_DISTANCE.max(len)), len);
    }
}
