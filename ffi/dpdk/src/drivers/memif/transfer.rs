//! Builds and parses frames in a memif ring's own buffers, as in those of a NIC.
//!
//! The driver would copy each frame to or from an mbuf. A slot belongs to one end at a time, and
//! the peer is trusted to respect that. Its descriptors are still checked against the region.

use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32};

use super::ring::{DESCRIPTOR_SIZE, DESCRIPTORS_OFFSET, HEAD_OFFSET, RingView, TAIL_OFFSET};
use crate::BURST_SIZE;
use crate::queue_lock::QueueGuard;

/// The descriptor flag of a frame that continues in the next slot.
const FLAG_NEXT: u16 = 1;
/// An RX burst ends after this many bytes, so that acknowledgments are not delayed.
const MAX_BURST_BYTES: usize = 128 << 10;

#[repr(C)]
struct Descriptor {
    flags: AtomicU16,
    region: AtomicU16,
    /// The frame's length or, in an empty slot of a ring to the client, the buffer's.
    len: AtomicU32,
    offset: AtomicU32,
    metadata: AtomicU32,
}

const _: () = assert!(size_of::<Descriptor>() == DESCRIPTOR_SIZE);

/// A ring whose buffers are all in its own region, while the queue is entered.
pub(super) struct DirectRing<'a> {
    view: &'a RingView,
    head: &'a AtomicU16,
    tail: &'a AtomicU16,
    descriptors: &'a [Descriptor],
    region: NonNull<[u8]>,
}

impl<'a> DirectRing<'a> {
    /// Returns `None` if only the driver can access the ring.
    #[inline]
    pub fn new(view: &'a RingView, guard: &'a QueueGuard) -> Option<Self> {
        let region = view.get_only_region()?;
        let first_descriptor = view.get_header().wrapping_add(DESCRIPTORS_OFFSET).cast();
        Some(Self {
            view,
            head: view.get_header_field(HEAD_OFFSET, guard)?,
            tail: view.get_header_field(TAIL_OFFSET, guard)?,
            // SAFETY: the shim checked that all descriptors lie in the region, which `guard` keeps
            // mapped, and `RingView::set` checked the alignment.
            descriptors: unsafe {
                slice::from_raw_parts(first_descriptor, view.get_slot_count().into())
            },
            region,
        })
    }

    #[inline]
    fn get_descriptor(&self, index: u16) -> &'a Descriptor {
        &self.descriptors[usize::from(index) & (self.descriptors.len() - 1)]
    }

    /// Returns the first `len` bytes of a slot's buffer, or `None` if they are outside the region.
    ///
    /// # Safety
    ///
    /// The slot belongs to this end while the result is in use, and has no other reference.
    #[inline]
    unsafe fn get_buffer<'b>(&self, descriptor: &Descriptor, len: usize) -> Option<&'b mut [u8]> {
        let offset = descriptor.offset.load(Relaxed) as usize;
        // SAFETY: the range is within the mapped region, and the caller guarantees exclusive use.
        (descriptor.region.load(Relaxed) == 0 && offset + len <= self.region.len()).then(
            || unsafe {
                slice::from_raw_parts_mut(self.region.cast::<u8>().as_ptr().add(offset), len)
            },
        )
    }

    /// Calls `build`, which returns a frame's length, for each of up to `count` free slots that hold
    /// `max_len` bytes. Returns the number of calls.
    #[inline]
    pub fn transmit(
        &self,
        count: usize,
        max_len: usize,
        mut build: impl FnMut(&mut [u8]) -> usize,
    ) -> usize {
        let (is_client, slot_count) = (self.view.is_to_server(), self.view.get_slot_count());
        let (producer, end) = match is_client {
            true => (self.head, self.tail.load(Acquire).wrapping_add(slot_count)),
            false => (self.tail, self.head.load(Acquire)),
        };
        let first_index = producer.load(Relaxed);
        let free_count = end.wrapping_sub(first_index).min(slot_count);
        let mut sent_count = 0;
        while usize::from(sent_count) < count.min(free_count.into()) {
            let index = first_index.wrapping_add(sent_count);
            let descriptor = self.get_descriptor(index);
            let capacity = match is_client {
                true => self.view.get_stride(),
                false => descriptor.len.load(Relaxed),
            };
            // SAFETY: the slot is free, so it belongs to the producer until the index passes it.
            let buffer = unsafe { self.get_buffer(descriptor, max_len) };
            let Some(buffer) = buffer.filter(|_| max_len <= capacity as usize) else {
                break;
            };
            sent_count += 1;
            if sent_count < free_count {
                self.view.prefetch_tx_slot(index.wrapping_add(1), max_len);
            }
            descriptor.len.store(build(buffer) as u32, Relaxed);
            descriptor.flags.store(0, Relaxed);
        }
        if sent_count > 0 {
            producer.store(first_index.wrapping_add(sent_count), Release);
        }
        sent_count.into()
    }

    /// Passes one burst to `on_frame`, with `None` for a frame that is invalid or longer than
    /// `scratch`. A frame of several slots is assembled in `scratch`. Returns the number of frames.
    #[inline]
    pub fn receive(
        &self,
        scratch: &mut [u8],
        mut on_frame: impl FnMut(Option<&mut [u8]>),
    ) -> usize {
        let (is_server, slot_count) = (self.view.is_to_server(), self.view.get_slot_count());
        let Some(first_index) = self.view.get_next_rx_index() else {
            // The server can transmit once the client has posted its buffers.
            self.release_slots(0, slot_count, 0);
            return 0;
        };
        let producer = if is_server { self.head } else { self.tail };
        let pending_count = (producer.load(Acquire).wrapping_sub(first_index)).min(slot_count);
        if pending_count == 0 {
            return 0;
        }
        self.view.prefetch_rx_slot(first_index, 0);
        let (mut used_count, mut frame_count, mut byte_count) = (0, 0, 0);
        let mut assembled_len = None;
        while used_count < pending_count {
            let index = first_index.wrapping_add(used_count);
            let descriptor = self.get_descriptor(index);
            let len = descriptor.len.load(Relaxed) as usize;
            used_count += 1;
            if used_count < pending_count {
                self.view.prefetch_rx_slot(index.wrapping_add(1), len);
            }
            // SAFETY: the slot is filled, so it belongs to the consumer until `release_slots`.
            let bytes = unsafe { self.get_buffer(descriptor, len) };
            let is_last = descriptor.flags.load(Relaxed) & FLAG_NEXT == 0;
            if is_last && assembled_len.is_none() {
                on_frame(bytes.filter(|_| len <= scratch.len()));
            } else {
                let start = assembled_len.take().unwrap_or(0);
                let end = match (bytes, scratch.get_mut(start..start + len)) {
                    (Some(bytes), Some(output)) => {
                        output.copy_from_slice(bytes);
                        start + len
                    }
                    _ => scratch.len() + 1,
                };
                if !is_last {
                    assembled_len = Some(end);
                    continue;
                }
                on_frame(scratch.get_mut(..end));
            }
            (frame_count, byte_count) = (frame_count + 1, byte_count + len);
            if frame_count == BURST_SIZE || byte_count >= MAX_BURST_BYTES {
                break;
            }
        }
        self.release_slots(
            first_index,
            used_count,
            first_index.wrapping_add(used_count),
        );
        frame_count
    }

    /// Returns `count` slots from `first_index` on to the producer. `next_index` is the next to read.
    #[inline]
    fn release_slots(&self, first_index: u16, count: u16, next_index: u16) {
        self.view.set_next_rx_index(next_index);
        if self.view.is_to_server() {
            return self.tail.store(next_index, Release);
        }
        for offset in 0..count {
            let descriptor = self.get_descriptor(first_index.wrapping_add(offset));
            descriptor.len.store(self.view.get_stride(), Relaxed);
        }
        (self.head).store(next_index.wrapping_add(self.view.get_slot_count()), Release);
    }
}
