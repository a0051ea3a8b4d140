//! The CQ that all connections of one async `Rnic` share, and the dispatch of its CQEs to futures.
//!
//! A future that is not complete polls the CQ once, which runs a shard in this process unless other
//! tasks have completions to handle. The driver task polls it for the futures that are waiting.

use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::{Mutex, MutexGuard};
use slab::Slab;
use smallvec::SmallVec;

use super::signal::Signal;
use super::work_table::{Deferred, Outcome, WorkTable, split_wr_id};
use crate::queue_pair::{QueuePair, UnconnectedEndpoint};
use crate::raw::{Channel, Completion, Cq, CqConfig, Wake};
use crate::work::Work;
use crate::{Buffer, Done, Error, ErrorKind, Result, Rnic, WorkError};

/// The maximum number of CQEs that are dispatched under one lock.
const BATCH_SIZE: usize = 64;

type DeferredList = SmallVec<[Deferred; BATCH_SIZE]>;

pub(super) struct Reactor {
    pub rnic: Rnic,
    state: Mutex<State>,
    cq: Cq,
    /// The sum of the depths of the work queues that complete in `cq`.
    reserved_cqe_count: Mutex<u32>,
    channel: Channel,
    /// Wakes the driver. The channel's events raise it.
    pub signal: Arc<Signal>,
}

#[derive(Default)]
struct State {
    tables: Slab<WorkTable>,
    /// The CQEs of the current batch.
    batch: Vec<Completion>,
    activity: Activity,
    /// An estimate of the woken tasks that have not waited again. Until they have, receiving more
    /// would only evict their connections from the cache.
    runnable_task_count: usize,
    is_driver_asleep: bool,
    /// Set once the driver has exited, after which no future is woken.
    failure: Option<Error>,
}

/// What has happened since the driver's last poll.
#[derive(Clone, Copy, Default)]
pub(super) struct Activity {
    /// Whether a request has been posted to a send queue, or has completed.
    pub has_traffic: bool,
    /// Whether a task has been woken, and so may be runnable.
    pub has_woken_task: bool,
}

impl Reactor {
    pub fn new(rnic: &Rnic) -> Result<Self> {
        let (signal, channel) = Signal::create_with_channel(&rnic.raw())?;
        let cq = rnic.raw().create_cq(&CqConfig {
            notify: Some(&channel),
            ..CqConfig::default()
        })?;
        Ok(Self {
            rnic: rnic.clone(),
            state: Mutex::default(),
            cq,
            reserved_cqe_count: Mutex::new(0),
            channel,
            signal,
        })
    }

    /// Grows the CQ, so that `count` more outstanding requests cannot overflow it.
    fn reserve_cqes(&self, count: u32) -> Result<()> {
        let mut reserved_count = self.reserved_cqe_count.lock();
        let total = reserved_count.saturating_add(count);
        let max_depth = self.rnic.raw().device().limits.cq_depth;
        if total > max_depth {
            let reason = format_args!(
                "the connections of one `tokio::Rnic` would need {total} CQEs, and the limit is \
                 {max_depth}: lower `Options::depth`, or create another `tokio::Rnic`"
            );
            return Err(Error::new(ErrorKind::Quota, reason));
        }
        if total > self.cq.depth() {
            self.cq.resize(total.next_power_of_two().min(max_depth))?;
        }
        *reserved_count = total;
        Ok(())
    }

    /// Dispatches one batch of CQEs, and returns their number.
    #[inline]
    fn dispatch_batch(&self, state: &mut State, deferred: &mut DeferredList) -> Result<usize> {
        let (batch, may_run_shard) = (&mut state.batch, state.runnable_task_count == 0);
        let count = (self.cq).poll_once(BATCH_SIZE, may_run_shard, |it| batch.push(it))?;
        for completion in state.batch.drain(..) {
            let (table_key, key) = split_wr_id(completion.wr_id);
            state.activity.has_traffic = true;
            state.tables[table_key].handle_completion(key, completion, &mut |action| {
                if let Deferred::Wake(_) = action {
                    state.activity.has_woken_task = true;
                    state.runnable_task_count += 1;
                }
                deferred.push(action);
            });
        }
        Ok(count)
    }

    /// Dispatches one batch of CQEs for the driver.
    pub fn poll_cq(&self) -> Result<Activity> {
        let (mut state, mut deferred) = (self.state.lock(), DeferredList::new());
        (state.is_driver_asleep, state.runnable_task_count) = (false, 0);
        self.dispatch_batch(&mut state, &mut deferred)?;
        let activity = std::mem::take(&mut state.activity);
        unlock_and_run(state, &mut deferred);
        Ok(activity)
    }

    /// Leaves the shard to its progress thread, and makes the next CQE or send raise the signal.
    pub fn prepare_to_sleep(&self) {
        // If the RNIC has stopped, the channel raises the signal.
        while let Ok(Some(_)) = self.channel.try_next() {}
        self.state.lock().is_driver_asleep = true;
        self.cq.arm_or_notify();
    }

    /// Makes the futures that would wait fail with `error`, unless they fail already.
    pub fn fail(&self, error: Error) {
        let mut state = self.state.lock();
        state.failure.get_or_insert(error);
        let tables = state.tables.iter_mut();
        let wakers: Vec<_> = tables.flat_map(|(_, table)| table.take_wakers()).collect();
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.signal.wake();
    }
}

#[inline]
fn unlock_and_run(state: MutexGuard<'_, State>, deferred: &mut DeferredList) {
    drop(state);
    if !deferred.is_empty() {
        for action in deferred.drain(..) {
            match action {
                Deferred::Wake(waker) => waker.wake(),
                Deferred::Drop(buffer) => drop(buffer),
                // This fails only if the RNIC has stopped, which has closed the connection.
                Deferred::Disconnect(endpoint) => drop(endpoint.disconnect()),
            }
        }
    }
}

/// A QP that completes in a reactor's CQ. The halves of a connection and its futures share it.
pub(super) struct RegisteredQp {
    // Dropped before `registration`, so that the RNIC no longer accesses the buffers.
    pub queue_pair: QueuePair,
    registration: Registration,
}

/// Owns a work table, and a share of the CQ.
struct Registration {
    reactor: Arc<Reactor>,
    table_key: usize,
    cqe_count: u32,
}

impl RegisteredQp {
    pub fn new(reactor: &Arc<Reactor>, endpoint: UnconnectedEndpoint, depth: u32) -> Result<Self> {
        if depth == 0 {
            return Err(Error::invalid(
                "`Options::depth` is 0; it must be at least 1",
            ));
        }
        let queue_pair = QueuePair::new(&reactor.rnic, endpoint, &reactor.cq, depth)?;
        let cqe_count = depth.saturating_mul(2);
        reactor.reserve_cqes(cqe_count)?;
        let (qp, pd) = (queue_pair.qp.clone(), queue_pair.pd.clone());
        let tables = &mut reactor.state.lock().tables;
        let table_key = tables.insert(WorkTable::new(qp, pd, depth, tables.vacant_key()));
        Ok(Self {
            queue_pair,
            registration: Registration {
                reactor: reactor.clone(),
                table_key,
                cqe_count,
            },
        })
    }

    /// Posts a request, and returns its key.
    #[inline]
    pub fn submit(&self, work: Work, buffer: Buffer) -> usize {
        let Registration {
            reactor, table_key, ..
        } = &self.registration;
        let mut state = reactor.state.lock();
        let key = state.tables[*table_key].submit(work, buffer);
        if let Work::Send(_) = work {
            state.activity.has_traffic = true;
            // The driver then polls for the response, which saves a wakeup of the progress thread.
            if std::mem::take(&mut state.is_driver_asleep) {
                drop(state);
                reactor.signal.wake();
            }
        }
        key
    }

    /// Polls the request `key`. Once this has returned `Ready`, the key is invalid.
    #[inline]
    pub fn poll_request(&self, key: usize, waker: &Waker) -> Poll<Result<Done, WorkError>> {
        self.poll_outcome(key, waker).map(|result| match result? {
            (Ok(completion), buffer) => self.queue_pair.complete(&completion, buffer),
            (Err(error), buffer) => Err(WorkError::with_buffer(error, buffer)),
        })
    }

    #[inline]
    fn poll_outcome(&self, key: usize, waker: &Waker) -> Poll<Result<(Outcome, Buffer)>> {
        let Registration {
            reactor, table_key, ..
        } = &self.registration;
        loop {
            let mut state = reactor.state.lock();
            if let Some(completed) = state.tables[*table_key].take_outcome(key) {
                return Poll::Ready(Ok(completed));
            }
            let mut deferred = DeferredList::new();
            let count = reactor.dispatch_batch(&mut state, &mut deferred);
            let State {
                tables, failure, ..
            } = &mut *state;
            let table = &mut tables[*table_key];
            let result = match (table.take_outcome(key), &count, &*failure) {
                (Some(completed), ..) => Some(Poll::Ready(Ok(completed))),
                // After a failure, only this loop can reach the request's flush CQE.
                (None, Ok(1..), Some(_)) => None,
                (None, Ok(_), None) => {
                    table.set_waker(key, waker);
                    state.runnable_task_count = state.runnable_task_count.saturating_sub(1);
                    Some(Poll::Pending)
                }
                (None, Err(error), _) | (None, Ok(0), Some(error)) => {
                    table.detach(key);
                    Some(Poll::Ready(Err(error.clone())))
                }
            };
            unlock_and_run(state, &mut deferred);
            if let Some(result) = result {
                return result;
            }
        }
    }

    /// Keeps the driver from polling for an interval while a task that has yielded is runnable.
    #[cold]
    pub fn report_runnable_task(&self) {
        self.registration
            .reactor
            .state
            .lock()
            .activity
            .has_woken_task = true;
    }

    /// Closes the connection after the requests that have been submitted to its send queue.
    pub fn disconnect(&self) -> Result<()> {
        let (registration, endpoint) = (&self.registration, self.queue_pair.endpoint());
        let mut state = registration.reactor.state.lock();
        let is_deferred = state.tables[registration.table_key].try_defer_disconnect(endpoint);
        drop(state);
        match is_deferred {
            true => Ok(()),
            false => endpoint.disconnect(),
        }
    }

    /// Discards the result of the request `key`, which stays posted.
    pub fn detach(&self, key: usize) {
        let Registration {
            reactor, table_key, ..
        } = &self.registration;
        let buffer = reactor.state.lock().tables[*table_key].detach(key);
        drop(buffer);
    }
}

impl Drop for RegisteredQp {
    /// Leaves `queue_pair` with the only handle of the QP.
    fn drop(&mut self) {
        let Registration {
            reactor, table_key, ..
        } = &self.registration;
        reactor.state.lock().tables[*table_key].qp = None;
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let table = self.reactor.state.lock().tables.remove(self.table_key);
        drop(table);
        *self.reactor.reserved_cqe_count.lock() -= self.cqe_count;
    }
}
