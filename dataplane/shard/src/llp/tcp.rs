//! `rnic-tcp` as an LLP.

use rnic_tcp::{Connection, Reader, Segment, State, TcpContext, TcpError, Writer};

use super::{Llp, LlpStatistics, TransmitStatus, Ulp};
use crate::CloseReason;
use crate::flow::Flow;
use crate::time::Nanos;

pub struct TcpLlp(Connection);

impl TcpLlp {
    /// Starts an active open.
    pub fn connect(io: &mut TcpContext, flow: Flow) -> Result<Self, CloseReason> {
        let route = io.tx.find_route(flow.local.ip(), flow.remote.ip());
        let route = route.map_err(CloseReason::NoRoute)?;
        let connection = Connection::connect(io, route, flow.local, flow.remote);
        connection.map(Self).ok_or(CloseReason::TooManyConnections)
    }

    /// Starts a passive open. Returns `None` if the buffers cannot be allocated.
    pub fn accept(io: &mut TcpContext, flow: Flow, syn: &Segment) -> Option<Self> {
        Connection::accept(io, flow.local, flow.remote, syn).map(Self)
    }

    /// Processes one segment, and passes its in-order bytes to `ulp`.
    #[inline(always)]
    pub fn receive(&mut self, io: &mut TcpContext, segment: &Segment, ulp: impl Ulp) {
        self.0.receive(io, segment, &mut UlpAdapter(ulp));
    }

    /// Handles an ICMP report that the segment at `sequence` exceeded the path MTU `mtu`.
    pub fn handle_packet_too_big(&mut self, now: Nanos, sequence: u32, mtu: usize) {
        self.0.handle_packet_too_big(now, sequence, mtu);
    }
}

impl Llp for TcpLlp {
    type Io<'a> = TcpContext<'a>;

    fn reconnect(&mut self, io: &mut TcpContext, flow: Flow) -> Result<(), CloseReason> {
        let new_llp = Self::connect(io, flow)?;
        std::mem::replace(self, new_llp).abort(io);
        Ok(())
    }

    fn set_traffic_class(&mut self, traffic_class: u8) {
        self.0.set_traffic_class(traffic_class);
    }

    #[inline(always)]
    fn read(&mut self, io: &mut TcpContext, ulp: impl Ulp) {
        self.0.read(io.stack, &mut UlpAdapter(ulp));
    }

    #[inline(always)]
    fn transmit(&mut self, io: &mut TcpContext, ulp: impl Ulp) -> TransmitStatus {
        match self.0.transmit(io, &mut UlpAdapter(ulp)) {
            rnic_tcp::TransmitStatus::Idle => TransmitStatus::Idle,
            rnic_tcp::TransmitStatus::QuantumExpired => TransmitStatus::QuantumExpired,
            rnic_tcp::TransmitStatus::PortFull => TransmitStatus::PortFull,
            rnic_tcp::TransmitStatus::Resolving => TransmitStatus::Resolving,
            rnic_tcp::TransmitStatus::Unreachable => TransmitStatus::Unreachable,
        }
    }

    fn close(&mut self) -> bool {
        self.0.close()
    }

    fn abort(self, io: &mut TcpContext) {
        self.0.abort(io);
    }

    #[inline]
    fn get_deadline(&self, io: &TcpContext) -> Nanos {
        self.0.deadline(io.stack)
    }

    fn handle_timeout(&mut self, io: &mut TcpContext) {
        self.0.handle_timeout(io.stack, io.now);
    }

    fn restart_stall_timer(&mut self) {
        self.0.restart_stall_timer();
    }

    fn is_connecting(&self) -> bool {
        self.0.state() == State::SynSent
    }

    #[inline]
    fn is_established(&self) -> bool {
        self.0.state() == State::Established
    }

    fn get_error(&self) -> Option<CloseReason> {
        let State::Failed(error) = self.0.state() else {
            return None;
        };
        Some(match error {
            TcpError::Refused => CloseReason::Refused,
            TcpError::Reset => CloseReason::RESET,
            TcpError::PeerTimeout => CloseReason::PeerTimeout,
            TcpError::PeerStalled => CloseReason::PeerStalled,
        })
    }

    #[inline]
    fn is_peer_closed(&self) -> bool {
        self.0.is_fin_received()
    }

    #[inline]
    fn unread_bytes(&self) -> usize {
        self.0.unread_bytes()
    }

    #[inline]
    fn is_fully_acked(&self) -> bool {
        self.0.is_fully_acked()
    }

    #[inline]
    fn is_send_window_closed(&self) -> bool {
        self.0.is_send_window_closed()
    }

    #[inline]
    fn get_window_credit(&self) -> i64 {
        self.0.get_window_credit()
    }

    #[inline]
    fn get_statistics(&self) -> LlpStatistics {
        let statistics = self.0.statistics();
        LlpStatistics {
            bytes_acked: statistics.bytes_sent,
            bytes_received: statistics.bytes_received,
            retransmissions: statistics.retransmissions,
            srtt: statistics.srtt,
        }
    }
}

/// Implements TCP's callback traits for a [`Ulp`].
struct UlpAdapter<U>(U);

impl<U: Ulp> Reader for UlpAdapter<U> {
    #[inline(always)]
    fn consume(&mut self, bytes: &[u8]) -> usize {
        self.0.consume(bytes)
    }

    #[inline(always)]
    fn min_read_len(&self) -> usize {
        self.0.min_read_len()
    }

    fn preview_out_of_order(&mut self, position: u64, bytes: &[u8]) {
        self.0.preview_out_of_order(position, bytes);
    }
}

impl<U: Ulp> Writer for UlpAdapter<U> {
    #[inline(always)]
    fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    #[inline(always)]
    fn write(&mut self, buffer: &mut [u8], record_len: usize) -> usize {
        self.0.write(buffer, record_len)
    }
}
