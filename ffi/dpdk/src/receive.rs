//! The RX half of a queue.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::{ptr, slice};

use rnic_dpdk_sys as sys;
use rnic_link::{DeviceRx, RxChecksum};

use crate::BURST_SIZE;
use crate::handle::PortHandle;
use crate::queue_lock::QueueGuard;

/// After a frame longer than this, bursts are short, so that a driver which copies frames leaves
/// them in the cache. Drivers that need longer bursts receive no such frame.
const LARGE_FRAME_LEN: u32 = 16 << 10;
const LARGE_FRAME_BURST_SIZE: u16 = 2;

/// An RX queue. Any thread may poll it, one at a time.
pub(crate) struct RxQueue {
    port: Arc<PortHandle>,
    index: u16,
    is_interrupt_enabled: bool,
    /// The number of `mbufs` held from the last burst. The next call frees them, which keeps that
    /// cost off the path to a reply.
    held_count: usize,
    mbufs: [*mut sys::rte_mbuf; BURST_SIZE],
    frames: [sys::rnic_frame; BURST_SIZE],
    /// The maximum number of frames in the next burst.
    burst_size: u16,
    /// Holds a frame that arrived in several buffers.
    scratch: Box<[u8]>,
}

// SAFETY: the queue owns the mbufs that it points to, and mbufs have no thread affinity.
unsafe impl Send for RxQueue {}

impl RxQueue {
    pub(crate) fn new(port: Arc<PortHandle>, index: u16) -> Self {
        let (mbufs, frames) = ([ptr::null_mut(); BURST_SIZE], Default::default());
        Self {
            scratch: vec![0; port.info.max_rx_frame_len].into(),
            burst_size: BURST_SIZE as u16,
            port,
            index,
            is_interrupt_enabled: false,
            held_count: 0,
            mbufs,
            frames,
        }
    }
}

impl DeviceRx for RxQueue {
    fn receive(&mut self, on_frame: &mut dyn FnMut(&mut [u8], RxChecksum)) -> usize {
        let (access, info) = (&self.port.access, &self.port.info);
        let state = &access.queue_states[usize::from(self.index)];
        let Some(guard) = access.enter(self.index, access.link()) else {
            if self.held_count > 0
                && let Some(guard) = state.lock.try_lock()
            {
                free_mbufs(&mut self.mbufs, &mut self.held_count, &guard);
            }
            return 0;
        };
        free_mbufs(&mut self.mbufs, &mut self.held_count, &guard);
        let mut deliver = |frame: Option<&mut [u8]>, checksum| match frame {
            Some(frame) => on_frame(frame, checksum),
            None => state.counters.rx_oversized.add(1),
        };
        let is_interrupt_enabled = std::mem::take(&mut self.is_interrupt_enabled);
        if let Some(count) = state.driver.try_receive_in_place(
            (is_interrupt_enabled, &guard),
            &mut self.scratch,
            |frame| deliver(frame, info.default_rx_checksum),
        ) {
            state.counters.rx_frames.add(count);
            return count;
        }
        if !state.driver.prepare_rx(is_interrupt_enabled, &guard) {
            return 0;
        }
        let (mbufs, frames) = (self.mbufs.as_mut_ptr(), self.frames.as_mut_ptr());
        // SAFETY: `guard` gives exclusive access to this queue of a started device, and both arrays
        // have at least `burst_size` entries.
        self.held_count = unsafe {
            sys::rnic_rx_burst(info.device.0, self.index, mbufs, frames, self.burst_size)
        }
        .into();
        state.counters.rx_frames.add(self.held_count);
        state.driver.finish_rx(is_interrupt_enabled, &guard);
        drop(guard);

        for (frame, &mbuf) in self.frames[..self.held_count].iter().zip(&self.mbufs) {
            let checksum = match frame.checksum {
                sys::RNIC_CHECKSUM_GOOD => RxChecksum::Verified,
                sys::RNIC_CHECKSUM_BAD => RxChecksum::Bad,
                _ => info.default_rx_checksum,
            };
            self.burst_size = match frame.len > LARGE_FRAME_LEN {
                true => LARGE_FRAME_BURST_SIZE,
                false => BURST_SIZE as u16,
            };
            // SAFETY: `frame` describes `mbuf`, which this queue owns until the next burst.
            let bytes = unsafe {
                if frame.data.is_null() {
                    let mut output = self.scratch.get_mut(..frame.len as usize);
                    if let Some(output) = &mut output {
                        sys::rnic_mbuf_linearize(mbuf, output.as_mut_ptr());
                    }
                    output
                } else {
                    Some(slice::from_raw_parts_mut(frame.data, frame.len as usize))
                }
            };
            deliver(bytes, checksum);
        }
        self.held_count
    }

    /// The descriptor is the same for the queue's lifetime. PCI ports have none.
    ///
    /// After [`Self::prepare_to_sleep`], it becomes readable when a frame is pending. Always wait
    /// with a timeout: a memif sender can race with the enabling of the interrupt.
    fn readiness_fd(&self) -> Option<RawFd> {
        self.port.access.queue_states[usize::from(self.index)]
            .driver
            .get_readiness_fd()
    }

    /// Enables the RX interrupt until the next `receive`. Call before each wait on
    /// [`Self::readiness_fd`].
    fn prepare_to_sleep(&mut self) {
        let access = &self.port.access;
        if let Some(guard) = access.enter(self.index, access.link()) {
            self.is_interrupt_enabled = true;
            let state = &access.queue_states[usize::from(self.index)];
            state.driver.enable_interrupt(&guard);
        }
    }
}

fn free_mbufs(
    mbufs: &mut [*mut sys::rte_mbuf; BURST_SIZE],
    held_count: &mut usize,
    _: &QueueGuard,
) {
    if *held_count > 0 {
        // SAFETY: the queue owns `held_count` mbufs of `rx_pool`, and the guard gives exclusive use
        // of that pool.
        unsafe { sys::rnic_mbufs_free(mbufs.as_mut_ptr(), std::mem::take(held_count) as u32) };
    }
}
