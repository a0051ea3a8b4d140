//! The work requests of one async connection, with their buffers and wakers.

use std::collections::VecDeque;
use std::task::Waker;

use slab::Slab;

use crate::queue_pair::post_work;
use crate::raw::{Completion, Endpoint, Pd, Qp};
use crate::work::Work;
use crate::{Buffer, Error};

/// The CQE of a work request, or the reason why it could not be posted.
pub(super) type Outcome = Result<Completion, Error>;

enum State {
    /// Holds the waker of its future, once that has been polled.
    Outstanding(Option<Waker>),
    /// Outstanding, and its future has been dropped.
    Detached,
    Complete(Outcome),
}

struct Request {
    buffer: Buffer,
    queue_index: usize,
    state: State,
}

/// What a completion leaves to be done once the reactor is unlocked.
pub(super) enum Deferred {
    Wake(Waker),
    /// Dropping a buffer can make a control call.
    Drop(Buffer),
    Disconnect(Endpoint),
}

struct WorkQueue {
    free_slot_count: u32,
    /// The keys of the requests that wait for a free slot, in order.
    backlog: VecDeque<(usize, Work)>,
    /// The endpoint to disconnect once the backlog is empty.
    pending_disconnect: Option<Endpoint>,
}

pub(super) struct WorkTable {
    /// `None` once the connection is being dropped.
    pub qp: Option<Qp>,
    pd: Pd,
    /// The high half of each `wr_id`. The low half is the key in `requests`.
    table_key: usize,
    requests: Slab<Request>,
    queues: [WorkQueue; 2],
}

/// Returns the keys of the table and of the request.
#[inline]
pub(super) fn split_wr_id(wr_id: u64) -> (usize, usize) {
    ((wr_id >> 32) as usize, wr_id as u32 as usize)
}

impl WorkTable {
    /// The table owns posted buffers, so it must be dropped only after `qp` has been destroyed.
    pub fn new(qp: Qp, pd: Pd, depth: u32, table_key: usize) -> Self {
        Self {
            qp: Some(qp),
            pd,
            table_key,
            requests: Slab::new(),
            queues: [(); 2].map(|()| WorkQueue {
                free_slot_count: depth,
                backlog: VecDeque::new(),
                pending_disconnect: None,
            }),
        }
    }

    /// Posts a request, or adds it to the backlog of a full work queue. Returns its key.
    #[inline]
    pub fn submit(&mut self, work: Work, buffer: Buffer) -> usize {
        let queue_index = work.get_queue_index();
        let key = self.requests.insert(Request {
            buffer,
            queue_index,
            state: State::Outstanding(None),
        });
        let queue = &mut self.queues[queue_index];
        if queue.free_slot_count == 0 {
            queue.backlog.push_back((key, work));
        } else if let Err(error) = self.post(key, work) {
            self.requests[key].state = State::Complete(Err(error));
        }
        key
    }

    #[inline]
    fn post(&mut self, key: usize, work: Work) -> Result<(), Error> {
        let qp = self.qp.as_ref().ok_or_else(Error::stopped)?;
        let (request, wr_id) = (
            &mut self.requests[key],
            (self.table_key as u64) << 32 | key as u64,
        );
        // SAFETY: `requests` owns the buffer until its CQE is polled, or the QP has been destroyed.
        unsafe { post_work((qp, &self.pd), wr_id, work, &mut request.buffer) }?;
        self.queues[request.queue_index].free_slot_count -= 1;
        Ok(())
    }

    /// Completes the request `key`, and posts one from the backlog in its slot.
    #[inline]
    pub fn handle_completion(
        &mut self,
        key: usize,
        completion: Completion,
        deferred: &mut impl FnMut(Deferred),
    ) {
        let queue_index = self.requests[key].queue_index;
        self.complete(key, Ok(completion), deferred);
        self.queues[queue_index].free_slot_count += 1;
        while let Some((key, work)) = self.queues[queue_index].backlog.pop_front() {
            match self.post(key, work) {
                Ok(()) => break,
                Err(error) => self.complete(key, Err(error), deferred),
            }
        }
        let queue = &mut self.queues[queue_index];
        if let Some(endpoint) = (queue.pending_disconnect).take_if(|_| queue.backlog.is_empty()) {
            deferred(Deferred::Disconnect(endpoint));
        }
    }

    /// If the send queue has a backlog, disconnects `endpoint` after posting it, and returns true.
    pub fn try_defer_disconnect(&mut self, endpoint: &Endpoint) -> bool {
        let [send_queue, _] = &mut self.queues;
        let has_backlog = !send_queue.backlog.is_empty();
        send_queue.pending_disconnect = has_backlog.then(|| endpoint.clone());
        has_backlog
    }

    #[inline]
    fn complete(&mut self, key: usize, outcome: Outcome, deferred: &mut impl FnMut(Deferred)) {
        match std::mem::replace(&mut self.requests[key].state, State::Complete(outcome)) {
            State::Outstanding(Some(waker)) => deferred(Deferred::Wake(waker)),
            State::Detached => deferred(Deferred::Drop(self.requests.remove(key).buffer)),
            State::Outstanding(None) | State::Complete(_) => {}
        }
    }

    /// Removes the request `key` if it is complete.
    #[inline]
    pub fn take_outcome(&mut self, key: usize) -> Option<(Outcome, Buffer)> {
        if !matches!(self.requests[key].state, State::Complete(_)) {
            return None;
        }
        let Request { buffer, state, .. } = self.requests.remove(key);
        match state {
            State::Complete(outcome) => Some((outcome, buffer)),
            _ => unreachable!("the request is complete"),
        }
    }

    /// Sets the waker that the completion of the outstanding request `key` wakes.
    #[inline]
    pub fn set_waker(&mut self, key: usize, waker: &Waker) {
        match &mut self.requests[key].state {
            State::Outstanding(Some(previous)) => previous.clone_from(waker),
            state => *state = State::Outstanding(Some(waker.clone())),
        }
    }

    /// Discards the result of the request `key`. Returns its buffer if it is complete already.
    pub fn detach(&mut self, key: usize) -> Option<Buffer> {
        let completed = self.take_outcome(key);
        if completed.is_none() {
            self.requests[key].state = State::Detached;
        }
        completed.map(|(_, buffer)| buffer)
    }

    /// Takes the wakers of all outstanding requests.
    pub fn take_wakers(&mut self) -> impl Iterator<Item = Waker> {
        (self.requests.iter_mut()).filter_map(|(_, request)| match &mut request.state {
            State::Outstanding(waker) => waker.take(),
            _ => None,
        })
    }
}
