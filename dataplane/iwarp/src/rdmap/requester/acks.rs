//! The sender's state on a stream with acknowledgements.

use std::time::Duration;

use rnic_qp::RcRetryAttributes;
use rnic_queues::{Opcode as CqeOpcode, SendOp};

use crate::error::StreamError;

/// How many times an expired ACK timeout is ignored. Between two expiries the shard receives and
/// serves all other ready connections, so an ACK that its own backlog delayed still counts.
const ACK_TIMEOUT_RECHECKS: u8 = 4;

/// The counts are of Sends, Writes and Immediate Data messages, and wrap.
#[derive(Debug, Default)]
pub(super) struct AckTracker {
    acked_count: u32,
    /// The messages of the WQEs that have completed.
    completed_count: u32,
    rnr_retry_count: u8,
    first_rnr_retry_time: Duration,
    /// The ACK deadline that last expired, and how many times it has been ignored.
    expired_deadline: (Duration, u8),
}

impl AckTracker {
    /// Records that the peer has accepted `acked_count` of the `sent_count` messages.
    #[inline]
    pub fn handle_ack(&mut self, acked_count: u32, sent_count: u32) -> Result<(), StreamError> {
        let newly_acked = acked_count.wrapping_sub(self.acked_count);
        if newly_acked > sent_count.wrapping_sub(self.acked_count) {
            return Err(StreamError::ControlMessage);
        }
        if newly_acked > 0 {
            self.rnr_retry_count = 0;
        }
        self.acked_count = acked_count;
        Ok(())
    }

    pub fn acked_count(&self) -> u32 {
        self.acked_count
    }

    /// The number of acknowledged messages whose WQEs have not completed.
    #[inline]
    pub fn uncompleted_count(&self) -> u32 {
        self.acked_count.wrapping_sub(self.completed_count)
    }

    /// Accounts for the completion of the oldest WQE, `op`, if all its messages are acknowledged.
    #[inline]
    pub fn try_complete(&mut self, op: &SendOp) -> bool {
        let message_count = count_acked_messages(op);
        let is_acked = self.uncompleted_count() >= message_count;
        if is_acked {
            self.completed_count = self.completed_count.wrapping_add(message_count);
        }
        is_acked
    }

    /// Counts a retransmission after an RNR NAK, if `attributes` allow one.
    pub fn try_rnr_retry(&mut self, attributes: RcRetryAttributes, now: Duration) -> bool {
        if !attributes.allows_rnr_retry(self.rnr_retry_count) {
            return false;
        }
        if self.rnr_retry_count == 0 {
            self.first_rnr_retry_time = now;
        }
        self.rnr_retry_count = self.rnr_retry_count.saturating_add(1);
        true
    }

    /// The time of the first RNR NAK, while a Send is being retried.
    pub fn first_rnr_retry_time(&self) -> Option<Duration> {
        (self.rnr_retry_count > 0).then_some(self.first_rnr_retry_time)
    }

    /// Records an expiry of `deadline`. Returns true once it must no longer be ignored.
    pub fn confirm_timeout(&mut self, deadline: Duration) -> bool {
        self.expired_deadline = match self.expired_deadline {
            (expired, _) if expired != deadline => (deadline, 1),
            (_, ACK_TIMEOUT_RECHECKS..) => return true,
            (_, count) => (deadline, count + 1),
        };
        false
    }
}

/// How many messages of a WQE an ACK counts.
#[inline]
pub(super) fn count_acked_messages(op: &SendOp) -> u32 {
    match op {
        SendOp::WriteImmediate(..) => 2,
        SendOp::AtomicWrite(..) => 1,
        _ => matches!(op.opcode(), CqeOpcode::Send | CqeOpcode::Write).into(),
    }
}
