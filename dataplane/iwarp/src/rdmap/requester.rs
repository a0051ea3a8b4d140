//! The send queue: when each WQE may start, and when it completes (RFC 5040 §5.5).
//!
//! WQEs stay in the ring until they complete. Those before the cursor have been sent.

mod acks;
mod cursor;
mod outstanding;
mod window;

use std::time::Duration;

use rnic_qp::{EngineContext, FailedWqe, QueuePair, RcRetryAttributes, WqeError, is_fenced};
use rnic_queues::{Opcode as CqeOpcode, QpType, SendOp, SendWqe, SrqId, Status};

use super::control::ControlMessage;
use super::extensions::PeerKind;
use super::messages::ReadRequest;
use super::opcode::Opcode;
use super::segment::{TaggedSegment, UntaggedSegment};
use crate::ddp::{Msn, UntaggedHeader};
use crate::error::{StreamError, UnsupportedWqe};
use crate::mpa::FpduWriter;
use crate::terminate_code::TerminateCode;
use acks::{AckTracker, count_acked_messages};
use cursor::{Cursor, PeerLimits, Step};
use outstanding::OutstandingReads;
use window::SendWindow;
pub(crate) use window::WindowEdges;

#[derive(Debug)]
pub(crate) struct Requester {
    cursor: Cursor,
    outstanding: OutstandingReads,
    ord: u16,
    /// RFC 5044 §7.1.2: the MPA responder sends no FPDU before it has received one.
    may_transmit: bool,
    /// Whether the next WQE waits for a message from the peer.
    is_blocked: bool,
    /// During a close, the index of the first WQE that was posted after it.
    end_index: Option<u32>,
    /// The index of the first WQE that fault injection holds back.
    held_index: Option<u32>,
    /// The earlier of `end_index` and `held_index`.
    stop_index: Option<u32>,
    failed_wqe_index: Option<u32>,
    peer: PeerKind,
    /// Whether all WQEs wait until `peer` is known, because ACKs are requested if it is rnic.
    is_ack_mode_undecided: bool,
    /// Present if Sends and Writes complete on the peer's ACK.
    acks: Option<AckTracker>,
    /// Without `acks`, they complete once they lie within the peer's receive window.
    window: SendWindow,
    /// Whether the next WQE needs [`Self::transmit_preamble`]: for a resume, or on XRC or UC.
    has_preamble: bool,
    is_resume_pending: bool,
    /// The XRC SRQ that the peer has selected.
    remote_srq: Option<SrqId>,
    /// The time of the last transmission, response or ACK.
    last_progress: Duration,
}

impl Requester {
    /// A `peer` that is known to be rnic from the start always sends ACKs. One that is identified later
    /// does if `requests_acks`.
    pub fn new(
        qp: &QueuePair,
        peer: PeerKind,
        requests_acks: bool,
        ord: u16,
        first_msn: Msn,
        is_initiator: bool,
        now: Duration,
    ) -> Self {
        let is_ack_mode_undecided = peer == PeerKind::Unknown && requests_acks;
        Self {
            cursor: Cursor::new(qp.send_queue().oldest(), false, first_msn, 0),
            outstanding: OutstandingReads::new(ord, first_msn),
            ord,
            may_transmit: is_initiator,
            is_blocked: is_ack_mode_undecided,
            end_index: None,
            held_index: None,
            stop_index: None,
            failed_wqe_index: None,
            peer,
            is_ack_mode_undecided,
            acks: (peer == PeerKind::Rnic).then(AckTracker::default),
            window: SendWindow::new(),
            has_preamble: needs_preamble(qp),
            is_resume_pending: false,
            remote_srq: None,
            last_progress: now,
        }
    }

    #[inline]
    pub fn peer(&self) -> PeerKind {
        self.peer
    }

    /// Records the peer's implementation, and unblocks the WQEs that depend on it.
    pub fn set_peer(&mut self, peer: PeerKind) {
        if std::mem::take(&mut self.is_ack_mode_undecided) && peer == PeerKind::Rnic {
            self.acks = Some(AckTracker::default());
            self.queue_resume();
        }
        (self.peer, self.is_blocked) = (peer, false);
    }

    /// The peer may have dropped a selection of an SRQ, so that is repeated too.
    fn queue_resume(&mut self) {
        (self.has_preamble, self.is_resume_pending, self.remote_srq) = (true, true, None);
    }

    pub fn set_ord(&mut self, ord: u16) {
        self.ord = ord;
        self.outstanding.reserve(ord);
        self.is_blocked = self.is_ack_mode_undecided;
    }

    #[inline]
    pub fn may_transmit(&self) -> bool {
        self.may_transmit
    }

    /// Ends the MPA responder's wait for the first FPDU.
    pub fn allow_transmit(&mut self) {
        (self.may_transmit, self.is_blocked) = (true, false);
    }

    #[inline]
    pub fn expects_acks(&self) -> bool {
        self.acks.is_some()
    }

    #[inline]
    pub fn last_progress(&self) -> Duration {
        self.last_progress
    }

    #[inline]
    pub fn record_progress(&mut self, now: Duration) {
        self.last_progress = now;
    }

    /// Returns whether WQEs can now complete.
    #[inline]
    pub fn set_window_edges(&mut self, edges: WindowEdges) -> bool {
        self.window.set_edges(edges)
    }

    /// Whether a WQE waits for [`Self::set_window_edges`].
    #[inline]
    pub fn has_deferred_wqes(&self) -> bool {
        self.window.get_oldest_deferred().is_some()
    }

    /// Flushes every posted WQE, and starts no more.
    pub fn flush(&mut self, context: &mut EngineContext, qp: &mut QueuePair) {
        qp.flush_send_queue(context, None);
        let oldest = qp.send_queue().oldest();
        (self.cursor, self.end_index) = (Cursor::new(oldest, false, Msn::FIRST, 0), Some(oldest));
        (self.outstanding, self.window) = (OutstandingReads::new(0, Msn::FIRST), SendWindow::new());
        (self.acks, self.failed_wqe_index) = (None, None);
        self.update_stop_index();
    }

    fn update_stop_index(&mut self) {
        self.stop_index = ([self.end_index, self.held_index].into_iter().flatten())
            .min_by_key(|index| index.wrapping_sub(self.cursor.index()));
    }

    /// Starts no WQE from `index` on. No such WQE may have started.
    pub fn hold_wqes(&mut self, index: u32) {
        self.held_index = Some(index);
        self.update_stop_index();
    }

    /// Advances past the oldest WQE, which is held back.
    pub fn skip_wqe(&mut self) {
        self.cursor.skip_wqe();
    }

    /// Whether a WQE is posted and not known to be blocked.
    #[inline]
    pub fn is_ready(&self, qp: &QueuePair) -> bool {
        self.may_start() && qp.send_queue().is_posted(self.cursor.index())
    }

    #[inline]
    fn may_start(&self) -> bool {
        !self.is_blocked && self.stop_index != Some(self.cursor.index())
    }

    #[inline]
    pub fn is_mid_message(&self) -> bool {
        self.cursor.is_mid_message()
    }

    /// Whether a WQE has been started and has not completed.
    #[inline]
    pub fn has_wqes_in_flight(&self, qp: &QueuePair) -> bool {
        qp.send_queue().oldest() != self.cursor.index() || self.is_mid_message()
    }

    /// Whether a Read or atomic WQE awaits its response.
    pub fn awaits_response(&self) -> bool {
        self.outstanding.oldest_wqe_index().is_some()
    }

    /// Limits it to the WQEs that have been posted so far.
    pub fn start_draining(&mut self, qp: &QueuePair) {
        let mut end = self.cursor.index();
        while qp.send_queue().is_posted(end) {
            end = end.wrapping_add(1);
        }
        self.end_index.get_or_insert(end);
        self.update_stop_index();
    }

    pub fn is_drained(&self, qp: &QueuePair) -> bool {
        self.end_index == Some(qp.send_queue().oldest())
    }

    /// Writes a zero-length Send as the RTR message. Returns false if it does not fit.
    pub fn write_rtr_send(&mut self, writer: &mut FpduWriter) -> bool {
        let header = Opcode::Send.create_untagged_header(self.cursor.take_msn());
        writer.try_write(header.encode(), &[])
    }

    /// Writes `request` as the RTR message. Returns false if it does not fit.
    pub fn write_rtr_read(&mut self, writer: &mut FpduWriter, request: &ReadRequest) -> bool {
        self.outstanding.write_read_request(writer, None, request)
    }

    /// Takes one step with the next WQE. Returns false if none can start, or nothing fits.
    #[inline]
    pub fn transmit(
        &mut self,
        context: &mut EngineContext,
        qp: &mut QueuePair,
        writer: &mut FpduWriter,
    ) -> Result<bool, StreamError> {
        if !self.may_start() {
            return Ok(false);
        }
        if self.has_preamble
            && let Some(has_progress) = self.transmit_preamble(context, qp, writer)
        {
            return Ok(has_progress);
        }
        let index = self.cursor.index();
        let is_oldest = index == qp.send_queue().oldest();
        let wqe = match qp.send_queue().get(index) {
            Ok(Some(wqe)) => wqe,
            Ok(None) => return Ok(false),
            Err(malformed) => {
                let error = WqeError::Malformed.with_wr_id(malformed.wr_id);
                return self.handle_wqe_error(context, qp, error.into(), is_oldest);
            }
        };
        if !(is_oldest && self.may_transmit && self.outstanding.is_empty())
            && self.must_wait(&wqe, is_oldest)
        {
            self.is_blocked = true;
            return Ok(false);
        }
        let peer = PeerLimits {
            is_rnic: self.peer == PeerKind::Rnic,
            ord: self.ord,
            sends_acks: self.expects_acks(),
        };
        let is_signaled_write =
            || matches!(wqe.work.op, SendOp::Write(_)) && qp.is_signaled(&wqe.work);
        match (self.cursor).process_wqe(context, writer, qp, &wqe, &mut self.outstanding, peer) {
            Ok(Step::BufferFull) => return Ok(false),
            Ok(Step::Partial) => {}
            Ok(Step::Sent) if self.expects_acks() => {}
            Ok(Step::Sent)
                if (self.window).try_defer(index, writer.offset(), is_signaled_write) => {}
            Ok(Step::Sent) if is_oldest => {
                let (work, len) = (wqe.work, wqe.len);
                qp.complete_send(context, &work, len)?;
            }
            Ok(Step::Sent | Step::AwaitingResponse) => {}
            Ok(Step::ExecutedLocally) => self.complete_wqes(context, qp)?,
            Err(error) => return self.handle_wqe_error(context, qp, error, is_oldest),
        }
        Ok(true)
    }

    /// Writes a control message that precedes the next WQE, or flushes that WQE in the SQE state, and
    /// returns whether it could. Returns `None` if the WQE can be processed.
    #[inline(never)]
    fn transmit_preamble(
        &mut self,
        context: &mut EngineContext,
        qp: &mut QueuePair,
        writer: &mut FpduWriter,
    ) -> Option<bool> {
        if self.is_resume_pending {
            self.is_resume_pending = !ControlMessage::Resume.try_write(writer);
            return Some(!self.is_resume_pending);
        }
        self.has_preamble = needs_preamble(qp);
        if !self.has_preamble || self.is_mid_message() {
            return None;
        }
        let index = self.cursor.index();
        if qp.spec().qp_type == QpType::Uc {
            if !qp.send_queue().is_posted(index) {
                return Some(false);
            }
            let is_idle = index == qp.send_queue().oldest() && !self.cursor.has_started_wqe();
            return (is_idle && qp.try_flush_halted_send(context)).then(|| {
                self.cursor.skip_wqe();
                true
            });
        }
        let Some(wqe) = qp.send_queue().get(index).ok()? else {
            return Some(false);
        };
        let srq = qp.send_queue().load_remote_srq(index);
        if is_local(wqe.work.op.opcode()) || self.remote_srq == Some(srq) {
            return None;
        }
        // The peer checks a response's source against the PD of the SRQ that is selected then.
        self.is_blocked = !self.may_transmit || !self.outstanding.is_empty();
        let is_written = !self.is_blocked && ControlMessage::SelectSrq(srq).try_write(writer);
        self.remote_srq = is_written.then_some(srq);
        Some(is_written)
    }

    fn must_wait(&self, wqe: &SendWqe, is_oldest: bool) -> bool {
        let opcode = wqe.work.op.opcode();
        let is_local = is_local(opcode);
        let needs_response = matches!(
            opcode,
            CqeOpcode::Read | CqeOpcode::FetchAdd | CqeOpcode::CmpSwap
        );
        (!is_local && !self.may_transmit)
            // A local WQE cannot be undone, so it must not overtake one that may be retransmitted.
            || (is_local && self.expects_acks() && !is_oldest)
            || is_fenced(wqe.work.flags, is_oldest, !self.outstanding.is_empty())
            // An Atomic Write publishes the results of the requests before it.
            || (opcode == CqeOpcode::AtomicWrite && !self.outstanding.is_empty())
            || (needs_response && self.outstanding.len() >= self.ord.max(1).into())
    }

    /// An invalid WQE fails once all earlier WQEs have completed, or at once if it is partly sent.
    #[cold]
    fn handle_wqe_error(
        &mut self,
        context: &mut EngineContext,
        qp: &mut QueuePair,
        error: StreamError,
        is_oldest: bool,
    ) -> Result<bool, StreamError> {
        if let StreamError::Qp(error) = error
            && is_oldest
            && !self.cursor.has_started_wqe()
            && qp.try_halt_send_queue(context, error)
        {
            self.cursor.skip_wqe();
            return Ok(true);
        }
        let may_become_valid = self.peer == PeerKind::Unknown
            && matches!(
                error,
                StreamError::UnsupportedWqe {
                    reason: UnsupportedWqe::SendImmediate | UnsupportedWqe::AtomicWrite,
                    ..
                }
            );
        if !may_become_valid && (is_oldest || self.is_mid_message()) {
            self.failed_wqe_index = Some(self.cursor.index());
            return Err(error);
        }
        self.is_blocked = true;
        Ok(false)
    }

    #[inline]
    pub fn handle_read_response(
        &mut self,
        context: &mut EngineContext,
        qp: &mut QueuePair,
        segment: &TaggedSegment,
    ) -> Result<(), StreamError> {
        let result = self.outstanding.handle_read_response(context, qp, segment);
        self.finish_response_segment(context, qp, result)
    }

    /// Stores the buffered segments of the current Read Response.
    pub fn flush_response_buffer(
        &mut self,
        context: &EngineContext,
        qp: &QueuePair,
    ) -> Result<(), StreamError> {
        (self.outstanding.flush_buffer(context, qp))
            .inspect_err(|_| self.failed_wqe_index = self.outstanding.oldest_wqe_index())
    }

    #[inline]
    pub fn handle_atomic_response(
        &mut self,
        context: &mut EngineContext,
        qp: &mut QueuePair,
        segment: &UntaggedSegment,
    ) -> Result<(), StreamError> {
        let result = self
            .outstanding
            .handle_atomic_response(context, qp, segment);
        self.finish_response_segment(context, qp, result.map(|()| true))
    }

    #[inline]
    fn finish_response_segment(
        &mut self,
        context: &mut EngineContext,
        qp: &mut QueuePair,
        is_complete: Result<bool, StreamError>,
    ) -> Result<(), StreamError> {
        self.last_progress = context.now;
        if is_complete
            .inspect_err(|_| self.failed_wqe_index = self.outstanding.oldest_wqe_index())?
        {
            self.complete_wqes(context, qp)?;
        }
        Ok(())
    }

    /// Completes, in posting order, the WQEs that await no response, ACK or window update.
    pub fn complete_wqes(
        &mut self,
        context: &mut EngineContext,
        qp: &mut QueuePair,
    ) -> Result<(), StreamError> {
        self.is_blocked = false;
        let oldest = qp.send_queue().oldest();
        let mut end = self
            .outstanding
            .oldest_wqe_index()
            .unwrap_or(self.cursor.index());
        if let Some(deferred) = self.window.get_oldest_deferred()
            && deferred.wrapping_sub(oldest) < end.wrapping_sub(oldest)
        {
            end = deferred;
        }
        while qp.send_queue().oldest() != end {
            if self.acks.is_none() && qp.try_complete_unsignaled() {
                continue;
            }
            let index = qp.send_queue().oldest();
            let SendWqe { work, len, .. } =
                (qp.reload_send_wqe(index)).inspect_err(|_| self.failed_wqe_index = Some(index))?;
            if self
                .acks
                .as_mut()
                .is_some_and(|acks| !acks.try_complete(&work.op))
            {
                break;
            }
            qp.complete_send(context, &work, len)?;
        }
        Ok(())
    }

    /// Handles an ACK for `acked_count` messages since the start of the stream.
    pub fn handle_ack(
        &mut self,
        context: &mut EngineContext,
        qp: &mut QueuePair,
        acked_count: u32,
    ) -> Result<(), StreamError> {
        let acks = self.acks.as_mut().ok_or(StreamError::ControlMessage)?;
        acks.handle_ack(acked_count, self.cursor.message_count())?;
        self.last_progress = context.now;
        self.complete_wqes(context, qp)
    }

    /// Rewinds the cursor to the first unacknowledged message, which has `msn`.
    pub fn handle_rnr_nak(
        &mut self,
        context: &mut EngineContext,
        qp: &QueuePair,
        msn: Msn,
        attributes: RcRetryAttributes,
    ) -> Result<(), StreamError> {
        let acks = self.acks.as_mut().ok_or(StreamError::ControlMessage)?;
        let oldest = qp.send_queue().oldest();
        let (mut index, mut acked) = (oldest, acks.uncompleted_count());
        let wr_id = loop {
            let wqe = (qp.reload_send_wqe(index)).map_err(|_| StreamError::ControlMessage)?;
            match acked.checked_sub(count_acked_messages(&wqe.work.op)) {
                None => break wqe.work.wr_id,
                Some(_) if index == self.cursor.index() => return Err(StreamError::ControlMessage),
                Some(rest) => (index, acked) = (index.wrapping_add(1), rest),
            }
        };
        qp.spec().send.mark_rnr_nak(index);
        self.outstanding.discard_after(index, oldest);
        self.cursor = Cursor::new(index, acked > 0, msn, acks.acked_count());
        if !acks.try_rnr_retry(attributes, context.now) {
            self.failed_wqe_index = Some(index);
            return Err(WqeError::RnrRetryExceeded.with_wr_id(wr_id).into());
        }
        self.queue_resume();
        context.counters.rnr_retries += 1;
        Ok(())
    }

    /// The time of the first RNR NAK, while a Send is being retried.
    pub fn first_rnr_retry_time(&self) -> Option<Duration> {
        self.acks.as_ref()?.first_rnr_retry_time()
    }

    /// Records an expiry of the ACK `deadline`. Returns true if the stream must fail.
    pub fn confirm_ack_timeout(&mut self, deadline: Duration) -> bool {
        self.acks
            .as_mut()
            .is_some_and(|acks| acks.confirm_timeout(deadline))
    }

    /// The WQE whose CQE reports the local `error`, if any does.
    pub fn find_failed_wqe(&self, qp: &QueuePair, error: &StreamError) -> Option<FailedWqe> {
        let index = self.failed_wqe_index.unwrap_or(qp.send_queue().oldest());
        Some(FailedWqe {
            index,
            status: error.send_status()?,
        })
    }

    /// The WQE that caused the peer's Terminate, unless it has completed. `echo` is the header that the
    /// Terminate contains.
    pub fn find_terminated_wqe(
        &self,
        qp: &QueuePair,
        code: TerminateCode,
        echo: Option<UntaggedHeader>,
    ) -> Option<FailedWqe> {
        let index = if self.expects_acks() {
            // The peer has sent the ACKs and responses for all earlier WQEs.
            self.has_wqes_in_flight(qp)
                .then(|| qp.send_queue().oldest())?
        } else {
            let request =
                echo.filter(|header| Some(header.queue) == Opcode::ReadRequest.queue())?;
            self.outstanding.find_wqe_index(request.msn)?
        };
        let is_retrying = self.first_rnr_retry_time().is_some();
        let status = match (code.layer, code.kind) {
            _ if code.is_access_error() => Status::RemoteAccess,
            _ if code == StreamError::NoReceive.terminate_code() && is_retrying => {
                Status::RnrRetryExceeded
            }
            (0 | 1, 2) => Status::RemoteInvalidRequest,
            _ => Status::RemoteOperation,
        };
        Some(FailedWqe { index, status })
    }
}

fn needs_preamble(qp: &QueuePair) -> bool {
    matches!(qp.spec().qp_type, QpType::XrcSend | QpType::Uc)
}

/// Whether a WQE with `opcode` sends no message.
#[inline]
fn is_local(opcode: CqeOpcode) -> bool {
    matches!(opcode, CqeOpcode::Bind | CqeOpcode::LocalInvalidate)
}
