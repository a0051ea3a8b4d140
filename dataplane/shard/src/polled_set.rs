//! The scheduler entries whose rings are polled, with their doorbells disabled.
//!
//! A doorbell costs both sides several locked instructions. The shard therefore reads the rings of
//! a few recently active entries in every poll iteration.

use crate::scheduler::EntryIndex;
use crate::time::Nanos;

const CAPACITY: usize = 8;
/// An entry is polled for this long after its last work.
const IDLE_TIMEOUT: Nanos = 1_000_000;

/// One ring of each entry. An index may be vacant, or may have been reused.
pub(crate) trait PolledRings {
    /// Disables the entry's doorbell. Returns false if the entry has no such ring.
    fn disable_doorbell(&mut self, index: EntryIndex) -> bool;

    fn enable_doorbell(&mut self, index: EntryIndex);

    /// Handles the entry's new work, and returns true if it had any.
    fn poll_entry(&mut self, index: EntryIndex) -> bool;
}

/// The polled entries, each with the time at which it last had work.
pub(crate) struct PolledSet(Vec<(EntryIndex, Nanos)>);

impl PolledSet {
    pub fn new() -> Self {
        Self(Vec::with_capacity(CAPACITY))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Starts to poll an entry, unless it is polled already or the set is full.
    #[inline]
    pub fn try_insert(&mut self, rings: &mut impl PolledRings, index: EntryIndex, now: Nanos) {
        if self.0.len() < CAPACITY
            && self.0.iter().all(|polled| polled.0 != index)
            && rings.disable_doorbell(index)
        {
            self.0.push((index, now));
        }
    }

    /// Polls each entry, and removes the idle ones. Returns true if any had work.
    #[inline(always)]
    pub fn poll(&mut self, rings: &mut impl PolledRings, now: Nanos) -> bool {
        if self.0.is_empty() {
            return false;
        }
        let mut has_work = false;
        self.0.retain_mut(
            #[inline(always)]
            |(index, last_work_time)| {
                if rings.poll_entry(*index) {
                    (*last_work_time, has_work) = (now, true);
                }
                let is_active = now < *last_work_time + IDLE_TIMEOUT;
                if !is_active {
                    has_work |= stop_polling(rings, *index);
                }
                is_active
            },
        );
        has_work
    }

    /// Removes all entries.
    pub fn clear(&mut self, rings: &mut impl PolledRings) {
        for (index, _) in self.0.drain(..) {
            stop_polling(rings, index);
        }
    }
}

#[cold]
fn stop_polling(rings: &mut impl PolledRings, index: EntryIndex) -> bool {
    rings.enable_doorbell(index);
    // Work that was added just before the doorbell was enabled did not ring it.
    rings.poll_entry(index)
}
