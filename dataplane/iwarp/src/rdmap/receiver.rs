//! The data sink: the peer's Writes, Sends and Immediate Data, their delivery order (RFC 5040 §5.5),
//! and their acknowledgement.

use std::time::Duration;

use rnic_qp::{EngineContext, QpMemory, QueuePair};
use rnic_queues::{Completion, Extra, Opcode as CqeOpcode, QpType, Status};

use super::acknowledger::Acknowledger;
use super::opcode::Opcode;
use super::rnr::{RnrPolicy, RnrWait};
use super::segment::{TaggedSegment, UntaggedSegment};
use super::terminate::Terminate;
use super::writes::InboundWrites;
use crate::ddp::{Msn, UntaggedQueue};
use crate::error::StreamError;
use crate::mpa::{FpduWriter, Framing};

/// Counts of a stream's inbound messages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MessageCounts {
    pub writes: u64,
    /// Sends and Immediate Data.
    pub sends: u64,
}

/// What a UC stream is dropping. It acknowledges a dropped message like any other.
#[derive(Clone, Copy, Debug)]
enum DropScope {
    /// The rest of the current message.
    Message,
    /// The next message, if it is the Immediate Data of the Write that has just been dropped.
    ImmediateData,
}

#[derive(Debug)]
pub(crate) struct Receiver {
    writes: InboundWrites,
    sends: UntaggedQueue,
    /// The immediate value of the next Send, from a control message.
    next_immediate: Option<u64>,
    rnr_wait: Option<RnrWait>,
    /// The time of the last [`Self::exclude_stop_from_rnr_wait`].
    last_rnr_check: Duration,
    /// Present if the peer's Sends and Writes complete only on an ACK.
    acknowledger: Option<Acknowledger>,
    drop_scope: Option<DropScope>,
    /// The MSN after the last Send that has been dropped.
    msn_after_drop: Option<Msn>,
}

impl Receiver {
    pub fn new(qp: &QueuePair, first_msn: Msn, sends_acks: bool) -> Self {
        Self {
            writes: InboundWrites::default(),
            sends: UntaggedQueue::new(qp, first_msn),
            next_immediate: None,
            rnr_wait: None,
            last_rnr_check: Duration::ZERO,
            acknowledger: sends_acks.then(Acknowledger::default),
            drop_scope: None,
            msn_after_drop: None,
        }
    }

    #[inline]
    pub fn started_counts(&self) -> MessageCounts {
        MessageCounts {
            writes: self.writes.started_count(),
            sends: self.sends.started_count(),
        }
    }

    #[inline]
    pub fn delivered_counts(&self) -> MessageCounts {
        MessageCounts {
            writes: self.writes.delivered_count(),
            sends: self.sends.delivered_count(),
        }
    }

    pub fn is_mid_message(&self) -> bool {
        self.writes.is_mid_message() || self.last_send_progress().is_some()
    }

    /// The time of the last progress, if a Send is partly received.
    #[inline]
    pub fn last_send_progress(&self) -> Option<Duration> {
        self.sends.last_progress()
    }

    /// Consumes the MSN of a zero-length Send that is the RTR message.
    pub fn skip_send(&mut self) {
        self.sends.skip_message();
    }

    #[inline(always)]
    pub fn handle_write(
        &mut self,
        context: &mut EngineContext,
        qp: &QueuePair,
        segment: &TaggedSegment,
    ) -> Result<(), StreamError> {
        self.writes.handle_segment(context, qp, segment)?;
        self.deliver_sends(context, qp)
    }

    /// Stores the buffered segments of the current Write.
    pub fn flush_write_buffer(&mut self, memory: QpMemory) -> Result<(), StreamError> {
        Ok(self.writes.flush_buffer(memory)?)
    }

    /// Stores the buffered segments of every Send except the one with `excluded_msn`.
    pub fn flush_send_buffers(
        &mut self,
        memory: QpMemory,
        excluded_msn: Option<Msn>,
    ) -> Result<(), StreamError> {
        self.sends.flush_buffers(memory, excluded_msn)
    }

    pub fn place_out_of_order(
        &mut self,
        context: &mut EngineContext,
        qp: &QueuePair,
        framing: Framing,
        bytes: &[u8],
    ) {
        let mut scratch = std::mem::take(&mut context.scratch.0);
        self.writes
            .place_out_of_order(context, &mut scratch, qp, framing, bytes);
        context.scratch.0 = scratch;
    }

    /// Handles a segment of a Send or of Immediate Data. After [`StreamError::NoReceive`], the same
    /// segment can be passed again.
    #[inline(always)]
    pub fn handle_send(
        &mut self,
        context: &mut EngineContext,
        qp: &QueuePair,
        segment: &UntaggedSegment,
    ) -> Result<(), StreamError> {
        let UntaggedSegment {
            opcode,
            header,
            payload,
        } = segment;
        let index = self.sends.check_msn(qp.spec(), header.msn)?;
        let mut extra = parse_cqe_extra(qp.memory(context), segment)?;
        self.sends
            .assign_receive_wqe(context, qp, index, self.writes.started_count())?;
        let (message, cqe_opcode, len) = if opcode.is_immediate() {
            let message = self.sends.get_message(index)?;
            if message.has_placed_bytes() {
                return Err(StreamError::Opcode(*opcode as u8));
            }
            context.counters.received.immediates += 1;
            (
                message,
                CqeOpcode::ReceiveImmediate,
                self.writes.take_latest_len(),
            )
        } else {
            let message = self
                .sends
                .place_segment(context, qp, index, header, payload)?;
            context.counters.received.payload_bytes += payload.len() as u64;
            if !header.is_last {
                return Ok(());
            }
            context.counters.received.sends += 1;
            extra = self.next_immediate.take().map_or(extra, Extra::Immediate);
            self.writes.take_latest_len();
            (
                message,
                CqeOpcode::Receive,
                header.offset + payload.len() as u32,
            )
        };
        message.set_cqe(Completion {
            solicited: opcode.is_solicited(),
            extra,
            ..Completion::new(
                message.wr_id(),
                qp.receive_cqe_qp(),
                cqe_opcode,
                Status::Success,
                len,
            )
        });
        self.deliver_sends(context, qp)
    }

    /// Reports the CQEs of the complete messages that no undelivered message precedes.
    #[inline(always)]
    fn deliver_sends(
        &mut self,
        context: &mut EngineContext,
        qp: &QueuePair,
    ) -> Result<(), StreamError> {
        while let Some(cqe) = self.sends.peek_deliverable(self.writes.delivered_count()) {
            if let Extra::Invalidated(rkey) = cqe.extra {
                qp.memory(context).invalidate_remote(rkey)?;
            }
            qp.complete_receive(context, cqe)?;
            self.sends.pop_delivered(context.now);
        }
        Ok(())
    }

    /// Completes in error the receive WQEs of partly received messages.
    pub fn flush(&mut self, context: &mut EngineContext, qp: &QueuePair) {
        self.sends.flush(context, qp);
    }

    pub fn set_next_immediate(&mut self, value: u64) {
        if !self.is_dropping() || self.drop_scope.is_some() {
            self.next_immediate = Some(value);
        }
    }

    /// Enables acknowledgements, and stops dropping requests.
    pub fn handle_resume(&mut self) {
        self.acknowledger
            .get_or_insert_default()
            .set_dropping(false);
    }

    #[inline]
    pub fn sends_acks(&self) -> bool {
        self.acknowledger.is_some()
    }

    /// Whether the peer's requests must be dropped, because it retransmits them after an RNR NAK, or
    /// because of [`Self::drop_message`]. If so, pass each to [`Self::try_drop_segment`].
    #[inline]
    pub fn is_dropping(&self) -> bool {
        self.acknowledger
            .as_ref()
            .is_some_and(Acknowledger::is_dropping)
    }

    /// Drops the message of the current segment, which must then be passed again.
    pub fn drop_message(&mut self, context: &mut EngineContext) {
        context.counters.uc_drops += 1;
        self.writes.discard_buffer();
        self.set_drop_scope(Some(DropScope::Message));
    }

    fn set_drop_scope(&mut self, scope: Option<DropScope>) {
        self.drop_scope = scope;
        (self.acknowledger.get_or_insert_default()).set_dropping(scope.is_some());
    }

    /// Returns false if the request segment with `opcode` must be processed after all.
    #[cold]
    pub fn try_drop_segment(&mut self, opcode: Opcode, is_last: bool) -> bool {
        match self.drop_scope {
            Some(DropScope::ImmediateData) if !opcode.is_immediate() => {
                self.set_drop_scope(None);
                return false;
            }
            Some(_) if is_last && opcode == Opcode::Write => {
                self.writes.drop_message();
                self.set_drop_scope(Some(DropScope::ImmediateData));
            }
            Some(_) if is_last => {
                self.sends.drop_message();
                self.writes.take_latest_len();
                (self.next_immediate, self.msn_after_drop) = (None, Some(self.sends.next_msn()));
                self.set_drop_scope(None);
            }
            Some(_) | None => {}
        }
        true
    }

    /// Whether the Send before the next one has been dropped.
    pub fn has_dropped_previous_send(&self) -> bool {
        self.msn_after_drop == Some(self.sends.next_msn())
    }

    #[inline]
    pub fn is_nak_pending(&self) -> bool {
        self.acknowledger
            .as_ref()
            .is_some_and(Acknowledger::is_nak_pending)
    }

    /// Whether an ACK or an RNR NAK has yet to be sent.
    #[inline]
    pub fn is_ack_pending(&self) -> bool {
        (self.acknowledger.as_ref()).is_some_and(|acks| acks.is_ack_pending(self.accepted_count()))
    }

    /// Writes any pending ACK or RNR NAK. Returns false if it does not fit.
    #[inline]
    pub fn transmit_ack(&mut self, writer: &mut FpduWriter) -> bool {
        let accepted = self.accepted_count();
        match &mut self.acknowledger {
            Some(acks) if acks.is_ack_pending(accepted) => acks.transmit(writer, accepted),
            _ => true,
        }
    }

    /// The message count that an ACK would report.
    #[inline]
    pub fn accepted_count(&self) -> u32 {
        (self.writes.delivered_count() + self.sends.delivered_count()) as u32
    }

    #[inline]
    pub fn is_rnr_waiting(&self) -> bool {
        self.rnr_wait.is_some()
    }

    #[inline]
    pub fn rnr_deadline(&self) -> Option<Duration> {
        self.rnr_wait.as_ref()?.deadline
    }

    /// Postpones the RNR timeout by the time since the last call, if a process was stopped for it.
    pub fn exclude_stop_from_rnr_wait(&mut self, now: Duration) {
        let interval = now.saturating_sub(std::mem::replace(&mut self.last_rnr_check, now));
        if interval >= super::rnr::MIN_STOP_DURATION {
            if let Some(wait) = &mut self.rnr_wait {
                wait.deadline = wait.deadline.map(|deadline| deadline + interval);
            }
            if let Some(acknowledger) = &mut self.acknowledger {
                acknowledger.postpone_rnr_wait(interval);
            }
        }
    }

    /// Starts or continues the wait of the Send in `ulpdu`, or returns why it must not wait.
    pub fn start_rnr_wait(
        &mut self,
        context: &mut EngineContext,
        policy: &RnrPolicy,
        ulpdu: &[u8],
    ) -> Result<(), StreamError> {
        if self.rnr_wait.is_none() {
            let (acknowledger, msn) = (self.acknowledger.as_mut(), self.sends.next_msn());
            self.rnr_wait = Some(policy.create_wait(acknowledger, msn, ulpdu, context.now)?);
            context.counters.receive_waits += 1;
        }
        Ok(())
    }

    #[inline]
    pub fn end_rnr_wait(&mut self) {
        self.rnr_wait = None;
    }

    pub fn clear_rnr_deadline(&mut self) {
        if let Some(wait) = &mut self.rnr_wait {
            wait.deadline = None;
        }
    }

    /// Ends an expired wait. If there is still no receive WQE, it queues an RNR NAK, drops the Send
    /// of a UC QP, or returns the Terminate that the stream must send.
    pub fn handle_rnr_timeout(
        &mut self,
        context: &mut EngineContext,
        qp: &QueuePair,
    ) -> Option<Terminate> {
        let wait = self.rnr_wait.take()?;
        if qp.spec().receive.has_at_least(1) {
            return None;
        }
        if qp.spec().qp_type == QpType::Uc {
            self.drop_message(context);
        } else if let (None, Some(acknowledger)) = (wait.terminate, &mut self.acknowledger) {
            acknowledger.queue_rnr_nak(self.sends.next_msn());
            self.next_immediate = None;
        }
        wait.terminate
    }
}

/// Returns the immediate value or the invalidated rkey of the CQE, and makes the checks that need no
/// receive WQE.
#[inline]
fn parse_cqe_extra(memory: QpMemory, segment: &UntaggedSegment) -> Result<Extra, StreamError> {
    if segment.opcode.is_immediate() {
        let value = segment
            .opcode
            .check_payload_len(segment.get_whole_payload()?)?;
        Ok(Extra::Immediate(u64::from_be_bytes(*value)))
    } else if segment.opcode.invalidates() && segment.header.is_last {
        memory.check_remote_invalidate(segment.invalidate_stag())?;
        Ok(Extra::Invalidated(segment.invalidate_stag()))
    } else {
        Ok(Extra::None)
    }
}
