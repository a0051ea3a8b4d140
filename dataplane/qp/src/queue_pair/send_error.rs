//! The send queue error (SQE) state of UD and UC QPs: send WQEs are flushed, and receives continue.

use rnic_queues::{QpType, Status};

use super::QueuePair;
use crate::{EngineContext, QpError, QpEvent};

impl QueuePair {
    /// If `error` is that of an unreliable QP's oldest send WQE, completes that WQE, enters the SQE
    /// state and returns true. No part of the WQE's message may have been sent.
    #[cold]
    pub fn try_halt_send_queue(&mut self, context: &mut EngineContext, error: QpError) -> bool {
        let (QpType::Ud | QpType::Uc, Some(status)) = (self.spec.qp_type, error.send_status())
        else {
            return false;
        };
        self.send_queue.halt();
        self.raise_event(context, QpEvent::SendQueueError(error));
        self.fail_oldest_send(context, status)
    }

    /// Flushes the oldest send WQE if it was posted in or before the SQE state. Returns whether it did.
    /// That WQE must have been seen to be posted, and not have been started.
    #[inline]
    pub fn try_flush_halted_send(&mut self, context: &mut EngineContext) -> bool {
        self.send_queue.should_flush_oldest() && self.fail_oldest_send(context, Status::Flushed)
    }
}
