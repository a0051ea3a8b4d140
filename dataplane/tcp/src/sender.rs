//! The send stream: its sequence variables (RFC 9293 §3.3.1), and what to transmit when.
//!
//! The sender takes from the writer only what it can send at once, so data waits in the send queue
//! only while the peer's window is closed or the port is full.

use crate::ack::{Ack, Sack};
use crate::autotuning::Autotuner;
use crate::buffers::SHRINK_TIMEOUT;
use crate::burst::Burst;
use crate::clock::{NEVER, Nanos};
use crate::endpoint::Endpoint;
use crate::header::{ACK, FIN};
use crate::pacer::Pacer;
use crate::path_mtu::PathMtu;
use crate::quantum::{Quantum, WriteLimits};
use crate::recovery::{Probe, Recovery};
use crate::retransmit_queue::Status;
use crate::segment::{Segment, unwrap_sequence};
use crate::send_queue::SendQueue;
use crate::stack::{Stack, TcpContext};
use crate::status::TransmitStatus;
use crate::tx_context::DataKind;

/// The lower limit of the maximum record length. With a smaller MSS, a record spans several
/// segments.
const MIN_RECORD_LEN: usize = 256;
/// The send buffer allows one burst in flight for each this many bytes of its capacity.
const CAPACITY_PER_BURST: usize = 256;

/// The producer of the send stream.
pub trait Writer {
    /// Whether [`Self::write`] may have data.
    fn is_ready(&self) -> bool;
    /// Writes records at the start of `buffer` and returns their total length. All but the last
    /// must be `record_len` bytes long. Segments end only at record boundaries. If `buffer` is
    /// shorter than `record_len`, the writer must not split a message to fill it.
    fn write(&mut self, buffer: &mut [u8], record_len: usize) -> usize;
}

pub(crate) struct Sender {
    /// ISS + 1: the sequence number of position 0.
    first_sequence: u32,
    snd_una: i64,
    /// The end of the highest segment sent. A FIN has the position `send_queue.end()`.
    snd_nxt: i64,
    snd_wnd: i64,
    snd_wscale: u8,
    /// Whether the application has closed the stream.
    is_closed: bool,
    due_probe: Option<Probe>,
    /// The records that have been written but not sent.
    unsent: Burst,
    send_queue: SendQueue,
    path_mtu: PathMtu,
    quantum: Quantum,
    pacer: Pacer,
    autotuner: Autotuner,
    recovery: Recovery,
    retransmission_count: u64,
    /// The last time that data was sent, or for a grown send queue that its initial size was in use.
    last_busy_time: Nanos,
}

impl Sender {
    /// Returns `None` if the send queue cannot be allocated.
    pub fn new(stack: &mut Stack) -> Option<Self> {
        let buffer_size = stack.params().send_buffer;
        Some(Self {
            first_sequence: stack.generate_first_sequence(),
            snd_una: 0,
            snd_nxt: 0,
            snd_wnd: 0,
            snd_wscale: 0,
            is_closed: false,
            due_probe: None,
            unsent: Burst::new(0, 0, MIN_RECORD_LEN),
            send_queue: SendQueue::new(stack.pool(), buffer_size.initial)?,
            path_mtu: PathMtu::new(0, 0),
            quantum: Quantum::default(),
            pacer: Pacer::new(),
            autotuner: Autotuner::new(buffer_size),
            recovery: Recovery::new(stack.params().congestion_control),
            retransmission_count: 0,
            last_busy_time: 0,
        })
    }

    #[inline]
    pub fn snd_una(&self) -> i64 {
        self.snd_una
    }

    #[inline]
    pub fn snd_nxt(&self) -> i64 {
        self.snd_nxt
    }

    #[inline]
    pub fn snd_wnd(&self) -> i64 {
        self.snd_wnd
    }

    /// The position after the last byte written.
    #[inline]
    pub fn data_end(&self) -> i64 {
        self.send_queue.end()
    }

    #[inline]
    pub fn mss(&self) -> usize {
        self.path_mtu.mss()
    }

    #[inline]
    pub fn max_record_len(&self) -> usize {
        self.mss().max(MIN_RECORD_LEN)
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Whether data or the FIN of a closed stream is unacknowledged.
    #[inline]
    pub fn has_unacked(&self) -> bool {
        self.snd_una < self.data_end() + i64::from(self.is_closed)
    }

    #[inline]
    pub fn recovery(&self) -> &Recovery {
        &self.recovery
    }

    #[inline]
    pub fn retransmission_count(&self) -> u64 {
        self.retransmission_count
    }

    #[inline]
    pub fn to_position(&self, sequence: u32) -> i64 {
        unwrap_sequence(sequence.wrapping_sub(self.first_sequence), self.snd_una)
    }

    #[inline]
    pub fn to_sequence(&self, position: i64) -> u32 {
        self.first_sequence.wrapping_add(position as u32)
    }

    pub fn close(&mut self) {
        self.is_closed = true;
    }

    /// Takes the MSS and the window from the peer's SYN, whose window is not scaled.
    pub fn on_syn_received(&mut self, endpoint: &Endpoint, syn: &Segment) {
        let max_mss = endpoint
            .get_max_packet_len(syn)
            .saturating_sub(endpoint.header_len());
        // The buffer must hold several records, so that one is written while others are in flight.
        let max_mss = max_mss.min(self.send_queue.capacity() / 4);
        self.path_mtu = PathMtu::new(max_mss, endpoint.header_len());
        self.on_mss_changed();
        (self.snd_wnd, self.snd_wscale) = (syn.window.into(), syn.options.scale.unwrap_or(0));
    }

    pub fn on_established(&mut self, endpoint: &Endpoint, handshake_rtt: Option<Nanos>) {
        (self.recovery).on_established(endpoint.options().sack_permitted, handshake_rtt);
    }

    fn on_mss_changed(&mut self) {
        let record_len = self.max_record_len();
        self.recovery.congestion_mut().set_mss(record_len);
    }

    /// Processes the acknowledgment of `position`, which is at most `snd_nxt`, and the window and
    /// options of its `segment`. Returns true if `snd_una` advanced.
    #[inline]
    pub fn on_ack(
        &mut self,
        context: &TcpContext,
        position: i64,
        segment: &Segment,
        has_ece: bool,
    ) -> bool {
        let (acked, snd_wnd) = (
            self.snd_una..position,
            i64::from(segment.window) << self.snd_wscale,
        );
        if position < self.snd_una {
            return false;
        }
        let is_same_window = std::mem::replace(&mut self.snd_wnd, snd_wnd) == snd_wnd;
        let (has_advanced, has_sack) = (!acked.is_empty(), segment.options.sack[0].is_some());
        let is_pure_ack = segment.payload_len() == 0 && !segment.fin;
        if !(has_advanced || has_sack || is_pure_ack) {
            return false;
        }
        self.snd_una = position;
        let ack = Ack {
            acked,
            snd_nxt: self.snd_nxt,
            is_duplicate: !has_advanced && is_pure_ack && is_same_window && snd_wnd > 0,
            has_ece,
            timestamp_echo: segment.options.timestamp.map(|(_, echo)| echo),
        };
        let sack = has_sack.then(|| self.parse_sack(segment));
        (self.recovery).on_ack(context.now, ack, sack.as_ref(), self.path_mtu.mss());
        self.send_queue.release(position);
        if self.autotuner.is_measurement_due(position) {
            let rtts = (self.recovery.rtt().min(), self.recovery.rtt().latest());
            // The send queue reserves its budget when it grows.
            (self.autotuner).finish_measurement(context.now, position, rtts, |_| true);
        }
        has_advanced
    }

    /// Converts the SACK blocks of `segment` to positions, and discards those of unsent data.
    #[inline(never)]
    fn parse_sack(&self, segment: &Segment) -> Sack {
        let mut blocks = segment.options.sack.map(|block| {
            let range = block.map(|(left, right)| self.to_position(left)..self.to_position(right));
            range
                .filter(|range| range.end <= self.snd_nxt)
                .unwrap_or_default()
        });
        // RFC 2883 §5: a D-SACK block is acknowledged already, or lies within the second block.
        let [first, second, _] = &blocks;
        let is_dsack = !first.is_empty()
            && (first.end <= self.snd_una
                || second.start <= first.start && first.end <= second.end);
        Sack {
            dsack: is_dsack.then(|| std::mem::take(&mut blocks[0])),
            blocks,
        }
    }

    /// Lowers the MSS to fit `mtu`, if the segment at `sequence` is in flight (RFC 5927 §4.1).
    pub fn on_packet_too_big(&mut self, now: Nanos, sequence: u32, mtu: usize) {
        if (self.snd_una..self.snd_nxt).contains(&self.to_position(sequence))
            && self.path_mtu.on_packet_too_big(now, mtu)
        {
            self.on_mss_changed();
            self.recovery.on_mss_reduced();
        }
    }

    #[inline]
    fn shrink_deadline(&self) -> Nanos {
        match self.send_queue.can_shrink() {
            true => self.last_busy_time + SHRINK_TIMEOUT,
            false => NEVER,
        }
    }

    #[inline]
    pub fn deadline(&self) -> Nanos {
        (self.recovery.deadline().min(self.pacer.deadline()))
            .min(self.path_mtu.deadline().min(self.shrink_deadline()))
    }

    /// Runs the expired timers. Returns true if the probe timer expired.
    pub fn handle_timeout(&mut self, stack: &Stack, now: Nanos) -> bool {
        self.pacer.handle_timeout(now);
        if now >= self.path_mtu.deadline() {
            self.path_mtu.restore_mss();
            self.on_mss_changed();
        }
        if now >= self.shrink_deadline() {
            self.send_queue.shrink();
            self.recovery.shrink();
            self.last_busy_time = now;
        }
        let (timestamp, flight) = (stack.get_timestamp(now), self.snd_una..self.snd_nxt);
        let probe = (self.recovery).handle_timeout(now, timestamp, flight, self.path_mtu.mss());
        self.due_probe = probe.or(self.due_probe);
        probe.is_some()
    }

    pub fn request_keepalive(&mut self) {
        self.due_probe.get_or_insert(Probe::OldByte);
    }

    /// Starts or stops the recovery timers. Call it after transmitting.
    #[inline]
    pub fn update_timers(&mut self, now: Nanos) {
        match self.has_unacked() {
            true => self.recovery.start_timers(now),
            false => self.recovery.stop_timers(),
        }
    }

    /// Sends lost data, then new data from `writer`, as far as the windows, pacing and the quantum
    /// allow, and then any probe that is due.
    #[inline]
    pub fn send(
        &mut self,
        context: &mut TcpContext,
        endpoint: &mut Endpoint,
        writer: &mut impl Writer,
    ) -> TransmitStatus {
        let old_snd_nxt = self.snd_nxt;
        let retransmit_status = match self.recovery.has_suspected_loss() {
            true => self.retransmit_lost(context, endpoint),
            false => None,
        };
        let status = match retransmit_status {
            Some(status) => status,
            None => self.send_new_data(context, endpoint, writer),
        };
        if self.snd_nxt > old_snd_nxt {
            let initial_capacity = context.stack.params().send_buffer.initial;
            if self.send_queue.capacity() == initial_capacity
                || self.snd_nxt - self.snd_una > initial_capacity as i64 / 2
            {
                self.last_busy_time = context.now;
            }
            // The first sequence number is random, so it serves as the connection's ID.
            let contention = &mut context.stack.contention;
            (self.quantum).on_write(contention, context.now, self.first_sequence, status);
        }
        if self.snd_nxt > old_snd_nxt || retransmit_status.is_some() {
            let congestion = self.recovery.congestion_mut();
            congestion.on_send_stopped(self.snd_nxt, self.snd_nxt - self.snd_una);
        }
        if let Some(probe) = self.due_probe.take() {
            self.send_probe(context, endpoint, probe);
        }
        status
    }

    /// Returns the number of bytes that cwnd and pacing allow now.
    #[inline]
    fn get_send_quota(&mut self, now: Nanos) -> i64 {
        let (congestion, rtt) = (self.recovery.congestion(), self.recovery.rtt());
        let record_len = self.max_record_len();
        let pipe = self.recovery.get_pipe(self.snd_nxt - self.snd_una);
        // A window of one segment still allows several small messages.
        let available = congestion.cwnd() - if pipe < record_len as i64 { 0 } else { pipe };
        (self.pacer).limit(now, available, (congestion, rtt), record_len)
    }

    #[inline]
    fn send_new_data(
        &mut self,
        context: &mut TcpContext,
        endpoint: &mut Endpoint,
        writer: &mut impl Writer,
    ) -> TransmitStatus {
        let start = self.snd_nxt;
        while !self.unsent.is_empty() || !self.is_closed && writer.is_ready() {
            if self.snd_una == self.snd_nxt {
                self.restart_if_idle(context.now);
            }
            let quota = self.get_send_quota(context.now);
            if quota < self.max_record_len() as i64 {
                break;
            }
            let limit = (self.snd_una + self.snd_wnd).min(self.snd_nxt + quota);
            if self.unsent.is_empty() {
                let tso_extra_len = endpoint.get_tso_extra_len(context);
                let contention = &context.stack.contention;
                let mut limits = (self.quantum).get_limits(contention, context.now, tso_extra_len);
                limits.quantum_len -= self.snd_nxt - start;
                if limits.quantum_len <= 0 {
                    return TransmitStatus::QuantumExpired;
                }
                if let Err(status) = self.write_records(context, endpoint, writer, limits, limit) {
                    return status;
                }
            }
            let end = self.unsent.round_down(limit, self.mss());
            if end == self.snd_nxt {
                break;
            }
            if !self.send_unsent(context, endpoint, end) {
                return TransmitStatus::PortFull;
            }
        }
        TransmitStatus::Idle
    }

    #[inline]
    fn restart_if_idle(&mut self, now: Nanos) {
        let idle_time = now.saturating_sub(self.recovery.last_sent_at());
        let rto = self.recovery.rtt().rto();
        if idle_time > rto {
            (self.recovery.congestion_mut()).restart_after_idle(idle_time / rto);
        }
    }

    /// Takes one batch of records from `writer`: those that end before the position `limit`, but
    /// at least one. Fails with the status to report if it takes none.
    #[inline]
    fn write_records(
        &mut self,
        context: &mut TcpContext,
        endpoint: &Endpoint,
        writer: &mut impl Writer,
        limits: WriteLimits,
        limit: i64,
    ) -> Result<(), TransmitStatus> {
        let (record_len, capacity) = (self.max_record_len(), self.send_queue.capacity());
        let tso_extra_len = endpoint.get_tso_extra_len(context) as usize;
        // The cost of a TSO packet is high, so wait for pending ACKs to free space for a full one.
        let is_full = self.send_queue.free_len() < record_len + tso_extra_len.min(capacity / 4)
            || self.recovery.queue().len() >= capacity / CAPACITY_PER_BURST;
        if is_full && !self.grow_send_queue() {
            return Err(TransmitStatus::Idle);
        }
        let free_slots = context.tx.count_free_slots(endpoint.route());
        if free_slots == 0 {
            return Err(TransmitStatus::PortFull);
        }
        let batch_len = limits.batch_len.min(limits.quantum_len) as usize + record_len - 1;
        let max_len = (batch_len.min((limit - self.snd_nxt).max(0) as usize))
            .min(free_slots * (record_len + tso_extra_len))
            .min(self.send_queue.free_len())
            .max(record_len);
        let fill = |buffer: &mut [u8]| writer.write(buffer, record_len);
        let allocate = || context.tx.allocate_buffer(endpoint.route());
        let len = self.send_queue.append(record_len, max_len, allocate, fill);
        self.unsent = Burst::new(self.snd_nxt, len, record_len);
        match len {
            0 => Err(TransmitStatus::Idle),
            _ => Ok(()),
        }
    }

    /// Returns false if the path needs no larger send queue, or the budget allows none.
    #[inline]
    fn grow_send_queue(&mut self) -> bool {
        let capacity = self.send_queue.capacity();
        capacity < self.autotuner.size() && self.send_queue.grow(2 * capacity)
    }

    /// Sends the unsent data before `end`. Returns false if the port did not take all of it.
    #[inline]
    fn send_unsent(&mut self, context: &mut TcpContext, endpoint: &mut Endpoint, end: i64) -> bool {
        let kind = match self.recovery.congestion().is_cwr_pending() {
            true => DataKind::NewWithCwr,
            false => DataKind::New,
        };
        let sent_end = self.send_burst(context, endpoint, self.unsent.get_prefix(end), kind);
        if sent_end > self.snd_nxt {
            self.snd_nxt = sent_end;
            (self.recovery).on_send(context.now, self.unsent.split_prefix(sent_end));
            self.recovery.congestion_mut().on_cwr_sent();
        }
        sent_end == end
    }

    /// Returns the end of the data that the port took.
    #[inline]
    fn send_burst(
        &mut self,
        context: &mut TcpContext,
        endpoint: &mut Endpoint,
        burst: Burst,
        kind: DataKind,
    ) -> i64 {
        let sent_end = (endpoint.create_tx_context(context, self.first_sequence, kind)).send_burst(
            &self.send_queue,
            burst,
            self.mss(),
        );
        if sent_end > burst.start {
            endpoint.receiver.on_ack_sent();
            self.pacer.on_send(sent_end - burst.start);
        }
        sent_end
    }

    /// Retransmits lost data, lowest first. Returns a status if some remains.
    #[inline(never)]
    fn retransmit_lost(
        &mut self,
        context: &mut TcpContext,
        endpoint: &mut Endpoint,
    ) -> Option<TransmitStatus> {
        (self.recovery).detect_loss(context.now, self.snd_nxt, self.path_mtu.mss());
        let mut index = 0;
        while let Some(lost_index) = self.recovery.queue().find_lost(index) {
            index = lost_index;
            let (lost, mss) = (self.recovery.queue().get(index)?.burst, self.mss());
            let first_segment_end = lost.get_segment_end(lost.start, mss);
            let mut limit = lost.start + self.get_send_quota(context.now);
            if self.recovery.is_fast_retransmit_due() {
                limit = limit.max(first_segment_end);
            }
            let window_end = self.snd_una + self.snd_wnd;
            let end = match index == 0 && window_end < first_segment_end {
                true => window_end,
                false => lost.round_down(limit.min(window_end), mss),
            };
            if end == lost.start {
                return Some(TransmitStatus::Idle);
            }
            let sent_end = self.send_burst(context, endpoint, lost.get_prefix(end), DataKind::Old);
            if sent_end == lost.start {
                return Some(TransmitStatus::PortFull);
            }
            let is_after_rto = self.recovery.is_rto_retransmit_due();
            (self.recovery).on_retransmit(context.now, index, lost.start..sent_end);
            let segment_count = ((sent_end - lost.start) as u64).div_ceil(mss as u64);
            self.retransmission_count += segment_count;
            match self.recovery.is_in_rto_recovery() {
                true => context.stack.counters.timeouts += segment_count,
                false => context.stack.counters.fast_retransmissions += segment_count,
            }
            let segment_len = (first_segment_end - lost.start) as usize;
            if index == 0
                && !is_after_rto
                && (self.path_mtu).on_retransmit(context.now, self.snd_una, segment_len)
            {
                self.recovery.undo_reduction();
                self.on_mss_changed();
                self.recovery.on_mss_reduced();
            }
        }
        None
    }

    /// Sends the FIN, which follows all data.
    pub fn send_fin(&mut self, context: &mut TcpContext, endpoint: &mut Endpoint) {
        self.snd_nxt = self.data_end() + 1;
        endpoint.send_control(
            context,
            (self.to_sequence(self.data_end()), FIN | ACK),
            None,
        );
    }

    /// Sends a segment that elicits an ACK. It serves as a loss probe, a zero-window probe or a
    /// keepalive.
    #[cold]
    fn send_probe(&mut self, context: &mut TcpContext, endpoint: &mut Endpoint, probe: Probe) {
        let (queue, window_end) = (self.recovery.queue(), self.snd_una + self.snd_wnd);
        if probe == Probe::LastSegment
            && self.snd_nxt <= window_end
            && let Some(last) = queue.get(queue.len().wrapping_sub(1))
            && last.status == Status::InFlight
        {
            let mut segment = last.burst;
            segment.split_prefix(segment.round_down(segment.end - 1, self.mss()));
            if self.send_burst(context, endpoint, segment, DataKind::Old) == segment.end {
                self.retransmission_count += 1;
                (self.recovery).on_tail_probe(context.now, segment.start..segment.end);
            }
        } else if queue.is_empty() && !self.unsent.is_empty() && self.snd_wnd > 0 {
            // RFC 9293 §3.8.6.2.1: the peer's window has stayed smaller than a segment.
            let segment_end = self.unsent.get_segment_end(self.snd_nxt, self.mss());
            self.send_unsent(context, endpoint, segment_end.min(window_end));
        } else if self.snd_nxt > self.data_end() && self.has_unacked() {
            self.send_fin(context, endpoint);
        } else {
            let is_fin_acked = self.snd_una > self.data_end();
            if endpoint.send_probe(context, self.to_sequence(self.snd_una - 1), is_fin_acked) {
                self.recovery.on_old_byte_probe(context.now);
            }
        }
    }
}
