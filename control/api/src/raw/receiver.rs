//! The part of a QP that the event dispatcher shares, to flush its work when the QP or RNIC stops.

use std::iter;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, fence};

use parking_lot::Mutex;
use rnic_queues::{CqId, DoorbellWriter, PostError, RqProducer, Sge, SqProducer};

use super::slots::{QpSlots, WorkQueue};

/// The state needed to raise a CQ's completion event after the dataplane has stopped.
#[derive(Clone)]
pub(super) struct CqNotifier {
    pub id: CqId,
    /// How many events have been requested. The ring's flag would not do: the dataplane may have
    /// cleared it and died before it sent the event.
    pub request_count: Arc<AtomicU64>,
}

/// The receive side of a QP. Posting rings the doorbell only after the QP has stopped, because no
/// incoming message will then make the shard read the receive queue.
pub(super) struct Receiver {
    state: Mutex<ReceiveState>,
    /// Rings the doorbell and returns SRQ credit without the send queue's lock. It posts nothing.
    doorbell: SqProducer,
    doorbells: Arc<DoorbellWriter>,
    slots: Arc<QpSlots>,
    /// The notifiers of the send CQ and the receive CQ.
    notifiers: [CqNotifier; 2],
}

struct ReceiveState {
    producer: Option<RqProducer>,
    is_stopped: bool,
}

impl Receiver {
    /// `producer` is `None` if the QP uses an SRQ.
    pub fn new(
        producer: Option<RqProducer>,
        doorbell: SqProducer,
        doorbells: Arc<DoorbellWriter>,
        slots: QpSlots,
        notifiers: [CqNotifier; 2],
    ) -> Self {
        Self {
            state: Mutex::new(ReceiveState {
                producer,
                is_stopped: false,
            }),
            doorbell,
            doorbells,
            slots: Arc::new(slots),
            notifiers,
        }
    }

    pub fn slots(&self) -> &Arc<QpSlots> {
        &self.slots
    }

    /// Returns the credit for `count` receives from the SRQ.
    #[inline]
    pub fn return_receives(&self, count: u32) {
        self.doorbell.return_receives(count);
    }

    #[inline]
    pub fn post(&self, wr_id: u64, sges: &[Sge]) -> Result<(), PostError> {
        let mut state = self.state.lock();
        state
            .producer
            .as_mut()
            .ok_or(PostError::Full)?
            .post(wr_id, sges)?;
        if state.is_stopped {
            self.doorbell.ring_doorbell(&self.doorbells);
        }
        Ok(())
    }

    /// Returns the work queues that have WQEs to flush, each with its CQ. The RNIC must have
    /// stopped.
    ///
    /// A concurrent post is either seen here, or sees the dispatcher's stop flag: a receive because
    /// of the lock, and a send because of this fence and the one in the doorbell write.
    pub fn find_outstanding_queues(&self) -> impl Iterator<Item = (WorkQueue, &CqNotifier)> {
        drop(self.state.lock());
        fence(SeqCst);
        (iter::zip([WorkQueue::Send, WorkQueue::Receive], &self.notifiers))
            .filter(|&(queue, _)| self.slots.has_outstanding(queue))
    }

    pub fn set_stopped(&self, is_stopped: bool) {
        self.state.lock().is_stopped = is_stopped;
        // Receives may have been posted since the shard flushed the queue.
        self.doorbell.ring_doorbell(&self.doorbells);
    }
}
