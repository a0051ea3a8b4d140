//! The table of scheduled QPs, with its ready list and timers.

mod timer_heap;

use std::collections::VecDeque;

use slab::Slab;

use crate::llp::TransmitStatus;
use crate::time::{NEVER, Nanos};
use timer_heap::TimerHeap;

/// The index of a scheduler entry. Indexes are reused, so a list of them must tolerate stale ones.
pub(crate) type EntryIndex = usize;

/// Up to this many entries stay in the CPU's cache without prefetching.
const PREFETCH_THRESHOLD: usize = 128;

struct Entry<T> {
    transport: T,
    /// Whether the entry is in the ready list.
    is_ready: bool,
    /// The expiry time of the entry's timer.
    timer_deadline: Nanos,
}

/// A round-robin scheduler of transports of type `T`.
pub struct Scheduler<T> {
    entries: Slab<Box<Entry<T>>>,
    ready: VecDeque<EntryIndex>,
    /// The entries that wait for next-hop resolution.
    unresolved: Vec<EntryIndex>,
    timers: TimerHeap,
}

impl<T> Scheduler<T> {
    pub fn new() -> Self {
        Self {
            entries: Slab::new(),
            ready: VecDeque::new(),
            unresolved: Vec::new(),
            timers: TimerHeap::default(),
        }
    }

    /// The index that the next [`Self::insert`] returns.
    pub fn get_vacant_index(&self) -> EntryIndex {
        self.entries.vacant_key()
    }

    /// Adds an entry, and schedules it.
    pub fn insert(&mut self, transport: T) -> EntryIndex {
        let index = self.entries.insert(Box::new(Entry {
            transport,
            is_ready: false,
            timer_deadline: NEVER,
        }));
        // Reserve here so that `schedule` never allocates.
        self.ready.reserve(self.entries.len());
        self.schedule(index);
        index
    }

    pub fn remove(&mut self, index: EntryIndex) -> T {
        self.timers.cancel(index);
        self.entries.remove(index).transport
    }

    /// Returns `None` if `index` is vacant.
    #[inline(always)]
    pub fn get_mut(&mut self, index: EntryIndex) -> Option<&mut T> {
        (self.entries.get_mut(index)).map(|entry| &mut entry.transport)
    }

    /// Returns `None` if `index` is vacant.
    #[inline(always)]
    pub fn get(&self, index: EntryIndex) -> Option<&T> {
        self.entries.get(index).map(|entry| &entry.transport)
    }

    pub fn iter(&self) -> impl Iterator<Item = (EntryIndex, &T)> {
        (self.entries.iter()).map(|(index, entry)| (index, &entry.transport))
    }

    /// An upper bound, exclusive, of the indexes in use.
    pub fn capacity(&self) -> usize {
        self.entries.capacity()
    }

    /// Prefetches an entry that is about to be used.
    #[inline]
    pub fn prefetch(&self, index: EntryIndex) {
        if self.entries.len() > PREFETCH_THRESHOLD
            && let Some(entry) = self.entries.get(index)
        {
            rnic_queues::prefetch(&**entry);
        }
    }

    /// Appends an entry to the ready list, unless it is there already or `index` is vacant.
    #[inline]
    pub fn schedule(&mut self, index: EntryIndex) {
        if let Some(entry) = self.entries.get_mut(index)
            && !std::mem::replace(&mut entry.is_ready, true)
        {
            self.ready.push_back(index);
        }
    }

    /// Queues an entry according to the `status` of its last quantum.
    #[inline]
    pub fn reschedule(&mut self, index: EntryIndex, status: TransmitStatus) {
        match status {
            TransmitStatus::QuantumExpired | TransmitStatus::PortFull => self.schedule(index),
            TransmitStatus::Resolving => self.unresolved.push(index),
            TransmitStatus::Idle | TransmitStatus::Unreachable => {}
        }
    }

    /// Schedules the entries that wait for next-hop resolution.
    pub fn schedule_unresolved(&mut self) {
        for index in std::mem::take(&mut self.unresolved) {
            self.schedule(index);
        }
    }

    pub fn is_scheduled(&self, index: EntryIndex) -> bool {
        self.entries[index].is_ready
    }

    /// Yields the entries in the ready list.
    #[inline]
    pub fn iter_ready(&self) -> impl Iterator<Item = &T> {
        self.ready.iter().filter_map(|&index| self.get(index))
    }

    /// The length of the ready list, including stale indexes.
    #[inline]
    pub fn ready_count(&self) -> usize {
        self.ready.len()
    }

    /// Removes the head of the ready list. Returns `None` if the list is empty or the head is stale.
    #[inline(always)]
    pub fn pop_ready(&mut self) -> Option<EntryIndex> {
        let index = self.ready.pop_front()?;
        self.ready.front().inspect(|&&next| self.prefetch(next));
        let entry = self.entries.get_mut(index)?;
        std::mem::take(&mut entry.is_ready).then_some(index)
    }

    /// Ensures that an entry's timer expires no later than `deadline`.
    ///
    /// A timer is never postponed. If it expires early, the caller arms it again. A busy entry,
    /// whose deadline advances with every packet, therefore seldom updates the heap.
    #[inline]
    pub fn arm_timer(&mut self, index: EntryIndex, deadline: Nanos) {
        let timer_deadline = &mut self.entries[index].timer_deadline;
        if deadline < *timer_deadline {
            *timer_deadline = deadline;
            self.timers.set(index, deadline);
        }
    }

    /// The earliest expiry time, or `NEVER`.
    #[inline]
    pub fn next_deadline(&self) -> Nanos {
        self.timers.next_deadline()
    }

    /// Disarms one expired timer, and returns its entry.
    #[inline]
    pub fn pop_expired(&mut self, now: Nanos) -> Option<EntryIndex> {
        let index = self.timers.pop_expired(now)?;
        self.entries[index].timer_deadline = NEVER;
        Some(index)
    }
}

impl<T> std::ops::Index<EntryIndex> for Scheduler<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: EntryIndex) -> &T {
        &self.entries[index].transport
    }
}

impl<T> std::ops::IndexMut<EntryIndex> for Scheduler<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: EntryIndex) -> &mut T {
        &mut self.entries[index].transport
    }
}
