//! The application side of a work queue's ring, and its accounting of slots.
//!
//! In verbs, a slot is in use until its completion has been polled, which is later than the shard
//! retires the WQE. After `hold_slots` a producer follows that rule, and the thread that polls the
//! CQ releases slots through the returned handle. The shard is not involved.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::{PostError, Ring, publish};
use crate::sync::AtomicU64;

/// The slots of one ring that the application has not released.
#[derive(Clone, Debug)]
pub(super) struct HeldSlots {
    pub(super) ring: Ring,
    /// The index of the oldest held slot. It never passes the ring's consumer index.
    pub(super) released: Arc<AtomicU32>,
}

impl HeldSlots {
    pub(super) fn release_consumed(&self) {
        self.released
            .store(self.ring.load_consumer_index(), Release);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ring
            .get_published(self.released.load(Acquire))
            .is_none()
    }

    /// The indices of the held slots, oldest first.
    pub(super) fn indices(&self) -> impl Iterator<Item = u32> + use<> {
        let oldest = self.released.load(Acquire);
        (0..self.ring.count_published(oldest)).map(move |offset| oldest.wrapping_add(offset))
    }
}

/// The producer side of an SQ, RQ or SRQ.
#[derive(Debug)]
pub(super) struct Producer {
    pub(super) ring: Ring,
    pub(super) next: u32,
    /// A cached copy of the index of the oldest slot in use.
    consumed: u32,
    /// If present, slots are freed by this index instead of the consumer index.
    released: Option<Arc<AtomicU32>>,
}

impl Producer {
    pub(super) fn new(ring: Ring) -> Self {
        let consumed = ring.load_consumer_index();
        Self {
            next: consumed.wrapping_add(ring.count_published(consumed)),
            consumed,
            ring,
            released: None,
        }
    }

    pub(super) fn hold_slots(&mut self) -> HeldSlots {
        let released = (self.released).get_or_insert_with(|| Arc::new(self.consumed.into()));
        HeldSlots {
            ring: self.ring.clone(),
            released: released.clone(),
        }
    }

    #[inline]
    pub(super) fn count_free_slots(&mut self) -> u32 {
        self.consumed = match &self.released {
            Some(released) => released.load(Acquire),
            None => self.ring.load_consumer_index(),
        };
        self.ring
            .depth()
            .saturating_sub(self.next.wrapping_sub(self.consumed))
    }

    /// Calls `fill` on the next slot, then publishes the slot with the header bits that it returns.
    #[inline(always)]
    pub(super) fn push(&mut self, fill: impl FnOnce(&[AtomicU64]) -> u32) -> Result<(), PostError> {
        if self.next.wrapping_sub(self.consumed) > self.ring.mask && self.count_free_slots() == 0 {
            return Err(PostError::Full);
        }
        let slot = self.ring.get_slot(self.next);
        publish(slot, self.next, fill(slot));
        self.next = self.next.wrapping_add(1);
        Ok(())
    }
}
