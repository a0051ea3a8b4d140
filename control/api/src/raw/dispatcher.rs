//! Dispatches the RNIC's asynchronous events to the channels of their objects.
//!
//! Shard threads call this module, so code under its lock must not block or call the control plane.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::{Mutex, MutexGuard};
use rnic_protocol::{AsyncEvent, EndpointId, EventSink};
use rnic_queues::{CqId, QpId, SrqId};

use super::descriptor::EventDescriptor;
use super::readiness::Readiness;
use super::receiver::Receiver;
use super::slots::WorkQueue;

/// The object that an event belongs to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum EventSource {
    Endpoint(EndpointId),
    Completions(CqId),
    Cq(CqId),
    Srq(SrqId),
    Qp(QpId),
    /// The device itself, for one subscribed channel.
    Device(ChannelId),
}

pub(super) enum QueuedEvent {
    AsyncEvent(AsyncEvent),
    Note(EndpointId, u32),
}

impl QueuedEvent {
    /// Returns the new endpoint, if this is a connection request.
    fn new_endpoint(&self) -> Option<EndpointId> {
        match self {
            Self::AsyncEvent(AsyncEvent::Request { endpoint, .. }) => Some(*endpoint),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ChannelId(u64);

struct Queue {
    /// Keyed by sequence number, and so in arrival order.
    items: BTreeMap<u64, (EventSource, QueuedEvent)>,
    readiness: Arc<Readiness>,
}

impl Queue {
    fn update_readiness(&self, is_stopped: bool) {
        self.readiness.update(!self.items.is_empty(), is_stopped);
    }
}

struct Route {
    channel: ChannelId,
    /// The sequence numbers of the source's pending events, for removing or migrating them.
    pending: VecDeque<u64>,
    /// The total number of events queued through this route.
    item_count: u64,
}

#[derive(Default)]
struct Tables {
    queues: HashMap<ChannelId, Queue>,
    routes: HashMap<EventSource, Route>,
    receivers: HashMap<QpId, Arc<Receiver>>,
    /// Once the RNIC has stopped, the work queues that each CQ's next poll has to flush.
    flush_requests: HashMap<CqId, BTreeSet<(QpId, WorkQueue)>>,
    /// The channels that receive device events.
    device_channels: HashSet<ChannelId>,
    /// The note that each of these endpoints receives when the RNIC stops.
    stop_notes: BTreeMap<EndpointId, u32>,
    sequence: u64,
    is_stopped: bool,
}

impl Tables {
    fn next_sequence(&mut self) -> u64 {
        self.sequence += 1;
        self.sequence
    }

    fn set_route(&mut self, source: EventSource, channel: ChannelId) {
        let pending = VecDeque::new();
        self.routes.insert(
            source,
            Route {
                channel,
                pending,
                item_count: 0,
            },
        );
    }

    fn push(&mut self, source: EventSource, item: QueuedEvent) {
        let sequence = self.next_sequence();
        let Some(route) = self.routes.get_mut(&source) else {
            return;
        };
        let (channel, new_endpoint) = (route.channel, item.new_endpoint());
        let Some(queue) = self.queues.get_mut(&channel) else {
            return;
        };
        route.pending.push_back(sequence);
        route.item_count += 1;
        queue.items.insert(sequence, (source, item));
        queue.readiness.signal_event();
        if let Some(endpoint) = new_endpoint {
            self.set_route(EventSource::Endpoint(endpoint), channel);
        }
    }

    fn push_device_event(&mut self, event: &AsyncEvent) {
        for channel in self.device_channels.clone() {
            self.push(
                EventSource::Device(channel),
                QueuedEvent::AsyncEvent(event.clone()),
            );
        }
    }

    /// Schedules the flush of the outstanding WQEs of `qp`, and raises its armed CQs' events.
    fn request_flush(&mut self, qp: QpId) {
        let Some(receiver) = self.receivers.get(&qp).cloned() else {
            return;
        };
        for (queue, cq) in receiver.find_outstanding_queues() {
            let requests = self.flush_requests.entry(cq.id).or_default();
            requests.insert((qp, queue));
            let (source, request_count) = (
                EventSource::Completions(cq.id),
                cq.request_count.load(SeqCst),
            );
            if let Some(route) = self.routes.get_mut(&source)
                && route.item_count < request_count
            {
                // One event answers all the pending requests.
                route.item_count = request_count - 1;
                self.push(
                    source,
                    QueuedEvent::AsyncEvent(AsyncEvent::Completion(cq.id)),
                );
            }
        }
    }

    /// Removes the route of `source`, and returns its pending events. Each pending connection
    /// request is followed by the events of its new endpoint.
    fn remove_route(&mut self, source: EventSource) -> Vec<(EventSource, QueuedEvent)> {
        let mut removed = Vec::new();
        let Some(Route {
            channel, pending, ..
        }) = self.routes.remove(&source)
        else {
            return removed;
        };
        for sequence in pending {
            let Some(queue) = self.queues.get_mut(&channel) else {
                break;
            };
            let entry = queue.items.remove(&sequence);
            queue.update_readiness(self.is_stopped);
            let new_endpoint = entry.as_ref().and_then(|(_, item)| item.new_endpoint());
            removed.extend(entry);
            if let Some(endpoint) = new_endpoint {
                removed.extend(self.remove_route(EventSource::Endpoint(endpoint)));
            }
        }
        removed
    }
}

#[derive(Default)]
pub(super) struct EventDispatcher {
    tables: Mutex<Tables>,
    is_stopped: AtomicBool,
    /// Set in a forked child, which shares its descriptors with the parent.
    disowned: AtomicBool,
}

impl EventDispatcher {
    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Acquire)
    }

    #[inline]
    pub fn is_disowned(&self) -> bool {
        self.disowned.load(Acquire)
    }

    /// Returns `None` in a forked child, where a thread of the parent may have left the lock held.
    fn tables(&self) -> Option<MutexGuard<'_, Tables>> {
        (!self.is_disowned()).then(|| self.tables.lock())
    }

    pub fn open_channel(&self, readiness: Arc<Readiness>) -> ChannelId {
        let Some(mut tables) = self.tables() else {
            readiness.update(false, true);
            return ChannelId(0);
        };
        let id = ChannelId(tables.next_sequence());
        let items = BTreeMap::new();
        let queue = Queue { items, readiness };
        queue.update_readiness(tables.is_stopped);
        tables.queues.insert(id, queue);
        id
    }

    /// Removes a channel. Returns the endpoints of its pending connection requests.
    pub fn close_channel(&self, id: ChannelId) -> Vec<EndpointId> {
        let queue = self.tables().and_then(|mut tables| {
            tables.device_channels.remove(&id);
            tables.routes.remove(&EventSource::Device(id));
            tables.queues.remove(&id)
        });
        let items = queue
            .into_iter()
            .flat_map(|queue| queue.items.into_values());
        items.filter_map(|(_, item)| item.new_endpoint()).collect()
    }

    /// Gives a channel its descriptor, unless it has one.
    pub fn set_descriptor<'a>(
        &self,
        readiness: &'a Readiness,
        descriptor: EventDescriptor,
    ) -> BorrowedFd<'a> {
        let _tables = self.tables();
        readiness.set_descriptor(descriptor)
    }

    /// Sends `AsyncEvent::PortState` and `AsyncEvent::Stopped` to `channel`.
    pub fn subscribe_to_device(&self, channel: ChannelId) {
        if let Some(mut tables) = self.tables()
            && tables.device_channels.insert(channel)
        {
            tables.set_route(EventSource::Device(channel), channel);
            if tables.is_stopped {
                tables.push(
                    EventSource::Device(channel),
                    QueuedEvent::AsyncEvent(AsyncEvent::Stopped),
                );
            }
        }
    }

    /// Queues one note for `endpoint` when the RNIC stops, or now if it has stopped.
    pub fn set_stop_note(&self, endpoint: EndpointId, token: u32) {
        if let Some(mut tables) = self.tables()
            && tables.stop_notes.insert(endpoint, token).is_none()
            && tables.is_stopped
        {
            tables.push(
                EventSource::Endpoint(endpoint),
                QueuedEvent::Note(endpoint, token),
            );
        }
    }

    /// Delivers the events of `source` to `channel`, including those pending in another channel.
    pub fn set_route(&self, source: EventSource, channel: ChannelId) {
        let Some(mut tables) = self.tables() else {
            return;
        };
        let pending = tables.remove_route(source);
        tables.set_route(source, channel);
        for (source, item) in pending {
            tables.push(source, item);
        }
    }

    /// Removes `source` and its pending events. Returns the endpoints of its pending connection
    /// requests.
    pub fn unregister(&self, source: EventSource) -> Vec<EndpointId> {
        let Some(mut tables) = self.tables() else {
            return Vec::new();
        };
        if let EventSource::Qp(qp) = source {
            tables.receivers.remove(&qp);
        }
        if let EventSource::Endpoint(endpoint) = source {
            tables.stop_notes.remove(&endpoint);
        }
        let removed = tables.remove_route(source).into_iter();
        removed
            .filter_map(|(_, item)| item.new_endpoint())
            .collect()
    }

    /// Registers `receiver` to be notified when `qp` stops.
    pub fn register_receiver(&self, qp: QpId, receiver: Arc<Receiver>) {
        if let Some(mut tables) = self.tables() {
            tables.receivers.insert(qp, receiver);
        }
    }

    pub fn push(&self, source: EventSource, item: QueuedEvent) {
        if let Some(mut tables) = self.tables() {
            tables.push(source, item);
        }
    }

    pub fn pop(&self, channel: ChannelId) -> Option<QueuedEvent> {
        let tables = &mut *self.tables()?;
        let queue = tables.queues.get_mut(&channel)?;
        let first = queue.items.pop_first();
        queue.update_readiness(tables.is_stopped);
        let (_, (source, item)) = first?;
        if let Some(route) = tables.routes.get_mut(&source) {
            route.pending.pop_front();
        }
        Some(item)
    }

    /// Schedules the flush of work that was posted to `qp` after the RNIC had stopped.
    #[cold]
    pub fn request_flush(&self, qp: QpId) {
        if let Some(mut tables) = self.tables() {
            tables.request_flush(qp);
        }
    }

    /// Takes the work queues whose flush CQEs belong in `cq`.
    pub fn take_flush_requests(&self, cq: CqId) -> BTreeSet<(QpId, WorkQueue)> {
        self.tables()
            .and_then(|mut tables| tables.flush_requests.remove(&cq))
            .unwrap_or_default()
    }

    /// Marks this process as a forked child. Takes no lock.
    pub fn disown(&self) {
        self.disowned.store(true, Release);
        self.is_stopped.store(true, Release);
    }

    fn stop(&self) {
        let Some(mut tables) = self.tables() else {
            return;
        };
        if std::mem::replace(&mut tables.is_stopped, true) {
            return;
        }
        self.is_stopped.store(true, Release);
        tables.push_device_event(&AsyncEvent::Stopped);
        for (endpoint, token) in tables.stop_notes.clone() {
            tables.push(
                EventSource::Endpoint(endpoint),
                QueuedEvent::Note(endpoint, token),
            );
        }
        for qp in Vec::from_iter(tables.receivers.keys().copied()) {
            tables.request_flush(qp);
        }
        for queue in tables.queues.values() {
            queue.update_readiness(true);
        }
    }
}

/// A peer can cause such waits on any number of QPs, so a process logs only the first ones.
fn log_receive_wait(qp: QpId) {
    const MAX_LINES: usize = 100;
    static LINE_COUNT: AtomicUsize = AtomicUsize::new(0);
    if LINE_COUNT.fetch_add(1, SeqCst) < MAX_LINES {
        let line = format!("rnic: QP {qp}: a Send has waited 1 s for a receive to be posted\n");
        rnic_os::log::write_line(line);
    }
}

impl EventSink for EventDispatcher {
    fn notify(&self, event: AsyncEvent) {
        let source = match event {
            AsyncEvent::Request { listener, .. } => EventSource::Endpoint(listener),
            AsyncEvent::Established { endpoint, .. }
            | AsyncEvent::ServiceResolved { endpoint, .. }
            | AsyncEvent::Failed(endpoint, _)
            | AsyncEvent::Disconnected(endpoint, _) => EventSource::Endpoint(endpoint),
            AsyncEvent::Completion(cq) => EventSource::Completions(cq),
            AsyncEvent::CqOverflow(cq) => EventSource::Cq(cq),
            AsyncEvent::SrqLimit(srq) => EventSource::Srq(srq),
            AsyncEvent::Qp(qp, _) => EventSource::Qp(qp),
            AsyncEvent::QpFailed(qp) => {
                if let Some(tables) = self.tables()
                    && let Some(receiver) = tables.receivers.get(&qp)
                {
                    receiver.set_stopped(true);
                }
                return;
            }
            AsyncEvent::PortState(_) => {
                if let Some(mut tables) = self.tables() {
                    tables.push_device_event(&event);
                }
                return;
            }
            AsyncEvent::Stopped => return self.stop(),
            AsyncEvent::Datagram(_) => return,
            AsyncEvent::LongReceiveWait(qp) => return log_receive_wait(qp),
        };
        self.push(source, QueuedEvent::AsyncEvent(event));
    }
}
