//! One RDMA stream: its state machine, and the dispatch between MPA and the parts of RDMAP.
//!
//! Every close goes through [`Stream::end`].

mod buffers;
mod faults;
mod state;

use std::mem;
use std::time::Duration;

use rnic_qp::{
    EngineContext, FailedWqe, QpError, QpEvent, QpFailure, QueuePair, RcRetryAttributes,
};
use rnic_queues::{Access, QpSpec, QpType, SrqId};

use crate::close_reason::StreamCloseReason;
use crate::config::StreamConfig;
use crate::error::StreamError;
use crate::ib_compat::IbCompat;
use crate::mpa::{FpduWriter, Framing, MIN_EMSS, Parsed};
use crate::rdmap::{
    Arbiter, ControlMessage, Opcode, PeerKind, Receiver, Requester, Responder, RnrPolicy,
    RtrExchange, Segment, Signature, Terminate, TransmitError, UntaggedSegment, WindowEdges,
};
use crate::setup::{NegotiatedParams, Role};
use buffers::MessageId;
pub use state::StreamState;

/// How long a close waits for an end that posts no receive WQE. Programs such as qperf stop posting
/// them, and then wait for the close.
pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// The result of [`Stream::receive`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReceiveResult {
    /// The number of bytes consumed. Pass the rest again, with the bytes that follow.
    pub consumed: usize,
    /// The number of contiguous bytes that the next call needs to make progress.
    pub min_read_len: usize,
    /// Whether the next FPDU waits for a receive WQE. If so, pass it again periodically.
    pub is_rnr_waiting: bool,
}

/// A QP that is connected over iWARP.
///
/// After each call, check [`Self::state`], [`Self::wants_to_transmit`] and [`Self::deadline`].
#[derive(Debug)]
pub struct Stream {
    qp: QueuePair,
    config: StreamConfig,
    ib_compat: IbCompat,
    peer_ird: Option<u16>,
    state: StreamState,
    has_started: bool,
    is_fin_received: bool,
    /// The Terminate to send in [`StreamState::Terminating`].
    terminate: Option<Terminate>,
    inbound: Framing,
    outbound: Framing,
    rtr: RtrExchange,
    receiver: Receiver,
    requester: Requester,
    responder: Responder,
    arbiter: Arbiter,
}

/// Creation and attributes.
impl Stream {
    /// Creates a stream whose first byte in each direction follows the MPA startup frame.
    ///
    /// If the local end cannot meet `params`, the stream starts in [`StreamState::Terminating`].
    pub fn new(
        qp: QueuePair,
        params: NegotiatedParams,
        config: StreamConfig,
        now: Duration,
    ) -> Self {
        let NegotiatedParams {
            extensions,
            ord,
            rtr,
            ..
        } = params;
        let (is_initiator, first_msn) = (params.role == Role::Initiator, config.first_msn);
        let ib_compat = IbCompat::new(params.ib_compat, qp.spec().qp_type);
        let peer = match rtr {
            _ if ib_compat.implies_extensions() => PeerKind::Rnic,
            Some(forms) if Signature::is_possible(forms) && !qp.spec().strict => PeerKind::Unknown,
            _ => PeerKind::Standard,
        };
        let mut stream = Self {
            config,
            ib_compat,
            peer_ird: params.peer_ird,
            state: StreamState::Open,
            has_started: is_initiator || rtr.is_none(),
            is_fin_received: false,
            terminate: None,
            inbound: Framing::new(params.crc, params.receive_markers),
            outbound: Framing::new(params.crc, params.send_markers),
            rtr: RtrExchange::new(
                qp.spec(),
                is_initiator,
                rtr,
                peer,
                extensions.has_infinite_rnr_retry,
                &config,
                now,
            ),
            receiver: Receiver::new(&qp, first_msn, ib_compat.implies_extensions()),
            requester: Requester::new(
                &qp,
                peer,
                extensions.requests_acks,
                ord,
                first_msn,
                is_initiator,
                now,
            ),
            responder: Responder::new(params.ird, first_msn),
            arbiter: Arbiter::default(),
            qp,
        };
        if let Err(error) = params.validate() {
            stream.state = StreamState::Terminating(StreamCloseReason::Error(error));
            stream.terminate = Some(Terminate::new(error.terminate_code(), &[]));
            stream.has_started = false;
            stream.rtr.cancel();
        }
        stream
    }

    /// The attributes and rings of its QP.
    #[inline]
    pub fn spec(&self) -> &QpSpec {
        self.qp.spec()
    }

    /// Its QP.
    #[inline]
    pub fn queue_pair(&self) -> &QueuePair {
        &self.qp
    }

    /// Returns its QP. End the stream first, so that its assigned receive WQEs are flushed.
    pub fn into_queue_pair(mut self) -> QueuePair {
        self.qp.deselect_srq();
        self.qp
    }

    /// Whether it is in IB compatibility mode.
    pub fn is_ib_compat(&self) -> bool {
        self.ib_compat.is_enabled()
    }

    /// Whether the peer is known to be rnic.
    #[inline]
    pub fn is_peer_rnic(&self) -> bool {
        self.requester.peer() == PeerKind::Rnic
    }

    /// Changes the attributes that are `Some`. The ORD is limited to the peer's IRD.
    pub fn modify(
        &mut self,
        access: Option<Access>,
        ord: Option<u16>,
        retry_attributes: Option<RcRetryAttributes>,
    ) {
        if let Some(access) = access {
            self.qp.set_access(access);
        }
        if let Some(ord) = ord {
            self.requester
                .set_ord(ord.min(self.peer_ird.unwrap_or(ord)));
        }
        if let Some(attributes) = retry_attributes {
            self.ib_compat.set_retry_attributes(attributes);
        }
    }

    /// Stops using the XRC SRQ `srq`, which is being destroyed. A Send into it ends the stream.
    pub fn deselect_srq(&mut self, context: &mut EngineContext, srq: SrqId) {
        if self.spec().shared.is_some_and(|shared| shared.srq == srq) {
            if self.receiver.last_send_progress().is_some() && !self.state.has_ended() {
                self.fail(context, QpError::XrcSrqDestroyed.into(), &[]);
            }
            self.qp.deselect_srq();
        }
    }
}

/// The receive path.
impl Stream {
    /// Consumes the complete FPDUs at the start of `bytes`. A stream that has ended discards all bytes.
    pub fn receive(&mut self, context: &mut EngineContext, bytes: &[u8]) -> ReceiveResult {
        let mut result = ReceiveResult::default();
        if self.receiver.is_rnr_waiting() && !self.spec().receive.has_at_least(1) {
            result.is_rnr_waiting = true;
            return result;
        }
        let mut scratch = mem::take(&mut context.scratch.0);
        while !self.state.has_ended() {
            match self.inbound.parse(&bytes[result.consumed..], &mut scratch) {
                Ok(Parsed::Fpdu { ulpdu, wire_len }) => match self.handle_ulpdu(context, ulpdu) {
                    Ok(()) => {
                        self.inbound.advance(wire_len);
                        result.consumed += wire_len;
                        context.counters.received.fpdus += 1;
                    }
                    Err(error) if self.try_drop_message(context, &error) => {}
                    Err(error) => {
                        result.is_rnr_waiting = self.handle_receive_error(context, error, ulpdu);
                        break;
                    }
                },
                Ok(Parsed::Incomplete(min_len)) => {
                    result.min_read_len = min_len;
                    break;
                }
                Err(error) => _ = self.handle_receive_error(context, error, &[]),
            }
        }
        context.scratch.0 = scratch;
        self.try_finish_close(context);
        if self.state.has_ended() {
            result = ReceiveResult {
                consumed: bytes.len(),
                ..ReceiveResult::default()
            };
        }
        result
    }

    /// Whether [`Self::place_out_of_order`] is enabled.
    #[inline]
    pub fn can_place_out_of_order(&self) -> bool {
        let can_find_fpdus = self.inbound.markers && self.inbound.crc;
        self.config.early_placement && can_find_fpdus && !self.receiver.sends_acks()
    }

    /// Places the Writes in a TCP segment that lies beyond a gap, `offset` bytes after the peer's
    /// startup frame. The same bytes must still be passed to [`Self::receive`] in order.
    pub fn place_out_of_order(&mut self, context: &mut EngineContext, offset: u64, bytes: &[u8]) {
        if self.can_place_out_of_order() && !self.state.has_ended() && offset > self.inbound.offset
        {
            let framing = Framing {
                offset,
                ..self.inbound
            };
            self.receiver
                .place_out_of_order(context, &self.qp, framing, bytes);
        }
    }

    #[inline]
    fn handle_ulpdu(
        &mut self,
        context: &mut EngineContext,
        ulpdu: &[u8],
    ) -> Result<(), StreamError> {
        let segment = Segment::parse(ulpdu, self.is_peer_rnic())?;
        if self.rtr.awaits_first_fpdu() && self.handle_first_segment(&segment) {
            return Ok(());
        }
        if context.memory.buffers().has_unflushed_qps()
            && !self.flush_buffers_before(context, MessageId::from_segment(&segment))
        {
            return Ok(());
        }
        match segment {
            Segment::Tagged(segment) if segment.opcode == Opcode::Write => {
                if self.receiver.is_dropping()
                    && (self.receiver).try_drop_segment(Opcode::Write, segment.header.is_last)
                {
                    return Ok(());
                }
                self.receiver.handle_write(context, &self.qp, &segment)
            }
            // The Read WQE has been flushed.
            Segment::Tagged(_) if self.is_receive_only() => Ok(()),
            Segment::Tagged(segment) => {
                self.requester
                    .handle_read_response(context, &mut self.qp, &segment)
            }
            Segment::Untagged(segment) => self.handle_untagged(context, &segment),
        }
    }

    /// Returns true if `segment` needs no further processing.
    #[cold]
    fn handle_first_segment(&mut self, segment: &Segment) -> bool {
        if matches!(segment, Segment::Untagged(segment) if segment.opcode == Opcode::Terminate) {
            return false;
        }
        self.has_started |= !self.rtr.is_initiator();
        self.rtr.handle_first_segment(
            segment,
            self.config.first_msn,
            self.qp.spec(),
            &mut self.requester,
            &mut self.receiver,
            &mut self.responder,
        )
    }

    #[inline(never)]
    fn handle_untagged(
        &mut self,
        context: &mut EngineContext,
        segment: &UntaggedSegment,
    ) -> Result<(), StreamError> {
        match segment.opcode {
            Opcode::Terminate => {
                let (code, echo) = Terminate::parse(segment.payload);
                let failed_wqe = self.requester.find_terminated_wqe(&self.qp, code, echo);
                self.end(
                    context,
                    StreamCloseReason::Terminated(code),
                    None,
                    failed_wqe,
                );
                Ok(())
            }
            Opcode::ControlMessage => {
                self.handle_control_message(context, ControlMessage::parse(segment.payload)?)
            }
            Opcode::AtomicResponse if self.is_receive_only() => Ok(()),
            Opcode::AtomicResponse => {
                self.requester
                    .handle_atomic_response(context, &mut self.qp, segment)
            }
            _ if self.receiver.is_dropping()
                && (self.receiver).try_drop_segment(segment.opcode, segment.header.is_last) =>
            {
                Ok(())
            }
            Opcode::ReadRequest | Opcode::AtomicRequest => {
                self.responder
                    .handle_request(context, &self.qp, &self.receiver, segment)
            }
            _ => {
                self.receiver.handle_send(context, &self.qp, segment)?;
                if self.receiver.is_rnr_waiting() {
                    self.receiver.end_rnr_wait();
                    self.requester.record_progress(context.now);
                }
                Ok(())
            }
        }
    }

    fn handle_control_message(
        &mut self,
        context: &mut EngineContext,
        message: ControlMessage,
    ) -> Result<(), StreamError> {
        match message {
            // The acknowledged WQEs have been flushed.
            ControlMessage::Ack(_) | ControlMessage::RnrNak { .. } if self.is_receive_only() => {}
            ControlMessage::Ack(accepted) => {
                self.requester.handle_ack(context, &mut self.qp, accepted)?
            }
            ControlMessage::RnrNak { accepted, msn } => {
                self.requester.handle_ack(context, &mut self.qp, accepted)?;
                let attributes = self.ib_compat.retry_attributes();
                self.requester
                    .handle_rnr_nak(context, &self.qp, msn, attributes)?;
                if let StreamState::Closing(reason) = self.state
                    && let Some(start) = self.requester.first_rnr_retry_time()
                    && context.now >= start + CLOSE_TIMEOUT
                {
                    self.end(context, reason, None, None);
                }
            }
            ControlMessage::Resume => self.receiver.handle_resume(),
            ControlMessage::Immediate(value) => self.receiver.set_next_immediate(value),
            ControlMessage::SelectSrq(_) if self.receiver.is_dropping() => {}
            ControlMessage::SelectSrq(_) if self.receiver.is_mid_message() => {
                return Err(StreamError::ControlMessage);
            }
            ControlMessage::SelectSrq(srq) => self.qp.select_srq(srq)?,
        }
        Ok(())
    }

    /// If a UC QP drops the message that caused `error`, starts that and returns true. Only the first
    /// of consecutive Sends waits for a receive WQE.
    #[cold]
    fn try_drop_message(&mut self, context: &mut EngineContext, error: &StreamError) -> bool {
        let is_dropped = self.ib_compat.is_unreliable()
            && match error {
                StreamError::NoReceive => self.receiver.has_dropped_previous_send(),
                StreamError::Qp(error) => error.is_denied_write(),
                _ => false,
            };
        if is_dropped {
            self.receiver.drop_message(context);
        }
        is_dropped
    }

    /// Terminates the stream, unless the segment in `ulpdu` may wait for a receive WQE. Returns
    /// whether it waits.
    #[cold]
    fn handle_receive_error(
        &mut self,
        context: &mut EngineContext,
        mut error: StreamError,
        ulpdu: &[u8],
    ) -> bool {
        let has_no_srq = self.spec().qp_type == QpType::XrcRecv && self.spec().shared.is_none();
        if has_no_srq
            && matches!(
                error,
                StreamError::NoReceive | StreamError::Qp(QpError::RemoteAccess { .. })
            )
        {
            error = QpError::XrcSrqDestroyed.into();
        }
        if error == StreamError::NoReceive {
            let policy = RnrPolicy {
                fixed_nak_delay: self.ib_compat.get_rnr_nak_delay(),
                configured_timeout: self.config.receive_wait,
                is_strict: self.spec().strict,
                is_peer_rnic: self.is_peer_rnic(),
                is_peer_disconnected: self.is_receive_only(),
                has_infinite_rnr_retry: self.rtr.has_infinite_rnr_retry(),
            };
            if self.config.waits_for_stopped_peer {
                self.receiver.exclude_stop_from_rnr_wait(context.now);
            }
            match self.receiver.start_rnr_wait(context, &policy, ulpdu) {
                Ok(()) => return true,
                Err(rnr_error) => error = rnr_error,
            }
        }
        // A peer that has sent an FPDU, even an invalid one, can receive a Terminate.
        self.requester.allow_transmit();
        self.fail(context, error, ulpdu);
        false
    }
}

/// The transmit path.
impl Stream {
    /// Whether [`Self::transmit`] has work to do.
    #[inline(always)]
    pub fn wants_to_transmit(&self) -> bool {
        match self.state {
            StreamState::Open | StreamState::Closing(_) => {
                self.has_started && self.requester.is_ready(&self.qp)
                    || self.responder.is_ready(self.receiver.delivered_counts())
                    || self.rtr.wants_to_transmit()
                    || self.receiver.is_nak_pending()
            }
            StreamState::Terminating(_) => true,
            StreamState::ReceiveOnly | StreamState::Closed(_) => false,
        }
    }

    /// Whether an ACK is pending, which could share a TCP segment with the application's reply.
    ///
    /// The peer's CQEs wait for it, so call [`Self::transmit`] soon even if no reply is posted.
    #[inline]
    pub fn is_ack_pending(&self) -> bool {
        self.receiver.is_ack_pending() && !self.state.has_ended()
    }

    /// Reports that messages may complete up to `credit` bytes after the last transmitted byte, and
    /// signaled Writes up to `write_credit`, which is no greater. Either can be negative. If it
    /// returns true, call [`Self::complete_deferred`].
    #[inline]
    pub fn set_window_credit(&mut self, credit: i64, write_credit: i64) -> bool {
        let offset = self.outbound.offset;
        self.requester.set_window_edges(WindowEdges {
            any: offset.saturating_add_signed(credit),
            signaled_writes: offset.saturating_add_signed(write_credit),
        })
    }

    /// Whether a WQE waits for [`Self::set_window_credit`].
    #[inline]
    pub fn has_deferred_wqes(&self) -> bool {
        self.requester.has_deferred_wqes()
    }

    /// The message count that an ACK would report now.
    #[inline]
    pub fn accepted_count(&self) -> u32 {
        self.receiver.accepted_count()
    }

    /// Completes the WQEs of the first `accepted_count` messages, for a peer that died before it
    /// sent their ACK. An invalid count is ignored.
    #[cold]
    pub fn handle_final_ack(&mut self, context: &mut EngineContext, accepted_count: u32) {
        if !self.state.has_ended() {
            let _ = (self.requester).handle_ack(context, &mut self.qp, accepted_count);
        }
    }

    /// Completes the Sends and Writes that have entered the peer's receive window.
    #[inline(never)]
    pub fn complete_deferred(&mut self, context: &mut EngineContext) {
        if self.state.has_ended() {
            return;
        }
        self.requester.record_progress(context.now);
        match self.requester.complete_wqes(context, &mut self.qp) {
            Ok(()) => self.try_finish_close(context),
            Err(error) => self.fail(context, error, &[]),
        }
    }

    /// Fills `output` with complete FPDUs and returns their length. An FPDU starts at every multiple of
    /// `emss`. WQEs complete in this call, so the LLP must accept all the bytes.
    ///
    /// Nothing is written if `output` is shorter than [`MIN_EMSS`].
    pub fn transmit(
        &mut self,
        context: &mut EngineContext,
        output: &mut [u8],
        emss: usize,
    ) -> usize {
        if output.len() < MIN_EMSS {
            return 0;
        }
        let mut writer = FpduWriter::new(self.outbound, output, emss);
        if !self.state.has_ended() && self.has_started {
            if self.write_priority_messages(context, &mut writer) {
                let parts = (&mut self.requester, &mut self.responder);
                let delivered = self.receiver.delivered_counts();
                let is_closing = !matches!(self.state, StreamState::Open);
                if let Err(error) = (self.arbiter).transmit(
                    context,
                    &mut self.qp,
                    &mut writer,
                    parts,
                    delivered,
                    is_closing,
                ) {
                    self.handle_transmit_error(context, error);
                }
            }
            self.try_finish_close(context);
        }
        if let StreamState::Terminating(reason) = self.state
            && self.write_final_fpdus(context, &mut writer)
        {
            self.state = StreamState::Closed(reason);
        }
        let (len, fpdu_count) = writer.finish();
        context.counters.sent.fpdus += fpdu_count;
        self.outbound.advance(len);
        len
    }

    /// Writes any RTR message and ACK, which precede all other messages. Returns false if they do not fit.
    #[inline]
    fn write_priority_messages(
        &mut self,
        context: &EngineContext,
        writer: &mut FpduWriter,
    ) -> bool {
        if self.rtr.wants_to_transmit() {
            self.rtr.transmit(writer, &mut self.requester, context.now);
        }
        self.receiver.transmit_ack(writer)
    }

    #[cold]
    fn handle_transmit_error(&mut self, context: &mut EngineContext, error: TransmitError) {
        match error {
            TransmitError::Requester(error) => self.fail(context, error, &[]),
            TransmitError::Responder(error) => {
                let error = self.ib_compat.translate_error(error.into());
                let terminate = self.responder.create_terminate(&error);
                self.responder.discard_responses();
                self.fail_with_terminate(context, error, terminate);
            }
        }
    }

    /// Writes the pending ACK, the responses and the Terminate. Returns whether all are written.
    #[cold]
    fn write_final_fpdus(&mut self, context: &mut EngineContext, writer: &mut FpduWriter) -> bool {
        if !self.write_priority_messages(context, writer) {
            return false;
        }
        while self.responder.is_ready(self.receiver.delivered_counts()) {
            match self.responder.transmit(context, &self.qp, writer) {
                Ok(true) => self.requester.record_progress(context.now),
                Ok(false) => return false,
                Err(_) => self.responder.discard_responses(),
            }
        }
        self.terminate
            .is_none_or(|terminate| terminate.try_write(writer))
    }
}

/// The state machine and its timers.
impl Stream {
    /// Its current state.
    #[inline]
    pub fn state(&self) -> StreamState {
        self.state
    }

    /// Whether the connection has been established. In peer-to-peer mode, the responder's is once the
    /// RTR message arrives. A stream that ends before that leaves its QP unchanged.
    #[inline]
    pub fn has_started(&self) -> bool {
        self.has_started
    }

    /// Whether a local graceful close is in progress.
    #[inline]
    pub fn is_closing(&self) -> bool {
        matches!(self.state, StreamState::Closing(StreamCloseReason::Closed))
    }

    /// Whether it is in [`StreamState::ReceiveOnly`].
    #[inline]
    pub fn is_receive_only(&self) -> bool {
        matches!(self.state, StreamState::ReceiveOnly)
    }

    /// Why it ended, once its QP has been flushed.
    #[inline]
    pub fn close_reason(&self) -> Option<StreamCloseReason> {
        self.state.close_reason()
    }

    /// Whether a Send that waits for a receive WQE is kept after the peer disconnects. It is, unless
    /// the peer's CQE depends on an ACK or the local application has closed the stream.
    #[inline]
    pub fn retains_waiting_send(&self) -> bool {
        matches!(self.state, StreamState::Open | StreamState::ReceiveOnly)
            && !self.receiver.sends_acks()
    }

    /// Enters [`StreamState::ReceiveOnly`], if [`Self::retains_waiting_send`]. Call it again to flush
    /// send WQEs that are posted later.
    pub fn close_send_side(&mut self, context: &mut EngineContext) {
        if self.retains_waiting_send() {
            self.state = StreamState::ReceiveOnly;
            self.receiver.clear_rnr_deadline();
            self.requester.flush(context, &mut self.qp);
        }
    }

    /// Starts a graceful close: the posted WQEs are executed, and later ones are flushed.
    pub fn close(&mut self, context: &mut EngineContext) {
        self.start_close(context, StreamCloseReason::Closed);
    }

    /// Handles the peer's FIN, after every complete FPDU before it has been consumed.
    pub fn handle_peer_close(&mut self, context: &mut EngineContext, is_mid_fpdu: bool) {
        if self.state.has_ended() {
            return;
        }
        if self.ib_compat.closes_on_fin() || !self.has_started {
            self.end(context, StreamCloseReason::PeerClosed, None, None);
        } else if is_mid_fpdu || self.receiver.is_mid_message() {
            self.end(
                context,
                StreamCloseReason::Error(StreamError::ClosedEarly),
                None,
                None,
            );
        } else if self.requester.expects_acks() {
            // No ACK can follow the FIN.
            self.end(context, StreamCloseReason::PeerClosed, None, None);
        } else {
            self.is_fin_received = true;
            self.start_close(context, StreamCloseReason::PeerClosed);
        }
    }

    fn start_close(&mut self, context: &mut EngineContext, reason: StreamCloseReason) {
        if self.is_receive_only() {
            return self.end(context, reason, None, None);
        }
        if let StreamState::Open = self.state {
            self.state = StreamState::Closing(reason);
            self.requester.start_draining(&self.qp);
            self.requester.record_progress(context.now);
        }
        self.try_finish_close(context);
    }

    /// Ends a graceful close if nothing more can complete.
    #[inline]
    fn try_finish_close(&mut self, context: &mut EngineContext) {
        let StreamState::Closing(reason) = self.state else {
            return;
        };
        // Such a peer has stopped reading by the time that its close is seen.
        let has_lost_writes =
            || self.config.waits_for_stopped_peer && self.requester.has_deferred_wqes();
        if self.is_fin_received && (self.requester.awaits_response() || has_lost_writes()) {
            self.end(
                context,
                StreamCloseReason::Error(StreamError::ClosedEarly),
                None,
                None,
            );
        } else if !self.requester.may_transmit()
            || self.requester.is_drained(&self.qp) && self.responder.is_idle()
        {
            self.end(context, reason, None, None);
        }
    }

    /// Ends it immediately, for a `reason` whose [`is_abort`](StreamCloseReason::is_abort) is true.
    /// Unless the LLP has failed, an ACK may remain to be sent.
    pub fn abort(&mut self, context: &mut EngineContext, reason: StreamCloseReason) {
        if reason == StreamCloseReason::QpReleased {
            if self.spec().shared.is_some() {
                // The assigned WQEs belong to the SRQ, which outlives the QP.
                self.receiver.flush(context, &self.qp);
            }
            self.qp.release_rings();
        }
        if !self.state.has_ended() {
            self.end(context, reason, None, None);
        }
        match (reason, self.close_reason()) {
            (StreamCloseReason::LlpReset | StreamCloseReason::LlpTimeout, Some(first_reason)) => {
                self.state = StreamState::Closed(first_reason);
            }
            _ if self.has_started => self.qp.set_error_state(context),
            _ => {}
        }
    }

    /// Completes in error the WQEs that have been posted since it ended.
    pub fn flush(&mut self, context: &mut EngineContext) {
        self.qp.flush(context);
    }

    /// When [`Self::handle_timeout`] must next be called.
    #[inline(always)]
    pub fn deadline(&self) -> Option<Duration> {
        // This takes fewer instructions than an iterator if all are `None`, as they usually are.
        let get_earlier = |first: Option<Duration>, second: Option<Duration>| match first {
            None => second,
            Some(first) => Some(second.map_or(first, |second| second.min(first))),
        };
        let deadline = get_earlier(self.receiver.rnr_deadline(), self.rtr.deadline());
        let deadline = get_earlier(deadline, self.message_deadline());
        get_earlier(deadline, self.progress_deadline())
    }

    /// Only a message in an SRQ's WQE has a timeout. One in the QP's own affects no other stream.
    #[inline]
    fn message_deadline(&self) -> Option<Duration> {
        let last_progress = self.spec().shared.and(self.receiver.last_send_progress())?;
        (!self.config.waits_for_stopped_peer).then(|| last_progress + self.config.message_timeout)
    }

    /// The deadline of the next ACK, or of the next progress of a close.
    #[inline]
    fn progress_deadline(&self) -> Option<Duration> {
        let timeout = match self.state {
            StreamState::Open if self.config.waits_for_stopped_peer => return None,
            // The peer's ACKs are queued behind the waiting Send.
            StreamState::Open if self.receiver.is_rnr_waiting() => return None,
            StreamState::Open
                if self.requester.expects_acks() && self.requester.has_wqes_in_flight(&self.qp) =>
            {
                self.ib_compat.retry_attributes().ack_timeout()?
            }
            StreamState::Closing(_) | StreamState::Terminating(_) => self.config.message_timeout,
            StreamState::Open | StreamState::ReceiveOnly | StreamState::Closed(_) => return None,
        };
        Some(self.requester.last_progress() + timeout)
    }

    /// Handles the expired timers, if any. Afterwards, pass a waiting Send to [`Self::receive`] again.
    pub fn handle_timeout(&mut self, context: &mut EngineContext) {
        let now = context.now;
        let may_be_siw = self.inbound.offset == 0
            && !self.is_peer_rnic()
            && matches!(self.state, StreamState::Open);
        self.rtr
            .handle_timeout(self.qp.spec(), now, may_be_siw, &mut self.requester);
        if self.config.waits_for_stopped_peer {
            self.receiver.exclude_stop_from_rnr_wait(now);
        }
        let is_expired = |deadline: Duration| deadline <= now;
        if self.message_deadline().is_some_and(is_expired) {
            self.fail(context, StreamError::MessageStalled, &[]);
        } else if let Some(deadline) = self.progress_deadline().filter(|&at| is_expired(at)) {
            match self.state {
                StreamState::Open | StreamState::ReceiveOnly => {
                    if self.requester.confirm_ack_timeout(deadline) {
                        self.fail(context, StreamError::AckTimeout, &[]);
                    }
                }
                StreamState::Closing(_) => self.fail(context, StreamError::DrainStalled, &[]),
                StreamState::Terminating(reason) | StreamState::Closed(reason) => {
                    self.state = StreamState::Closed(reason)
                }
            }
        } else if self.receiver.rnr_deadline().is_some_and(is_expired) {
            self.requester.record_progress(now);
            if let Some(terminate) = self.receiver.handle_rnr_timeout(context, &self.qp) {
                self.fail_with_terminate(context, StreamError::NoReceive, terminate);
            }
        }
    }

    /// Terminates it. `ulpdu` is the segment that caused `error`, or is empty if none did.
    #[cold]
    fn fail(&mut self, context: &mut EngineContext, error: StreamError, ulpdu: &[u8]) {
        let error = self.ib_compat.translate_error(error);
        self.fail_with_terminate(
            context,
            error,
            Terminate::new(error.terminate_code(), ulpdu),
        );
    }

    #[cold]
    fn fail_with_terminate(
        &mut self,
        context: &mut EngineContext,
        error: StreamError,
        terminate: Terminate,
    ) {
        let failed_wqe = self.requester.find_failed_wqe(&self.qp, &error);
        let terminate = self.requester.may_transmit().then_some(terminate);
        self.end(
            context,
            StreamCloseReason::Error(error),
            terminate,
            failed_wqe,
        );
    }

    /// Enters [`StreamState::Terminating`] or [`StreamState::Closed`], and flushes the QP.
    #[cold]
    fn end(
        &mut self,
        context: &mut EngineContext,
        reason: StreamCloseReason,
        terminate: Option<Terminate>,
        failed_wqe: Option<FailedWqe>,
    ) {
        // With ACKs, earlier requests still get their responses, so that the peer fails the right WQE.
        if !(self.receiver.sends_acks() && terminate.is_some()) {
            self.responder.discard_responses();
        }
        self.receiver.end_rnr_wait();
        self.requester.record_progress(context.now);
        self.terminate = terminate;
        self.state = match reason {
            StreamCloseReason::Terminated(_) => StreamState::Closed(reason),
            _ if terminate.is_some() || self.receiver.is_ack_pending() => {
                StreamState::Terminating(reason)
            }
            _ => StreamState::Closed(reason),
        };
        if !self.has_started {
            return;
        }
        self.receiver.flush(context, &self.qp);
        if self.ib_compat.defers_error_state(reason) {
            return self.qp.mark_peer_lost(context);
        }
        if let Some(failure) = reason.failure() {
            let failure = failed_wqe.map_or(failure, |_| QpFailure::Reported);
            self.qp.raise_event(context, QpEvent::Failed(failure));
        }
        self.qp.fail_and_flush(context, failed_wqe);
    }
}
