//! The flushing of inbound segments that were buffered to share a system call.
//!
//! A message's last segment is never buffered, so its CQE and its ACK need no flush.

use rnic_qp::EngineContext;

use super::Stream;
use crate::ddp::Msn;
use crate::error::StreamError;
use crate::rdmap::{Opcode, Segment};

/// The inbound message to which a segment belongs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MessageId {
    Write,
    ReadResponse,
    Send(Msn),
    /// A control message, which accesses no registered memory.
    Control,
    Other,
}

impl MessageId {
    #[inline(always)]
    pub(super) fn from_segment(segment: &Segment) -> Self {
        match segment {
            Segment::Tagged(segment) if segment.opcode == Opcode::Write => Self::Write,
            Segment::Tagged(_) => Self::ReadResponse,
            Segment::Untagged(segment) if segment.opcode == Opcode::ControlMessage => Self::Control,
            Segment::Untagged(segment) if segment.opcode.queue() == Opcode::Send.queue() => {
                Self::Send(segment.header.msn)
            }
            Segment::Untagged(_) => Self::Other,
        }
    }
}

impl Stream {
    /// Stores all buffered segments. Call it for each QP that
    /// [`pop_unflushed_qp`](rnic_queues::CopyBuffers::pop_unflushed_qp) returns. Returns false if the
    /// stream has ended.
    pub fn flush_buffers(&mut self, context: &mut EngineContext) -> bool {
        self.flush_buffers_before(context, MessageId::Other)
    }

    /// Stores the buffered segments of the messages other than `next`, so that interleaved messages
    /// access memory in stream order. Returns false if the stream has ended.
    #[inline(never)]
    pub(super) fn flush_buffers_before(
        &mut self,
        context: &mut EngineContext,
        next: MessageId,
    ) -> bool {
        // The buffers of a stream that has ended are discarded: their WQEs have been flushed.
        if !self.state.has_ended()
            && next != MessageId::Control
            && let Err(error) = self.try_flush_buffers(context, next)
        {
            self.fail(context, error, &[]);
        }
        !self.state.has_ended()
    }

    fn try_flush_buffers(
        &mut self,
        context: &EngineContext,
        next: MessageId,
    ) -> Result<(), StreamError> {
        let memory = self.qp.memory(context);
        if next != MessageId::Write {
            self.receiver.flush_write_buffer(memory)?;
        }
        if next != MessageId::ReadResponse {
            self.requester.flush_response_buffer(context, &self.qp)?;
        }
        let next_msn = match next {
            MessageId::Send(msn) => Some(msn),
            _ => None,
        };
        self.receiver.flush_send_buffers(memory, next_msn)
    }
}
