//! Releasing RQ and SRQ slots as their completions are polled.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::WR_ID;
use crate::ring::producer::HeldSlots;

/// Releases the slots of an RQ or SRQ.
#[derive(Clone, Debug)]
pub struct ReceiveSlots(pub(super) HeldSlots);

impl ReceiveSlots {
    /// Releases the oldest slot of an RQ. Calls must not be concurrent.
    #[inline]
    pub fn release_oldest(&self) {
        let released = &self.0.released;
        released.store(released.load(Relaxed).wrapping_add(1), Release);
    }

    /// Releases `count` slots of an SRQ, whose completions several threads may poll at once.
    #[inline]
    pub fn release_shared(&self, count: u32) {
        self.0.released.fetch_add(count, Release);
    }

    /// Releases every WQE of an RQ that has been claimed or discarded.
    pub fn release_claimed(&self) {
        self.0.release_consumed();
    }

    /// Whether no slot is held.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The `wr_id`s in the held slots of an RQ, oldest first.
    pub fn wr_ids(&self) -> impl Iterator<Item = u64> {
        (self.0.indices()).map(|index| self.0.ring.get_slot(index)[WR_ID].load(Relaxed))
    }
}
