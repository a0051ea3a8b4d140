//! The state machine of an iWARP connection, over any [`Llp`].
//!
//! ```text
//! initiator:  AwaitingReply ---------------------> RdmaMode --> Closed
//! responder:  AwaitingRequest -> AwaitingAccept -> RdmaMode --> Closed
//!                                               -> Echo ------> Closed
//! ```
//!
//! Every state can go directly to `Closed`. Received bytes cause transitions in `ulp`. Commands,
//! timeouts and the LLP's state cause them here.

mod active_open;
mod diagnostics;
mod rdma_mode;
mod stall;
mod ulp;

use std::cell::Cell;

use rnic_iwarp::{MpaParams, MpaRequest, NegotiatedParams, PeerMpaParams, Stream, StreamState};
use rnic_queues::{QpSpec, SrqId};

use crate::context::ShardContext;
use crate::flow::Flow;
use crate::llp::{Llp, TransmitStatus};
use crate::probe::Probe;
use crate::time::{NEVER, Nanos, to_nanos};
use crate::{
    CloseReason, ConnId, ConnectionReport, ConnectionState, Event, ListenerId, QpDisposition,
};
use active_open::ActiveOpen;
pub(crate) use active_open::QpUpdate;
pub use active_open::REFUSED_RETRY_TIMEOUT;
use diagnostics::ReceiveWait;
use rdma_mode::RdmaModeState;
use stall::StallTimer;
pub(crate) use ulp::ConnectionUlp;

#[expect(
    clippy::large_enum_variant,
    reason = "the data path avoids a pointer load"
)]
enum State {
    /// The initiator opens the LLP connection, sends the MPA Request and waits for the Reply.
    AwaitingReply(Box<ActiveOpen>),
    /// The responder waits for the MPA Request.
    AwaitingRequest(ListenerId),
    /// `Event::Request` has been posted. The responder waits for an accept or a reject.
    AwaitingAccept {
        request: Box<MpaRequest>,
        request_len: u16,
    },
    /// The responder has no QP, and sends back every byte. It is the peer of a loopback QP.
    Echo,
    /// The connection carries FPDUs.
    RdmaMode(RdmaModeState),
    /// `Event::Closed` has been posted. The LLP connection still has to be torn down.
    Closed(Teardown),
}

/// How a closed connection ends its LLP connection.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Teardown {
    Graceful,
    /// Reset it once the peer has acknowledged all data, so that completed work is delivered.
    ResetWhenAcked,
    Reset,
}

pub struct Connection {
    id: ConnId,
    flow: Flow,
    state: State,
    /// Unsent bytes that precede the stream's: an MPA Request or Reply, final FPDUs or echoed data.
    output: Vec<u8>,
    /// The deadline of the setup or of the teardown.
    state_deadline: Nanos,
    stall_timer: StallTimer,
    /// The minimum number of contiguous bytes that the next read needs.
    min_read_len: usize,
    /// Whether the LLP stopped pulling while output remained. It then accepts no more data until
    /// its next input or timeout.
    is_send_blocked: Cell<bool>,
    /// Whether this is an incoming connection that [`Self::take_completed_setup`] has not returned.
    is_pending: bool,
    traffic_class: u8,
    /// Whether the LLP has yet to get `traffic_class`.
    is_traffic_class_new: bool,
    /// Present from RDMA mode on, if the QP is instrumented.
    probe: Option<Box<Probe>>,
    /// The time at which fault injection releases the next WQE.
    fault_deadline: Nanos,
    receive_wait: Option<ReceiveWait>,
    /// Whether the LLP is the kernel's TCP, which answers for a peer that is stopped.
    has_socket: bool,
}

/// An out-of-band QP counts as connected from RTR on, so its setup waits for a stopped peer too.
fn get_setup_deadline(cx: &ShardContext, is_out_of_band: bool, has_socket: bool) -> Nanos {
    match is_out_of_band && (has_socket || cx.params().stream.waits_for_stopped_peer) {
        true => NEVER,
        false => cx.now() + to_nanos(cx.params().setup_timeout),
    }
}

impl Connection {
    fn new(id: ConnId, flow: Flow, state: State, state_deadline: Nanos) -> Self {
        Self {
            id,
            flow,
            is_pending: matches!(state, State::AwaitingRequest(_)),
            state,
            output: Vec::new(),
            state_deadline,
            stall_timer: StallTimer::default(),
            min_read_len: 1,
            is_send_blocked: Cell::new(false),
            traffic_class: 0,
            is_traffic_class_new: true,
            probe: None,
            fault_deadline: NEVER,
            receive_wait: None,
            has_socket: false,
        }
    }

    pub fn new_initiator(
        cx: &ShardContext,
        id: ConnId,
        flow: Flow,
        params: MpaParams,
        qp: QpSpec,
    ) -> Self {
        let traffic_class = params.traffic_class;
        let mut open = Box::new(ActiveOpen::new(params, qp, cx.now()));
        let deadline = cx.now() + to_nanos(cx.params().connect_timeout);
        Self {
            output: open.start_attempt(),
            traffic_class,
            ..Self::new(id, flow, State::AwaitingReply(open), deadline)
        }
    }

    pub fn new_responder(cx: &ShardContext, id: ConnId, flow: Flow, listener: ListenerId) -> Self {
        let deadline = get_setup_deadline(cx, false, false);
        Self::new(id, flow, State::AwaitingRequest(listener), deadline)
    }

    /// Marks a new connection as one on the kernel's TCP.
    pub fn with_socket(mut self) -> Self {
        self.has_socket = true;
        self
    }

    /// Disables the timeouts that a stopped peer would cause, once it is known to be rnic.
    pub fn wait_for_stopped_rnic_peer(&mut self) {
        if let State::RdmaMode(rdma) = &mut self.state {
            rdma.wait_for_stopped_rnic_peer();
        }
    }

    /// Whether the stream has closed since the last call to [`Self::serve`].
    pub fn has_closed_stream(&self) -> bool {
        matches!(
            self.get_stream().map(Stream::state),
            Some(StreamState::Closed(_))
        )
    }

    pub fn id(&self) -> ConnId {
        self.id
    }

    pub fn flow(&self) -> Flow {
        self.flow
    }

    #[inline]
    pub fn get_stream(&self) -> Option<&Stream> {
        match &self.state {
            State::RdmaMode(rdma) => Some(rdma.stream()),
            _ => None,
        }
    }

    pub fn get_qp(&self) -> Option<&QpSpec> {
        match &self.state {
            State::AwaitingReply(open) => Some(open.qp()),
            _ => self.get_stream().map(Stream::spec),
        }
    }

    /// Whether setup has completed, and the connection has not closed.
    pub fn is_established(&self) -> bool {
        match &self.state {
            State::RdmaMode(rdma) => rdma.is_established(),
            state => matches!(state, State::Echo),
        }
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed(_))
    }

    /// Whether the next message waits for a receive WQE.
    pub fn is_rnr_waiting(&self) -> bool {
        matches!(&self.state, State::RdmaMode(rdma) if rdma.is_rnr_waiting())
    }

    /// Returns the ID of an incoming connection once, after it is established.
    #[inline]
    pub fn take_completed_setup(&mut self) -> Option<ConnId> {
        (self.is_pending && self.is_established()).then(|| {
            self.is_pending = false;
            self.id
        })
    }

    /// Whether there is output that the LLP would accept.
    #[inline(always)]
    pub fn has_new_work(&self) -> bool {
        !self.is_send_blocked.get() && self.has_output()
    }

    /// Whether there is output other than an ACK, which could wait for the application's reply.
    #[inline]
    pub fn has_urgent_output(&self) -> bool {
        self.get_stream().is_none_or(Stream::wants_to_transmit)
    }

    #[inline(always)]
    fn has_output(&self) -> bool {
        matches!(self.get_stream(), Some(stream) if stream.wants_to_transmit() || stream.is_ack_pending())
            || !self.output.is_empty()
    }

    /// Runs one scheduling quantum: consumes buffered input, and transmits. Returns `None` if the
    /// caller must remove the connection and abort `llp`. Otherwise call [`Self::update_timers`].
    #[inline]
    pub fn serve<L: Llp>(
        &mut self,
        llp: &mut L,
        io: &mut L::Io<'_>,
        cx: &mut ShardContext,
    ) -> Option<TransmitStatus> {
        if self.is_traffic_class_new {
            self.is_traffic_class_new = false;
            llp.set_traffic_class(self.traffic_class);
        }
        self.update_credit(llp, cx);
        llp.read(io, ConnectionUlp::new(self, cx));
        if self.probe.is_some() {
            self.begin_probed_quantum(cx);
        }
        self.is_send_blocked.set(true);
        let mut status = llp.transmit(io, ConnectionUlp::new(self, cx));
        if self.probe.is_some() {
            status = self.end_probed_quantum(cx, status);
        }
        self.check_stream_closed(cx);
        if self.get_stream().is_some() && llp.is_established() && !llp.is_peer_closed() {
            return Some(status);
        }
        self.advance_setup_or_teardown(llp, io, cx, status)
    }

    /// Completes the WQEs whose delivery `llp` now guarantees.
    #[inline(always)]
    pub fn update_credit(&mut self, llp: &impl Llp, cx: &mut ShardContext) {
        if let State::RdmaMode(rdma) = &mut self.state
            && (rdma.stream_mut())
                .set_window_credit(llp.get_window_credit(), llp.get_write_credit())
        {
            rdma.stream_mut().complete_deferred(&mut cx.borrow_engine());
        }
    }

    /// Stores the stream's buffered segments. Returns false if the stream has ended.
    pub fn flush_buffers(&mut self, cx: &mut ShardContext) -> bool {
        let State::RdmaMode(rdma) = &mut self.state else {
            return false;
        };
        rdma.stream_mut().flush_buffers(&mut cx.borrow_engine())
    }

    /// The slow path of [`Self::serve`].
    #[cold]
    fn advance_setup_or_teardown<L: Llp>(
        &mut self,
        llp: &mut L,
        io: &mut L::Io<'_>,
        cx: &mut ShardContext,
        status: TransmitStatus,
    ) -> Option<TransmitStatus> {
        if let State::AwaitingReply(open) = &mut self.state
            && let Some(retry_time) = open.retry_time()
        {
            if cx.now() < retry_time {
                return Some(TransmitStatus::Idle);
            }
            match llp.reconnect(io, self.flow) {
                Ok(()) => {
                    (self.output, self.min_read_len) = (open.start_attempt(), 1);
                    self.is_traffic_class_new = true;
                }
                Err(reason) => self.enter_closed(cx, reason),
            }
            return Some(TransmitStatus::QuantumExpired);
        }
        let status = self.handle_llp_state(llp, cx, status);
        let State::Closed(teardown) = self.state else {
            return Some(status);
        };
        match teardown {
            Teardown::Reset => None,
            _ if !llp.is_established() => None,
            Teardown::ResetWhenAcked if self.output.is_empty() && llp.is_fully_acked() => None,
            Teardown::Graceful if self.output.is_empty() && llp.close() => self.serve(llp, io, cx),
            Teardown::ResetWhenAcked | Teardown::Graceful => Some(status),
        }
    }

    /// Makes the transitions that the LLP's state causes. Returns the updated `status`.
    fn handle_llp_state(
        &mut self,
        llp: &impl Llp,
        cx: &mut ShardContext,
        mut status: TransmitStatus,
    ) -> TransmitStatus {
        match &mut self.state {
            _ if let Some(error) = llp.get_error() => self.handle_llp_error(cx, error),
            _ if llp.is_connecting() && status == TransmitStatus::Unreachable => {
                self.enter_closed(cx, CloseReason::Unreachable);
            }
            State::Closed(_) => {}
            State::RdmaMode(rdma) if llp.is_peer_closed() => {
                if let Some(count) = llp.get_final_ack() {
                    (rdma.stream_mut()).handle_final_ack(&mut cx.borrow_engine(), count);
                }
                if rdma.handle_peer_close(cx, llp.unread_bytes()) {
                    status = TransmitStatus::QuantumExpired;
                }
                self.check_stream_closed(cx);
            }
            State::Echo if llp.is_peer_closed() => self.enter_closed(cx, CloseReason::Canceled),
            // No further input need follow the bytes that did not fit in `output`.
            State::Echo if status == TransmitStatus::Idle && self.output.is_empty() => {
                if llp.unread_bytes() > 0 {
                    status = TransmitStatus::QuantumExpired;
                }
            }
            // During MPA setup, a graceful close counts as a reset.
            _ if llp.is_peer_closed() => self.handle_llp_error(cx, CloseReason::RESET),
            State::AwaitingReply(open) if llp.is_established() => {
                if open.mark_connected() {
                    self.state_deadline =
                        get_setup_deadline(cx, open.is_out_of_band(), self.has_socket);
                }
            }
            _ => {}
        }
        status
    }

    fn handle_llp_error(&mut self, cx: &mut ShardContext, error: CloseReason) {
        if let State::AwaitingReply(open) = &mut self.state
            && open.schedule_retry(&error, cx.now())
        {
            return;
        }
        match (&self.state, error) {
            (State::RdmaMode(rdma), error) if rdma.has_undelivered_send() => {
                return self.close_send_side(cx, error);
            }
            (State::RdmaMode(_), error) => self.abort(cx, error),
            (_, CloseReason::RESET) => self.enter_closed(cx, CloseReason::ClosedDuringSetup),
            (_, error) => self.enter_closed(cx, error),
        }
        self.state = State::Closed(Teardown::Reset);
    }

    /// Updates the stall timer after [`Self::serve`], and returns the next deadline.
    #[inline(always)]
    pub fn update_timers<L: Llp>(&mut self, llp: &L, io: &L::Io<'_>, cx: &ShardContext) -> Nanos {
        self.update_stall_timer(llp, cx);
        self.get_deadline(llp, io, cx.now())
    }

    #[inline(always)]
    fn update_stall_timer(&mut self, llp: &impl Llp, cx: &ShardContext) {
        let fpdu_timeout = cx.params().partial_fpdu_timeout;
        (self.stall_timer).update(&self.state, llp, cx.now(), fpdu_timeout);
    }

    /// Returns the time at which [`Self::handle_timeout`] must next be called.
    #[inline(always)]
    pub fn get_deadline<L: Llp>(&self, llp: &L, io: &L::Io<'_>, now: Nanos) -> Nanos {
        let stream_deadline = match &self.state {
            State::RdmaMode(rdma) => rdma.get_deadline(now).min(self.fault_deadline),
            State::AwaitingReply(open) if let Some(time) = open.retry_time() => return time,
            _ => NEVER,
        };
        let own_deadline = self.state_deadline.min(self.stall_timer.deadline());
        llp.get_deadline(io).min(stream_deadline).min(own_deadline)
    }

    /// Runs the expired timers. Call [`Self::serve`] afterwards.
    pub fn handle_timeout<L: Llp>(
        &mut self,
        llp: &mut L,
        io: &mut L::Io<'_>,
        cx: &mut ShardContext,
    ) {
        // An rnic peer closes its window during an RNR wait, and applies its own timeout to that.
        if llp.is_send_window_closed() && self.get_stream().is_some_and(Stream::is_peer_rnic) {
            llp.restart_stall_timer();
        }
        llp.handle_timeout(io);
        // Input may have arrived since the last call to `serve`.
        self.update_stall_timer(llp, cx);
        let is_expired = cx.now() >= self.state_deadline;
        match (&mut self.state, self.stall_timer.check_expiry(cx.now())) {
            (State::Closed(teardown), Some(_)) => *teardown = Teardown::Reset,
            (State::Closed(_), None) if !is_expired => {}
            // While data is unacknowledged, the LLP's own timeouts apply.
            (State::Closed(_), None) if !llp.is_fully_acked() => self.start_teardown_timer(cx),
            (State::Closed(teardown), None) => *teardown = Teardown::Reset,
            _ if is_expired => self.abort(cx, CloseReason::SetupTimeout),
            (_, Some(reason @ CloseReason::PEER_CLOSED)) => self.close_send_side(cx, reason),
            (_, Some(reason)) => self.abort(cx, reason),
            (State::RdmaMode(rdma), None) => {
                if rdma.is_rnr_waiting() {
                    ReceiveWait::update(&mut self.receive_wait, rdma.stream(), cx);
                }
                rdma.stream_mut().handle_timeout(&mut cx.borrow_engine());
            }
            (_, None) => {}
        }
    }

    /// Accepts the MPA Request, and enters RDMA mode. Does nothing in other states.
    pub fn accept(&mut self, cx: &mut ShardContext, params: &MpaParams, qp: QpSpec) {
        if let State::AwaitingAccept {
            request,
            request_len,
        } = &self.state
        {
            let ((reply, negotiated), peer) = (request.accept(params), request.peer().clone());
            self.output = reply;
            (self.traffic_class, self.is_traffic_class_new) = (params.traffic_class, true);
            if params.ib_compat.is_some() {
                self.state_deadline =
                    self.state_deadline
                        .max(get_setup_deadline(cx, true, self.has_socket));
            }
            self.enter_rdma_mode(cx, qp, peer, negotiated, *request_len);
        }
    }

    /// Accepts the MPA Request, and enters `State::Echo`. Does nothing in other states.
    pub fn accept_as_echo(&mut self, params: &MpaParams) {
        if let State::AwaitingAccept { request, .. } = &self.state {
            (self.output, _) = request.accept(params);
            (self.state, self.state_deadline, self.min_read_len) = (State::Echo, NEVER, 1);
        }
    }

    /// Rejects the MPA Request. Does nothing in other states.
    pub fn reject(&mut self, cx: &mut ShardContext, private_data: &[u8], reason: CloseReason) {
        if let State::AwaitingAccept { request, .. } = &self.state {
            self.output = request.reject(private_data);
            self.enter_closed(cx, reason);
        }
    }

    pub fn modify_qp(&mut self, update: QpUpdate) {
        match &mut self.state {
            State::RdmaMode(rdma) => {
                (rdma.stream_mut()).modify(update.access, update.ord, update.retry);
            }
            State::AwaitingReply(open) => open.defer_update(update),
            _ => {}
        }
    }

    pub fn deselect_srq(&mut self, cx: &mut ShardContext, srq: SrqId) {
        if let State::RdmaMode(rdma) = &mut self.state {
            rdma.stream_mut().deselect_srq(&mut cx.borrow_engine(), srq);
        }
    }

    /// Starts a graceful close, which completes the posted work first.
    pub fn close(&mut self, cx: &mut ShardContext) {
        match &mut self.state {
            State::RdmaMode(rdma) => rdma.stream_mut().close(&mut cx.borrow_engine()),
            _ => self.abort(cx, CloseReason::ABORTED),
        }
    }

    /// Closes the connection immediately. Outside RDMA mode, an application's abort is reported as
    /// [`CloseReason::Canceled`].
    pub fn abort(&mut self, cx: &mut ShardContext, reason: CloseReason) {
        match &mut self.state {
            State::RdmaMode(rdma) => {
                let retains_qp = reason != CloseReason::QP_RELEASED;
                let (teardown, reason) = rdma.abort(cx, reason, &mut self.output);
                self.enter_closed_with(cx, reason, teardown, retains_qp);
            }
            _ if matches!(reason, CloseReason::ABORTED | CloseReason::QP_RELEASED) => {
                self.abort(cx, CloseReason::Canceled);
            }
            State::AwaitingAccept { .. } => self.reject(cx, &[], reason),
            _ => self.enter_closed(cx, reason),
        }
    }

    /// `stream_offset` is the length of the peer's MPA Request or Reply.
    fn enter_rdma_mode(
        &mut self,
        cx: &mut ShardContext,
        qp: QpSpec,
        peer: PeerMpaParams,
        negotiated: NegotiatedParams,
        stream_offset: u16,
    ) {
        let mut rdma = RdmaModeState::new(cx, qp, peer, negotiated, stream_offset, self.has_socket);
        self.probe = Probe::new(rdma.stream().queue_pair());
        if let Some(schedule) = self.probe.as_ref().and_then(|probe| probe.faults.as_ref()) {
            rdma.stream_mut().hold_wqes(schedule.held_index());
        }
        self.state = State::RdmaMode(rdma);
        self.min_read_len = 1;
        self.report_established(cx);
    }

    /// Posts `Event::Established` and stops the setup timer, once the stream has started.
    #[inline]
    fn report_established(&mut self, cx: &mut ShardContext) {
        if let State::RdmaMode(rdma) = &mut self.state
            && let Some(params) = rdma.take_established_params()
        {
            let ((peer, negotiated), Flow { local, remote }) = (*params, self.flow);
            self.state_deadline = NEVER;
            cx.post_event(Event::Established {
                conn: self.id,
                local,
                remote,
                peer,
                negotiated,
            });
        }
    }

    /// Handles a disconnected peer whose Sends still wait for receive WQEs: flushes the send queue,
    /// and posts `Event::PeerDisconnected` once.
    fn close_send_side(&mut self, cx: &mut ShardContext, reason: CloseReason) {
        if let State::RdmaMode(rdma) = &mut self.state {
            let is_reported = rdma.stream().is_receive_only();
            rdma.stream_mut().close_send_side(&mut cx.borrow_engine());
            if !is_reported {
                let conn = self.id;
                cx.post_event(Event::PeerDisconnected { conn, reason });
            }
        }
    }

    /// Enters `State::Closed` if the stream has closed.
    #[inline]
    fn check_stream_closed(&mut self, cx: &mut ShardContext) {
        if let Some(StreamState::Closed(reason)) = self.get_stream().map(Stream::state) {
            self.enter_closed(cx, CloseReason::Stream(reason));
        }
    }

    /// Enters `State::Closed` with a graceful teardown, and sends no MPA Reply or final FPDU. A
    /// stream must have closed or never started.
    pub fn enter_closed(&mut self, cx: &mut ShardContext, reason: CloseReason) {
        self.enter_closed_with(cx, reason, Teardown::Graceful, true);
    }

    /// Like [`Self::enter_closed`], but the next call to [`Self::serve`] resets the LLP connection.
    pub fn reset(&mut self, cx: &mut ShardContext, reason: CloseReason) {
        self.enter_closed(cx, reason);
        self.state = State::Closed(Teardown::Reset);
    }

    /// If `retains_qp`, the QP of a stream that has started stays on the shard to be flushed.
    #[cold]
    fn enter_closed_with(
        &mut self,
        cx: &mut ShardContext,
        reason: CloseReason,
        teardown: Teardown,
        retains_qp: bool,
    ) {
        if self.is_closed() {
            return;
        }
        if let Some(qp) = self.get_qp() {
            cx.qps_mut().remove(qp.id);
        }
        cx.count_close(&reason);
        self.min_read_len = 1;
        self.start_teardown_timer(cx);
        let (conn, remote, mut qp) = (self.id, self.flow.remote, QpDisposition::NotRetained);
        match std::mem::replace(&mut self.state, State::Closed(teardown)) {
            State::RdmaMode(rdma) if retains_qp && rdma.stream().has_started() => {
                qp = cx.retain_disconnected_qp(Box::new(rdma.into_stream().into_queue_pair()));
            }
            State::AwaitingReply(_) => self.output.clear(),
            // The control plane does not know this connection.
            State::AwaitingRequest(_) => {
                if !cx.mailbox().is_backlogged() && !reason.is_orderly() {
                    cx.post_event(Event::BadRequest { remote, reason });
                }
                return;
            }
            _ => {}
        }
        cx.post_event(Event::Closed {
            conn,
            remote,
            reason,
            qp,
        });
    }

    fn start_teardown_timer(&mut self, cx: &ShardContext) {
        self.state_deadline = cx.now() + to_nanos(cx.params().stream.message_timeout);
    }

    pub fn create_report(&self, llp: &impl Llp) -> ConnectionReport {
        let state = match &self.state {
            State::RdmaMode(rdma)
                if rdma.stream().close_reason().is_some() || rdma.stream().is_receive_only() =>
            {
                ConnectionState::Closing
            }
            State::RdmaMode(rdma) if rdma.is_established() => ConnectionState::Established,
            State::Closed(_) => ConnectionState::Closing,
            _ if self.id.incoming_shard().is_some() => ConnectionState::Accepting,
            _ => ConnectionState::Connecting,
        };
        let statistics = llp.get_statistics();
        ConnectionReport {
            conn: self.id,
            qp: self.get_qp().map(|qp| qp.id),
            app: self.get_qp().map(|qp| qp.app),
            local: self.flow.local,
            remote: self.flow.remote,
            state,
            bytes_sent: statistics.bytes_acked,
            bytes_received: statistics.bytes_received,
            retransmissions: statistics.retransmissions,
            rtt_ns: statistics.srtt,
            window_closed: (self.get_stream())
                .is_some_and(|stream| stream.has_deferred_wqes() || llp.is_send_window_closed()),
        }
    }
}
