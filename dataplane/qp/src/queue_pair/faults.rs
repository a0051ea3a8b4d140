//! Injected faults in the oldest send WQE, which is posted and has not started.

use rnic_queues::SendWqe;

use super::QueuePair;
use crate::{EngineContext, QpError, WqeError};

impl QueuePair {
    /// Completes that WQE as if its message had been sent and lost.
    pub fn complete_unsent(&mut self, context: &mut EngineContext) -> Result<(), QpError> {
        if self.try_flush_halted_send(context) {
            return Ok(());
        }
        let SendWqe { work, len, .. } = self.reload_send_wqe(self.send_queue.oldest())?;
        self.complete_send(context, &work, len)
    }

    /// Makes `error` that WQE's.
    pub fn attach_oldest_wr_id(&self, error: WqeError) -> QpError {
        (self.reload_send_wqe(self.send_queue.oldest())).map_or_else(
            |malformed| malformed,
            |wqe| error.with_wr_id(wqe.work.wr_id),
        )
    }
}
