//! What a connection does for debugging: injected faults, and reports of a wait for a receive WQE.

use rnic_iwarp::Stream;
use rnic_qp::QpEvent;
use rnic_queues::QpType;

use super::{Connection, State};
use crate::context::ShardContext;
use crate::fault_schedule::Fault;
use crate::llp::TransmitStatus;
use crate::time::{NEVER, Nanos};
use crate::{CloseReason, Event};

/// A wait for a receive WQE is reported once it has lasted this long.
const LONG_RECEIVE_WAIT: Nanos = 1_000_000_000;

/// The wait of one inbound message for a receive WQE, across its retransmissions.
pub(super) struct ReceiveWait {
    /// The number of messages before it.
    accepted_count: u32,
    /// [`NEVER`] once it has been reported.
    report_time: Nanos,
}

impl ReceiveWait {
    /// Call periodically while the next message of `stream` waits.
    #[cold]
    pub fn update(current: &mut Option<Self>, stream: &Stream, cx: &mut ShardContext) {
        let (qp, accepted_count) = (stream.spec(), stream.accepted_count());
        if qp.qp_type == QpType::Uc {
            return;
        }
        qp.send.mark_receive_wait(&qp.receive);
        current.take_if(|wait| wait.accepted_count != accepted_count);
        let wait = current.get_or_insert(Self {
            accepted_count,
            report_time: cx.now() + LONG_RECEIVE_WAIT,
        });
        if cx.now() >= wait.report_time && !qp.receive.has_at_least(1) {
            wait.report_time = NEVER;
            cx.post_event(Event::Qp(qp.id, QpEvent::LongReceiveWait));
        }
    }
}

impl Connection {
    /// Starts a scheduling quantum of an instrumented QP.
    #[cold]
    pub(super) fn begin_probed_quantum(&mut self, cx: &mut ShardContext) {
        self.inject_faults(cx);
        if let Some(probe) = &mut self.probe {
            probe.begin_output(cx);
        }
    }

    /// Ends that quantum, and returns its updated `status`.
    #[cold]
    pub(super) fn end_probed_quantum(
        &mut self,
        cx: &mut ShardContext,
        status: TransmitStatus,
    ) -> TransmitStatus {
        if let Some(probe) = &mut self.probe {
            probe.end_output(cx);
        }
        // A fault waits for earlier WQEs, which may have completed in this quantum.
        match self.inject_faults(cx) && status == TransmitStatus::Idle {
            true => TransmitStatus::QuantumExpired,
            false => status,
        }
    }

    /// Releases the WQEs that are due, and applies their faults. Returns whether it did either.
    fn inject_faults(&mut self, cx: &mut ShardContext) -> bool {
        self.fault_deadline = NEVER;
        let (Some(schedule), State::RdmaMode(rdma)) = (
            self.probe.as_mut().and_then(|probe| probe.faults.as_mut()),
            &mut self.state,
        ) else {
            return false;
        };
        let (stream, initial_index) = (rdma.stream_mut(), schedule.held_index());
        while stream.can_start_wqes() {
            match schedule.advance(cx.now(), stream.queue_pair()) {
                Some(Fault::Drop) => stream.drop_oldest_wqe(&mut cx.borrow_engine()),
                Some(Fault::Fail(error)) => stream.fail_oldest_wqe(&mut cx.borrow_engine(), error),
                Some(Fault::Disconnect) => {
                    self.abort(cx, CloseReason::ABORTED);
                    return true;
                }
                None => {
                    self.fault_deadline = schedule.get_deadline(cx.now());
                    break;
                }
            }
        }
        stream.hold_wqes(schedule.held_index());
        schedule.held_index() != initial_index
    }
}
