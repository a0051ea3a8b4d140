//! Direct access to a memif ring's header, to skip driver calls on an empty ring and to prefetch.
//!
//! Each cache line that the peer's core has touched is a miss. In the driver these misses are
//! serial, and take most of its time.

use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU16, AtomicU32, AtomicUsize};

use rnic_dpdk_sys::rnic_memif_ring;

use crate::queue_lock::QueueGuard;

// The ring layout of memif protocol 2.0.
const FLAGS_OFFSET: usize = 4;
pub(super) const HEAD_OFFSET: usize = 6;
pub(super) const TAIL_OFFSET: usize = 64;
pub(super) const DESCRIPTORS_OFFSET: usize = 128;
pub(super) const DESCRIPTOR_SIZE: usize = 16;
const MASK_INTERRUPT: u16 = 1;

const CACHE_LINE_SIZE: usize = 64;
/// Beyond this length, the hardware prefetcher is as effective.
const MAX_PREFETCH_LEN: usize = 2048;
/// The bytes to prefetch of a frame whose length is not yet known.
const DEFAULT_PREFETCH_LEN: usize = 3 * CACHE_LINE_SIZE;

/// The location of a ring. It changes only while port access is paused.
#[derive(Default)]
pub(super) struct RingView {
    header: AtomicPtr<u8>,
    only_region: AtomicPtr<u8>,
    region_len: AtomicUsize,
    /// `first_buffer` and `stride` may come from the peer, so no access is bounded by them alone.
    first_buffer: AtomicUsize,
    stride: AtomicU32,
    slot_count: AtomicU16,
    to_server: AtomicBool,
    interrupt_fd: AtomicI32,
    /// The next slot that `DirectRing::receive` reads, or -1 before a client's first call.
    next_rx_index: AtomicI32,
}

/// The frames that the peer has produced and the driver has not consumed.
pub(super) struct PendingFrames {
    pub first_index: u16,
    pub count: u16,
}

impl RingView {
    pub fn set(&self, ring: Option<rnic_memif_ring>) {
        let ring = ring.unwrap_or_default();
        let is_aligned = ring.header.cast::<u32>().is_aligned();
        (self.header).store(if is_aligned { ring.header } else { null_mut() }, Relaxed);
        self.only_region.store(ring.only_region, Relaxed);
        self.region_len.store(ring.region_len, Relaxed);
        self.interrupt_fd.store(ring.interrupt_fd, Relaxed);
        (self.next_rx_index).store(if ring.to_server { 0 } else { -1 }, Relaxed);
        self.first_buffer.store(ring.first_buffer, Relaxed);
        self.stride.store(ring.stride, Relaxed);
        self.slot_count.store(ring.slot_count, Relaxed);
        self.to_server.store(ring.to_server, Relaxed);
    }

    #[inline]
    pub fn get_header(&self) -> *mut u8 {
        self.header.load(Relaxed)
    }

    /// Returns the link's memory, if it is one region.
    #[inline]
    pub fn get_only_region(&self) -> Option<NonNull<[u8]>> {
        let start = NonNull::new(self.only_region.load(Relaxed))?;
        Some(NonNull::slice_from_raw_parts(
            start,
            self.region_len.load(Relaxed),
        ))
    }

    /// Returns the distance between buffers. At a client, that is their length.
    #[inline]
    pub fn get_stride(&self) -> u32 {
        self.stride.load(Relaxed)
    }

    #[inline]
    pub fn get_slot_count(&self) -> u16 {
        self.slot_count.load(Relaxed)
    }

    #[inline]
    pub fn is_to_server(&self) -> bool {
        self.to_server.load(Relaxed)
    }

    #[inline]
    pub fn get_next_rx_index(&self) -> Option<u16> {
        self.next_rx_index.load(Relaxed).try_into().ok()
    }

    #[inline]
    pub fn set_next_rx_index(&self, index: u16) {
        self.next_rx_index.store(index.into(), Relaxed);
    }

    /// Returns the ring's eventfd if the consumer has enabled its interrupt.
    #[inline]
    pub fn get_enabled_interrupt<'a>(&self, guard: &'a QueueGuard) -> Option<BorrowedFd<'a>> {
        let flags = self.get_header_field(FLAGS_OFFSET, guard)?.load(Relaxed);
        let fd = self.interrupt_fd.load(Relaxed);
        // SAFETY: the driver closes `fd` only when it unmaps the ring, which `guard` prevents.
        (flags & MASK_INTERRUPT == 0 && fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    #[inline]
    pub fn get_header_field<'a>(&self, offset: usize, _: &'a QueueGuard) -> Option<&'a AtomicU16> {
        let header = self.header.load(Relaxed);
        // SAFETY: after an unmapping, `set` is called before port access resumes, so the ring is
        // mapped while the guard is held. The shim checked that the header is within its region.
        (!header.is_null()).then(|| unsafe { AtomicU16::from_ptr(header.add(offset).cast()) })
    }

    /// Returns the header offsets of the producer index and the consumer index.
    #[inline]
    fn get_index_offsets(&self) -> (usize, usize) {
        match self.to_server.load(Relaxed) {
            true => (HEAD_OFFSET, TAIL_OFFSET),
            false => (TAIL_OFFSET, HEAD_OFFSET),
        }
    }

    /// Returns `None` if the ring's location is unknown.
    #[inline]
    pub fn get_pending_frames(&self, guard: &QueueGuard) -> Option<PendingFrames> {
        let (producer, consumer) = self.get_index_offsets();
        let mut first_index = self.get_header_field(consumer, guard)?.load(Relaxed);
        if consumer == HEAD_OFFSET {
            // A client's `head` counts posted buffers, so it is one ring ahead of the frames
            // consumed.
            first_index = first_index.wrapping_sub(self.slot_count.load(Relaxed));
        }
        let count = self
            .get_header_field(producer, guard)?
            .load(SeqCst)
            .wrapping_sub(first_index);
        Some(PendingFrames { first_index, count })
    }

    /// Sets whether the producer signals the ring's eventfd.
    pub fn set_interrupt_enabled(&self, is_enabled: bool, guard: &QueueGuard) {
        if let Some(flags) = self.get_header_field(FLAGS_OFFSET, guard) {
            flags.store(if is_enabled { 0 } else { MASK_INTERRUPT }, SeqCst);
        }
    }

    /// Prefetches the received frame at `index` for reading. `len` is its likely length, or 0.
    #[inline]
    pub fn prefetch_rx_slot(&self, index: u16, len: usize) {
        self.prefetch_slot(index, len.max(DEFAULT_PREFETCH_LEN), prefetch_read);
    }

    /// Prefetches `len` bytes of the slot at `index` for writing.
    #[inline]
    pub fn prefetch_tx_slot(&self, index: u16, len: usize) {
        self.prefetch_slot(index, len, prefetch_write);
    }

    /// Prefetches the consumer index and the slot that the next transmitted frame will use.
    #[inline]
    pub fn prefetch_next_tx_slot(&self, guard: &QueueGuard) {
        let (producer, consumer) = self.get_index_offsets();
        if let Some(next) = self.get_header_field(producer, guard) {
            prefetch_read(self.header.load(Relaxed).addr() + consumer);
            self.prefetch_tx_slot(next.load(Relaxed), DEFAULT_PREFETCH_LEN);
        }
    }

    #[inline(always)]
    fn prefetch_slot(&self, index: u16, len: usize, prefetch: impl Fn(usize)) {
        let header = self.header.load(Relaxed).addr();
        if header != 0 {
            let slot = usize::from(index & self.slot_count.load(Relaxed).wrapping_sub(1));
            let buffer = (self.first_buffer.load(Relaxed))
                .wrapping_add(slot * self.stride.load(Relaxed) as usize);
            prefetch(header + DESCRIPTORS_OFFSET + slot * DESCRIPTOR_SIZE);
            for line in 0..len.min(MAX_PREFETCH_LEN).div_ceil(CACHE_LINE_SIZE) {
                prefetch(buffer.wrapping_add(line * CACHE_LINE_SIZE));
            }
        }
    }
}

#[inline(always)]
fn prefetch_read(address: usize) {
    rnic_queues::prefetch_bytes(std::ptr::without_provenance(address), 1);
}

#[inline(always)]
fn prefetch_write(address: usize) {
    // SAFETY: a prefetch has no architectural effect, and never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}
