//! The state of a connection in RDMA mode (RFC 5044 §7.1), in which it carries FPDUs.

use std::ops::RangeInclusive;

use rnic_iwarp::{NegotiatedParams, PeerMpaParams, Stream, StreamCloseReason};
use rnic_qp::QueuePair;
use rnic_queues::QpSpec;

use super::Teardown;
use crate::CloseReason;
use crate::context::ShardContext;
use crate::time::{NEVER, Nanos, to_nanos};

/// The bounds of the interval at which an RNR wait polls the receive queue. Within them, the
/// interval is one eighth of the time waited so far.
const RNR_POLL_INTERVAL: RangeInclusive<Nanos> = 500..=10_000_000;

pub(super) struct RdmaModeState {
    stream: Stream,
    /// The parameters for `Event::Established`, until that event is posted.
    unreported_params: Option<Box<(PeerMpaParams, NegotiatedParams)>>,
    /// The time since which the next message has waited for a receive WQE.
    rnr_wait_start: Option<Nanos>,
    /// Whether the stream has been notified of the peer's close.
    is_peer_close_delivered: bool,
    /// The LLP offset of the first FPDU, which is the length of the peer's MPA Request or Reply.
    stream_offset: u16,
    /// Whether a stopped peer can have sent only part of an FPDU, which then has no timeout.
    allows_partial_fpdu: bool,
}

impl RdmaModeState {
    pub fn new(
        cx: &ShardContext,
        qp: QpSpec,
        peer: PeerMpaParams,
        negotiated: NegotiatedParams,
        stream_offset: u16,
        has_socket: bool,
    ) -> Self {
        qp.send.enable_doorbell(cx.shard_index());
        let mut config = cx.params().stream;
        config.waits_for_stopped_peer &= !has_socket;
        Self {
            stream: Stream::new(QueuePair::new(qp), negotiated, config, cx.time()),
            unreported_params: Some(Box::new((peer, negotiated))),
            rnr_wait_start: None,
            is_peer_close_delivered: false,
            stream_offset,
            allows_partial_fpdu: false,
        }
    }

    /// Disables the timeouts that a stopped peer would cause, if it is rnic.
    pub fn wait_for_stopped_rnic_peer(&mut self) {
        if !self.allows_partial_fpdu && self.stream.is_peer_rnic() {
            self.allows_partial_fpdu = true;
            self.stream.wait_for_stopped_peer();
        }
    }

    #[inline]
    pub fn allows_partial_fpdu(&self) -> bool {
        self.allows_partial_fpdu
    }

    #[inline(always)]
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    #[inline(always)]
    pub fn stream_mut(&mut self) -> &mut Stream {
        &mut self.stream
    }

    pub fn into_stream(self) -> Stream {
        self.stream
    }

    /// Returns the number of bytes consumed, and the minimum length of the next read.
    #[inline]
    pub fn receive(&mut self, cx: &mut ShardContext, bytes: &[u8]) -> (usize, usize) {
        let result = self.stream.receive(&mut cx.borrow_engine(), bytes);
        let start = self.rnr_wait_start.filter(|_| result.consumed == 0);
        self.rnr_wait_start = result.is_rnr_waiting.then(|| start.unwrap_or(cx.now()));
        (result.consumed, result.min_read_len)
    }

    /// Passes out-of-order bytes at LLP offset `position` to the stream.
    pub fn place_out_of_order(&mut self, cx: &mut ShardContext, position: u64, bytes: &[u8]) {
        if let Some(offset) = position.checked_sub(self.stream_offset.into()) {
            (self.stream).place_out_of_order(&mut cx.borrow_engine(), offset, bytes);
        }
    }

    /// Returns the parameters for `Event::Established` once, after the stream has started.
    #[inline]
    pub fn take_established_params(&mut self) -> Option<Box<(PeerMpaParams, NegotiatedParams)>> {
        (self.unreported_params).take_if(|_| self.stream.has_started())
    }

    /// Whether `Event::Established` has been posted.
    pub fn is_established(&self) -> bool {
        self.unreported_params.is_none()
    }

    /// Whether the next message waits for a receive WQE.
    #[inline]
    pub fn is_rnr_waiting(&self) -> bool {
        self.rnr_wait_start.is_some()
    }

    /// Whether a Send waits for a receive WQE, and must be delivered even if the peer disconnects.
    pub fn has_undelivered_send(&self) -> bool {
        self.is_rnr_waiting() && self.stream.retains_waiting_send()
    }

    /// Handles the peer's close, which follows `unread_bytes`. The stream is notified once, after
    /// all earlier messages are delivered. Returns true if this call notified it.
    pub fn handle_peer_close(&mut self, cx: &mut ShardContext, unread_bytes: usize) -> bool {
        let engine = &mut cx.borrow_engine();
        let is_due = !self.is_rnr_waiting() && !self.is_peer_close_delivered;
        if is_due {
            self.is_peer_close_delivered = true;
            self.stream.handle_peer_close(engine, unread_bytes > 0);
        }
        if self.stream.is_receive_only() {
            self.stream.close_send_side(engine);
        }
        is_due
    }

    /// Aborts the stream, and appends its final FPDUs to `output`. Returns the teardown of the LLP
    /// and the reason to report, which is the stream's own if it had already closed.
    pub fn abort(
        &mut self,
        cx: &mut ShardContext,
        reason: CloseReason,
        output: &mut Vec<u8>,
    ) -> (Teardown, CloseReason) {
        let abort_reason = match reason {
            CloseReason::Stream(reason) => reason,
            _ => StreamCloseReason::LlpTimeout,
        };
        self.stream.abort(&mut cx.borrow_engine(), abort_reason);
        let reason = match self.stream.close_reason() {
            Some(earlier) if !earlier.is_abort() => CloseReason::Stream(earlier),
            _ => reason,
        };
        let has_final_fpdus = self.write_final_fpdus(cx, output);
        let is_ib_compat = self.stream.is_ib_compat();
        let teardown = match abort_reason {
            StreamCloseReason::LlpReset | StreamCloseReason::LlpTimeout => Teardown::Reset,
            // A reset could discard final FPDUs at the peer, so those need a graceful close.
            _ if reason == CloseReason::ABORTED && !has_final_fpdus && !is_ib_compat => {
                Teardown::ResetWhenAcked
            }
            _ => Teardown::Graceful,
        };
        (teardown, reason)
    }

    /// Appends the acknowledgment or Terminate that a closed stream has pending to `output`.
    /// Returns true if there was any.
    fn write_final_fpdus(&mut self, cx: &mut ShardContext, output: &mut Vec<u8>) -> bool {
        const RECORD_LEN: usize = 512;
        const MAX_RECORDS: usize = 4;
        let (mut record, initial_len) = ([0; RECORD_LEN], output.len());
        for _ in 0..MAX_RECORDS {
            let len = (self.stream).transmit(&mut cx.borrow_engine(), &mut record, RECORD_LEN);
            output.extend(&record[..len]);
        }
        output.len() > initial_len
    }

    #[inline(always)]
    pub fn get_deadline(&self, now: Nanos) -> Nanos {
        let (min_interval, max_interval) = RNR_POLL_INTERVAL.into_inner();
        let next_poll = |start: Nanos| now + ((now - start) / 8).clamp(min_interval, max_interval);
        let stream_deadline = self.stream.deadline().map_or(NEVER, to_nanos);
        stream_deadline.min(self.rnr_wait_start.map_or(NEVER, next_poll))
    }
}
