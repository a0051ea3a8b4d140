//! A QP's work queue slots, as its CQs see them: polling a completion releases its slot.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rnic_queues::{Completion, Cqe, Opcode, QpId, ReceiveSlots, SendFlags, SendSlots, Status};

/// One of a QP's two work queues.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum WorkQueue {
    Send,
    Receive,
}

/// Each work queue's slots are released under the lock of the CQ in which it completes.
pub(super) struct QpSlots {
    pub id: QpId,
    signal_all: bool,
    sends: SendSlots,
    receives: ReceiveSlots,
    /// Present if `receives` is an SRQ: the wrapping count of its slots that this QP has released.
    shared_release_count: Option<AtomicU32>,
}

impl QpSlots {
    pub fn new(
        id: QpId,
        signal_all: bool,
        sends: SendSlots,
        receives: ReceiveSlots,
        uses_srq: bool,
    ) -> Self {
        Self {
            id,
            signal_all,
            sends,
            receives,
            shared_release_count: uses_srq.then(AtomicU32::default),
        }
    }

    /// Releases the slots that polling `cqe` frees.
    #[inline]
    pub fn release(&self, cqe: &Cqe) {
        match (cqe.send_index, &self.shared_release_count) {
            (Some(index), _) => self.sends.release_through(index),
            (None, None) => self.receives.release_oldest(),
            (None, Some(count)) => {
                count.store(count.load(Relaxed).wrapping_add(1), Relaxed);
                self.receives.release_shared(1);
            }
        }
    }

    /// Releases all slots of a QP that has been reset, and whose CQEs have been removed.
    ///
    /// That includes the SRQ WQEs of partly received messages, which have no CQE.
    pub fn release_all(&self) {
        self.sends.release_retired();
        match &self.shared_release_count {
            None => self.receives.release_claimed(),
            Some(count) => {
                let claim_count = self.sends.shared_claim_count();
                let held_count = claim_count.wrapping_sub(count.swap(claim_count, Relaxed));
                self.receives.release_shared(held_count);
            }
        }
    }

    /// Whether `queue` holds WQEs that a flush may complete. An SRQ's WQEs are not flushed.
    pub fn has_outstanding(&self, queue: WorkQueue) -> bool {
        match queue {
            WorkQueue::Send => !self.sends.is_empty(),
            WorkQueue::Receive => self.shared_release_count.is_none() && !self.receives.is_empty(),
        }
    }

    /// Passes a flush CQE for each outstanding WQE of `queue` to `emit`, in posting order.
    ///
    /// The dataplane must have stopped, and all earlier CQEs of `queue` must have been polled.
    pub fn flush(&self, queue: WorkQueue, emit: impl FnMut(Cqe)) {
        let make_cqe = |wr_id, opcode, send_index| Cqe {
            completion: Completion::new(wr_id, self.id, opcode, Status::Flushed, 0),
            send_index,
        };
        match queue {
            WorkQueue::Send => (self.sends.iter())
                // A retired unsignaled WQE succeeded. A retired signaled one lost its CQE.
                .filter(|wqe| {
                    !wqe.is_retired
                        || self.signal_all
                        || wqe.work.flags.contains(SendFlags::SIGNALED)
                })
                .map(|wqe| make_cqe(wqe.work.wr_id, wqe.work.op.opcode(), Some(wqe.index)))
                .for_each(emit),
            WorkQueue::Receive if self.shared_release_count.is_some() => {}
            WorkQueue::Receive => (self.receives.wr_ids())
                .map(|wr_id| make_cqe(wr_id, Opcode::Receive, None))
                .for_each(emit),
        }
    }
}
