//! The state that all transports of a shard share.

use std::collections::BTreeMap;
use std::time::Duration;

use rnic_link::Capture;
use rnic_qp::{Counters, EngineContext, QpEvent, QpFailure, QueuePair, Scratch};
use rnic_queues::{MemoryTable, QpId};

use crate::flow::Flow;
use crate::mailbox::Mailbox;
use crate::qp_registry::QpRegistry;
use crate::time::{Nanos, to_nanos};
use crate::{CapturedBytes, CloseReason, ConnId, Event, QpDisposition, ShardParams};

pub struct ShardContext {
    shard_index: u16,
    params: ShardParams,
    /// The time of the current poll iteration.
    time: Duration,
    /// `time` in nanoseconds.
    now: Nanos,
    memory: MemoryTable,
    qps: QpRegistry,
    mailbox: Mailbox,
    counters: Counters,
    /// The number of closed connections, by [`CloseReason::label`].
    close_counts: BTreeMap<&'static str, u64>,
    /// The number of SYNs and datagrams that were dropped because `mailbox` was backlogged.
    backlog_drops: u64,
    /// Whether the connections that have no frames report their bytes.
    is_capturing: bool,
    /// The destination of those bytes. A local shard posts [`Event::Captured`] instead.
    capture: Option<Capture>,
    scratch: Scratch,
    /// The asynchronous events that have been raised and not yet posted to `mailbox`.
    qp_events: Vec<(QpId, QpEvent)>,
}

impl ShardContext {
    pub fn new(shard_index: u16, params: ShardParams, mailbox: Mailbox) -> Self {
        Self {
            shard_index,
            params,
            time: Duration::ZERO,
            now: 0,
            memory: MemoryTable::for_shard(shard_index.into()),
            qps: QpRegistry::default(),
            mailbox,
            counters: Counters::default(),
            close_counts: BTreeMap::new(),
            backlog_drops: 0,
            is_capturing: false,
            capture: None,
            scratch: Scratch::default(),
            qp_events: Vec::with_capacity(16),
        }
    }

    #[inline]
    pub fn shard_index(&self) -> u16 {
        self.shard_index
    }

    #[inline]
    pub fn params(&self) -> &ShardParams {
        &self.params
    }

    pub fn datagram_params_mut(&mut self) -> &mut rnic_roce::PortParams {
        &mut self.params.datagram
    }

    #[inline]
    pub fn time(&self) -> Duration {
        self.time
    }

    #[inline]
    pub fn now(&self) -> Nanos {
        self.now
    }

    pub fn memory_mut(&mut self) -> &mut MemoryTable {
        &mut self.memory
    }

    #[inline]
    pub fn qps(&self) -> &QpRegistry {
        &self.qps
    }

    #[inline]
    pub fn qps_mut(&mut self) -> &mut QpRegistry {
        &mut self.qps
    }

    #[inline]
    pub fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    #[inline]
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    pub fn close_counts(&self) -> &BTreeMap<&'static str, u64> {
        &self.close_counts
    }

    pub fn backlog_drops(&self) -> u64 {
        self.backlog_drops
    }

    #[inline]
    pub fn advance_time(&mut self, time: Duration) {
        // Two threads can poll an embedded shard. Each reads the clock before it takes the lock, so
        // `time` can be older than the previous value.
        self.time = self.time.max(time);
        self.now = to_nanos(self.time);
    }

    /// Borrows the state that one call into a stream or a QP needs.
    #[inline]
    pub fn borrow_engine(&mut self) -> EngineContext<'_> {
        self.borrow_engine_and_params().0
    }

    #[inline(always)]
    pub fn borrow_engine_and_params(&mut self) -> (EngineContext<'_>, &ShardParams) {
        let engine = EngineContext {
            memory: &self.memory,
            now: self.time,
            scratch: &mut self.scratch,
            events: &mut self.qp_events,
            counters: &mut self.counters,
        };
        (engine, &self.params)
    }

    /// Flushes a QP that has no transport, and stores it in the registry.
    pub fn retain_disconnected_qp(&mut self, mut qp: Box<QueuePair>) -> QpDisposition {
        qp.spec().send.enable_doorbell(self.shard_index);
        self.update_qp(&mut qp, QueuePair::flush);
        let disposition = match qp.is_in_error_state() {
            true => QpDisposition::Failed,
            false => QpDisposition::PeerLost,
        };
        self.qps.insert_disconnected(qp);
        disposition
    }

    /// Applies `update` to `qp`, and raises `QpEvent::Failed` if it enters the error state.
    pub fn update_qp(
        &mut self,
        qp: &mut QueuePair,
        update: fn(&mut QueuePair, &mut EngineContext),
    ) {
        let was_in_error_state = qp.is_in_error_state();
        update(qp, &mut self.borrow_engine());
        if qp.is_in_error_state() && !was_in_error_state {
            (self.qp_events).push((qp.spec().id, QpEvent::Failed(QpFailure::Reported)));
        }
    }

    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.is_capturing
    }

    pub fn set_capturing(&mut self, is_capturing: bool) {
        self.is_capturing = is_capturing;
    }

    pub fn set_capture(&mut self, capture: Option<Capture>) {
        (self.is_capturing, self.capture) = (capture.is_some(), capture);
    }

    #[cold]
    pub fn report_captured(&mut self, conn: ConnId, flow: Flow, captured: CapturedBytes) {
        match &self.capture {
            Some(capture) => captured.record(capture, self.time, flow.local, flow.remote),
            None => self.post_event(Event::Captured(conn, captured)),
        }
    }

    pub fn count_close(&mut self, reason: &CloseReason) {
        *self.close_counts.entry(reason.label()).or_default() += 1;
    }

    pub fn count_backlog_drop(&mut self) {
        self.backlog_drops += 1;
    }

    /// Posts `event` to the control plane, after all QP events that were raised before it.
    pub fn post_event(&mut self, event: Event) {
        self.flush_qp_events();
        self.mailbox.post(event);
    }

    /// Records that `count` more commands have been executed.
    pub fn complete_commands(&mut self, count: u64) {
        self.flush_qp_events();
        self.mailbox.mark_applied(count);
    }

    /// Posts all pending events, and wakes the control plane if there is anything new.
    #[inline]
    pub fn flush_events(&mut self) {
        self.flush_qp_events();
        self.mailbox.flush();
    }

    #[inline]
    fn flush_qp_events(&mut self) {
        if !self.qp_events.is_empty() || self.qps.has_triggered_watches() {
            self.post_qp_events();
        }
    }

    #[cold]
    fn post_qp_events(&mut self) {
        for (qp, event) in self.qp_events.drain(..) {
            self.mailbox.post(Event::Qp(qp, event));
        }
        for qp in self.qps.drain_triggered_watches() {
            self.mailbox.post(Event::Doorbell(qp));
        }
    }
}
