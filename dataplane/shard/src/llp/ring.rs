//! A ring in shared memory as an LLP, between two programs on one machine.
//!
//! The ring holds whole FPDUs, and keeps them if the writer exits. So nothing is retransmitted, a
//! close needs no handshake, and no timeout applies to a peer that is only stopped.

use std::sync::Arc;

use rnic_queues::{DoorbellWriter, RingEnd, RingFault, Wake, Wakeup};

use super::{InputGate, Llp, LlpStatistics, TransmitStatus, Ulp};
use crate::time::{NEVER, Nanos};
use crate::{CapturedBytes, CloseReason};

/// The maximum length of an FPDU. The reader copies one out while the writer copies the next in.
const RECORD_LEN: usize = 16 << 10;
/// The maximum number of records that one scheduling quantum writes.
const QUANTUM_RECORDS: usize = RingEnd::CAPACITY / RECORD_LEN;
/// A ring frees its surplus pages this long after its last write.
const IDLE_TIMEOUT: Nanos = 1_000_000_000;

/// The doorbell and waker of another local shard.
pub struct Peer {
    pub doorbell: DoorbellWriter,
    pub wake: Arc<dyn Wake>,
}

/// The state that the rings of a shard share.
#[derive(Default)]
pub struct RingIo {
    pub now: Nanos,
    /// The entries that have written bytes, and whose acknowledgment is to be monitored.
    pub unacked_entries: Vec<usize>,
}

struct Ring {
    end: RingEnd,
    peer: Arc<Peer>,
    slot: u32,
}

impl Ring {
    #[inline]
    fn notify_peer(&self, is_needed: bool) {
        if is_needed {
            self.peer.doorbell.ring(0, self.slot);
        }
    }
}

pub struct RingLlp {
    /// The index of its scheduler entry.
    index: usize,
    input_gate: InputGate,
    /// `None` until the control plane has found the listener.
    ring: Option<Ring>,
    error: Option<CloseReason>,
    /// Whether the peer's process has dropped its end, or has died.
    is_peer_gone: bool,
    is_closed: bool,
    is_polled: bool,
    awaits_ack: bool,
    awaits_space: bool,
    /// Present while the entry is in [`RingIo::unacked_entries`]: the peer's progress at the last check.
    monitored_progress: Option<u64>,
    /// The peer's progress when it was last woken as stalled.
    stalled_progress: u64,
    /// When to free the ring's surplus pages.
    idle_deadline: Nanos,
}

impl RingLlp {
    /// Creates the LLP of the connection in scheduler entry `index`. It has no ring yet.
    pub fn new(index: usize, is_initiator: bool) -> Self {
        Self {
            index,
            input_gate: match is_initiator {
                true => InputGate::ClosesAfterReply,
                false => InputGate::Open,
            },
            ring: None,
            error: None,
            is_peer_gone: false,
            is_closed: false,
            is_polled: false,
            awaits_ack: false,
            awaits_space: false,
            monitored_progress: None,
            stalled_progress: u64::MAX,
            idle_deadline: NEVER,
        }
    }

    pub fn attach(&mut self, end: RingEnd, peer: Arc<Peer>, slot: u32) {
        self.ring = Some(Ring { end, peer, slot });
    }

    /// Returns the peer and the slot of its ring.
    pub fn get_slot(&self) -> Option<(&Arc<Peer>, u32)> {
        self.ring.as_ref().map(|ring| (&ring.peer, ring.slot))
    }

    /// Call [`Self::receive`] afterwards, for the peer's last bytes.
    pub fn mark_peer_gone(&mut self) {
        self.is_peer_gone = true;
        self.open_input();
    }

    /// Lets an initiator read beyond the MPA Reply. Call [`Self::receive`] afterwards.
    pub fn open_input(&mut self) {
        self.input_gate = InputGate::Open;
    }

    /// Whether [`Self::receive`] would find a change that the connection waits for.
    #[inline(always)]
    pub fn has_changed(&self) -> bool {
        matches!(&self.ring, Some(Ring { end, .. }) if (end.has_new_input()
            || self.awaits_ack && end.has_new_ack()
            || self.awaits_space && end.has_new_space()) && self.error.is_none() && self.input_gate != InputGate::Closed)
    }

    /// Loads the peer's state, and passes the new bytes to `ulp`.
    #[inline(always)]
    pub fn receive(&mut self, ulp: impl Ulp) {
        if self.input_gate == InputGate::Closed {
            return;
        }
        let needs_consumed = self.awaits_space || self.is_peer_gone;
        self.try_on_ring(|end| {
            end.refresh()?;
            if needs_consumed {
                end.refresh_consumed()?;
            }
            offer_unread_bytes(end, ulp)
        });
        if self.input_gate == InputGate::ClosesAfterReply
            && (self.ring.as_ref()).is_some_and(|ring| ring.end.read_len() > 0)
        {
            self.input_gate = InputGate::Closed;
        }
    }

    /// Runs `work` on the ring, unless there is none or it is corrupt.
    #[inline(always)]
    fn try_on_ring(&mut self, work: impl FnOnce(&mut RingEnd) -> Result<(), RingFault>) {
        if let (Some(ring), None) = (&mut self.ring, &self.error)
            && work(&mut ring.end).is_err()
        {
            self.error = Some(CloseReason::CorruptRing);
        }
    }

    /// Selects between polling and the doorbell. After that, check [`Self::has_changed`].
    pub fn set_polled(&mut self, is_polled: bool) {
        self.is_polled = is_polled;
        self.update_wakeup();
    }

    /// Requests the doorbell for the changes that the connection waits for.
    #[inline]
    fn update_wakeup(&mut self) {
        let wakeup = match self.is_polled {
            true => Wakeup::Never,
            false if self.awaits_ack || self.awaits_space => Wakeup::OnProgress,
            false => Wakeup::OnInput,
        };
        if let Some(ring) = self
            .ring
            .as_mut()
            .filter(|ring| ring.end.wakeup() != wakeup)
        {
            ring.end.set_wakeup(wakeup);
        }
    }

    /// Wakes the peer's progress thread if the peer has made no progress since the last call: its
    /// program has stopped polling, unless it `is_active` on other rings. Returns whether to call
    /// this again.
    pub fn check_peer_progress(&mut self, is_active: impl FnOnce(&Arc<Peer>) -> bool) -> bool {
        let (Some(previous), Some(Ring { end, peer, .. })) =
            (self.monitored_progress.take(), &self.ring)
        else {
            return false;
        };
        let (acked, consumed) = end.load_peer_progress();
        let progress = acked.wrapping_add(consumed);
        if acked == end.written_len() || progress == self.stalled_progress {
            return false;
        }
        if progress == previous && !is_active(peer) {
            self.stalled_progress = progress;
            peer.wake.wake();
            return false;
        }
        self.monitored_progress = Some(progress);
        true
    }

    /// Writes records from `ulp` until it has none, the ring is full or the quantum has expired.
    #[inline(always)]
    fn write_records(
        &mut self,
        io: &mut RingIo,
        ulp: &mut impl Ulp,
    ) -> Result<TransmitStatus, RingFault> {
        let is_discarding = self.is_peer_closed();
        let Some(ring) = &mut self.ring else {
            return Ok(TransmitStatus::Idle);
        };
        self.awaits_space = false;
        for count in 0..QUANTUM_RECORDS {
            if !ulp.is_ready() {
                return Ok(TransmitStatus::Idle);
            }
            if count > 0 {
                // A sleeping peer can start to read while the rest is written.
                let is_needed = count == 1 && ring.end.flush();
                ring.notify_peer(is_needed);
            }
            let (offset, opposite_offset) = (ring.end.written_len(), ring.end.read_len());
            let buffer = match is_discarding {
                true => ring.end.reserve_discarded(RECORD_LEN),
                false => ring.end.reserve(RECORD_LEN)?,
            };
            let Some(buffer) = buffer else {
                self.awaits_space = true;
                return Ok(TransmitStatus::Idle);
            };
            let len = ulp.write(buffer, RECORD_LEN);
            if len == 0 {
                // The ULP has executed local WQEs, or has found that its next WQE must wait.
                break;
            }
            if is_discarding {
                continue;
            }
            ulp.capture(|| CapturedBytes {
                is_outbound: true,
                offset,
                opposite_offset,
                bytes: buffer[..len].to_vec(),
            });
            ring.end.commit(len);
            if ring.end.has_surplus_pages() {
                self.idle_deadline = io.now + IDLE_TIMEOUT;
            }
            if self.monitored_progress.is_none() {
                self.monitored_progress = Some(u64::MAX);
                io.unacked_entries.push(self.index);
            }
        }
        Ok(match ulp.is_ready() {
            true => TransmitStatus::QuantumExpired,
            false => TransmitStatus::Idle,
        })
    }

    fn close_ring(&mut self, is_reset: bool) -> bool {
        let ring = self.ring.as_mut().filter(|_| !self.is_closed);
        self.is_closed = true;
        ring.map(|ring| {
            let is_needed = ring.end.close(is_reset);
            ring.notify_peer(is_needed);
        })
        .is_some()
    }
}

/// Offers one record at a time, so that the writer can reuse its space at once.
#[inline(always)]
fn offer_unread_bytes(end: &mut RingEnd, mut ulp: impl Ulp) -> Result<(), RingFault> {
    while end.unread_len() > 0 {
        let (offset, opposite_offset) = (end.read_len(), end.written_len());
        let (unread_len, min_len, copy) = (end.unread_len(), ulp.min_read_len(), &mut Vec::new());
        let offered = match end.peek()? {
            // An echo does not keep the boundaries of FPDUs, so a lap can end within one.
            bytes if bytes.len() < min_len.min(unread_len) => {
                *copy = end.copy_unread()?;
                &copy[..]
            }
            bytes => &bytes[..bytes.len().min(RECORD_LEN.max(min_len))],
        };
        let (len, has_more) = (ulp.consume(offered), offered.len() < unread_len);
        if len > 0 {
            ulp.capture(|| CapturedBytes {
                is_outbound: false,
                offset,
                opposite_offset,
                bytes: offered[..len].to_vec(),
            });
            end.set_checkpoint(ulp.get_accepted_count());
            end.consume(len);
        } else if !has_more || ulp.min_read_len() <= offered.len() {
            break;
        }
    }
    Ok(())
}

impl Llp for RingLlp {
    type Io<'a> = &'a mut RingIo;

    #[inline(always)]
    fn read(&mut self, _: &mut &mut RingIo, ulp: impl Ulp) {
        if self.unread_bytes() > 0 {
            self.try_on_ring(|end| offer_unread_bytes(end, ulp));
        }
    }

    #[inline(always)]
    fn transmit(&mut self, io: &mut &mut RingIo, mut ulp: impl Ulp) -> TransmitStatus {
        if self.is_closed || self.error.is_some() {
            return TransmitStatus::Idle;
        }
        let Ok(status) = self.write_records(io, &mut ulp) else {
            self.error = Some(CloseReason::CorruptRing);
            return TransmitStatus::Idle;
        };
        if let Some(ring) = &mut self.ring {
            let is_needed = ring.end.flush();
            ring.notify_peer(is_needed);
        }
        self.awaits_ack = ulp.awaits_credit();
        self.update_wakeup();
        if (self.awaits_ack || self.awaits_space) && !self.is_polled && self.has_changed() {
            // The peer may have made that change before it saw the request for a doorbell.
            self.receive(ulp);
            return TransmitStatus::QuantumExpired;
        }
        status
    }

    fn close(&mut self) -> bool {
        self.close_ring(false)
    }

    fn abort(mut self, _: &mut &mut RingIo) {
        self.close_ring(true);
    }

    #[inline]
    fn get_deadline(&self, _: &&mut RingIo) -> Nanos {
        self.idle_deadline
    }

    fn handle_timeout(&mut self, io: &mut &mut RingIo) {
        if io.now >= self.idle_deadline {
            self.try_on_ring(|end| end.free_pages());
            self.idle_deadline = match &self.ring {
                Some(ring) if ring.end.has_surplus_pages() => io.now + IDLE_TIMEOUT,
                _ => NEVER,
            };
        }
    }

    fn restart_stall_timer(&mut self) {}

    fn is_connecting(&self) -> bool {
        self.ring.is_none()
    }

    #[inline]
    fn is_established(&self) -> bool {
        self.ring.is_some() && !self.is_closed && self.get_error().is_none()
    }

    #[inline]
    fn get_error(&self) -> Option<CloseReason> {
        let is_reset = (self.ring.as_ref()).is_some_and(|ring| ring.end.is_peer_reset());
        (self.error.clone()).or(is_reset.then_some(CloseReason::RESET))
    }

    #[inline]
    fn is_peer_closed(&self) -> bool {
        self.is_peer_gone || (self.ring.as_ref()).is_some_and(|ring| ring.end.is_peer_closed())
    }

    #[inline]
    fn unread_bytes(&self) -> usize {
        self.ring.as_ref().map_or(0, |ring| ring.end.unread_len())
    }

    /// The ring keeps its bytes after this end is dropped.
    fn is_fully_acked(&self) -> bool {
        true
    }

    #[inline]
    fn is_send_window_closed(&self) -> bool {
        self.awaits_space
    }

    #[inline]
    fn get_window_credit(&self) -> i64 {
        i64::MAX
    }

    /// A Write completes once the peer has placed it, so that another channel may announce it.
    #[inline]
    fn get_write_credit(&self) -> i64 {
        // A peer that has died may have consumed bytes without acknowledging them.
        self.ring.as_ref().map_or(0, |Ring { end, .. }| {
            let placed_len = match self.is_peer_gone {
                true => end.acked_len().max(end.consumed_len()),
                false => end.acked_len(),
            };
            -((end.written_len() - placed_len) as i64)
        })
    }

    fn get_final_ack(&self) -> Option<u32> {
        let ring = self.ring.as_ref().filter(|_| self.is_peer_gone)?;
        Some(ring.end.load_peer_checkpoint())
    }

    #[inline]
    fn get_statistics(&self) -> LlpStatistics {
        let end = self.ring.as_ref().map(|ring| &ring.end);
        LlpStatistics {
            bytes_acked: end.map_or(0, RingEnd::consumed_len),
            bytes_received: end.map_or(0, RingEnd::received_len),
            retransmissions: 0,
            srtt: 0,
        }
    }
}
