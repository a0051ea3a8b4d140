//! A block of shared memory, accessed as 64-bit atomics.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use crate::SharedMemory;
use crate::sync::AtomicU64;

/// A layout is invalid, or does not lie within the heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid queue layout from the RNIC: it is malformed or outside the shared heap")]
pub struct LayoutError;

/// A slice of words that another process may change at any time. It keeps their mapping alive.
#[derive(Clone)]
pub(crate) struct Words {
    start: *const AtomicU64,
    len: usize,
    _mapping: Arc<SharedMemory>,
}

// SAFETY: equivalent to a `&[AtomicU64]`, which is `Send`, into a mapping that `_mapping` keeps
// alive.
unsafe impl Send for Words {}
// SAFETY: shared references expose only a `&[AtomicU64]`, which is `Sync`.
unsafe impl Sync for Words {}

impl Words {
    pub(crate) fn new(
        mapping: &Arc<SharedMemory>,
        offset: u64,
        len: usize,
    ) -> Result<Self, LayoutError> {
        let offset = usize::try_from(offset).map_err(|_| LayoutError)?;
        let available_bytes = mapping.len().checked_sub(offset).ok_or(LayoutError)?;
        if !offset.is_multiple_of(8) || len > available_bytes / 8 {
            return Err(LayoutError);
        }
        let start = mapping.as_ptr().wrapping_add(offset).cast();
        Ok(Self {
            start,
            len,
            _mapping: Arc::clone(mapping),
        })
    }

    /// Initializes the words of a newly allocated block as loom atomics.
    #[cfg(test)]
    pub(crate) fn init_loom_atomics(&self) {
        const { assert!(size_of::<AtomicU64>() == 8) };
        for index in 0..self.len {
            // SAFETY: the word is in bounds, and nothing else refers to a new block.
            unsafe { self.start.add(index).cast_mut().write(AtomicU64::new(0)) };
        }
    }
}

impl Deref for Words {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: `new` checked bounds and alignment, the mapping cannot shrink and lives as long as
        // `self`, and atomics may hold any bits and change under a shared reference.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl fmt::Debug for Words {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} shared words", self.len)
    }
}

/// Copies `bytes` into `words` at the byte offset `offset`. Returns false if they do not fit.
#[inline]
pub(crate) fn store_bytes(words: &[AtomicU64], offset: usize, bytes: &[u8]) -> bool {
    let fits = offset.saturating_add(bytes.len()) <= size_of_val(words);
    if fits {
        // SAFETY: the range is within `words`, whose contents may be changed through a shared reference.
        unsafe {
            let destination = words.as_ptr().cast::<u8>().cast_mut().add(offset);
            destination.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
    }
    fits
}

/// Fills `out` from `words` at the byte offset `offset`. Returns false if the range is out of
/// bounds.
#[inline]
pub(crate) fn load_bytes(words: &[AtomicU64], offset: usize, out: &mut [u8]) -> bool {
    let fits = offset.saturating_add(out.len()) <= size_of_val(words);
    if fits {
        // SAFETY: the range is within `words`, and any bit pattern is a valid `u8`.
        unsafe {
            let source = words.as_ptr().cast::<u8>().add(offset);
            source.copy_to_nonoverlapping(out.as_mut_ptr(), out.len());
        }
    }
    fits
}
