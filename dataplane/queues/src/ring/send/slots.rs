//! Releasing SQ slots as their completions are polled.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::wqe::SendWqe;
use super::{SHARED_CLAIMS, SendLayout};
use crate::SendWork;
use crate::ring::producer::HeldSlots;

/// Releases the slots of an SQ. Calls that release must not be concurrent.
#[derive(Debug)]
pub struct SendSlots {
    pub(super) held: HeldSlots,
    pub(super) layout: SendLayout,
}

/// A send WQE whose slot is held.
#[derive(Clone, Copy, Debug)]
pub struct HeldSend {
    /// The WQE's index in the SQ.
    pub index: u32,
    /// The work request.
    pub work: SendWork,
    /// Whether the shard has retired the WQE.
    pub is_retired: bool,
}

impl SendSlots {
    /// Releases the WQE `index`, whose completion was polled, and the unsignaled WQEs before it.
    #[inline]
    pub fn release_through(&self, index: u32) {
        self.held.released.store(index.wrapping_add(1), Release);
    }

    /// Releases every WQE that has been retired or discarded.
    pub fn release_retired(&self) {
        self.held.release_consumed();
    }

    /// Whether no slot is held.
    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// The WQEs in the held slots, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = HeldSend> {
        let ring = &self.held.ring;
        let consumed = ring.load_consumer_index();
        self.held.indices().filter_map(move |index| {
            let (slot, header_bits) = ring.get_published(index)?;
            Some(HeldSend {
                index,
                work: SendWqe::load(slot, header_bits, &self.layout).ok()?.work,
                is_retired: index.wrapping_sub(consumed).cast_signed() < 0,
            })
        })
    }

    /// The wrapping count of [`SqHandle::count_shared_claim`](crate::SqHandle::count_shared_claim) calls.
    pub fn shared_claim_count(&self) -> u32 {
        self.held.ring.get_control_word(SHARED_CLAIMS).load(Acquire) as u32
    }
}
