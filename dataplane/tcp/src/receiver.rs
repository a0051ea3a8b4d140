//! The receive stream: its sequence variables (RFC 9293 §3.3.1), its window, and when and what to
//! acknowledge.
//!
//! In-order bytes go directly from the frame to the reader while nothing is buffered.

use std::ops::Range;

use crate::autotuning::Autotuner;
use crate::buffers::{Reservation, SHRINK_TIMEOUT};
use crate::clock::{MICROSECOND, NEVER, Nanos};
use crate::receive_buffer::ReceiveBuffer;
use crate::segment::{SackBlocks, unwrap_sequence};
use crate::stack::Stack;

/// The delayed ACK timeout.
const ACK_DELAY: Nanos = 50 * MICROSECOND;
/// An ACK is sent immediately once more than this many bytes, or more than one MSS, are
/// unacknowledged.
const MAX_UNACKED_BYTES: usize = 8 << 10;

/// The consumer of the receive stream.
pub trait Reader {
    /// Consumes a prefix of `bytes` and returns its length. The rest is offered again with the data
    /// that follows.
    fn consume(&mut self, bytes: &[u8]) -> usize;
    /// The minimum number of contiguous bytes that the next call to [`Self::consume`] needs. At most
    /// 100 KiB.
    fn min_read_len(&self) -> usize;
    /// Reports an out-of-order segment at stream offset `position`. Its bytes are offered again in
    /// order.
    fn preview_out_of_order(&mut self, position: u64, bytes: &[u8]);
}

pub(crate) struct Receiver {
    /// IRS + 1: the sequence number of position 0.
    first_sequence: u32,
    /// RCV.NXT. A FIN occupies one position.
    rcv_nxt: i64,
    rcv_wscale: u8,
    is_fin_received: bool,
    /// The acknowledged position in the last segment sent (Last.ACK.sent in RFC 7323).
    last_ack_sent: i64,
    advertised_right_edge: i64,
    ack_deadline: Nanos,
    /// Determines the window. Memory is allocated only for bytes that must be buffered.
    autotuner: Autotuner,
    /// Covers the whole window, which is never retracted: the peer completes work that fits it.
    reservation: Reservation,
    buffer: Option<Box<ReceiveBuffer>>,
    /// Copies of the buffer's state, which save the fast path a pointer load.
    unread_bytes: usize,
    has_gap: bool,
    last_store_time: Nanos,
    /// A position in each of the most recently changed SACK blocks, newest first.
    recent_sack_positions: [i64; 3],
}

impl Receiver {
    pub fn new(stack: &Stack) -> Self {
        let size = stack.params().receive_buffer;
        Self {
            first_sequence: 0,
            rcv_nxt: 0,
            rcv_wscale: (size.max.ilog2() + 1).saturating_sub(16) as u8,
            is_fin_received: false,
            last_ack_sent: 0,
            advertised_right_edge: 0,
            ack_deadline: NEVER,
            autotuner: Autotuner::new(size),
            reservation: Reservation::new(stack.pool()),
            buffer: None,
            unread_bytes: 0,
            has_gap: false,
            last_store_time: 0,
            recent_sack_positions: [-1; 3],
        }
    }

    #[inline]
    pub fn rcv_nxt(&self) -> i64 {
        self.rcv_nxt
    }

    #[inline]
    pub fn rcv_wnd(&self) -> usize {
        self.autotuner.size() - self.unread_bytes
    }

    /// The window when nothing is unread.
    #[inline]
    pub fn max_window(&self) -> usize {
        self.autotuner.size()
    }

    pub fn rcv_wscale(&self) -> u8 {
        self.rcv_wscale
    }

    #[inline]
    pub fn unread_bytes(&self) -> usize {
        self.unread_bytes
    }

    #[inline]
    pub fn has_gap(&self) -> bool {
        self.has_gap
    }

    #[inline]
    pub fn is_fin_received(&self) -> bool {
        self.is_fin_received
    }

    #[inline]
    pub fn last_ack_sent(&self) -> i64 {
        self.last_ack_sent
    }

    #[inline]
    pub fn ack_deadline(&self) -> Nanos {
        self.ack_deadline
    }

    #[inline]
    pub fn to_position(&self, sequence: u32) -> i64 {
        unwrap_sequence(sequence.wrapping_sub(self.first_sequence), self.rcv_nxt)
    }

    #[inline]
    fn to_sequence(&self, position: i64) -> u32 {
        self.first_sequence.wrapping_add(position as u32)
    }

    pub fn is_in_window(&self, position: i64) -> bool {
        (0..=self.rcv_wnd() as i64).contains(&(position - self.rcv_nxt))
    }

    /// Whether an RST at `position` resets the connection (RFC 5961 §3.2).
    pub fn is_exact_reset(&self, position: i64) -> bool {
        position == self.rcv_nxt || position == self.last_ack_sent
    }

    /// Applies the peer's SYN, whose sequence number is `irs`.
    pub fn on_syn_received(&mut self, irs: u32, uses_window_scale: bool) {
        self.first_sequence = irs.wrapping_add(1);
        if !uses_window_scale {
            self.rcv_wscale = 0;
        }
    }

    /// Accepts a FIN at `rcv_nxt`.
    pub fn on_fin_received(&mut self, now: Nanos) {
        self.rcv_nxt += 1;
        (self.is_fin_received, self.ack_deadline) = (true, now);
    }

    #[inline]
    fn window_field(&self) -> u16 {
        u16::try_from(self.rcv_wnd() >> self.rcv_wscale).unwrap_or(u16::MAX)
    }

    /// Returns the acknowledgment number and the window field for an outgoing segment.
    #[inline]
    pub fn get_ack_fields(&self) -> (u32, u16) {
        (self.to_sequence(self.rcv_nxt), self.window_field())
    }

    /// Yields the positions that have been received beyond a gap.
    fn iter_out_of_order(&self) -> impl Iterator<Item = Range<i64>> {
        (self
            .buffer
            .iter()
            .flat_map(|buffer| buffer.iter_out_of_order()))
        .map(|range| self.rcv_nxt + range.start as i64..self.rcv_nxt + range.end as i64)
    }

    /// Whether all of `range`, which lies beyond a gap, has been received.
    pub fn has_received(&self, range: Range<i64>) -> bool {
        (self.iter_out_of_order()).any(|block| block.start <= range.start && range.end <= block.end)
    }

    /// Returns the most recently changed SACK blocks (RFC 2018 §4), and then the lowest others.
    pub fn get_sack_blocks(&self) -> SackBlocks {
        let mut blocks = SackBlocks::default();
        let recent = (self.recent_sack_positions.iter()).filter_map(|position| {
            self.iter_out_of_order()
                .find(|range| range.contains(position))
        });
        for range in recent.chain(self.iter_out_of_order().take(blocks.len())) {
            let block = Some((self.to_sequence(range.start), self.to_sequence(range.end)));
            if let Some(slot) = (blocks.iter_mut()).find(|slot| slot.is_none() || **slot == block) {
                *slot = block;
            }
        }
        blocks
    }

    /// Records that a segment with the values of [`Self::get_ack_fields`] was sent.
    #[inline]
    pub fn on_ack_sent(&mut self) {
        self.last_ack_sent = self.rcv_nxt;
        self.advertised_right_edge =
            self.rcv_nxt + (i64::from(self.window_field()) << self.rcv_wscale);
        self.ack_deadline = NEVER;
    }

    /// Makes an ACK due at `now`.
    #[inline]
    pub fn request_ack(&mut self, now: Nanos) {
        self.ack_deadline = now;
    }

    #[inline]
    pub fn schedule_ack(&mut self, now: Nanos, mss: usize) {
        let is_overdue = self.rcv_nxt - self.last_ack_sent > mss.min(MAX_UNACKED_BYTES) as i64;
        let deadline = if is_overdue { now } else { now + ACK_DELAY };
        self.ack_deadline = self.ack_deadline.min(deadline);
    }

    /// Offers `bytes`, which start at `rcv_nxt`, to `reader` if nothing is buffered.
    #[inline]
    pub fn deliver_directly(&mut self, bytes: &[u8], reader: &mut impl Reader) {
        if self.unread_bytes == 0 && !self.has_gap {
            self.rcv_nxt += reader.consume(bytes) as i64;
        }
    }

    /// Adjusts the window to the path. `get_rtts` returns the minimum and the current RTT. A window
    /// stays within half of the free budget, so that later connections can grow too.
    #[inline]
    pub fn tune_window(
        &mut self,
        stack: &Stack,
        now: Nanos,
        get_rtts: impl FnOnce() -> (Nanos, Nanos),
    ) {
        let read_position = self.rcv_nxt - self.unread_bytes as i64;
        if self.autotuner.is_measurement_due(read_position) {
            let allow_size = |size: usize| {
                2 * size <= stack.pool().free_budget()
                    && (self.reservation).resize(size - stack.params().receive_buffer.initial)
            };
            (self.autotuner).finish_measurement(now, read_position, get_rtts(), allow_size);
        }
    }

    /// Buffers the part of `bytes` that is in the window. They start at `position`, which is at
    /// least `rcv_nxt`. Returns true if they extended the newest SACK block.
    pub fn store(&mut self, stack: &Stack, now: Nanos, position: i64, bytes: &[u8]) -> bool {
        let offset = (position - self.rcv_nxt) as usize;
        let len = bytes.len().min(self.rcv_wnd().saturating_sub(offset));
        if len > 0 && self.buffer.is_none() {
            let capacity = stack.params().receive_buffer.initial;
            self.buffer = ReceiveBuffer::new(stack.pool(), capacity).map(Box::new);
        }
        let Some(buffer) = self.buffer.as_mut().filter(|_| len > 0) else {
            return false;
        };
        let min_capacity = self.unread_bytes + offset + len;
        if min_capacity > buffer.capacity() && !buffer.grow(stack.pool(), min_capacity) {
            return false;
        }
        let Some(in_order_len) = buffer.store(offset, &bytes[..len]) else {
            return false;
        };
        self.rcv_nxt += in_order_len as i64;
        (self.unread_bytes, self.has_gap) = (buffer.unread_len(), buffer.has_gap());
        self.last_store_time = now;
        let extends_newest_block = offset > 0 && self.recent_sack_positions[0] == position - 1;
        if offset > 0 {
            if !extends_newest_block {
                self.recent_sack_positions.rotate_right(1);
            }
            self.recent_sack_positions[0] = position + len as i64 - 1;
        }
        extends_newest_block
    }

    /// Offers the buffered in-order bytes to `reader` until it stops consuming.
    pub fn deliver_buffered(&mut self, scratch: &mut [u8], reader: &mut impl Reader) {
        let Some(buffer) = &mut self.buffer else {
            return;
        };
        while buffer.unread_len() >= reader.min_read_len().max(1) {
            let min_len = reader.min_read_len();
            let consumed = reader.consume(buffer.peek(min_len, scratch));
            buffer.consume(consumed);
            if consumed == 0 && reader.min_read_len() <= min_len {
                break;
            }
        }
        let has_consumed = buffer.unread_len() < self.unread_bytes;
        self.unread_bytes = buffer.unread_len();
        // RFC 9293 §3.8.6.2.2: send a window update only after a substantial increase.
        let advertised = (self.advertised_right_edge - self.rcv_nxt).max(0);
        let window = i64::from(self.window_field()) << self.rcv_wscale;
        if has_consumed && window >= 2 * advertised + MAX_UNACKED_BYTES as i64 {
            self.ack_deadline = 0;
        }
    }

    /// The time at which to call [`Self::release_buffer`], or `NEVER` if it is in use or released.
    #[inline]
    pub fn shrink_deadline(&self) -> Nanos {
        match self.buffer.is_some() && self.unread_bytes == 0 && !self.has_gap {
            true => self.last_store_time + SHRINK_TIMEOUT,
            false => NEVER,
        }
    }

    /// Frees the buffer and the window's budget, when the connection has ended.
    pub fn close(&mut self) {
        self.release_buffer();
        self.reservation.resize(0);
    }

    /// Frees the buffer, and discards its contents.
    pub fn release_buffer(&mut self) {
        (self.buffer, self.unread_bytes, self.has_gap) = (None, 0, false);
    }
}
