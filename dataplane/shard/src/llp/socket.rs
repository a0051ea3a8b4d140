//! A TCP socket of the kernel as an LLP.
//!
//! A message completes only once the kernel has its bytes, so it survives the exit of this process.

mod buffer;
mod delivery;
mod faults;
mod input;

use std::io;
use std::sync::Arc;

use rnic_link::FaultParams;

use super::{InputGate, Llp, LlpStatistics, TransmitStatus, Ulp};
use crate::flow::Flow;
use crate::socket::{Interest, Poller, Readiness, Socket, SocketInfo, SocketParams};
use crate::time::{NEVER, Nanos};
use crate::{CapturedBytes, CloseReason, ConnId};
use buffer::{Buffer, BufferPool};
use delivery::{Delivery, Waiter};
use faults::StreamFaults;
use input::Input;

/// The length of an FPDU to an rnic peer. It is still in the L1 cache after its CRC is checked.
const RNIC_RECORD_LEN: usize = 16 << 10;
/// The shortest record, which holds any MPA Request or Reply.
const MIN_RECORD_LEN: usize = 536;
/// The most bytes in one captured segment.
const MAX_CAPTURED_LEN: usize = 48 << 10;

/// The state that the sockets of a shard share.
pub struct SocketContext {
    pub poller: Box<dyn Poller>,
    params: SocketParams,
    faults: Option<FaultParams>,
    initiator_gate: InputGate,
    buffers: BufferPool,
}

impl SocketContext {
    pub fn new(
        poller: Box<dyn Poller>,
        params: SocketParams,
        faults: Option<FaultParams>,
        initiator_gate: InputGate,
    ) -> Self {
        Self {
            poller,
            params,
            faults,
            initiator_gate,
            buffers: BufferPool::default(),
        }
    }

    fn create_input(&self, conn: ConnId) -> Input {
        let gate = match conn.incoming_shard() {
            Some(_) => InputGate::Open,
            None => self.initiator_gate,
        };
        let create_faults = |params| Box::new(StreamFaults::new(params, conn.0));
        Input::new(gate, self.faults.as_ref().map(create_faults))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SendState {
    Connecting,
    Open,
    /// The FIN follows the buffered output.
    Closing,
    Closed,
}

pub struct SocketLlp {
    socket: Arc<dyn Socket>,
    context: Arc<SocketContext>,
    conn: ConnId,
    /// The index of its scheduler entry, which is its key in the poller.
    index: usize,
    interest: Interest,
    /// Whether every poll iteration reads the socket, which is then not in the poller.
    is_polled: bool,
    send_state: SendState,
    /// Reported once the bytes that arrived before it have been offered.
    error: Option<CloseReason>,
    input: Input,
    /// The bytes that the ULP has written and the kernel has not accepted.
    output: Buffer,
    /// Whether the records in `output` are aligned with TCP segments.
    is_output_aligned: bool,
    awaits_writable: bool,
    delivery: Delivery,
}

/// Reports `bytes` at the stream offset `offsets.0`, if a capture is running.
fn capture(ulp: &mut impl Ulp, is_outbound: bool, offsets: (u64, u64), bytes: &[u8]) {
    let chunk_offsets = (offsets.0..).step_by(MAX_CAPTURED_LEN);
    for (chunk, offset) in bytes.chunks(MAX_CAPTURED_LEN).zip(chunk_offsets) {
        ulp.capture(|| CapturedBytes {
            is_outbound,
            offset,
            opposite_offset: offsets.1,
            bytes: chunk.to_vec(),
        });
    }
}

impl SocketLlp {
    /// Creates the LLP of the connection `conn` in scheduler entry `index`.
    pub fn new(
        socket: Arc<dyn Socket>,
        context: Arc<SocketContext>,
        conn: ConnId,
        index: usize,
    ) -> Self {
        let mut llp = Self {
            input: context.create_input(conn),
            socket,
            context,
            conn,
            index,
            interest: Interest::None,
            is_polled: false,
            send_state: SendState::Connecting,
            error: None,
            output: Buffer::default(),
            is_output_aligned: true,
            awaits_writable: true,
            delivery: Delivery::default(),
        };
        llp.update_interest();
        llp
    }

    pub fn query_info(&self) -> SocketInfo {
        self.socket.query_info()
    }

    /// Lets an initiator read beyond the MPA Reply.
    pub fn open_input(&mut self) {
        self.input.gate = InputGate::Open;
    }

    /// Selects between polling and the poller's events. Returns false if it cannot be polled yet.
    pub fn set_polled(&mut self, is_polled: bool) -> bool {
        self.is_polled = is_polled && self.send_state != SendState::Connecting;
        self.update_interest();
        self.release_buffers();
        self.is_polled
    }

    /// Records an event of the poller. Call [`Llp::read`] and [`Llp::transmit`] afterwards.
    pub fn handle_event(&mut self, readiness: Readiness, now: Nanos) {
        self.input.is_readable |= readiness.is_readable || readiness.has_hangup;
        self.input.has_hangup |= readiness.has_hangup;
        self.awaits_writable &= !readiness.is_writable;
        if let Some(error) = (readiness.has_hangup.then(|| self.socket.take_error())).flatten() {
            self.fail(CloseReason::from_socket_error(&error));
        } else if self.send_state == SendState::Connecting && readiness.is_writable {
            self.delivery = Delivery::new(&self.socket.query_info(), now);
            self.send_state = SendState::Open;
        }
    }

    /// Tries to receive, and to send blocked output. Returns whether either made progress.
    pub fn poll(&mut self, now: Nanos, mut ulp: impl Ulp) -> bool {
        if self.send_state == SendState::Connecting {
            return false;
        }
        let sent_len = self.delivery.sent_len;
        if std::mem::take(&mut self.awaits_writable) {
            self.flush_output(now);
        }
        self.input.is_readable = true;
        self.receive(now, &mut ulp) || self.delivery.sent_len > sent_len
    }

    fn receive(&mut self, now: Nanos, ulp: &mut impl Ulp) -> bool {
        let result = (self.input).receive(&*self.socket, &self.context.buffers, ulp, now);
        match result {
            Ok(false) => return false,
            Ok(true) => self.input.offer(ulp, self.get_written_len(), now),
            Err(error) => self.fail(CloseReason::from_socket_error(&error)),
        }
        true
    }

    fn get_written_len(&self) -> u64 {
        self.delivery.sent_len + self.output.len() as u64
    }

    #[cold]
    fn fail(&mut self, reason: CloseReason) {
        self.error.get_or_insert(reason);
        self.input.is_readable = self.send_state != SendState::Connecting;
    }

    /// Takes as many records from `ulp` as one system call sends. `output` must be empty.
    fn fill_output(&mut self, ulp: &mut impl Ulp) {
        // RFC 5044 §5.1. Linux siw reports a false CRC error for some FPDUs that are not aligned.
        self.is_output_aligned = !ulp.is_peer_rnic();
        let record_len = match self.is_output_aligned {
            true => self.delivery.mss.max(MIN_RECORD_LEN) & !3,
            false => RNIC_RECORD_LEN,
        };
        let space = self.output.reserve(&self.context.buffers);
        let max_len = space.len() - space.len() % record_len;
        let len = ulp.write(&mut space[..max_len], record_len);
        let offsets = (self.delivery.sent_len, self.input.consumed_len);
        capture(ulp, true, offsets, &space[..len]);
        self.output.commit(len);
    }

    /// Passes `output` to the kernel. Returns whether more output can follow now.
    fn flush_output(&mut self, now: Nanos) -> bool {
        if self.awaits_writable || self.error.is_some() {
            return false;
        }
        if !self.output.is_empty() {
            match (self.socket).send(self.output.as_slice(), self.is_output_aligned) {
                Ok(len) => {
                    self.output.consume(len);
                    self.delivery.record_sent(len, now);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => self.fail(CloseReason::from_socket_error(&error)),
            }
            self.awaits_writable = !self.output.is_empty();
        }
        if self.send_state == SendState::Closing && self.output.is_empty() {
            self.socket.shut_down();
            self.send_state = SendState::Closed;
        }
        self.send_state == SendState::Open && self.output.is_empty()
    }

    /// Reads the peer's window if a completion waits for it, and selects the timer's interval.
    fn update_delivery(&mut self, now: Nanos, awaits_credit: bool) {
        let delivery = &mut self.delivery;
        let is_blocked = |it: &Delivery| awaits_credit && it.window_edge < it.sent_len;
        if is_blocked(delivery) {
            delivery.update(&self.socket.query_info(), now);
        }
        delivery.waiter.set(match self.awaits_writable {
            _ if is_blocked(delivery) => Waiter::Completion,
            true => Waiter::Output,
            false => Waiter::None,
        });
    }

    /// An interest in output is kept, because it causes no event while there is free space.
    fn update_interest(&mut self) {
        let interest = match self.awaits_writable {
            _ if self.is_polled => Interest::None,
            true => Interest::InputAndOutput,
            false => self.interest.max(Interest::Input),
        };
        if let Err(error) = self.set_interest(interest) {
            self.fail(CloseReason::from_socket_error(&error));
        }
    }

    fn set_interest(&mut self, interest: Interest) -> io::Result<()> {
        if interest != self.interest {
            let change = (self.interest, interest);
            (self.context.poller).set_interest(self.socket.as_fd(), self.index, change)?;
            self.interest = interest;
        }
        Ok(())
    }

    fn release_buffers(&mut self) {
        if !self.is_polled {
            self.input.release_buffer(&self.context.buffers);
            self.output.release_if_empty(&self.context.buffers);
        }
    }
}

/// Another process may have the socket open, so closing it would not remove it from the poller.
impl Drop for SocketLlp {
    fn drop(&mut self) {
        let _ = self.set_interest(Interest::None);
    }
}

impl Llp for SocketLlp {
    /// The time of the poll iteration.
    type Io<'a> = Nanos;

    /// It reuses the socket, which the control plane also has.
    fn reconnect(&mut self, _: &mut Nanos, flow: Flow) -> Result<(), CloseReason> {
        let [local, remote] =
            [flow.local, flow.remote].map(|it| self.context.params.to_kernel_address(it));
        (self.set_interest(Interest::None))
            .and_then(|()| self.socket.reconnect(local, remote))
            .map_err(|error| CloseReason::from_socket_error(&error))?;
        let (socket, context) = (self.socket.clone(), self.context.clone());
        *self = Self::new(socket, context, self.conn, self.index);
        Ok(())
    }

    fn set_traffic_class(&mut self, traffic_class: u8) {
        if traffic_class != 0 {
            self.socket.set_traffic_class(traffic_class);
        }
    }

    fn read(&mut self, now: &mut Nanos, mut ulp: impl Ulp) {
        self.input.offer(&mut ulp, self.get_written_len(), *now);
        self.receive(*now, &mut ulp);
    }

    fn transmit(&mut self, now: &mut Nanos, mut ulp: impl Ulp) -> TransmitStatus {
        let mut has_more_output = self.flush_output(*now) && ulp.is_ready();
        if has_more_output {
            self.fill_output(&mut ulp);
            has_more_output = self.flush_output(*now) && ulp.is_ready();
        }
        self.update_delivery(*now, ulp.awaits_credit());
        self.update_interest();
        self.release_buffers();
        match has_more_output || self.input.can_receive() {
            true => TransmitStatus::QuantumExpired,
            false => TransmitStatus::Idle,
        }
    }

    fn close(&mut self) -> bool {
        self.open_input();
        let is_open = self.send_state == SendState::Open;
        if is_open {
            self.send_state = SendState::Closing;
        }
        is_open
    }

    fn abort(self, _: &mut Nanos) {
        if self.send_state != SendState::Closed || !self.input.is_peer_closed() {
            self.socket.request_reset();
        }
    }

    fn get_deadline(&self, _: &Nanos) -> Nanos {
        let delivery_deadline = match self.error {
            Some(_) => NEVER,
            None => self.delivery.get_deadline(&self.context.params),
        };
        delivery_deadline.min(self.input.get_deadline())
    }

    fn handle_timeout(&mut self, now: &mut Nanos) {
        if self.delivery.acked_len < self.delivery.sent_len {
            let info = self.socket.query_info();
            if let Some(reason) = (self.delivery).check_timeouts(&info, &self.context.params, *now)
            {
                self.fail(reason);
            }
        }
    }

    fn restart_stall_timer(&mut self) {
        self.delivery.restart_stall_timer();
    }

    fn is_connecting(&self) -> bool {
        self.send_state == SendState::Connecting
    }

    fn is_established(&self) -> bool {
        self.get_error().is_none()
            && match self.send_state {
                SendState::Connecting => false,
                SendState::Open | SendState::Closing => true,
                // The kernel completes the close.
                SendState::Closed => !self.input.is_peer_closed(),
            }
    }

    fn get_error(&self) -> Option<CloseReason> {
        let error = self.error.as_ref();
        error.filter(|_| self.input.is_drained()).cloned()
    }

    fn is_peer_closed(&self) -> bool {
        self.input.is_peer_closed()
    }

    fn unread_bytes(&self) -> usize {
        self.input.get_unread_len()
    }

    fn is_fully_acked(&self) -> bool {
        let is_acked = self.error.is_some()
            || self.delivery.get_acked_len(&self.socket.query_info()) == self.get_written_len();
        if !is_acked {
            self.delivery.waiter.set(Waiter::Completion);
        }
        is_acked
    }

    fn is_send_window_closed(&self) -> bool {
        self.delivery.is_window_closed
    }

    fn get_window_credit(&self) -> i64 {
        let delivery = &self.delivery;
        delivery.window_edge.min(delivery.sent_len) as i64 - self.get_written_len() as i64
    }

    /// For the timers. A report takes its values from [`Self::query_info`].
    fn get_statistics(&self) -> LlpStatistics {
        LlpStatistics {
            bytes_acked: self.delivery.acked_len,
            bytes_received: self.input.consumed_len + self.unread_bytes() as u64,
            retransmissions: 0,
            srtt: 0,
        }
    }
}
