//! A QP's state, and the completion and flushing of its WQEs.

mod faults;
mod send_error;

use std::mem;
use std::time::Duration;

use rnic_queues::{
    Access, Completion, CqProducer, Opcode, Overflow, QpId, QpSpec, QpType, SendFlags, SendOp,
    SendWork, SendWqe, SharedLimits, SqConsumer, SrqId, Status, XrcSrq,
};

use crate::{EngineContext, QpError, QpEvent, QpMemory, WqeError};

/// How long a send WQE stays posted after the loss of the peer. An adapter retries for about as long
/// with the usual `timeout` of 14. Programs rely on that to finish with extra requests outstanding.
const PEER_LOSS_RETRY_DURATION: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum QpStatus {
    Active,
    /// As on InfiniBand, the application sees the loss of the peer only once it posts a send WQE. A
    /// UC QP never sees it.
    PeerLost,
    Error,
    /// The application has destroyed or reset the QP, so its rings must not be accessed.
    Released,
}

/// The send WQE that caused an error. The other outstanding WQEs are flushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FailedWqe {
    /// Its index in the send queue.
    pub index: u32,
    /// The status of its CQE.
    pub status: Status,
}

/// The dataplane's side of a QP.
#[derive(Debug)]
pub struct QueuePair {
    spec: QpSpec,
    send_queue: SqConsumer,
    status: QpStatus,
    /// When the oldest send WQE fails, once it has been found in [`QpStatus::PeerLost`].
    retry_deadline: Option<Duration>,
    receive_cqe_qp: QpId,
    /// While an XRC SRQ is selected, its PD, queue and CQ are in `spec`, and the QP's own are here.
    own_receive_side: Option<Box<XrcSrq>>,
}

impl QueuePair {
    /// Opens the rings of `spec`.
    pub fn new(spec: QpSpec) -> Self {
        Self {
            send_queue: spec.send.open(),
            receive_cqe_qp: spec.id,
            spec,
            status: QpStatus::Active,
            retry_deadline: None,
            own_receive_side: None,
        }
    }

    /// Its attributes and rings.
    #[inline]
    pub fn spec(&self) -> &QpSpec {
        &self.spec
    }

    /// Its send queue. A WQE stays in the queue until it completes.
    #[inline]
    pub fn send_queue(&self) -> &SqConsumer {
        &self.send_queue
    }

    /// The registered memory, as this QP may access it.
    #[inline(always)]
    pub fn memory<'a>(&'a self, context: &EngineContext<'a>) -> QpMemory<'a> {
        QpMemory::new(context.memory, &self.spec)
    }

    /// Replaces `qp_access_flags`.
    pub fn set_access(&mut self, access: Access) {
        self.spec.access = access;
    }

    /// The QP number for its receive CQEs, which includes the [tag](XrcSrq::cqe_tag) of an XRC SRQ.
    #[inline(always)]
    pub fn receive_cqe_qp(&self) -> QpId {
        self.receive_cqe_qp
    }

    /// Makes an XRC receive QP use the SRQ `id`, with its PD and CQ. No receive WQE may be assigned.
    pub fn select_srq(&mut self, id: SrqId) -> Result<(), QpError> {
        let domain = (self.own_receive_side.as_ref()).map_or(self.spec.pd, |own| own.pd);
        let mut srq = (self.spec.xrc_srqs.as_ref())
            .and_then(|table| table.find(domain, id))
            .ok_or(QpError::UnknownXrcSrq(id))?;
        self.receive_cqe_qp = self.spec.id.add_tag(srq.cqe_tag);
        self.spec.shared = Some(SharedLimits {
            srq: id,
            hard: None,
            soft: None,
        });
        self.swap_receive_side(&mut srq);
        self.own_receive_side.get_or_insert_with(|| Box::new(srq));
        Ok(())
    }

    /// Drops the references to the selected XRC SRQ, if there is one.
    pub fn deselect_srq(&mut self) {
        if let Some(mut own) = self.own_receive_side.take() {
            self.swap_receive_side(&mut own);
            (self.receive_cqe_qp, self.spec.shared) = (self.spec.id, None);
        }
    }

    fn swap_receive_side(&mut self, other: &mut XrcSrq) {
        mem::swap(&mut self.spec.pd, &mut other.pd);
        mem::swap(&mut self.spec.receive, &mut other.consumer);
        mem::swap(&mut self.spec.receive_cq, &mut other.cq);
    }

    /// Reads the send WQE at `index` again, after the transport has started it.
    #[inline]
    pub fn reload_send_wqe(&self, index: u32) -> Result<SendWqe<'_>, QpError> {
        match self.send_queue.get(index) {
            Ok(Some(wqe)) => Ok(wqe),
            // The application has corrupted the ring, so there is no `wr_id` to report.
            Ok(None) => Err(WqeError::Malformed.with_wr_id(0)),
            Err(malformed) => Err(WqeError::Malformed.with_wr_id(malformed.wr_id)),
        }
    }

    /// Whether it is in the error state.
    pub fn is_in_error_state(&self) -> bool {
        self.status == QpStatus::Error
    }

    /// Records that the peer is gone. Receive WQEs stay posted, and the next send WQE moves the QP to
    /// the error state at [`Self::retry_deadline`]. A UC QP drops its messages instead.
    pub fn mark_peer_lost(&mut self, context: &mut EngineContext) {
        if self.status == QpStatus::Active {
            self.status = QpStatus::PeerLost;
        }
        self.flush(context);
    }

    /// Like [`Self::mark_peer_lost`], after the retries have already been exhausted.
    pub fn mark_peer_unreachable(&mut self, context: &mut EngineContext) {
        self.retry_deadline = Some(context.now);
        self.mark_peer_lost(context);
    }

    /// When [`Self::flush`] must be called to fail a send WQE whose peer is gone.
    pub fn retry_deadline(&self) -> Option<Duration> {
        let is_retrying = self.status == QpStatus::PeerLost
            && self.spec.qp_type != QpType::Uc
            && self.send_queue.is_posted(self.send_queue.oldest());
        self.retry_deadline.filter(|_| is_retrying)
    }

    /// Stops all access to its rings, because the application has destroyed or reset it.
    pub fn release_rings(&mut self) {
        self.status = QpStatus::Released;
    }

    /// Moves it to the error state, and flushes all its WQEs.
    pub fn set_error_state(&mut self, context: &mut EngineContext) {
        self.fail_and_flush(context, None);
    }

    /// Like [`Self::set_error_state`], but `failed_wqe` completes with its own status.
    pub fn fail_and_flush(&mut self, context: &mut EngineContext, failed_wqe: Option<FailedWqe>) {
        if self.status == QpStatus::Released {
            return;
        }
        let was_in_error_state = self.is_in_error_state();
        self.status = QpStatus::Error;
        self.flush_queues(context, failed_wqe);
        if !was_in_error_state && self.spec.shared.is_some() && self.own_receive_side.is_none() {
            self.raise_event(context, QpEvent::LastWqeReached);
        }
    }

    /// Completes in error the WQEs posted since it entered the error state or lost its peer.
    pub fn flush(&mut self, context: &mut EngineContext) {
        let index = self.send_queue.oldest();
        match self.status {
            QpStatus::Error => self.flush_queues(context, None),
            QpStatus::PeerLost if self.spec.qp_type == QpType::Uc => self.drop_messages(context),
            QpStatus::PeerLost if self.send_queue.is_posted(index) => {
                let deadline = context.now + PEER_LOSS_RETRY_DURATION;
                if *self.retry_deadline.get_or_insert(deadline) <= context.now {
                    let status = Status::RetryExceeded;
                    self.fail_and_flush(context, Some(FailedWqe { index, status }));
                }
            }
            QpStatus::Active | QpStatus::PeerLost | QpStatus::Released => {}
        }
    }

    /// Completes up to a queue's depth of send WQEs without sending their messages.
    fn drop_messages(&mut self, context: &mut EngineContext) {
        for _ in 0..self.send_queue.depth() {
            let index = self.send_queue.oldest();
            if !self.send_queue.is_posted(index) {
                return;
            }
            if !self.try_flush_halted_send(context)
                && let Err(error) = self.drop_message(context, index)
                && !self.try_halt_send_queue(context, error)
            {
                let failed_wqe = error
                    .send_status()
                    .map(|status| FailedWqe { index, status });
                return self.fail_and_flush(context, failed_wqe);
            }
        }
    }

    fn drop_message(&mut self, context: &mut EngineContext, index: u32) -> Result<(), QpError> {
        let SendWqe { work, len, .. } = self.reload_send_wqe(index)?;
        match work.op {
            SendOp::Bind(bind) => self.memory(context).bind_window(&bind),
            SendOp::LocalInvalidate(rkey) => self.memory(context).invalidate_local(rkey),
            _ => {
                context.counters.uc_drops += 1;
                Ok(())
            }
        }
        .map_err(|error| error.with_wr_id(work.wr_id))?;
        self.complete_send(context, &work, len)
    }

    /// Completes the posted send WQEs in error. One call handles at most the queue's depth, so an
    /// application that keeps posting cannot stall the shard.
    pub fn flush_send_queue(&mut self, context: &mut EngineContext, failed_wqe: Option<FailedWqe>) {
        for _ in 0..self.send_queue.depth() {
            let status = failed_wqe
                .filter(|failed| failed.index == self.send_queue.oldest())
                .map_or(Status::Flushed, |failed| failed.status);
            if !self.fail_oldest_send(context, status) {
                break;
            }
        }
    }

    /// Completes the oldest send WQE with the error `status`. Returns false if none is posted.
    fn fail_oldest_send(&mut self, context: &mut EngineContext, status: Status) -> bool {
        let (wr_id, opcode) = match self.send_queue.get(self.send_queue.oldest()) {
            Ok(Some(wqe)) => (wqe.work.wr_id, wqe.work.op.opcode()),
            Ok(None) => return false,
            Err(malformed) => (malformed.wr_id, Opcode::Send),
        };
        let cqe = Completion::new(wr_id, self.spec.id, opcode, status, 0);
        // A CQ overflow raises its own event, and must not stop the flush.
        let _ = self.retire_with_cqe(context, &cqe);
        true
    }

    fn flush_queues(&mut self, context: &mut EngineContext, failed_wqe: Option<FailedWqe>) {
        self.flush_send_queue(context, failed_wqe);
        if self.spec.shared.is_none() {
            let claims = (0..self.spec.receive.depth()).map(|_| self.spec.receive.claim());
            for claim in claims.map_while(Result::transpose) {
                let wr_id = claim.map_or_else(|malformed| malformed.wr_id, |wqe| wqe.wr_id);
                self.fail_receive(context, wr_id, Status::Flushed);
            }
        }
    }

    /// Completes the receive WQE `wr_id` with the error `status`.
    pub fn fail_receive(&self, context: &mut EngineContext, wr_id: u64, status: Status) {
        if self.status != QpStatus::Released {
            let cqe = Completion::new(wr_id, self.receive_cqe_qp, Opcode::Receive, status, 0);
            let _ = self.complete_receive(context, &cqe);
        }
    }

    /// Adds `cqe` to the receive CQ.
    #[inline]
    pub fn complete_receive(
        &self,
        context: &mut EngineContext,
        cqe: &Completion,
    ) -> Result<(), QpError> {
        let cq = &self.spec.receive_cq;
        cq.push(cqe)
            .map_err(|overflow| self.handle_cq_overflow(context, cq, overflow))
    }

    /// Whether `work` generates a CQE if it succeeds.
    #[inline(always)]
    pub fn is_signaled(&self, work: &SendWork) -> bool {
        self.spec.signal_all || work.flags.contains(SendFlags::SIGNALED)
    }

    /// Completes the oldest send WQE successfully. It holds `work`, and transferred `len` bytes.
    #[inline(always)]
    pub fn complete_send(
        &mut self,
        context: &mut EngineContext,
        work: &SendWork,
        len: u32,
    ) -> Result<(), QpError> {
        if !self.is_signaled(work) {
            self.send_queue.retire();
            return Ok(());
        }
        let opcode = work.op.opcode();
        let cqe = Completion::new(work.wr_id, self.spec.id, opcode, Status::Success, len);
        self.retire_with_cqe(context, &cqe)
    }

    /// Completes the oldest send WQE without parsing it, if it needs no CQE. Returns whether it did.
    #[inline]
    pub fn try_complete_unsignaled(&mut self) -> bool {
        let is_unsignaled =
            !self.spec.signal_all && self.send_queue.is_unsignaled(self.send_queue.oldest());
        if is_unsignaled {
            self.send_queue.retire();
        }
        is_unsignaled
    }

    /// Retires the oldest send WQE, and adds `cqe` to the send CQ.
    #[inline(always)]
    fn retire_with_cqe(
        &mut self,
        context: &mut EngineContext,
        cqe: &Completion,
    ) -> Result<(), QpError> {
        let index = self.send_queue.oldest();
        self.send_queue.retire();
        let cq = &self.spec.send_cq;
        cq.push_send(cqe, index)
            .map_err(|overflow| self.handle_cq_overflow(context, cq, overflow))
    }

    #[cold]
    fn handle_cq_overflow(
        &self,
        context: &mut EngineContext,
        cq: &CqProducer,
        overflow: Overflow,
    ) -> QpError {
        if overflow.first {
            self.raise_event(context, QpEvent::CqOverflow(cq.id()));
        }
        QpError::CqOverflow(cq.id())
    }

    /// Raises an asynchronous event.
    #[cold]
    pub fn raise_event(&self, context: &mut EngineContext, event: QpEvent) {
        context.events.push((self.spec.id, event));
    }
}
