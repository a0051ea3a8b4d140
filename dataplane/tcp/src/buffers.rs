//! Buffer memory, allocated from large anonymous mappings, and the shard's budget for it.
//!
//! Linux limits a process to 65,530 mappings by default, so blocks share them. Pages become
//! resident on first use, and are released when their block is dropped.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use rustix::param::page_size;

use crate::clock::{MILLISECOND, Nanos};

/// An empty buffer releases its memory after this long without data.
pub(crate) const SHRINK_TIMEOUT: Nanos = 250 * MILLISECOND;
/// The number of bytes at the start of a block that are always in its first page.
pub(crate) const FIRST_PAGE_LEN: usize = 2048;
/// The size of a mapping, unless one block is larger.
const MAPPING_LEN: usize = 16 << 20;
/// Cache coloring: each block starts at one of this many cache line offsets, so that blocks use
/// different cache sets.
const CACHE_COLOR_COUNT: usize = 32;
const CACHE_LINE_LEN: usize = 64;

/// Returns the size of the page-aligned slot that holds a block of `len` bytes.
fn get_slot_len(len: usize) -> usize {
    (CACHE_COLOR_COUNT * CACHE_LINE_LEN + len).next_multiple_of(page_size())
}

#[derive(Default)]
struct Slots {
    /// The start and length of each mapping.
    mappings: Vec<(NonNull<u8>, usize)>,
    /// The free slots, by length.
    free: BTreeMap<usize, Vec<NonNull<u8>>>,
}

// SAFETY: the pointers refer to anonymous mappings, which have no thread affinity.
unsafe impl Send for Slots {}

impl Slots {
    /// Returns `None` if `mmap` fails.
    fn allocate(&mut self, slot_len: usize) -> Option<NonNull<u8>> {
        let free = self.free.entry(slot_len).or_default();
        if free.is_empty() {
            let slot_count = (MAPPING_LEN / slot_len).max(1);
            let len = slot_count * slot_len;
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
            // SAFETY: the address hint is null and `MAP_FIXED` is not set, so no mapping is
            // replaced.
            let start = unsafe { mmap_anonymous(std::ptr::null_mut(), len, access, flags) };
            let start = NonNull::new(start.ok()?)?;
            // SAFETY: the range was just mapped, and `MADV_NOHUGEPAGE` does not change its
            // contents. The call fails only on kernels without transparent hugepages, which do not
            // need it.
            let _ = unsafe { madvise(start.as_ptr(), len, Advice::LinuxNoHugepage) };
            let start = start.cast::<u8>();
            self.mappings.push((start, len));
            // SAFETY: each offset lies within the mapping.
            let slots = (0..slot_count).map(|index| unsafe { start.add(index * slot_len) });
            free.extend(slots.rev());
        }
        free.pop()
    }
}

/// One shard's buffer memory. Its lock is taken only when a buffer grows or shrinks.
pub(crate) struct Pool {
    slots: Mutex<Slots>,
    /// The bytes of the budget that no [`Reservation`] holds.
    free_budget: AtomicUsize,
}

impl Pool {
    pub fn new(budget: usize) -> Arc<Self> {
        Arc::new(Self {
            slots: Mutex::default(),
            free_budget: AtomicUsize::new(budget),
        })
    }

    pub fn free_budget(&self) -> usize {
        self.free_budget.load(Relaxed)
    }

    /// Returns a block of `len` bytes, or `None` if `mmap` fails.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Option<Block> {
        let slot_len = get_slot_len(len);
        let slot = self.slots.lock().allocate(slot_len)?;
        let color_offset = slot.addr().get() / slot_len % CACHE_COLOR_COUNT * CACHE_LINE_LEN;
        Some(Block {
            // SAFETY: `get_slot_len` includes the largest color offset.
            start: unsafe { slot.add(color_offset) },
            len,
            slot,
            pool: Arc::clone(self),
        })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for &(start, len) in &self.slots.get_mut().mappings {
            // SAFETY: `Slots::allocate` mapped this range, and no `Block` exists, because each
            // holds an `Arc` of the pool.
            let _ = unsafe { munmap(start.as_ptr().cast(), len) };
        }
    }
}

/// A byte buffer from a [`Pool`]. Its initial contents are unspecified.
pub(crate) struct Block {
    start: NonNull<u8>,
    len: usize,
    slot: NonNull<u8>,
    pool: Arc<Pool>,
}

// SAFETY: a `Block` has exclusive access to its slot, which has no thread affinity.
unsafe impl Send for Block {}

impl Block {
    /// Releases all pages but the first `retained_page_count`. They read as zero afterwards.
    pub fn release_pages(&mut self, retained_page_count: usize) {
        let slot_len = get_slot_len(self.len);
        let offset = slot_len.min(retained_page_count * page_size());
        // SAFETY: the range lies within this block's slot and stays mapped. It holds plain bytes,
        // which `&mut self` shows are not borrowed.
        let _ = unsafe {
            let start = self.slot.as_ptr().add(offset);
            madvise(start.cast(), slot_len - offset, Advice::LinuxDontNeed)
        };
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block owns `len` initialized bytes at `start`, and its pool keeps them mapped.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Block {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes the access exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.release_pages(0);
        let mut slots = self.pool.slots.lock();
        let free = slots.free.entry(get_slot_len(self.len)).or_default();
        free.push(self.slot);
    }
}

/// The part of a [`Pool`]'s budget that one buffer holds.
pub(crate) struct Reservation {
    len: usize,
    pool: Arc<Pool>,
}

impl Reservation {
    pub fn new(pool: &Arc<Pool>) -> Self {
        let pool = Arc::clone(pool);
        Self { len: 0, pool }
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    /// Changes the reservation to `len` bytes. Returns false if the budget does not cover that.
    pub fn resize(&mut self, len: usize) -> bool {
        let update = |free: usize| (free + self.len).checked_sub(len);
        let is_granted = (self.pool.free_budget.try_update(Relaxed, Relaxed, update)).is_ok();
        if is_granted {
            self.len = len;
        }
        is_granted
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}
