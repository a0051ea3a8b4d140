//! The polling side of a CQ: its ring, the QPs that complete in it, and removal of their CQEs.
//!
//! To remove a QP's CQEs, the ring is emptied into a private backlog, where they are marked stale
//! by sequence number. A CQE moves once, so destroying many QPs takes linear time.

use std::collections::{BTreeSet, VecDeque};
use std::num::NonZeroU8;
use std::sync::Arc;

use rnic_queues::{Completion, CqConsumer, Cqe, QpId};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::xrc::XrcSrqs;
use crate::raw::slots::{QpSlots, WorkQueue};

/// A QP that completes in this CQ.
struct Member {
    slots: Arc<QpSlots>,
    /// Its CQEs in the backlog that have a lower sequence number are stale.
    first_live_sequence: u64,
    /// How many of its CQEs in the backlog are not stale.
    backlog_count: usize,
}

#[derive(Default)]
struct Members {
    slab: Slab<Member>,
    keys: FxHashMap<QpId, usize>,
    /// The key that was found last. Consecutive CQEs usually belong to one QP.
    cached_key: usize,
}

impl Members {
    #[inline]
    fn find(&mut self, qp: QpId) -> Option<&mut Member> {
        if (self.slab.get(self.cached_key)).is_none_or(|member| member.slots.id != qp) {
            self.cached_key = *self.keys.get(&qp)?;
        }
        self.slab.get_mut(self.cached_key)
    }

    /// Returns the QP of a CQE in the backlog, unless the CQE is stale.
    fn find_live(&mut self, sequence: u64, cqe: &Cqe) -> Option<&mut Member> {
        (self.find(cqe.completion.qp)).filter(|member| sequence >= member.first_live_sequence)
    }
}

/// Returns the tag of a CQE of an XRC SRQ. Its QP is not a member.
fn get_xrc_tag(cqe: &Cqe) -> Option<NonZeroU8> {
    cqe.completion.qp.split_tag().1
}

pub(super) struct CqState {
    pub consumer: CqConsumer,
    pub xrc_srqs: XrcSrqs,
    /// The maximum number of shards that add CQEs at the same time.
    shard_count: u32,
    members: Members,
    /// CQEs that precede those in the ring, with their sequence numbers.
    backlog: VecDeque<(u64, Cqe)>,
    next_sequence: u64,
    stale_count: usize,
    /// Set once the dataplane has stopped. From then on the ring is not read.
    is_ring_closed: bool,
}

impl CqState {
    pub fn new(consumer: CqConsumer, shard_count: u32) -> Self {
        Self {
            consumer,
            xrc_srqs: XrcSrqs::default(),
            shard_count,
            members: Members::default(),
            backlog: VecDeque::new(),
            next_sequence: 0,
            stale_count: 0,
            is_ring_closed: false,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.backlog.is_empty() && (self.is_ring_closed || self.consumer.is_empty())
    }

    /// Counts the completions that can be polled.
    pub fn count_completions(&self) -> usize {
        let ring_count = match self.is_ring_closed {
            true => 0,
            false => self.consumer.len() as usize,
        };
        self.backlog.len() - self.stale_count + ring_count
    }

    /// Takes the oldest completion, and releases its work queue slots.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Completion> {
        if !self.backlog.is_empty()
            && let Some(completion) = self.pop_backlog()
        {
            return Some(completion);
        }
        if self.is_ring_closed {
            return None;
        }
        let mut cqe = self.consumer.pop_cqe()?;
        match self.members.find(cqe.completion.qp) {
            Some(member) => member.slots.release(&cqe),
            None => cqe.completion.qp = self.xrc_srqs.release_slot(cqe.completion.qp),
        }
        Some(cqe.completion)
    }

    #[cold]
    fn pop_backlog(&mut self) -> Option<Completion> {
        while let Some((sequence, cqe)) = self.backlog.pop_front() {
            if self.backlog.is_empty() {
                self.backlog.shrink_to_fit();
            }
            if get_xrc_tag(&cqe).is_some() {
                let qp = self.xrc_srqs.release_slot(cqe.completion.qp);
                return Some(Completion {
                    qp,
                    ..cqe.completion
                });
            }
            if let Some(member) = self.members.find_live(sequence, &cqe) {
                member.backlog_count -= 1;
                member.slots.release(&cqe);
                return Some(cqe.completion);
            }
            self.stale_count -= 1;
        }
        None
    }

    fn push_backlog(&mut self, cqe: Cqe) {
        match self.members.find(cqe.completion.qp) {
            Some(member) => member.backlog_count += 1,
            None if get_xrc_tag(&cqe).is_some() => {}
            None => return,
        }
        self.backlog.push_back((self.next_sequence, cqe));
        self.next_sequence += 1;
    }

    /// Moves to the backlog at least the CQEs that were in the ring when the call began.
    fn drain_ring(&mut self, is_stopped: impl Fn() -> bool) {
        let mut remaining_count = self.consumer.depth();
        while remaining_count > 0 && !self.is_ring_closed {
            // Read first: after a stop, a slot that is found unpublished stays so.
            let was_stopped = is_stopped();
            if let Some(cqe) = self.consumer.pop_cqe() {
                self.push_backlog(cqe);
                remaining_count -= 1;
            } else if !self.consumer.has_later_entry(self.shard_count - 1) {
                return;
            } else if was_stopped {
                self.consumer.skip_slot();
            } else {
                // Another shard has reserved this slot, and is about to publish it.
                std::thread::yield_now();
            }
        }
    }

    pub fn add_qp(&mut self, slots: &Arc<QpSlots>, is_stopped: impl Fn() -> bool) {
        // A QP that another thread is still destroying may have had this number.
        if let Some(previous) = self.members.find(slots.id) {
            let previous = previous.slots.clone();
            self.remove_qp(&previous, is_stopped);
        }
        let key = self.members.slab.insert(Member {
            slots: slots.clone(),
            first_live_sequence: self.next_sequence,
            backlog_count: 0,
        });
        self.members.keys.insert(slots.id, key);
    }

    /// Removes a QP for which no shard adds CQEs any more, and its CQEs.
    pub fn remove_qp(&mut self, slots: &Arc<QpSlots>, is_stopped: impl Fn() -> bool) {
        if (self.members.find(slots.id)).is_some_and(|member| Arc::ptr_eq(&member.slots, slots)) {
            self.remove_cqes(slots.id, is_stopped);
            if let Some(key) = self.members.keys.remove(&slots.id) {
                self.members.slab.remove(key);
            }
        }
    }

    /// Removes the CQEs of `qp`, for which no shard is adding any. Its slots stay held.
    pub fn remove_cqes(&mut self, qp: QpId, is_stopped: impl Fn() -> bool) {
        self.drain_ring(is_stopped);
        if let Some(member) = self.members.find(qp) {
            member.first_live_sequence = self.next_sequence;
            self.stale_count += std::mem::take(&mut member.backlog_count);
        }
        if self.stale_count * 2 > self.backlog.len() {
            (self.backlog).retain(|(sequence, cqe)| {
                get_xrc_tag(cqe).is_some() || self.members.find_live(*sequence, cqe).is_some()
            });
            self.backlog.shrink_to_fit();
            self.stale_count = 0;
        }
    }

    /// Removes an XRC SRQ for which no shard adds CQEs any more, and its CQEs.
    pub fn remove_xrc_srq(&mut self, tag: NonZeroU8, is_stopped: impl Fn() -> bool) {
        self.drain_ring(is_stopped);
        (self.backlog).retain(|(_, cqe)| get_xrc_tag(cqe) != Some(tag));
        self.xrc_srqs.free_tag(tag);
    }

    /// Takes the last CQEs out of the ring of a dataplane that has stopped.
    pub fn close_ring(&mut self) {
        self.drain_ring(|| true);
        self.is_ring_closed = true;
    }

    /// Adds a flush CQE for each outstanding WQE of `queues`. The ring is closed and the CQ empty.
    pub fn flush(&mut self, queues: BTreeSet<(QpId, WorkQueue)>) {
        for (qp, queue) in queues {
            if let Some(slots) = self.members.find(qp).map(|member| member.slots.clone()) {
                slots.flush(queue, |cqe| self.push_backlog(cqe));
            }
        }
    }
}
