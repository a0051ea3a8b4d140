//! The rings and the RX interrupt of one memif queue.
//!
//! Each ring has an eventfd, which the sender signals only while the receiver has cleared the
//! ring's `MASK_INTERRUPT` flag. DPDK's driver honors the flag as a sender, but has no call to
//! clear it, so this module writes the flag itself.
//!
//! Every `QueueGuard` passed here comes from `PortAccess::enter`, which keeps the rings mapped.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use parking_lot::Mutex;
use rustix::event::epoll;

use super::ring::{PendingFrames, RingView};
use super::transfer::DirectRing;
use crate::queue_lock::QueueGuard;

pub(crate) struct MemifQueue {
    rx_ring: RingView,
    tx_ring: RingView,
    /// Watches `interrupt`, and so gives a descriptor that is stable across peers.
    epoll: OwnedFd,
    /// A duplicate of the current RX ring's eventfd.
    interrupt: Mutex<Option<OwnedFd>>,
}

impl MemifQueue {
    pub fn new() -> rustix::io::Result<Self> {
        Ok(Self {
            rx_ring: RingView::default(),
            tx_ring: RingView::default(),
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            interrupt: Mutex::new(None),
        })
    }

    pub fn get_readiness_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    /// Switches to the peer's rings number `ring_index`, or to none. Call on the port's thread,
    /// while port access is paused.
    pub fn set_rings(&self, ring_index: Option<u16>) {
        let [rx, tx] = [true, false].map(|is_rx| {
            // SAFETY: callers pass an index below the negotiated queue count, which the shim limits
            // to the rings that it has recorded.
            ring_index.map(|index| unsafe { rnic_dpdk_sys::rnic_memif_get_ring(index, is_rx) })
        });
        self.rx_ring.set(rx);
        self.tx_ring.set(tx);
        self.set_interrupt_fd(rx.map(|ring| ring.interrupt_fd));
    }

    fn set_interrupt_fd(&self, eventfd: Option<RawFd>) {
        let mut interrupt = self.interrupt.lock();
        if let Some(previous) = interrupt.take() {
            let _ = epoll::delete(&self.epoll, &previous);
        }
        // If no descriptor is available, only the shard's timeout wakes it.
        *interrupt = eventfd.filter(|&fd| fd >= 0).and_then(|fd| {
            // SAFETY: the driver keeps `fd` open while the link is up, and only this thread runs
            // the driver's control channel.
            let fd = unsafe { BorrowedFd::borrow_raw(fd) }
                .try_clone_to_owned()
                .ok()?;
            let data = epoll::EventData::new_u64(0);
            epoll::add(&self.epoll, &fd, data, epoll::EventFlags::IN).ok()?;
            Some(fd)
        });
        // A shard that is already asleep has not enabled this ring's interrupt.
        interrupt.iter().for_each(signal_eventfd);
    }

    /// See [`DirectRing::receive`]. Returns `None` if the driver has to receive.
    #[inline]
    pub fn try_receive(
        &self,
        is_interrupt_enabled: bool,
        guard: &QueueGuard,
        scratch: &mut [u8],
        mut on_frame: impl FnMut(Option<&mut [u8]>),
    ) -> Option<usize> {
        let ring = DirectRing::new(&self.rx_ring, guard)?;
        if is_interrupt_enabled {
            self.rx_ring.set_interrupt_enabled(false, guard);
            if let Some(eventfd) = &*self.interrupt.lock() {
                // The eventfd is non-blocking, and the read fails if it has not been signaled.
                let _ = rustix::io::read(eventfd, &mut [0; 8]);
            }
        }
        let mut is_first = true;
        Some(ring.receive(scratch, |frame| {
            if std::mem::take(&mut is_first) {
                self.tx_ring.prefetch_next_tx_slot(guard);
            }
            on_frame(frame);
        }))
    }

    /// See [`DirectRing::transmit`].
    #[inline]
    pub fn transmit(
        &self,
        guard: &QueueGuard,
        count: usize,
        max_len: usize,
        build: impl FnMut(&mut [u8]) -> usize,
    ) -> usize {
        let ring = DirectRing::new(&self.tx_ring, guard);
        let sent_count = ring.map_or(0, |ring| ring.transmit(count, max_len, build));
        if sent_count > 0
            && let Some(eventfd) = self.tx_ring.get_enabled_interrupt(guard)
        {
            signal_eventfd(eventfd);
        }
        sent_count
    }

    /// Prefetches the first pending frame, and returns whether the driver needs to be called.
    #[inline]
    pub fn prepare_rx(&self, is_interrupt_enabled: bool, guard: &QueueGuard) -> bool {
        match self.rx_ring.get_pending_frames(guard) {
            // Even on an empty ring, the driver would write to a cache line that the peer reads.
            Some(PendingFrames { count: 0, .. }) if !is_interrupt_enabled => return false,
            Some(PendingFrames { first_index, .. }) => {
                self.rx_ring.prefetch_rx_slot(first_index, 0)
            }
            None => {}
        }
        true
    }

    /// Prefetches for the reply that usually follows an RX burst, and masks the interrupt.
    #[inline]
    pub fn finish_rx(&self, is_interrupt_enabled: bool, guard: &QueueGuard) {
        self.tx_ring.prefetch_next_tx_slot(guard);
        // Not before the burst: the driver drains the eventfd only while the interrupt is enabled.
        if is_interrupt_enabled {
            self.rx_ring.set_interrupt_enabled(false, guard);
        }
    }

    #[inline]
    pub fn prefetch_tx_slot(&self, index: u16, len: usize) {
        self.tx_ring.prefetch_tx_slot(index, len);
    }

    /// Makes the readiness descriptor readable as soon as a frame is pending.
    pub fn enable_interrupt(&self, guard: &QueueGuard) {
        if let Some(interrupt) = &*self.interrupt.lock() {
            self.rx_ring.set_interrupt_enabled(true, guard);
            if (self.rx_ring.get_pending_frames(guard)).is_some_and(|frames| frames.count > 0) {
                signal_eventfd(interrupt);
            }
        }
    }
}

fn signal_eventfd(eventfd: impl AsFd) {
    // The write fails only on a saturated counter, which is already readable.
    let _ = rustix::io::write(eventfd, &1_u64.to_ne_bytes());
}
