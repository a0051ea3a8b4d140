//! The untagged queue whose buffers are receive WQEs (RFC 5041 §5.3, §5.4): MSN checks, buffer
//! assignment, placement, and delivery in MSN order.

use std::collections::VecDeque;
use std::time::Duration;

use rnic_qp::{EngineContext, QpMemory, QueuePair, ReceiveAllocator, ReceiveBuffer};
use rnic_queues::{Completion, QpSpec, Status};

use super::header::UntaggedHeader;
use super::msn::Msn;
use super::placed_ranges::PlacedRanges;
use crate::error::StreamError;

/// The maximum number of messages in progress on one stream.
const MAX_OPEN_MESSAGES: u32 = 8;

/// How far each new byte extends a message's timeout. A peer below 64 KB/s cannot keep a buffer.
const TIME_CREDIT_PER_BYTE: Duration = Duration::from_micros(16);

/// A message that has a buffer and has not been delivered.
#[derive(Debug)]
pub(crate) struct OpenMessage {
    buffer: ReceiveBuffer,
    placed: PlacedRanges,
    /// The number of tagged messages that began before it, and so are delivered before it.
    preceding_tagged_count: u64,
    /// Set once the message is complete.
    cqe: Option<Completion>,
    /// The status of its CQE if the stream ends before it is delivered.
    flush_status: Status,
}

#[derive(Debug)]
pub(crate) struct UntaggedQueue {
    /// The MSN of the next message to deliver.
    next_msn: Msn,
    /// Indexed by MSN, from `next_msn`. A message that was skipped has no buffer yet.
    open: VecDeque<Option<OpenMessage>>,
    delivered_count: u64,
    /// The time up to which the oldest open message has sustained the minimum rate.
    last_progress: Duration,
    allocator: ReceiveAllocator,
}

impl UntaggedQueue {
    pub fn new(qp: &QueuePair, first_msn: Msn) -> Self {
        Self {
            next_msn: first_msn,
            open: VecDeque::with_capacity(1),
            delivered_count: 0,
            last_progress: Duration::ZERO,
            allocator: ReceiveAllocator::new(qp),
        }
    }

    #[inline]
    pub fn next_msn(&self) -> Msn {
        self.next_msn
    }

    /// Consumes the MSN of a message that needs no buffer.
    pub fn skip_message(&mut self) {
        self.next_msn = self.next_msn.plus(1);
    }

    /// Counts the next message, which has no buffer, as delivered.
    pub fn drop_message(&mut self) {
        self.skip_message();
        self.delivered_count += 1;
    }

    #[inline]
    pub fn delivered_count(&self) -> u64 {
        self.delivered_count
    }

    #[inline]
    pub fn started_count(&self) -> u64 {
        self.delivered_count + self.open.len() as u64
    }

    /// The time of the last progress, if a message is open.
    #[inline]
    pub fn last_progress(&self) -> Option<Duration> {
        (!self.open.is_empty()).then_some(self.last_progress)
    }

    /// Checks `msn` before a buffer is taken for it (RFC 5041 §7.1). Returns the message's index.
    #[inline]
    pub fn check_msn(&self, spec: &QpSpec, msn: Msn) -> Result<usize, StreamError> {
        let (index, open_count) = (msn.since(self.next_msn), self.open.len() as u32);
        let is_in_range = match self.open.get(index as usize) {
            Some(slot) => slot.as_ref().is_none_or(|message| message.cqe.is_none()),
            None if index == 0 => true,
            None if index == open_count && index >= get_open_limit(spec) => {
                return Err(StreamError::TooManyOpen);
            }
            None if index == open_count => true,
            None => {
                index < get_open_limit(spec) && spec.receive.has_at_least(index - open_count + 1)
            }
        };
        if is_in_range {
            return Ok(index as usize);
        }
        Err(StreamError::Msn {
            expected: self.next_msn.0,
            found: msn.0,
        })
    }

    /// Assigns a receive WQE to the message at `index`, unless it has one. After
    /// [`StreamError::NoReceive`], the call can be repeated.
    #[inline(always)]
    pub fn assign_receive_wqe(
        &mut self,
        context: &mut EngineContext,
        qp: &QueuePair,
        index: usize,
        preceding_tagged_count: u64,
    ) -> Result<(), StreamError> {
        if self.open.get(index).is_some_and(Option::is_some) {
            return Ok(());
        }
        // A QP's own WQEs are assigned in MSN order. An SRQ's go only to messages that have arrived.
        let first = match qp.spec().shared {
            Some(_) => index,
            None => self.open.len(),
        };
        for slot in first..=index {
            let Some(wqe) = self.allocator.claim_wqe(context, qp)? else {
                return Err(StreamError::NoReceive);
            };
            let message = OpenMessage {
                buffer: ReceiveBuffer::new(wqe),
                placed: PlacedRanges::default(),
                preceding_tagged_count,
                cqe: None,
                flush_status: Status::Flushed,
            };
            if self.open.is_empty() {
                self.last_progress = context.now;
            }
            while self.open.len() <= slot {
                self.open.push_back(None);
            }
            self.open[slot] = Some(message);
        }
        Ok(())
    }

    /// The message at `index`, which must have a receive WQE.
    #[inline(always)]
    pub fn get_message(&mut self, index: usize) -> Result<&mut OpenMessage, StreamError> {
        self.open
            .get_mut(index)
            .and_then(Option::as_mut)
            .ok_or(StreamError::NoReceive)
    }

    /// Places a segment of the message at `index`, and returns that message.
    #[inline(always)]
    pub fn place_segment(
        &mut self,
        context: &EngineContext,
        qp: &QueuePair,
        index: usize,
        header: &UntaggedHeader,
        payload: &[u8],
    ) -> Result<&mut OpenMessage, StreamError> {
        let Some(Some(message)) = self.open.get_mut(index) else {
            return Err(StreamError::NoReceive);
        };
        let has_new_bytes = (message.place_segment(qp.memory(context), header, payload))
            .inspect_err(|error| message.record_error(error))?;
        if has_new_bytes && index == 0 {
            let credit = TIME_CREDIT_PER_BYTE * payload.len() as u32;
            self.last_progress = context.now.min(self.last_progress + credit);
        }
        Ok(message)
    }

    /// Stores the buffered segments of every message except the one with `excluded_msn`.
    pub fn flush_buffers(
        &mut self,
        memory: QpMemory,
        excluded_msn: Option<Msn>,
    ) -> Result<(), StreamError> {
        for (index, slot) in (0..).zip(&mut self.open) {
            if let Some(message) = slot
                && excluded_msn != Some(self.next_msn.plus(index))
            {
                (message
                    .buffer
                    .flush_buffer(memory)
                    .map_err(StreamError::from))
                .inspect_err(|error| message.record_error(error))?;
            }
        }
        Ok(())
    }

    /// The CQE of the oldest message, if it is complete and no tagged message must precede it.
    #[inline(always)]
    pub fn peek_deliverable(&self, delivered_tagged_count: u64) -> Option<&Completion> {
        let message = self.open.front()?.as_ref()?;
        message
            .cqe
            .as_ref()
            .filter(|_| message.preceding_tagged_count <= delivered_tagged_count)
    }

    /// Removes the oldest message, after its CQE has been delivered.
    #[inline(always)]
    pub fn pop_delivered(&mut self, now: Duration) {
        self.open.pop_front();
        self.next_msn = self.next_msn.plus(1);
        self.delivered_count += 1;
        self.last_progress = now;
    }

    /// Completes in error the receive WQEs of all open messages.
    pub fn flush(&mut self, context: &mut EngineContext, qp: &QueuePair) {
        for message in self.open.drain(..).flatten() {
            qp.fail_receive(context, message.wr_id(), message.flush_status);
        }
    }
}

impl OpenMessage {
    #[inline]
    pub fn wr_id(&self) -> u64 {
        self.buffer.wr_id()
    }

    #[inline]
    pub fn has_placed_bytes(&self) -> bool {
        !self.placed.is_exactly(0)
    }

    /// Marks the message complete, with the CQE that its delivery reports.
    #[inline(always)]
    pub fn set_cqe(&mut self, cqe: Completion) {
        self.cqe = Some(cqe);
    }

    #[cold]
    fn record_error(&mut self, error: &StreamError) {
        self.flush_status = error.receive_status().unwrap_or(Status::Flushed);
    }

    /// Returns whether the segment contained bytes that had not been placed before.
    #[inline(always)]
    fn place_segment(
        &mut self,
        memory: QpMemory,
        &UntaggedHeader {
            offset, is_last, ..
        }: &UntaggedHeader,
        payload: &[u8],
    ) -> Result<bool, StreamError> {
        let end = self.buffer.check_bounds(offset, payload.len())?;
        let has_new_bytes = self.placed.add(offset..end)?;
        // A hole would expose the buffer's previous contents as message data.
        if is_last && !self.placed.is_exactly(end) {
            return Err(StreamError::Hole { is_tagged: false });
        }
        self.buffer
            .store_segment(memory, offset, payload, is_last)?;
        Ok(has_new_bytes)
    }
}

/// A stream may hold a quarter of an SRQ, or three WQEs if that leaves one for other streams.
fn get_open_limit(spec: &QpSpec) -> u32 {
    let depth = spec.receive.depth();
    match spec.shared {
        Some(_) => (depth / 4)
            .max(depth.saturating_sub(1).min(3))
            .clamp(1, MAX_OPEN_MESSAGES),
        None => MAX_OPEN_MESSAGES,
    }
}
