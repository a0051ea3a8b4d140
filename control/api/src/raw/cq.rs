//! Completion queues.

mod state;
mod xrc;

use std::num::NonZeroU8;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use rnic_protocol::{AsyncEvent, Error, ErrorKind, EventSink, Request, Result};
use rnic_queues::{Arm, Completion, CqConsumer, CqId, QpId, ReceiveSlots};

use self::state::CqState;
use super::client::{Client, reply};
use super::dispatcher::EventSource;
use super::receiver::CqNotifier;
use super::slots::QpSlots;
use super::{Channel, Rnic, idle};

/// The attributes of a new CQ.
#[derive(Clone, Copy)]
pub struct CqConfig<'a> {
    /// The minimum number of CQEs.
    pub depth: u32,
    /// The channel for the completion events that [`Cq::arm`] requests.
    pub notify: Option<&'a Channel>,
    /// The channel for the overflow event.
    pub events: Option<&'a Channel>,
}

impl Default for CqConfig<'_> {
    fn default() -> Self {
        Self {
            depth: 256,
            notify: None,
            events: None,
        }
    }
}

/// A completion queue.
#[derive(Clone)]
pub struct Cq(Arc<Inner>);

struct Inner {
    client: Arc<Client>,
    id: CqId,
    state: Mutex<CqState>,
    notifier: CqNotifier,
    /// Held during a resize, when shards may use a ring that the consumer has not mapped yet.
    resize_lock: Mutex<()>,
}

impl Rnic {
    /// Creates a CQ.
    pub fn create_cq(&self, config: &CqConfig<'_>) -> Result<Cq> {
        let client = &self.0;
        let request = Request::CreateCq {
            depth: config.depth,
            notify: config.notify.is_some(),
        };
        let (id, layout) = reply!(client.call(request), Cq(id, layout));
        let consumer = CqConsumer::new(client.control.heap(), layout)?;
        let cq = Cq(Arc::new(Inner {
            client: client.clone(),
            id,
            state: Mutex::new(CqState::new(
                consumer,
                client.control.session_info().doorbells.len() as u32,
            )),
            notifier: CqNotifier {
                id,
                request_count: Arc::default(),
            },
            resize_lock: Mutex::default(),
        }));
        for (channel, source) in [config.notify, config.events]
            .iter()
            .zip(list_event_sources(id))
        {
            channel.map_or(Ok(()), |channel| channel.subscribe(client, source))?;
        }
        Ok(cq)
    }
}

fn list_event_sources(id: CqId) -> [EventSource; 2] {
    [EventSource::Completions(id), EventSource::Cq(id)]
}

impl Cq {
    /// The ID that identifies this CQ in events.
    pub fn id(&self) -> CqId {
        self.0.id
    }

    pub(super) fn get_checked_id(&self, client: &Client) -> Result<CqId> {
        client.check_same(&self.0.client, "completion queue")?;
        Ok(self.id())
    }

    /// The capacity in CQEs.
    pub fn depth(&self) -> u32 {
        self.0.state.lock().consumer.depth()
    }

    /// Counts the completions that can be polled. Takes time linear in the result.
    pub fn count_completions(&self) -> usize {
        self.0.state.lock().count_completions()
    }

    /// Whether a QP or another handle refers to this CQ.
    pub fn in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Passes up to `max_count` completions to `on_completion`, and returns their number. The
    /// callback must not use this CQ, nor create, reset or drop a QP that completes in it.
    ///
    /// Polling a completion frees its work queue slot, and those of earlier unsignaled sends.
    /// Once the RNIC has stopped, outstanding work completes with [`Status::Flushed`](super::Status).
    /// An empty CQ is an error once it has overflowed, or the RNIC has stopped.
    #[inline]
    pub fn poll(
        &self,
        max_count: usize,
        mut on_completion: impl FnMut(Completion),
    ) -> Result<usize> {
        loop {
            let count = self.poll_once(max_count, true, &mut on_completion)?;
            // After a yield the CQ is polled again. A stale "empty" would let the caller see a
            // later event, such as a disconnect, before the completions that precede it.
            if !self.0.client.is_attached || !idle::back_off_after_poll(count > 0) {
                return Ok(count);
            }
        }
    }

    /// Like [`poll`](Self::poll), but never yields or sleeps. Unless `may_run_shard`, an empty CQ
    /// does not run a shard in this process.
    #[inline(always)]
    pub(crate) fn poll_once(
        &self,
        max_count: usize,
        may_run_shard: bool,
        mut on_completion: impl FnMut(Completion),
    ) -> Result<usize> {
        let client = &self.0.client;
        if client.dispatcher.is_disowned() {
            return Err(Error::stopped());
        }
        let mut state = self.0.state.lock();
        if let Some(progress) = client.progress()
            && state.is_empty()
        {
            if !may_run_shard {
                progress.skip_poll();
            } else if progress.poll() {
                idle::record_work();
            }
        }
        let is_stopped = client.dispatcher.is_stopped();
        let mut count = 0;
        while count < max_count {
            if let Some(completion) = state.pop() {
                count += 1;
                on_completion(completion);
            } else if !is_stopped || !self.refill_after_stop(&mut state) {
                break;
            }
        }
        match count {
            0 if state.consumer.has_overflowed() && state.is_empty() => {
                Err(create_overflow_error())
            }
            0 if is_stopped => Err(Error::stopped()),
            _ => Ok(count),
        }
    }

    /// Refills an empty CQ with the stopped dataplane's last CQEs, or else with flush CQEs.
    /// Returns false if there are none.
    #[cold]
    fn refill_after_stop(&self, state: &mut CqState) -> bool {
        state.close_ring();
        if state.is_empty() {
            state.flush(self.0.client.dispatcher.take_flush_requests(self.id()));
        }
        !state.is_empty()
    }

    /// Requests one [`Event::Completion`](super::Event::Completion) for the next CQE or, with
    /// `solicited_only`, for the next solicited or failed one.
    pub fn arm(&self, solicited_only: bool) {
        if self.0.client.dispatcher.is_disowned() {
            return;
        }
        let is_new_request = self.0.state.lock().consumer.arm(match solicited_only {
            true => Arm::Solicited,
            false => Arm::Next,
        });
        // Nothing clears the ring's flag once the dataplane has stopped.
        if is_new_request || self.0.client.dispatcher.is_stopped() {
            self.0.notifier.request_count.fetch_add(1, SeqCst);
        }
        self.0.client.prepare_to_block();
    }

    /// Arms the CQ, and raises an event at once if it holds a completion already.
    pub(crate) fn arm_or_notify(&self) {
        let Inner {
            client, notifier, ..
        } = &*self.0;
        self.arm(false);
        if !client.dispatcher.is_disowned() && !self.0.state.lock().is_empty() {
            notifier.request_count.fetch_add(1, SeqCst);
            client.dispatcher.notify(AsyncEvent::Completion(self.id()));
        }
    }

    /// Delivers the completion events to `channel`. The CQ must have been created with a channel.
    pub(crate) fn set_notify_channel(&self, channel: &Channel) -> Result<()> {
        channel.subscribe(&self.0.client, EventSource::Completions(self.id()))
    }

    /// Grows the CQ to at least `depth` CQEs. It may be in use, and never shrinks.
    pub fn resize(&self, depth: u32) -> Result<()> {
        let _resize_guard = self.0.resize_lock.lock();
        let reply = self.0.client.call(Request::ResizeCq(self.id(), depth));
        let (_, layout) = reply!(reply, Cq(id, layout));
        Ok(self.0.state.lock().consumer.resize(layout)?)
    }

    pub(super) fn notifier(&self) -> &CqNotifier {
        &self.0.notifier
    }

    pub(super) fn add_qp(&self, slots: &Arc<QpSlots>) {
        self.update_state(|state, is_stopped| state.add_qp(slots, is_stopped));
    }

    pub(super) fn remove_qp(&self, slots: &Arc<QpSlots>) {
        self.update_state(|state, is_stopped| state.remove_qp(slots, is_stopped));
    }

    pub(super) fn remove_cqes(&self, qp: QpId) {
        self.update_state(|state, is_stopped| state.remove_cqes(qp, is_stopped));
    }

    /// Returns the CQE tag for a new XRC SRQ.
    pub(super) fn reserve_xrc_tag(&self) -> Result<NonZeroU8> {
        let message = "255 XRC SRQs already complete in this CQ, which is the limit";
        (self.0.state.lock().xrc_srqs.reserve_tag())
            .ok_or_else(|| Error::new(ErrorKind::Quota, message))
    }

    pub(super) fn add_xrc_srq(&self, tag: NonZeroU8, slots: ReceiveSlots) {
        self.0.state.lock().xrc_srqs.set_slots(tag, slots);
    }

    pub(super) fn remove_xrc_srq(&self, tag: NonZeroU8) {
        self.update_state(|state, is_stopped| state.remove_xrc_srq(tag, is_stopped));
    }

    /// Runs `update` with no poll or resize in progress. A forked child leaves the ring alone.
    fn update_state(&self, update: impl FnOnce(&mut CqState, &dyn Fn() -> bool)) {
        let dispatcher = &self.0.client.dispatcher;
        if !dispatcher.is_disowned() {
            let _resize_guard = self.0.resize_lock.lock();
            update(&mut self.0.state.lock(), &|| dispatcher.is_stopped());
        }
    }
}

#[cold]
fn create_overflow_error() -> Error {
    let message = "the completion queue has overflowed; its depth must cover all work queues that complete in it";
    Error::new(ErrorKind::Overflow, message)
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.client.destroy_object(Request::DestroyCq(self.id));
        for source in list_event_sources(self.id) {
            self.client.dispatcher.unregister(source);
        }
    }
}
