//! The retransmission queue and SACK scoreboard: one descriptor for each burst in flight, which is
//! split where SACK blocks or retransmissions divide it. The bytes are in the `SendQueue`.

use std::collections::VecDeque;
use std::ops::Range;

use crate::burst::Burst;
use crate::clock::Nanos;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    InFlight,
    /// Marked lost, and not retransmitted since.
    Lost,
    Sacked,
}

#[derive(Clone, Copy)]
pub(crate) struct Descriptor {
    pub burst: Burst,
    /// The time of the last transmission.
    pub sent_at: Nanos,
    pub status: Status,
    pub is_retransmitted: bool,
}

/// The descriptors of the data from SND.UNA to SND.NXT, in order and without gaps.
#[derive(Default)]
pub(crate) struct RetransmitQueue {
    descriptors: VecDeque<Descriptor>,
    sacked_len: i64,
    lost_len: i64,
}

impl RetransmitQueue {
    /// The number of descriptors.
    #[inline]
    pub fn len(&self) -> usize {
        self.descriptors.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.descriptors.is_empty()
    }

    #[inline]
    pub fn sacked_len(&self) -> i64 {
        self.sacked_len
    }

    #[inline]
    pub fn lost_len(&self) -> i64 {
        self.lost_len
    }

    pub fn get(&self, index: usize) -> Option<&Descriptor> {
        self.descriptors.get(index)
    }

    /// Returns the index of the first lost descriptor at or after `start_index`.
    pub fn find_lost(&self, start_index: usize) -> Option<usize> {
        let mut indexes = start_index..if self.lost_len > 0 { self.len() } else { 0 };
        indexes.find(|&index| self.descriptors[index].status == Status::Lost)
    }

    /// Appends new data.
    #[inline]
    pub fn push(&mut self, burst: Burst, sent_at: Nanos) {
        self.descriptors.push_back(Descriptor {
            burst,
            sent_at,
            status: Status::InFlight,
            is_retransmitted: false,
        });
    }

    #[inline]
    fn add_to_total(&mut self, status: Status, len: i64) {
        match status {
            Status::InFlight => {}
            Status::Lost => self.lost_len += len,
            Status::Sacked => self.sacked_len += len,
        }
    }

    pub fn set_status(&mut self, index: usize, status: Status) {
        let descriptor = &mut self.descriptors[index];
        let len = descriptor.burst.len();
        let old_status = std::mem::replace(&mut descriptor.status, status);
        self.add_to_total(old_status, -len);
        self.add_to_total(status, len);
    }

    /// Changes the status of all descriptors that have `old_status`.
    pub fn replace_status(&mut self, old_status: Status, new_status: Status) {
        for index in 0..self.len() {
            if self.descriptors[index].status == old_status {
                self.set_status(index, new_status);
            }
        }
    }

    /// Splits a descriptor at `position`. Returns false if that is not in its interior.
    pub fn split(&mut self, index: usize, position: i64) -> bool {
        let suffix = &mut self.descriptors[index];
        let is_interior = suffix.burst.start < position && position < suffix.burst.end;
        if is_interior {
            let burst = suffix.burst.split_prefix(position);
            let prefix = Descriptor { burst, ..*suffix };
            self.descriptors.insert(index, prefix);
        }
        is_interior
    }

    /// Records the retransmission of a descriptor's bytes before `end`.
    pub fn on_retransmit(&mut self, index: usize, end: i64, sent_at: Nanos) {
        self.split(index, end);
        self.set_status(index, Status::InFlight);
        let descriptor = &mut self.descriptors[index];
        (descriptor.sent_at, descriptor.is_retransmitted) = (sent_at, true);
    }

    /// Removes the data before `position`, and reports what was not SACKed to `on_delivered`.
    #[inline]
    pub fn acknowledge(&mut self, position: i64, mut on_delivered: impl FnMut(&Descriptor)) {
        while let Some(front) = self.descriptors.front_mut()
            && front.burst.start < position
        {
            let mut acked = *front;
            if front.burst.end <= position {
                self.descriptors.pop_front();
            } else {
                acked.burst = front.burst.split_prefix(position);
            }
            self.add_to_total(acked.status, -acked.burst.len());
            if acked.status != Status::Sacked {
                on_delivered(&acked);
            }
        }
    }

    /// Marks the whole segments in `block` as SACKed, and reports new ones to `on_delivered`.
    /// Ignoring partial segments bounds the number of descriptors that a peer can cause.
    pub fn apply_sack(
        &mut self,
        block: Range<i64>,
        mss: usize,
        mut on_delivered: impl FnMut(&Descriptor),
    ) {
        let mut index = (self.descriptors).partition_point(|it| it.burst.end <= block.start);
        while let Some(&Descriptor { burst, status, .. }) = self.descriptors.get(index)
            && burst.start < block.end
        {
            let start = match block.start > burst.start {
                true => burst.get_segment_end(block.start - 1, mss),
                false => burst.start,
            };
            let end = burst.round_down(block.end, mss);
            if status != Status::Sacked && start < end {
                index += usize::from(self.split(index, start));
                self.split(index, end);
                on_delivered(&self.descriptors[index]);
                self.set_status(index, Status::Sacked);
                self.merge_sacked(index + 1);
                index -= usize::from(self.merge_sacked(index));
            }
            index += 1;
        }
    }

    /// Merges a descriptor into its predecessor if both are SACKed, so that a block which the peer
    /// repeats in every ACK takes constant time. Returns true if it did.
    fn merge_sacked(&mut self, index: usize) -> bool {
        let is_sacked = |index| {
            self.get(index)
                .is_some_and(|it| it.status == Status::Sacked)
        };
        let can_merge = index > 0 && is_sacked(index - 1) && is_sacked(index);
        if can_merge && let Some(removed) = self.descriptors.remove(index) {
            self.descriptors[index - 1].burst.end = removed.burst.end;
        }
        can_merge
    }

    /// Frees unused memory.
    pub fn shrink(&mut self) {
        self.descriptors.shrink_to_fit();
    }
}
