//! A port's frame and drop counters.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Totals since the port was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Counters {
    /// Frames received.
    pub rx_frames: u64,
    /// Received frames dropped because they were too long for the port.
    pub rx_oversized: u64,
    /// Frames that the device dropped because its RX ring was full.
    pub rx_missed: u64,
    /// Frames that the device received with errors.
    pub rx_errors: u64,
    /// RX mbuf allocation failures.
    pub rx_no_buffer: u64,
    /// Frames that the driver accepted.
    pub tx_frames: u64,
    /// Frames that the driver failed to send.
    pub tx_errors: u64,
    /// Frames discarded because the link was down.
    pub tx_link_down: u64,
    /// Frames rejected because the staging queue was full, or their length or offload was invalid.
    pub tx_refused: u64,
    /// TX bursts that a full ring cut short. The remaining frames stay staged.
    pub tx_ring_full: u64,
    /// Transitions of the link to up.
    pub link_ups: u64,
}

/// The counters of one queue, which [`Counters`] documents.
#[derive(Default)]
pub(crate) struct QueueCounters {
    /// Written under the control lock.
    pub rx_missed: Counter,
    pub rx_frames: Counter,
    pub rx_oversized: Counter,
    pub tx_frames: Counter,
    pub tx_errors: Counter,
    pub tx_link_down: Counter,
    pub tx_refused: Counter,
    pub tx_ring_full: Counter,
}

impl QueueCounters {
    pub fn add_to(&self, total: &mut Counters) {
        total.rx_missed += self.rx_missed.get();
        total.rx_frames += self.rx_frames.get();
        total.rx_oversized += self.rx_oversized.get();
        total.tx_frames += self.tx_frames.get();
        total.tx_errors += self.tx_errors.get();
        total.tx_link_down += self.tx_link_down.get();
        total.tx_refused += self.tx_refused.get();
        total.tx_ring_full += self.tx_ring_full.get();
    }
}

/// A counter with a single writer, which therefore needs no atomic read-modify-write.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: usize) {
        self.0.store(self.get() + amount as u64, Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
