//! Mapping guards, which stop shards from accessing MR pages that the application has unmapped or
//! protected.
//!
//! Hardware pins an MR's pages, whereas an MR here is an address range. Each guarded MR therefore
//! has a block in the application's heap, with the state of every page and one access mark per
//! shard. A shard sets its mark and then checks the page states. The application restricts the
//! pages, waits until no mark is set, and only then changes the mapping.
//!
//! The application's side runs inside `malloc`, so neither side allocates or takes a lock.

use std::ops::Range;
use std::sync::Arc;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};

use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};
use serde::{Deserialize, Serialize};

use super::AccessError;
use crate::heap::{Heap, QueueAllocation};
use crate::shared_words::Words;
use crate::sync::{AtomicU64, fence};
use crate::{LayoutError, QueueAllocationError, SharedMemory, Stag};

/// The granularity of page states. Every real page size is a multiple of it.
const PAGE_SIZE: usize = 4096;
const STATE_BITS: usize = 2;
const PAGES_PER_WORD: usize = 64 / STATE_BITS;
const WORDS_PER_CACHE_LINE: usize = 8;
/// The index of the word that holds the flags below. The page states follow it.
const FLAGS: usize = 0;
/// The flag that is set once any page has been restricted.
const RESTRICTED: u64 = 1;
/// The flag that is set when the MR is being deregistered.
const CLOSED: u64 = 2;

/// The access that the application's mapping permits on one page, from least to most restricted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PageState {
    /// Unchanged since registration.
    Accessible,
    /// Protected against writing.
    ReadOnly,
    /// Protected against reading and writing.
    Inaccessible,
    /// Unmapped or replaced since registration. This state is final.
    Unmapped,
}

/// An access that a guard has refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeniedAccess {
    /// The address of its first byte in an unmapped page.
    pub address: usize,
    /// Whether it would have stored.
    pub is_write: bool,
}

/// The position and dimensions of a guard in its heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GuardLayout {
    offset: u64,
    /// The MR's range in the application's address space.
    address: usize,
    len: usize,
    shard_count: usize,
    /// The value of a set mark. It differs from that of a later guard in the same block.
    mark: u64,
    /// Whether shards omit their fence, because the application can issue a `membarrier` instead.
    uses_membarrier: bool,
}

impl GuardLayout {
    /// The indices of the MR's pages that overlap `addresses`.
    #[inline]
    fn get_pages(&self, addresses: Range<usize>) -> Range<usize> {
        let start = addresses.start.max(self.address);
        let end = addresses.end.min(self.address.saturating_add(self.len));
        if start >= end {
            return 0..0;
        }
        let first = self.address / PAGE_SIZE;
        start / PAGE_SIZE - first..end.div_ceil(PAGE_SIZE) - first
    }

    /// The index of the word that holds the mark of `shard`, on a cache line of its own.
    fn get_mark_index(&self, shard: usize) -> usize {
        let state_words = self.get_pages(0..usize::MAX).len().div_ceil(PAGES_PER_WORD);
        (1 + state_words).next_multiple_of(WORDS_PER_CACHE_LINE) + shard * WORDS_PER_CACHE_LINE
    }

    /// The index of the word that holds the last [`DeniedAccess`]: its address, shifted left by one,
    /// and `is_write`.
    fn get_denial_index(&self) -> usize {
        self.get_mark_index(0) + 1
    }

    fn get_word_count(&self) -> usize {
        self.get_mark_index(self.shard_count)
    }
}

/// Returns the word that holds the state of `page`, and the state's bit offset in that word.
fn locate_state(words: &Words, page: usize) -> (&AtomicU64, usize) {
    (
        &words[1 + page / PAGES_PER_WORD],
        page % PAGES_PER_WORD * STATE_BITS,
    )
}

/// The shard side of a mapping guard.
#[derive(Debug)]
pub struct MappingGuard {
    words: Words,
    first_mark_index: usize,
    layout: GuardLayout,
    /// `None` if the application owns the heap.
    _allocation: Option<QueueAllocation>,
}

impl MappingGuard {
    /// Allocates the guard of the MR `stag`, which covers `len` bytes at `address` in its application.
    pub(super) fn new(
        heap: &Arc<Heap>,
        stag: Stag,
        (address, len): (usize, usize),
        shard_count: usize,
        is_same_process: bool,
    ) -> Result<Self, QueueAllocationError> {
        static HAS_MEMBARRIER: LazyLock<bool> = LazyLock::new(|| {
            membarrier_query().contains_command(MembarrierCommand::PrivateExpedited)
        });
        let mut layout = GuardLayout {
            offset: 0,
            address,
            len,
            shard_count,
            mark: u64::from(stag.0) << 32 | u64::from(!stag.0),
            uses_membarrier: is_same_process && *HAS_MEMBARRIER,
        };
        let (allocation, words) = heap.allocate(layout.get_word_count())?;
        layout.offset = allocation.offset();
        Ok(Self {
            words,
            first_mark_index: layout.get_mark_index(0),
            layout,
            _allocation: Some(allocation),
        })
    }

    /// Opens a guard that another process has allocated in `heap`. `layout` is untrusted, and must
    /// cover `len` bytes and have a mark for each of `shard_count` shards.
    pub(super) fn open(
        heap: &Arc<SharedMemory>,
        layout: GuardLayout,
        len: usize,
        shard_count: usize,
    ) -> Result<Self, LayoutError> {
        let end = layout.address.checked_add(len);
        if (layout.len, layout.shard_count) != (len, shard_count)
            || end.is_none_or(|end| end > isize::MAX as usize)
        {
            return Err(LayoutError);
        }
        Ok(Self {
            words: Words::new(heap, layout.offset, layout.get_word_count())?,
            first_mark_index: layout.get_mark_index(0),
            layout: GuardLayout {
                uses_membarrier: false,
                ..layout
            },
            _allocation: None,
        })
    }

    pub(super) fn layout(&self) -> GuardLayout {
        self.layout
    }

    /// Begins an access by `shard` to `len` bytes at `offset` in the MR. A shard has at most one
    /// access to an MR in progress.
    #[inline]
    pub(super) fn begin_access(
        &self,
        shard: usize,
        (offset, len): (usize, usize),
        is_write: bool,
    ) -> Result<AccessMark<'_>, AccessError> {
        let mark = AccessMark(&self.words[self.first_mark_index + shard * WORDS_PER_CACHE_LINE]);
        mark.0.store(self.layout.mark, Relaxed);
        // Pairs with `GuardControl::wait_for_accesses`: either the application sees the mark, or
        // this thread sees the restriction.
        if self.layout.uses_membarrier {
            compiler_fence(SeqCst);
        } else {
            fence(SeqCst);
        }
        let flags = self.words[FLAGS].load(Acquire);
        if flags != 0 {
            let start = self.layout.address + offset;
            self.check_pages(flags, start..start + len, is_write)?;
        }
        Ok(mark)
    }

    #[cold]
    fn check_pages(
        &self,
        flags: u64,
        addresses: Range<usize>,
        is_write: bool,
    ) -> Result<(), AccessError> {
        if flags & CLOSED != 0 {
            return Err(AccessError::Fault);
        }
        let limit = if is_write {
            PageState::Accessible
        } else {
            PageState::ReadOnly
        };
        for page in self.layout.get_pages(addresses.clone()) {
            let (word, shift) = locate_state(&self.words, page);
            let state = word.load(Acquire) >> shift & 3;
            if state == PageState::Unmapped as u64 {
                let page_start = (self.layout.address / PAGE_SIZE + page) * PAGE_SIZE;
                let denial = (addresses.start.max(page_start) as u64) << 1 | u64::from(is_write);
                self.words[self.layout.get_denial_index()].store(denial, Release);
            }
            if state > limit as u64 {
                return Err(AccessError::Fault);
            }
        }
        Ok(())
    }
}

/// An access in progress. The application does not change the MR's mapping until it is dropped.
#[derive(Debug)]
pub(super) struct AccessMark<'a>(&'a AtomicU64);

impl Drop for AccessMark<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

/// The application side of a mapping guard. The caller must serialize its calls.
#[derive(Debug)]
pub struct GuardControl {
    words: Words,
    layout: GuardLayout,
    is_closed: AtomicBool,
}

impl GuardControl {
    /// Opens the guard that `layout` describes.
    pub fn new(heap: &Arc<SharedMemory>, layout: GuardLayout) -> Result<Self, LayoutError> {
        let words = Words::new(heap, layout.offset, layout.get_word_count())?;
        Ok(Self {
            words,
            layout,
            is_closed: AtomicBool::new(false),
        })
    }

    /// Makes all later accesses fail. Call it before deregistering the MR: the block may then be
    /// reused, and a closed guard never writes to it.
    pub fn close(&self) {
        self.set_flags(CLOSED);
        self.is_closed.store(true, Relaxed);
    }

    fn set_flags(&self, flags: u64) {
        if !self.is_closed.load(Relaxed) {
            self.words[FLAGS].store(flags, Release);
        }
    }

    /// Restricts the pages that overlap `addresses` to `state`, unless they are already more
    /// restricted.
    pub fn restrict_pages(&self, addresses: Range<usize>, state: PageState) {
        self.update_pages(addresses, |old| old.max(state as u64));
        self.set_flags(RESTRICTED);
    }

    /// Relaxes the pages that overlap `addresses` to `state`, except those that were unmapped.
    pub fn relax_pages(&self, addresses: Range<usize>, state: PageState) {
        self.update_pages(addresses, |old| match old == PageState::Unmapped as u64 {
            true => old,
            false => old.min(state as u64),
        });
    }

    /// Whether no page has been unmapped. Returns false after [`close`](Self::close).
    pub fn is_mapped(&self) -> bool {
        let is_mapped = |page| {
            let (word, shift) = locate_state(&self.words, page);
            word.load(Relaxed) >> shift & 3 != PageState::Unmapped as u64
        };
        !self.is_closed.load(Relaxed) && self.layout.get_pages(0..usize::MAX).all(is_mapped)
    }

    /// Returns the last access to an unmapped page. Returns `None` after [`close`](Self::close).
    pub fn get_denied_access(&self) -> Option<DeniedAccess> {
        let denial = self.words[self.layout.get_denial_index()].load(Acquire);
        (denial != 0 && !self.is_closed.load(Relaxed)).then_some(DeniedAccess {
            address: (denial >> 1) as usize,
            is_write: denial & 1 != 0,
        })
    }

    fn update_pages(&self, addresses: Range<usize>, update: impl Fn(u64) -> u64) {
        if self.is_closed.load(Relaxed) {
            return;
        }
        for page in self.layout.get_pages(addresses) {
            let (word, shift) = locate_state(&self.words, page);
            let states = word.load(Relaxed);
            let old = states >> shift & 3;
            word.store(states ^ (old ^ update(old)) << shift, Release);
        }
    }

    /// Waits until every access that began before the preceding restrictions has ended, or until
    /// `is_stopped` returns true.
    pub fn wait_for_accesses(&self, is_stopped: impl Fn() -> bool) {
        fence(SeqCst);
        if self.layout.uses_membarrier {
            // Neither fails where the query that set `uses_membarrier` has succeeded.
            let _ = membarrier(MembarrierCommand::RegisterPrivateExpedited);
            let _ = membarrier(MembarrierCommand::PrivateExpedited);
        }
        for shard in 0..self.layout.shard_count {
            let mark = &self.words[self.layout.get_mark_index(shard)];
            while mark.load(Acquire) == self.layout.mark && !is_stopped() {
                std::thread::yield_now();
            }
        }
    }
}
