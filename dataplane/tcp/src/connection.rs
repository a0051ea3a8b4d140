//! A connection's API, and segment arrival (RFC 9293 §3.10.7), which divides each segment between
//! the socket, the sender and the receiver.

use std::net::SocketAddr;

use rnic_link::{Route, RouteStatus};
use smoltcp::wire::TcpControl;

use crate::clock::{NEVER, Nanos};
use crate::endpoint::Endpoint;
use crate::header::{ACK, RST, send_reset};
use crate::keepalive::Keepalive;
use crate::receiver::Reader;
use crate::segment::Segment;
use crate::sender::{Sender, Writer};
use crate::socket::{Input, Output, Socket, SocketState};
use crate::stack::{Addresses, Stack, TcpContext};
use crate::status::{State, Statistics, TcpError, TransmitStatus};
use crate::syn_timer::SynTimer;
use crate::time_wait::TimeWait;

/// PAWS (RFC 7323 §5) drops a segment whose timestamp is older than `ts_recent`. This many ticks
/// are tolerated for reordering, far less than the time in which sequence numbers can wrap.
const PAWS_TOLERANCE: i32 = 64;
/// RFC 5961 §5.2: an ACK further than this below `snd_una` is invalid. It exceeds any window.
const MAX_ACK_AGE: i64 = 32 << 20;

/// The parts that only the open and the close use.
struct SlowPath {
    socket: Socket,
    syn_timer: SynTimer,
    addresses: Addresses,
}

/// A TCP connection.
pub struct Connection {
    /// A summary of the socket's state.
    state: State,
    endpoint: Endpoint,
    sender: Sender,
    keepalive: Keepalive,
    slow_path: Box<SlowPath>,
}

impl Connection {
    fn new(
        context: &mut TcpContext,
        route: Route,
        addresses: Addresses,
        state: State,
    ) -> Option<Self> {
        let (stack, (local, remote)) = (&mut *context.stack, addresses);
        Some(Self {
            state,
            endpoint: Endpoint::new(stack, route, local, remote),
            sender: Sender::new(stack)?,
            keepalive: Keepalive::new(context.now),
            slow_path: Box::new(SlowPath {
                socket: Socket::new(&mut stack.interface, state == State::SynSent)?,
                syn_timer: SynTimer::new(),
                addresses,
            }),
        })
    }

    /// Starts an active open. Returns `None` if the buffers cannot be allocated.
    pub fn connect(
        context: &mut TcpContext,
        route: Route,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Option<Self> {
        // Timestamps protect the new incarnation from the old one's segments.
        context.stack.time_wait.remove((local, remote));
        let mut connection = Self::new(context, route, (local, remote), State::SynSent)?;
        connection.poll_socket(context);
        Some(connection)
    }

    /// Starts a passive open for a `syn` that satisfies [`Segment::is_connection_request`]. Call it
    /// from the link's receive callback. Returns `None` if the buffers cannot be allocated.
    pub fn accept(
        context: &mut TcpContext,
        local: SocketAddr,
        remote: SocketAddr,
        syn: &Segment,
    ) -> Option<Self> {
        let route = context.tx.create_reply_route(local.ip(), remote.ip());
        let mut connection = Self::new(context, route, (local, remote), State::SynReceived)?;
        connection.pass_to_socket(context, TcpControl::Syn, -1, syn);
        Some(connection)
    }

    /// The connection's state.
    #[inline]
    pub fn state(&self) -> State {
        self.state
    }

    /// Sets the DSCP of outgoing packets to the upper six bits of `traffic_class`.
    pub fn set_traffic_class(&mut self, traffic_class: u8) {
        self.endpoint.set_traffic_class(traffic_class);
    }

    /// Whether the peer's FIN and all data before it have been received.
    #[inline]
    pub fn is_fin_received(&self) -> bool {
        self.endpoint.receiver.is_fin_received()
    }

    /// The number of in-order bytes that the reader has not consumed.
    #[inline]
    pub fn unread_bytes(&self) -> usize {
        self.endpoint.receiver.unread_bytes()
    }

    /// Whether no written data and no FIN awaits acknowledgment.
    pub fn is_fully_acked(&self) -> bool {
        self.state != State::Established || !self.sender.has_unacked()
    }

    /// Whether the peer's window is smaller than one maximum-length record.
    #[inline]
    pub fn is_send_window_closed(&self) -> bool {
        self.sender.snd_wnd() < self.sender.max_record_len() as i64
    }

    /// Returns how many more bytes can be written that are guaranteed to fit the peer's receive
    /// window. Negative if written bytes lie beyond it. A record that crosses the window's right
    /// edge is not sent.
    #[inline]
    pub fn get_window_credit(&self) -> i64 {
        let sender = &self.sender;
        let usable_window = (sender.snd_wnd() - sender.max_record_len() as i64).max(0);
        sender.snd_una() + usable_window - sender.data_end()
    }

    /// Restarts the timer for [`crate::TcpParams::stall_timeout`].
    pub fn restart_stall_timer(&mut self) {
        self.keepalive.on_progress();
    }

    /// The connection's statistics.
    #[inline]
    pub fn statistics(&self) -> Statistics {
        let (sender, receiver) = (&self.sender, &self.endpoint.receiver);
        Statistics {
            bytes_sent: sender.snd_una().min(sender.data_end()) as u64,
            bytes_received: (receiver.rcv_nxt() - i64::from(receiver.is_fin_received())) as u64,
            retransmissions: sender.retransmission_count(),
            srtt: sender.recovery().rtt().srtt(),
        }
    }

    /// Offers the [`Self::unread_bytes`] to `reader` again.
    #[inline]
    pub fn read(&mut self, stack: &mut Stack, reader: &mut impl Reader) {
        if self.unread_bytes() > 0 {
            (self.endpoint.receiver).deliver_buffered(&mut stack.scratch, reader);
        }
    }

    /// Closes the send direction. Returns false if it is already closed or not established.
    ///
    /// The FIN is sent only after all data is acknowledged, so losing the last ACK never leaves
    /// the delivery of data in doubt.
    pub fn close(&mut self) -> bool {
        let can_close = self.state == State::Established && !self.sender.is_closed();
        if can_close {
            self.sender.close();
        }
        can_close
    }

    /// Drops the connection. The stack keeps it if it is in TIME-WAIT, and otherwise it is reset if
    /// the peer may still have state for it.
    pub fn abort(mut self, context: &mut TcpContext) {
        self.endpoint.receiver.close();
        match self.slow_path.socket.state() {
            SocketState::SynSent => {}
            SocketState::TimeWait => {
                let entry = TimeWait {
                    snd_nxt: self.get_next_sequence(),
                    socket: self.slow_path.socket,
                    endpoint: self.endpoint,
                };
                let (stack, addresses) = (&mut *context.stack, self.slow_path.addresses);
                (stack.time_wait).insert(&mut stack.interface, context.now, addresses, entry);
            }
            _ => {
                self.slow_path.socket.abort();
                self.poll_socket(context);
            }
        }
    }

    /// Handles an ICMP report that the segment at `sequence` exceeded the path MTU `mtu`.
    pub fn handle_packet_too_big(&mut self, now: Nanos, sequence: u32, mtu: usize) {
        self.sender.on_packet_too_big(now, sequence, mtu);
    }

    /// The time at which [`Self::handle_timeout`] must next be called.
    #[inline]
    pub fn deadline(&self, stack: &Stack) -> Nanos {
        let receiver = &self.endpoint.receiver;
        match self.state {
            State::Established => (receiver.ack_deadline().min(receiver.shrink_deadline()))
                .min(self.sender.deadline())
                .min(self.keepalive.deadline(stack.params())),
            State::SynSent | State::SynReceived => self.slow_path.syn_timer.deadline(),
            State::Closed | State::Failed(_) => NEVER,
        }
    }

    /// Runs the expired timers. Call [`Self::transmit`] afterwards to send the resulting segments.
    pub fn handle_timeout(&mut self, stack: &mut Stack, now: Nanos) {
        if self.state != State::Established {
            if now >= self.deadline(stack) {
                self.slow_path.syn_timer.request_syn();
            }
            return;
        }
        if let Err(error) = self.keepalive.check_timeouts(now, stack.params()) {
            self.state = State::Failed(error);
            return;
        }
        if self.sender.handle_timeout(stack, now) {
            stack.counters.probes += 1;
            self.keepalive.on_probe(now);
        } else if now >= self.keepalive.deadline(stack.params()) {
            self.sender.request_keepalive();
            self.keepalive.on_probe(now);
        }
        if now >= self.endpoint.receiver.shrink_deadline() {
            self.endpoint.receiver.release_buffer();
        }
    }

    /// Sends the segments that are due, and new data from `writer` as far as the windows allow.
    #[inline]
    pub fn transmit(
        &mut self,
        context: &mut TcpContext,
        writer: &mut impl Writer,
    ) -> TransmitStatus {
        if matches!(self.state, State::Closed | State::Failed(_)) {
            return TransmitStatus::Idle;
        }
        let mut status = match self.endpoint.check_route(context) {
            RouteStatus::Ready if self.state != State::Established => {
                return self.send_syn(context);
            }
            RouteStatus::Ready => {
                // Data segments have no space for SACK blocks.
                if self.endpoint.receiver.has_gap() && self.is_ack_due(context.now) {
                    self.send_ack(context, None);
                }
                self.sender.send(context, &mut self.endpoint, writer)
            }
            RouteStatus::Full => TransmitStatus::PortFull,
            RouteStatus::Resolving => return TransmitStatus::Resolving,
            RouteStatus::Unreachable => return TransmitStatus::Unreachable,
        };
        if self.sender.is_closed() && status == TransmitStatus::Idle {
            self.close_socket_if_drained(context);
        }
        if self.is_ack_due(context.now)
            && (status == TransmitStatus::PortFull || !self.send_ack(context, None))
        {
            status = TransmitStatus::PortFull;
        }
        self.sender.update_timers(context.now);
        if self.sender.has_unacked() {
            self.keepalive.start_stall_timer(context.now);
        } else if self.sender.is_closed() && status == TransmitStatus::Idle {
            // The last ACK has been sent by now.
            if let SocketState::TimeWait | SocketState::Closed = self.slow_path.socket.state() {
                self.state = State::Closed;
            }
        }
        status
    }

    #[inline]
    fn is_ack_due(&self, now: Nanos) -> bool {
        now >= self.endpoint.receiver.ack_deadline()
    }

    /// Returns SND.NXT as a sequence number.
    #[inline]
    fn get_next_sequence(&self) -> u32 {
        self.sender.to_sequence(self.sender.snd_nxt())
    }

    /// Returns false if the port is full.
    fn send_ack(&mut self, context: &mut TcpContext, dsack: Option<(u32, u32)>) -> bool {
        let control = (self.get_next_sequence(), ACK);
        self.endpoint.send_control(context, control, dsack)
    }

    #[cold]
    fn send_syn(&mut self, context: &mut TcpContext) -> TransmitStatus {
        let timer = &mut self.slow_path.syn_timer;
        if timer.is_syn_due() {
            let (iss, has_ack) = (
                self.sender.to_sequence(-1),
                self.state == State::SynReceived,
            );
            if !(self.endpoint).send_syn(context, iss, has_ack, timer.has_sent()) {
                return TransmitStatus::PortFull;
            }
            context.stack.counters.handshake_retransmissions += u64::from(timer.has_sent());
            timer.on_syn_sent(context.now);
        }
        TransmitStatus::Idle
    }

    #[cold]
    fn close_socket_if_drained(&mut self, context: &mut TcpContext) {
        let data_end = self.sender.data_end();
        if self.sender.snd_una() == data_end && self.sender.snd_nxt() == data_end {
            self.slow_path.socket.close();
            self.poll_socket(context);
        }
    }

    /// Sends or schedules the segments that the socket has to send.
    fn poll_socket(&mut self, context: &mut TcpContext) {
        while let Some(output) =
            (self.slow_path.socket).poll(&mut context.stack.interface, context.now)
        {
            match output {
                Output::Syn(options) => {
                    self.endpoint.set_options(options);
                    self.slow_path.syn_timer.request_syn();
                }
                // The next `transmit` sends it, with data if there is any.
                Output::Ack => self.endpoint.receiver.request_ack(context.now),
                Output::Fin => self.sender.send_fin(context, &mut self.endpoint),
                Output::Rst => {
                    let control = (self.get_next_sequence(), RST | ACK);
                    self.endpoint.send_control(context, control, None);
                }
            }
        }
    }

    /// Passes the header of `segment` to the socket, with the flag `control`, and follows the
    /// socket's transition. `position` is -1 for a SYN, and otherwise relative to RCV.NXT.
    #[cold]
    fn pass_to_socket(
        &mut self,
        context: &mut TcpContext,
        control: TcpControl,
        position: i64,
        segment: &Segment,
    ) {
        let (sender, socket) = (&self.sender, &mut self.slow_path.socket);
        let input = Input {
            control,
            position: position + i64::from(self.endpoint.receiver.is_fin_received()),
            ack: segment.ack.map(|ack| match self.state {
                State::Established => i64::from(sender.snd_una() > sender.data_end()),
                _ => sender.to_position(ack),
            }),
            segment,
        };
        let old_state = socket.state();
        let reply = socket.receive(&mut context.stack.interface, context.now, input);
        let new_state = socket.state();
        match reply {
            Some(Output::Rst) => {
                let (local, remote) = self.slow_path.addresses;
                send_reset(context.tx, local, remote, segment);
            }
            Some(_) => _ = self.send_ack(context, None),
            None => {}
        }
        self.poll_socket(context);
        self.on_transition(context.now, (old_state, new_state), segment);
    }

    /// Applies the transition of the socket that `segment` has caused.
    fn on_transition(
        &mut self,
        now: Nanos,
        transition: (SocketState, SocketState),
        segment: &Segment,
    ) {
        use SocketState::*;
        if let (Listen | SynSent, SynReceived | Established) = transition {
            self.endpoint.on_syn_received(segment);
            self.sender.on_syn_received(&self.endpoint, segment);
        }
        self.state = match transition {
            (SynSent, SynReceived) => State::SynReceived,
            (SynSent | SynReceived, Established) => {
                let rtt = self.slow_path.syn_timer.get_rtt_sample(now);
                self.sender.on_established(&self.endpoint, rtt);
                self.keepalive.on_segment(now);
                State::Established
            }
            _ if !segment.rst => return,
            (SynSent, Closed) => State::Failed(TcpError::Refused),
            // A peer that has left TIME-WAIT answers a retransmitted FIN with an RST.
            (Closing | LastAck | TimeWait | Closed, Closed) => State::Closed,
            (_, Closed | Listen) => State::Failed(TcpError::Reset),
            _ => return,
        };
    }

    /// Processes one segment. Call it from the link's receive callback.
    #[inline]
    pub fn receive(
        &mut self,
        context: &mut TcpContext,
        segment: &Segment,
        reader: &mut impl Reader,
    ) {
        if (self.state != State::Established || segment.syn || segment.rst)
            && !self.receive_control(context, segment)
        {
            return;
        }
        let position = self.endpoint.receiver.to_position(segment.sequence);
        let Some(ack) = self.validate_segment(context, position, segment) else {
            return;
        };
        self.keepalive.on_segment(context.now);
        let has_ece = segment.ece && self.endpoint.is_ecn_enabled();
        if self.sender.on_ack(context, ack, segment, has_ece) {
            self.keepalive.on_progress();
            if ack > self.sender.data_end() {
                self.pass_to_socket(context, TcpControl::None, 0, segment);
            }
        }
        self.receive_data(context, position, segment, reader);
    }

    /// Processes handshake segments and RSTs. Returns true if normal processing continues.
    #[cold]
    fn receive_control(&mut self, context: &mut TcpContext, segment: &Segment) -> bool {
        let receiver = &mut self.endpoint.receiver;
        let position = receiver.to_position(segment.sequence);
        let is_in_window = receiver.is_in_window(position);
        let (control, socket_position) = match self.state {
            State::Closed | State::Failed(_) => return false,
            _ if segment.rst => {
                if self.state != State::SynSent && !receiver.is_exact_reset(position) {
                    // RFC 5961 §3.2: any other RST in the window gets a challenge ACK.
                    if is_in_window {
                        receiver.request_ack(context.now);
                    }
                    return false;
                }
                (TcpControl::Rst, 0)
            }
            // RFC 5961 §4.2: a SYN gets a challenge ACK.
            State::Established => {
                receiver.request_ack(context.now);
                return false;
            }
            State::SynSent if segment.syn => (TcpControl::Syn, -1),
            State::SynReceived if segment.syn && position == -1 => {
                if segment.ack.is_none() {
                    self.slow_path.syn_timer.request_syn();
                }
                (TcpControl::Syn, -1)
            }
            // The socket has no buffer, so the whole window maps to its RCV.NXT.
            _ if is_in_window && !segment.syn => (TcpControl::None, 0),
            _ => (TcpControl::None, -1),
        };
        self.pass_to_socket(context, control, socket_position, segment);
        self.state == State::Established && control == TcpControl::None
    }

    /// Checks the segment's timestamp, sequence number and acknowledgment number. If all are
    /// acceptable, updates `ts_recent` and returns the acknowledged position. Otherwise counts the
    /// drop.
    #[inline]
    fn validate_segment(
        &mut self,
        context: &mut TcpContext,
        position: i64,
        segment: &Segment,
    ) -> Option<i64> {
        let (sender, endpoint) = (&self.sender, &mut self.endpoint);
        let timestamp_age = endpoint.get_timestamp_age(segment).unwrap_or(0);
        let ack = (segment.ack.map(|ack| sender.to_position(ack)))
            .filter(|ack| (sender.snd_una() - MAX_ACK_AGE..=sender.snd_nxt()).contains(ack));
        let distance = (position - endpoint.receiver.rcv_nxt()).unsigned_abs();
        let counter = if timestamp_age > PAWS_TOLERANCE {
            &mut context.stack.counters.old_timestamp
        } else if distance > endpoint.receiver.max_window() as u64 {
            &mut context.stack.counters.out_of_window
        } else if ack.is_none() {
            &mut context.stack.counters.bad_acknowledgement
        } else {
            if timestamp_age < 0 && position <= endpoint.receiver.last_ack_sent() {
                endpoint.update_ts_recent(segment);
            }
            return ack;
        };
        *counter += 1;
        // Replying to pure ACKs too could cause an ACK loop.
        if segment.payload_len() > 0 {
            endpoint.receiver.request_ack(context.now);
        }
        None
    }

    #[inline]
    fn receive_data(
        &mut self,
        context: &mut TcpContext,
        position: i64,
        segment: &Segment,
        reader: &mut impl Reader,
    ) {
        let (len, rcv_nxt) = (segment.payload_len(), self.endpoint.receiver.rcv_nxt());
        let end = position + len as i64;
        if end <= rcv_nxt && position < rcv_nxt {
            // A keepalive or probe has at most one old byte. A reordered pure ACK gets no reply.
            if len > 0 || segment.fin || position == rcv_nxt - 1 {
                context.stack.counters.duplicate += u64::from(len > 1);
                let block = (segment.sequence, segment.sequence.wrapping_add(len as u32));
                self.send_ack(context, (len > 0).then_some(block));
            }
        } else if len > 0 && !self.is_fin_received() {
            let snd_nxt = self.get_next_sequence();
            self.endpoint.update_ecn_echo(context, segment, snd_nxt);
            let receiver = &mut self.endpoint.receiver;
            if position == rcv_nxt {
                receiver.deliver_directly(segment.payload(), reader);
            }
            match receiver.rcv_nxt() < end {
                true => self.buffer_data(context, position, segment, reader),
                false => receiver.schedule_ack(context.now, self.sender.mss()),
            }
            let (stack, now) = (&*context.stack, context.now);
            self.endpoint.receiver.tune_window(stack, now, || {
                let echo = segment.options.timestamp.map(|(_, echo)| echo);
                let current_rtt = echo.map_or(0, |echo| stack.get_time_since(now, echo));
                (self.sender.recovery().rtt().min(), current_rtt)
            });
        }
        if segment.fin && !self.is_fin_received() && end == self.endpoint.receiver.rcv_nxt() {
            self.pass_to_socket(context, TcpControl::Fin, 0, segment);
            self.endpoint.receiver.on_fin_received(context.now);
        }
    }

    /// Buffers the segment's bytes from `rcv_nxt` on, and acknowledges them.
    #[inline(never)]
    fn buffer_data(
        &mut self,
        context: &mut TcpContext,
        position: i64,
        segment: &Segment,
        reader: &mut impl Reader,
    ) {
        let receiver = &mut self.endpoint.receiver;
        let start = position.max(receiver.rcv_nxt());
        let bytes = &segment.payload()[(start - position) as usize..];
        let end = start + bytes.len() as i64;
        let (is_out_of_order, had_gap) = (start > receiver.rcv_nxt(), receiver.has_gap());
        if is_out_of_order && receiver.is_in_window(end) {
            reader.preview_out_of_order(start as u64, bytes);
        }
        let is_duplicate = is_out_of_order && receiver.has_received(start..end);
        let extends_sack_block = receiver.store(context.stack, context.now, start, bytes);
        if !is_out_of_order {
            self.read(context.stack, reader);
        }
        if is_duplicate {
            let right_edge = segment.sequence.wrapping_add(bytes.len() as u32);
            self.send_ack(context, Some((segment.sequence, right_edge)));
        } else if extends_sack_block && self.endpoint.options().sack_permitted {
            // One ACK reports all such segments of a poll iteration.
            self.endpoint.receiver.request_ack(context.now);
        } else if had_gap || self.endpoint.receiver.rcv_nxt() < end {
            // RFC 5681 §4.2: acknowledge immediately a segment that creates or fills a gap.
            self.send_ack(context, None);
        } else {
            (self.endpoint.receiver).schedule_ack(context.now, self.sender.mss());
        }
    }
}
