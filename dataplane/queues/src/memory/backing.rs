//! The backing memory of an MR.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::guard::{AccessMark, MappingGuard};
use super::{AccessError, GuardLayout, ProcessMemory, Span};
use crate::heap::Heap;
use crate::{LayoutError, QueueAllocationError, SharedMemory, Stag};

/// A byte range that can be registered as an MR. Clones refer to the same bytes.
#[derive(Clone)]
pub struct Memory {
    /// The start address: in `process` if that is set, and otherwise in this process.
    start: *mut u8,
    len: usize,
    process: Option<Arc<ProcessMemory>>,
    guard: Option<Arc<MappingGuard>>,
    _owner: Option<Arc<dyn Send + Sync>>,
}

// SAFETY: the bytes are not tied to a thread, and `_owner` is `Send + Sync`.
unsafe impl Send for Memory {}
// SAFETY: the bytes are accessed only by raw-pointer copies and atomics, never through references,
// and any bit pattern is valid for them.
unsafe impl Sync for Memory {}

impl Memory {
    /// Allocates `len` zeroed bytes, aligned to 8.
    pub fn zeroed(len: usize) -> Self {
        // SAFETY: zero is a valid `AtomicU64`.
        let words = Arc::new(unsafe {
            Box::<[AtomicU64]>::new_zeroed_slice(len.div_ceil(8)).assume_init()
        });
        Self {
            start: words.as_ptr().cast_mut().cast(),
            len,
            process: None,
            guard: None,
            _owner: Some(words),
        }
    }

    /// Refers to `len` bytes at `start` in this process, without owning them.
    ///
    /// # Safety
    ///
    /// While a [`MemoryTable`](super::MemoryTable) holds an MR backed by this value, or one of its
    /// methods runs, the bytes must be readable, and also writable if they are written or the MR
    /// permits writes. Pages that its guard restricts are exempt. No Rust reference may cover bytes
    /// while they are being written.
    pub unsafe fn borrowed(start: *mut u8, len: usize) -> Self {
        Self {
            start,
            len,
            process: None,
            guard: None,
            _owner: None,
        }
    }

    /// Refers to `len` bytes at `offset` in `mapping`. Returns `None` if they are out of bounds.
    pub fn shared(mapping: Arc<SharedMemory>, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= mapping.len()).then(|| Self {
            start: mapping.as_ptr().wrapping_add(offset),
            len,
            process: None,
            guard: None,
            _owner: Some(mapping),
        })
    }

    /// Refers to `len` bytes at `address` in `process`. Returns `None` if the range ends above
    /// `isize::MAX`.
    pub fn foreign(process: Arc<ProcessMemory>, address: u64, len: usize) -> Option<Self> {
        let address = usize::try_from(address).ok()?;
        isize::try_from(address.checked_add(len)?).ok()?;
        let start = std::ptr::without_provenance_mut(address);
        Some(Self {
            start,
            len,
            process: Some(process),
            guard: None,
            _owner: None,
        })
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

    /// Whether each access costs a system call.
    pub(super) fn is_foreign(&self) -> bool {
        self.process.is_some()
    }

    /// Allocates a mapping guard for the MR `stag` in `heap`, through which the application can
    /// restrict access to pages.
    pub(crate) fn add_guard(
        &mut self,
        heap: &Arc<Heap>,
        stag: Stag,
        shard_count: usize,
    ) -> Result<GuardLayout, QueueAllocationError> {
        let range = (self.start.addr(), self.len);
        let guard = MappingGuard::new(heap, stag, range, shard_count, self.process.is_none())?;
        Ok(self.guard.insert(Arc::new(guard)).layout())
    }

    /// Adds the mapping guard that an application in another process has allocated in `heap`, with
    /// a mark for each of `shard_count` shards.
    pub fn open_guard(
        &mut self,
        heap: &Arc<SharedMemory>,
        layout: GuardLayout,
        shard_count: usize,
    ) -> Result<(), LayoutError> {
        let guard = MappingGuard::open(heap, layout, self.len, shard_count)?;
        self.guard = Some(Arc::new(guard));
        Ok(())
    }

    /// Returns `len` bytes at `offset`, or `None` if they are out of bounds or the memory has a
    /// guard.
    pub fn span(&self, offset: usize, len: usize) -> Option<Span<'_>> {
        self.guard
            .is_none()
            .then(|| self.make_span(offset, len, None))?
    }

    /// Returns `len` bytes at `offset` for an access by `shard`, if the guard permits the access.
    #[inline(always)]
    pub(super) fn begin_access(
        &self,
        shard: usize,
        (offset, len): (usize, usize),
        is_write: bool,
    ) -> Result<Span<'_>, AccessError> {
        let mark = match &self.guard {
            Some(guard) => Some(guard.begin_access(shard, (offset, len), is_write)?),
            None => None,
        };
        self.make_span(offset, len, mark).ok_or(AccessError::Fault)
    }

    #[inline(always)]
    fn make_span<'a>(
        &'a self,
        offset: usize,
        len: usize,
        mark: Option<AccessMark<'a>>,
    ) -> Option<Span<'a>> {
        let (start, process) = (self.start.wrapping_add(offset), self.process.as_deref());
        // SAFETY: the range is within the bytes that the constructor was given, `self` keeps them
        // alive, and if there is a guard, `mark` keeps them mapped.
        (offset.checked_add(len)? <= self.len)
            .then(|| unsafe { Span::new(start, len, process, mark) })
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds, the memory has a guard, or another process's pages are
    /// unmapped.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let span = self
            .span(offset, bytes.len())
            .expect("the range is within the memory, which has no guard");
        span.write(bytes).expect("the memory is mapped");
    }

    /// Fills `out` from `offset`.
    ///
    /// # Panics
    ///
    /// In the same cases as [`write`](Self::write).
    pub fn read(&self, offset: usize, out: &mut [u8]) {
        let span = self
            .span(offset, out.len())
            .expect("the range is within the memory, which has no guard");
        span.read(out).expect("the memory is mapped");
    }

    /// Returns a copy of all the bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.read(0, &mut bytes);
        bytes
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let foreign = self.process.is_some();
        f.debug_struct("Memory")
            .field("len", &self.len)
            .field("foreign", &foreign)
            .finish()
    }
}
