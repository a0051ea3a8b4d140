//! Loss recovery: turns ACKs and timeouts into lost data, probes and congestion events.
//!
//! With SACK it is RACK-TLP (RFC 8985), and without it NewReno (RFC 6582). The first probe
//! retransmits the last segment. For a single segment in flight, whose ACK the peer may delay, and
//! for further probes, it repeats one acknowledged byte instead. The peer answers that at once, and
//! data is retransmitted only if the reply shows a loss, so the probe timeout needs no allowance
//! for a delayed ACK.

use std::ops::Range;

use crate::ack::{Ack, Sack};
use crate::burst::Burst;
use crate::clock::{NEVER, Nanos, SECOND};
use crate::congestion::{Congestion, Signal};
use crate::params::CongestionControl;
use crate::rack::{Delivery, Rack};
use crate::retransmit_queue::{RetransmitQueue, Status};
use crate::rtt::RttEstimator;

const MAX_PROBE_INTERVAL: Nanos = SECOND;
const MAX_BACKOFF: u8 = 16;
/// RFC 5681 §3.2.
const DUP_THRESH: i64 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// cwnd was reduced with nothing to retransmit: for an ECN mark, or a loss that a probe repaired.
    WindowReduced,
    FastRecovery,
    /// The RTO has expired, and lost data is retransmitted in slow start.
    RtoRecovery,
}

/// The kind of probe that is due.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Probe {
    LastSegment,
    OldByte,
}

pub(crate) struct Recovery {
    queue: RetransmitQueue,
    rtt: RttEstimator,
    congestion: Congestion,
    rack: Rack,
    is_sack_enabled: bool,
    phase: Phase,
    /// SND.NXT when cwnd was last reduced. The phase ends when that is acknowledged.
    recovery_point: i64,
    /// Transmit times are unique, so that they give the order of transmission.
    last_sent_at: Nanos,
    /// The loss of data sent up to this time causes no further reduction of cwnd.
    reduced_at: Nanos,
    /// Without SACK: an estimate of the bytes that the peer holds beyond a gap.
    duplicate_acked_len: i64,
    needs_loss_detection: bool,
    /// Whether one lost segment may be sent regardless of cwnd and pacing.
    is_fast_retransmit_due: bool,
    /// The retransmitted bytes for which no D-SACK has arrived, since the phase left `Open`.
    unconfirmed_retransmit_len: i64,
    /// The lowest position that has been retransmitted since then.
    first_retransmitted: i64,
    /// TSval at the first RTO, until the next cumulative ACK.
    rto_timestamp: Option<u32>,
    /// TLP.end_seq, while a retransmitted last segment may have repaired a loss.
    tail_probe_end: Option<i64>,
    /// The end of the last such segment. Its D-SACK says nothing about other retransmissions.
    last_tail_probe_end: i64,
    /// The transmit time of the oldest unanswered [`Probe::OldByte`] since the last retransmission.
    probe_sent_at: Option<Nanos>,
    reorder_deadline: Nanos,
    probe_deadline: Nanos,
    rto_deadline: Nanos,
    probe_backoff: u8,
    /// It lasts until the next RTT sample (RFC 6298 §5).
    rto_backoff: u8,
    /// Whether the RTO has expired since SND.UNA last advanced.
    has_rto_expired: bool,
}

impl Recovery {
    pub fn new(algorithm: CongestionControl) -> Self {
        Self {
            queue: RetransmitQueue::default(),
            rtt: RttEstimator::default(),
            congestion: Congestion::new(algorithm),
            rack: Rack::default(),
            is_sack_enabled: false,
            phase: Phase::Open,
            recovery_point: -1,
            last_sent_at: 0,
            reduced_at: 0,
            duplicate_acked_len: 0,
            needs_loss_detection: false,
            is_fast_retransmit_due: false,
            unconfirmed_retransmit_len: 0,
            first_retransmitted: i64::MAX,
            rto_timestamp: None,
            tail_probe_end: None,
            last_tail_probe_end: -1,
            probe_sent_at: None,
            reorder_deadline: NEVER,
            probe_deadline: NEVER,
            rto_deadline: NEVER,
            probe_backoff: 0,
            rto_backoff: 0,
            has_rto_expired: false,
        }
    }

    #[inline]
    pub fn queue(&self) -> &RetransmitQueue {
        &self.queue
    }

    #[inline]
    pub fn rtt(&self) -> &RttEstimator {
        &self.rtt
    }

    #[inline]
    pub fn congestion(&self) -> &Congestion {
        &self.congestion
    }

    #[inline]
    pub fn congestion_mut(&mut self) -> &mut Congestion {
        &mut self.congestion
    }

    #[inline]
    pub fn last_sent_at(&self) -> Nanos {
        self.last_sent_at
    }

    pub fn is_in_rto_recovery(&self) -> bool {
        self.phase == Phase::RtoRecovery
    }

    /// Whether the RTO, and not an ACK, has marked the first segment lost.
    pub fn is_rto_retransmit_due(&self) -> bool {
        self.has_rto_expired && self.rto_deadline == NEVER
    }

    pub fn is_fast_retransmit_due(&self) -> bool {
        self.is_fast_retransmit_due
    }

    /// Whether there is work for [`Self::detect_loss`], or lost data to retransmit.
    #[inline]
    pub fn has_suspected_loss(&self) -> bool {
        self.needs_loss_detection || self.queue.lost_len() > 0
    }

    /// Returns how many of the `flight_size` unacknowledged bytes are in the network ("pipe" in
    /// RFC 6675).
    #[inline]
    pub fn get_pipe(&self, flight_size: i64) -> i64 {
        let left_network = self.queue.sacked_len() + self.queue.lost_len();
        (flight_size - left_network - self.duplicate_acked_len).max(0)
    }

    pub fn on_established(&mut self, is_sack_enabled: bool, handshake_rtt: Option<Nanos>) {
        self.is_sack_enabled = is_sack_enabled;
        handshake_rtt.inspect(|&rtt| self.rtt.add_sample(rtt));
    }

    #[inline]
    fn allocate_send_time(&mut self, now: Nanos) -> Nanos {
        self.last_sent_at = now.max(self.last_sent_at + 1);
        self.last_sent_at
    }

    /// Records the first transmission of `burst`.
    #[inline]
    pub fn on_send(&mut self, now: Nanos, burst: Burst) {
        let sent_at = self.allocate_send_time(now);
        self.queue.push(burst, sent_at);
    }

    /// Records the retransmission of `range`, a prefix of the lost descriptor at `index`.
    pub fn on_retransmit(&mut self, now: Nanos, index: usize, range: Range<i64>) {
        let sent_at = self.allocate_send_time(now);
        self.queue.on_retransmit(index, range.end, sent_at);
        self.unconfirmed_retransmit_len += range.end - range.start;
        self.first_retransmitted = self.first_retransmitted.min(range.start);
        (self.is_fast_retransmit_due, self.probe_sent_at) = (false, None);
        self.probe_deadline = NEVER;
        if index == 0 {
            self.rto_deadline = NEVER;
        }
    }

    /// Records a [`Probe::LastSegment`] of `range`, a suffix of the last descriptor.
    pub fn on_tail_probe(&mut self, now: Nanos, range: Range<i64>) {
        let sent_at = self.allocate_send_time(now);
        self.queue.split(self.queue.len() - 1, range.start);
        (self.queue).on_retransmit(self.queue.len() - 1, range.end, sent_at);
        (self.tail_probe_end, self.last_tail_probe_end) = (Some(range.end), range.end);
    }

    /// Records a [`Probe::OldByte`].
    pub fn on_old_byte_probe(&mut self, now: Nanos) {
        if self.probe_sent_at.is_none() && !self.queue.is_empty() {
            self.probe_sent_at = Some(self.allocate_send_time(now));
        }
    }

    /// Processes `ack`, whose SACK option is `sack`.
    #[inline(always)]
    pub fn on_ack(&mut self, now: Nanos, ack: Ack, sack: Option<&Sack>, mss: usize) {
        let is_rto_spurious = self.rto_timestamp.is_some() && self.check_spurious_rto(&ack);
        let mut delivery = Delivery::new();
        let mut add = |descriptor: &_| delivery.add(now, descriptor, &self.rtt);
        self.queue.acknowledge(ack.acked.end, &mut add);
        for block in sack.iter().flat_map(|sack| &sack.blocks) {
            if !block.is_empty() {
                self.queue.apply_sack(block.clone(), mss, &mut add);
            }
        }
        let rtt_sample = delivery.get_rtt_sample(now);
        if let Some(rtt) = rtt_sample {
            self.rtt.add_sample(rtt);
            self.rto_backoff = 0;
        }
        if !is_rto_spurious {
            self.rack.on_delivery(now, &delivery);
        }
        if delivery.len > 0 {
            (self.probe_deadline, self.probe_sent_at) = (NEVER, None);
        }
        if !ack.acked.is_empty() {
            (self.rto_deadline, self.probe_backoff, self.has_rto_expired) = (NEVER, 0, false);
        }
        self.congestion.count_ecn_feedback(&ack, delivery.len);
        let is_fast_path = self.phase == Phase::Open
            && sack.is_none()
            && !(ack.acked.is_empty() || ack.has_ece || self.tail_probe_end.is_some())
            && self.queue.sacked_len() + self.duplicate_acked_len == 0;
        if !is_fast_path {
            let dsack = sack.and_then(|sack| sack.dsack.clone());
            self.update_phase(now, &ack, dsack, delivery.len > 0, mss);
        }
        if matches!(self.phase, Phase::Open | Phase::RtoRecovery) {
            (self.congestion).on_ack(now, &ack, delivery.len, rtt_sample, &self.rtt);
        }
    }

    /// RFC 3522: undoes the RTO and returns true if `ack` answers the original transmission.
    #[cold]
    fn check_spurious_rto(&mut self, ack: &Ack) -> bool {
        let rto_timestamp = self.rto_timestamp.take_if(|_| !ack.acked.is_empty());
        let is_spurious = (rto_timestamp.zip(ack.timestamp_echo))
            .is_some_and(|(sent, echoed)| sent.wrapping_sub(echoed) as i32 > 0);
        if is_spurious {
            self.queue.replace_status(Status::Lost, Status::InFlight);
            self.undo_reduction();
        }
        is_spurious
    }

    /// The slow path of [`Self::on_ack`].
    #[inline(never)]
    fn update_phase(
        &mut self,
        now: Nanos,
        ack: &Ack,
        dsack: Option<Range<i64>>,
        has_delivered: bool,
        mss: usize,
    ) {
        let snd_una = ack.acked.end;
        // A probe repeats the last acknowledged byte. A D-SACK of an earlier byte answers an
        // earlier probe, which was sent before the data now in flight, and so indicates no loss.
        let is_probe_reply = match &dsack {
            _ if has_delivered => false,
            Some(block) => *block == (snd_una - 1..snd_una),
            None => ack.is_duplicate,
        };
        let probe_sent_at = self.probe_sent_at.take_if(|_| is_probe_reply);
        if let Some(block) = dsack.filter(|block| block.end - block.start > 1) {
            self.on_dsack(block);
        }
        if snd_una >= self.recovery_point {
            self.phase = Phase::Open;
        }
        // RFC 8985 §7.4: the probe repaired a loss, unless the peer has reported it as a duplicate.
        let has_repaired_loss = (self.tail_probe_end)
            .take_if(|end| snd_una > *end || snd_una == *end && is_probe_reply)
            .is_some_and(|end| snd_una > end);
        // RFC 3168 §6.1.2: react once for each window of data.
        if self.phase == Phase::Open && snd_una > self.recovery_point {
            if ack.has_ece {
                self.reduce_window(Signal::EcnMark, Phase::WindowReduced, ack.snd_nxt);
            } else if has_repaired_loss {
                self.reduce_window(Signal::Loss, Phase::WindowReduced, ack.snd_nxt);
            }
        }
        if self.is_sack_enabled {
            probe_sent_at.inspect(|&sent_at| self.rack.on_probe_reply(now, sent_at));
            self.needs_loss_detection = !self.queue.is_empty();
        } else {
            self.detect_loss_without_sack(ack, probe_sent_at, mss);
        }
    }

    /// RFC 3708: undoes the reduction of cwnd if every retransmission was spurious.
    fn on_dsack(&mut self, block: Range<i64>) {
        if block.end == self.last_tail_probe_end {
            (self.tail_probe_end, self.last_tail_probe_end) = (None, -1);
        } else if self.unconfirmed_retransmit_len > 0
            && block.start >= self.first_retransmitted
            && block.end <= self.recovery_point
        {
            self.rack.on_spurious_retransmission(&self.rtt);
            self.unconfirmed_retransmit_len -= block.end - block.start;
            if self.unconfirmed_retransmit_len <= 0 && self.queue.lost_len() == 0 {
                self.undo_reduction();
            }
        }
    }

    /// Restores cwnd after a reduction whose cause was not congestion.
    pub fn undo_reduction(&mut self) {
        if self.congestion.undo_reduction() {
            (self.phase, self.reduced_at) = (Phase::Open, 0);
        }
    }

    fn reduce_window(&mut self, signal: Signal, phase: Phase, snd_nxt: i64) {
        if self.phase == Phase::Open {
            (self.unconfirmed_retransmit_len, self.first_retransmitted) = (0, i64::MAX);
            self.congestion.save_for_undo();
        }
        self.congestion.reduce_window(signal);
        (self.phase, self.recovery_point) = (phase, snd_nxt);
        (self.reduced_at, self.tail_probe_end) = (self.last_sent_at, None);
    }

    /// Handles the loss of data that was sent at `sent_at`.
    fn on_loss(&mut self, sent_at: Nanos, snd_nxt: i64) {
        if self.phase == Phase::RtoRecovery {
            return;
        }
        if matches!(self.phase, Phase::Open | Phase::WindowReduced) {
            self.rack.on_recovery_start();
            self.is_fast_retransmit_due = true;
        }
        // Without SACK, a partial ACK reveals losses of the same window (RFC 6582 §3.2).
        if self.phase == Phase::Open || self.is_sack_enabled && sent_at > self.reduced_at {
            self.reduce_window(Signal::Loss, Phase::FastRecovery, snd_nxt);
        }
        self.phase = Phase::FastRecovery;
    }

    /// RFC 6582: the third duplicate ACK, a partial ACK or a probe reply marks one segment lost.
    fn detect_loss_without_sack(&mut self, ack: &Ack, probe_sent_at: Option<Nanos>, mss: usize) {
        let Some(&head) = self.queue.get(0) else {
            self.duplicate_acked_len = 0;
            return;
        };
        let (acked_len, segment_len) = (ack.acked.end - ack.acked.start, mss as i64);
        self.duplicate_acked_len = match self.phase {
            Phase::RtoRecovery => 0,
            _ if ack.is_duplicate => self.duplicate_acked_len + segment_len,
            Phase::FastRecovery => {
                (self.duplicate_acked_len - (acked_len - segment_len).max(0)).max(0)
            }
            _ if acked_len > 0 => 0,
            _ => self.duplicate_acked_len,
        };
        let is_lost = match self.phase {
            _ if probe_sent_at.is_some_and(|sent_at| sent_at > head.sent_at) => true,
            Phase::RtoRecovery => false,
            Phase::FastRecovery => acked_len > 0,
            // Replies to earlier probes are duplicate ACKs too, but they need no data in flight.
            Phase::Open | Phase::WindowReduced => {
                self.duplicate_acked_len >= DUP_THRESH * segment_len
                    && head.burst.get_segment_end(head.burst.start, mss) < ack.snd_nxt
            }
        };
        if is_lost && head.status == Status::InFlight {
            (self.queue).split(0, head.burst.get_segment_end(head.burst.start, mss));
            self.queue.set_status(0, Status::Lost);
            self.on_loss(head.sent_at, ack.snd_nxt);
            self.is_fast_retransmit_due = true;
        }
    }

    /// Runs RACK, once for all ACKs of a poll iteration.
    pub fn detect_loss(&mut self, now: Nanos, snd_nxt: i64, mss: usize) {
        if std::mem::take(&mut self.needs_loss_detection) {
            let is_loss_likely = matches!(self.phase, Phase::FastRecovery | Phase::RtoRecovery)
                || self.queue.sacked_len() >= DUP_THRESH * mss as i64;
            let detection =
                (self.rack).detect_loss(now, &mut self.queue, &self.rtt, is_loss_likely);
            self.reorder_deadline = detection.deadline;
            if let Some(sent_at) = detection.newest_loss {
                self.on_loss(sent_at, snd_nxt);
            }
        }
    }

    /// Marks all data in flight lost, because its segments exceeded the path MTU.
    pub fn on_mss_reduced(&mut self) {
        self.queue.replace_status(Status::InFlight, Status::Lost);
        self.probe_backoff = 0;
    }

    #[inline]
    pub fn deadline(&self) -> Nanos {
        (self.reorder_deadline.min(self.probe_deadline)).min(self.rto_deadline)
    }

    /// Starts the timers that are not running. Call it while data or a FIN is unacknowledged.
    #[inline]
    pub fn start_timers(&mut self, now: Nanos) {
        if self.probe_deadline == NEVER {
            let interval = self.rtt.probe_timeout() << self.probe_backoff;
            let max_interval = MAX_PROBE_INTERVAL.max(self.rtt.probe_timeout());
            self.probe_deadline = now + interval.min(max_interval);
        }
        if self.rto_deadline == NEVER && !self.queue.is_empty() {
            self.rto_deadline = now + (self.rtt.rto() << self.rto_backoff);
        }
    }

    /// Stops the timers. Call it when everything is acknowledged.
    #[inline]
    pub fn stop_timers(&mut self) {
        (self.reorder_deadline, self.probe_deadline) = (NEVER, NEVER);
    }

    /// Runs the expired timers, and returns the probe to send. `timestamp` is the current TSval.
    pub fn handle_timeout(
        &mut self,
        now: Nanos,
        timestamp: u32,
        flight: Range<i64>,
        mss: usize,
    ) -> Option<Probe> {
        if now >= self.reorder_deadline {
            (self.reorder_deadline, self.needs_loss_detection) = (NEVER, true);
        }
        if now < self.probe_deadline {
            if now >= self.rto_deadline {
                self.on_rto(timestamp, flight.end);
            }
            return None;
        }
        if now >= self.rto_deadline {
            // This process may have been suspended, so the peer gets time to answer the probe.
            self.rto_deadline = now + self.rtt.probe_timeout() / 2;
        }
        let is_tail_probe = self.is_sack_enabled
            && self.phase == Phase::Open
            && self.probe_backoff == 0
            && self.tail_probe_end.is_none()
            && self.queue.sacked_len() + self.queue.lost_len() == 0
            && flight.end - flight.start > mss as i64;
        self.probe_deadline = NEVER;
        self.probe_backoff = MAX_BACKOFF.min(self.probe_backoff + 1);
        Some(match is_tail_probe {
            true => Probe::LastSegment,
            false => Probe::OldByte,
        })
    }

    /// RFC 6298 §5.4 to §5.6.
    fn on_rto(&mut self, timestamp: u32, snd_nxt: i64) {
        // The peer has discarded data that it had SACKed (RFC 2018 §8).
        if (self.queue.get(0)).is_some_and(|head| head.status == Status::Sacked) {
            self.queue.replace_status(Status::Sacked, Status::Lost);
        }
        self.queue.replace_status(Status::InFlight, Status::Lost);
        if !std::mem::replace(&mut self.has_rto_expired, true) {
            self.rto_timestamp = (self.phase == Phase::Open).then_some(timestamp);
            self.reduce_window(Signal::Timeout, Phase::RtoRecovery, snd_nxt);
        }
        (self.rto_deadline, self.duplicate_acked_len) = (NEVER, 0);
        self.rto_backoff = MAX_BACKOFF.min(self.rto_backoff + 1);
    }

    /// Frees unused memory.
    pub fn shrink(&mut self) {
        self.queue.shrink();
    }
}
