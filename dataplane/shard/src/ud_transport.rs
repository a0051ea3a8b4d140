//! A UD QP as a scheduler entry.

use rnic_qp::{QpError, QueuePair};
use rnic_queues::QpSpec;
use rnic_roce::{Header, MAX_PAYLOAD_LEN, Outbound, ReceiveError, UdAttributes, UdQp};
use rnic_stats::DatagramDrop;

use crate::context::ShardContext;
use crate::fault_schedule::Fault;
use crate::probe::Probe;
use crate::time::{NEVER, Nanos};
use crate::{DatagramEvent, Event};

/// If a QP has no receive WQE and its CQ holds this many CQEs, its program has not had the CPU time
/// to repost them. A datagram then waits in its ring, which also slows the sender down.
const OVERLOAD_CQE_COUNT: u32 = 32;
/// How long it waits. After a timeout, datagrams are dropped until one is delivered.
const OVERLOAD_TIMEOUT: Nanos = 100_000_000;

/// The scheduler entry of a UD QP. It stays scheduled in the error state, to flush new WQEs.
pub struct UdTransport {
    qp: UdQp,
    /// Whether the router retries its oldest datagram, so that the scheduler need not.
    pub is_blocked: bool,
    /// Set from the first datagram that waits for a receive WQE until the next delivery.
    overload_deadline: Option<Nanos>,
    probe: Option<Box<Probe>>,
    /// Whether fault injection holds back the oldest WQE.
    is_held: bool,
}

impl UdTransport {
    pub fn new(spec: QpSpec, attributes: UdAttributes) -> Self {
        let qp = UdQp::new(spec, attributes);
        Self {
            probe: Probe::new(qp.queue_pair()),
            is_held: false,
            qp,
            is_blocked: false,
            overload_deadline: None,
        }
    }

    pub fn set_attributes(&mut self, attributes: UdAttributes) {
        self.qp.set_attributes(attributes);
    }

    pub fn set_error_state(&mut self, cx: &mut ShardContext) {
        cx.update_qp(self.qp.queue_pair_mut(), QueuePair::set_error_state);
        self.flush_if_failed(cx);
    }

    /// Returns the QP, unless it is in the error state.
    #[inline]
    pub fn get_active_qp(&self) -> Option<&QpSpec> {
        let qp = self.qp.queue_pair();
        (!qp.is_in_error_state()).then(|| qp.spec())
    }

    #[inline]
    pub fn has_new_work(&self) -> bool {
        !self.is_blocked && self.qp.has_new_work() && !self.is_held
    }

    #[inline]
    pub fn flush_if_failed(&mut self, cx: &mut ShardContext) {
        if self.qp.queue_pair().is_in_error_state() {
            // The doorbell also announces receive WQEs, which polling the send queue would miss.
            (self.qp.queue_pair().spec().send).enable_doorbell(cx.shard_index());
            self.qp.queue_pair_mut().flush(&mut cx.borrow_engine());
        }
    }

    #[inline]
    pub fn load_next(
        &mut self,
        cx: &mut ShardContext,
        buffer: &mut [u8; MAX_PAYLOAD_LEN],
    ) -> Option<Outbound> {
        if self.probe.is_some() && !self.inject_faults(cx) {
            return None;
        }
        let (mut context, params) = cx.borrow_engine_and_params();
        let result = self.qp.load_next(&mut context, &params.datagram, buffer);
        result.unwrap_or_else(|error| {
            self.report_failure(cx, error);
            None
        })
    }

    /// Applies the faults that are due. Returns whether the oldest WQE may start.
    #[cold]
    fn inject_faults(&mut self, cx: &mut ShardContext) -> bool {
        let Some(schedule) = self.probe.as_mut().and_then(|probe| probe.faults.as_mut()) else {
            return true;
        };
        while self.qp.has_new_work()
            && let Some(fault) = schedule.advance(cx.now(), self.qp.queue_pair())
        {
            let (qp, context) = (self.qp.queue_pair_mut(), &mut cx.borrow_engine());
            let result = match fault {
                Fault::Fail(error) => Err(qp.attach_oldest_wr_id(error)),
                Fault::Drop | Fault::Disconnect => qp.complete_unsent(context),
            };
            if let Err(error) = result {
                self.qp.fail(context, error);
                self.report_failure(cx, error);
                return false;
            }
        }
        self.is_held = self.qp.queue_pair().send_queue().oldest() == schedule.held_index();
        !self.is_held
    }

    /// Returns the time at which fault injection releases the next WQE.
    #[inline]
    pub fn get_deadline(&self, now: Nanos) -> Nanos {
        (self.probe.as_ref().and_then(|probe| probe.faults.as_ref()))
            .map_or(NEVER, |schedule| schedule.get_deadline(now))
    }

    #[inline]
    pub fn complete_send(&mut self, cx: &mut ShardContext, outbound: &Outbound) {
        if let Some(probe) = &mut self.probe {
            probe.begin_output(cx);
        }
        if let Err(error) = self.qp.complete_send(&mut cx.borrow_engine(), outbound) {
            self.report_failure(cx, error);
        }
        if let Some(probe) = &mut self.probe {
            probe.end_output(cx);
        }
    }

    /// Delivers a datagram, or returns the cause for which to drop it.
    #[inline]
    pub fn receive(
        &mut self,
        cx: &mut ShardContext,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), DatagramDrop> {
        if let Some(probe) = &mut self.probe {
            probe.begin_input(cx, self.qp.queue_pair());
        }
        let result = self.qp.receive(&mut cx.borrow_engine(), header, payload);
        if let Some(probe) = &mut self.probe {
            probe.end_input(cx, self.qp.queue_pair());
        }
        match result {
            Ok(()) => self.overload_deadline = None,
            Err(ReceiveError::Dropped(cause)) => return Err(cause),
            Err(ReceiveError::Failed(error)) => self.report_failure(cx, error),
        }
        Ok(())
    }

    #[cold]
    fn report_failure(&mut self, cx: &mut ShardContext, error: QpError) {
        self.flush_if_failed(cx);
        let id = self.qp.queue_pair().spec().id;
        cx.post_event(Event::Datagram(DatagramEvent::QpFailed(id, error)));
    }

    /// Whether a datagram that has found no receive WQE must be offered again.
    #[cold]
    pub fn should_wait_for_receive(&mut self, now: Nanos) -> bool {
        // The wait continues while the program polls those CQEs, before it has reposted any WQE.
        let unpolled_count = self.qp.queue_pair().spec().receive_cq.count_unpolled();
        if unpolled_count >= OVERLOAD_CQE_COUNT && self.overload_deadline.is_none() {
            self.overload_deadline = Some(now + OVERLOAD_TIMEOUT);
        }
        self.overload_deadline
            .is_some_and(|deadline| now < deadline)
    }
}
