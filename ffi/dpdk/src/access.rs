//! Keeps the queues out of the driver while the port's thread changes the link.
//!
//! A queue takes its lock, then reads the link state. The port's thread sets the paused flag, then
//! waits for every lock to be free. Both sequences are `SeqCst`, so at least one side observes the
//! other. Shards contend for a lock only if a memif peer has fewer queues than this port.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::counters::QueueCounters;
use crate::drivers::DriverQueue;
use crate::event::{EventHandler, PortEvent};
use crate::gather::GatherPools;
use crate::pool::Pool;
use crate::queue_lock::{QueueGuard, QueueLock};

/// A snapshot of the link: the usable queue count, the paused flag, and the up count, which
/// identifies the peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LinkState(u64);

impl LinkState {
    const PAUSED: u64 = 1 << 16;

    /// A `queue_count` of zero means down. `up_count` is the number of times that the link has come
    /// up.
    pub fn new(queue_count: u16, up_count: u32) -> Self {
        Self(u64::from(up_count) << 32 | u64::from(queue_count))
    }

    #[inline]
    pub fn queue_count(self) -> u16 {
        self.0 as u16
    }

    #[inline]
    pub fn up_count(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline]
    pub fn is_up(self) -> bool {
        self.queue_count() > 0
    }

    #[inline]
    fn allows_queue(self, queue: u16) -> bool {
        self.0 & Self::PAUSED == 0 && queue < self.queue_count()
    }
}

/// The state of one RX and TX queue pair of the driver.
#[repr(align(128))]
pub(crate) struct QueueState {
    pub lock: QueueLock,
    /// Used only under `lock`. af_xdp also allocates from it to transmit.
    pub rx_pool: Pool,
    /// Used only by the `TxQueue` with the same index, and by the driver during its calls.
    pub tx_pool: Pool,
    /// Present if the queue transmits chained mbufs.
    pub gather_pools: Option<GatherPools>,
    pub driver: DriverQueue,
    pub counters: QueueCounters,
}

impl QueueState {
    pub fn new(rx_pool: Pool, tx_pool: Pool) -> Self {
        Self {
            lock: QueueLock::default(),
            rx_pool,
            tx_pool,
            gather_pools: None,
            driver: DriverQueue::Generic { readiness_fd: None },
            counters: QueueCounters::default(),
        }
    }
}

/// A port's link state and per-queue state.
pub(crate) struct PortAccess {
    link: AtomicU64,
    pub queue_states: Box<[QueueState]>,
    pub event_handler: OnceLock<EventHandler>,
}

impl PortAccess {
    /// The link starts down.
    pub fn new(queue_states: Box<[QueueState]>) -> Self {
        Self {
            link: AtomicU64::new(0),
            queue_states,
            event_handler: OnceLock::new(),
        }
    }

    #[inline]
    pub fn link(&self) -> LinkState {
        LinkState(self.link.load(Relaxed))
    }

    /// Locks the driver's `queue`, if the link state still equals `expected` and allows it. Never
    /// blocks.
    #[inline]
    pub fn enter(&self, queue: u16, expected: LinkState) -> Option<QueueGuard<'_>> {
        if !expected.allows_queue(queue) {
            return None;
        }
        let guard = self.queue_states[usize::from(queue)].lock.try_lock()?;
        (self.link.load(SeqCst) == expected.0).then_some(guard)
    }

    /// Waits until no queue is in the driver. [`Self::enter`] then fails until [`Self::set_link`].
    pub fn pause(&self) {
        self.link.fetch_or(LinkState::PAUSED, SeqCst);
        for queue_state in &self.queue_states {
            while queue_state.lock.is_locked() {
                // Sleep, because the lock's holder may need this core.
                std::thread::sleep(std::time::Duration::from_micros(10));
            }
        }
    }

    pub fn set_link(&self, link: LinkState) {
        let is_up = link.is_up();
        if LinkState(self.link.swap(link.0, SeqCst)).is_up() != is_up {
            self.report_event(PortEvent::LinkChanged { is_up });
        }
    }

    pub fn report_event(&self, event: PortEvent) {
        if let Some(handler) = self.event_handler.get() {
            handler(event);
        }
    }
}
