//! An indexed binary min-heap, with at most one timer for each scheduler entry.

use super::EntryIndex;
use crate::time::{NEVER, Nanos};

const NOT_IN_HEAP: u32 = u32::MAX;

type Timer = (Nanos, EntryIndex);

#[derive(Default)]
pub(super) struct TimerHeap {
    heap: Vec<Timer>,
    /// The position in `heap` of each entry's timer.
    positions: Vec<u32>,
}

impl TimerHeap {
    /// The earliest deadline, or `NEVER`.
    #[inline]
    pub fn next_deadline(&self) -> Nanos {
        self.heap.first().map_or(NEVER, |&(deadline, _)| deadline)
    }

    pub fn set(&mut self, entry: EntryIndex, deadline: Nanos) {
        if self.positions.len() <= entry {
            self.positions.resize(entry + 1, NOT_IN_HEAP);
        }
        let position = match self.positions[entry] {
            NOT_IN_HEAP => {
                self.heap.push((deadline, entry));
                self.heap.len() - 1
            }
            position => position as usize,
        };
        self.sift(position, (deadline, entry));
    }

    pub fn cancel(&mut self, entry: EntryIndex) {
        let position = self.positions.get_mut(entry);
        let Some(position) = position.filter(|position| **position != NOT_IN_HEAP) else {
            return;
        };
        let position = std::mem::replace(position, NOT_IN_HEAP) as usize;
        if let Some(last) = self.heap.pop().filter(|_| position < self.heap.len()) {
            self.sift(position, last);
        }
    }

    /// Removes the earliest timer if it has expired, and returns its entry.
    #[inline]
    pub fn pop_expired(&mut self, now: Nanos) -> Option<EntryIndex> {
        let &(_, entry) = self
            .heap
            .first()
            .filter(|&&(deadline, _)| deadline <= now)?;
        self.cancel(entry);
        Some(entry)
    }

    /// Stores `timer` in the vacant `position`, and sifts it up or down to restore the heap order.
    fn sift(&mut self, mut position: usize, timer: Timer) {
        while position > 0 && timer < self.heap[(position - 1) / 2] {
            self.store(position, self.heap[(position - 1) / 2]);
            position = (position - 1) / 2;
        }
        while let Some(child) = self.find_min_child(position)
            && self.heap[child] < timer
        {
            self.store(position, self.heap[child]);
            position = child;
        }
        self.store(position, timer);
    }

    fn find_min_child(&self, position: usize) -> Option<usize> {
        let children = 2 * position + 1..self.heap.len().min(2 * position + 3);
        children.min_by_key(|&child| self.heap[child])
    }

    fn store(&mut self, position: usize, timer: Timer) {
        self.heap[position] = timer;
        self.positions[timer.1] = position as u32;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn random_operations_match_btree_map_model() {
        let mut rng = StdRng::seed_from_u64(1);
        let (mut timers, mut model) = (TimerHeap::default(), BTreeMap::new());
        for _ in 0..20_000 {
            let (entry, time) = (rng.random_range(0..50), rng.random_range(0..1000));
            match rng.random_range(0..4) {
                0 => {
                    timers.cancel(entry);
                    model.remove(&entry);
                }
                1 => {
                    let first = model.iter().map(|(&entry, &time)| (time, entry)).min();
                    let expected = first.filter(|first| first.0 <= time).map(|first| first.1);
                    assert_eq!(timers.pop_expired(time), expected);
                    model.retain(|&entry, _| Some(entry) != expected);
                }
                _ => {
                    timers.set(entry, time);
                    model.insert(entry, time);
                }
            }
            let expected = model.values().copied().min().unwrap_or(NEVER);
            assert_eq!(timers.next_deadline(), expected);
        }
    }
}
