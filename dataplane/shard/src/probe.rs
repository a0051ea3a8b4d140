//! The state of a QP whose application has requested [`Instrumentation`](rnic_queues::Instrumentation).
//!
//! Transports count messages only for the whole shard. A probe attributes to its application the
//! change in those counters during each call into its QP.

use rnic_qp::{Counters, QueuePair};
use rnic_stats::{Activity, Traffic};

use crate::context::ShardContext;
use crate::fault_schedule::FaultSchedule;

pub struct Probe {
    activity: Activity,
    /// The shard's counters at the start of the current call.
    counters: Counters,
    pub faults: Option<FaultSchedule>,
}

impl Probe {
    /// Returns `None` unless `qp` is instrumented.
    pub fn new(qp: &QueuePair) -> Option<Box<Self>> {
        let instrumentation = qp.spec().instrumentation.as_deref()?;
        let faults = instrumentation.faults;
        Some(Box::new(Self {
            activity: Activity::new(instrumentation.activity.clone()),
            counters: Counters::default(),
            faults: faults.is_enabled().then(|| FaultSchedule::new(faults, qp)),
        }))
    }

    #[cold]
    pub fn begin_output(&mut self, cx: &ShardContext) {
        self.counters.sent = cx.counters().sent;
    }

    #[cold]
    pub fn end_output(&mut self, cx: &ShardContext) {
        let before = self.counters;
        self.counters.sent = cx.counters().sent;
        if before.sent != self.counters.sent {
            self.activity.add_difference(before, self.counters);
        }
    }

    #[cold]
    pub fn begin_input(&mut self, cx: &ShardContext, qp: &QueuePair) {
        qp.spec().send.begin_input();
        self.counters.received = cx.counters().received;
    }

    #[cold]
    pub fn end_input(&mut self, cx: &ShardContext, qp: &QueuePair) {
        let before = self.counters;
        self.counters.received = cx.counters().received;
        let has_changed = |get_count: fn(&Traffic) -> u64| {
            get_count(&before.received) != get_count(&self.counters.received)
        };
        // A Write is counted at its last segment, and its payload at each.
        let has_remote_access = has_changed(|it| it.writes + it.atomics)
            || has_changed(|it| it.payload_bytes) && !has_changed(|it| it.sends);
        qp.spec().send.end_input(has_remote_access);
        self.activity.add_difference(before, self.counters);
    }
}
