//! The operations through which a shard injects faults into the send queue.

use rnic_qp::{EngineContext, WqeError};

use super::{Stream, StreamState};

impl Stream {
    /// Whether its send queue has WQEs that it will execute, or may get some.
    pub fn can_start_wqes(&self) -> bool {
        self.has_started
            && matches!(self.state, StreamState::Open | StreamState::Closing(_))
            && !self.requester.is_drained(&self.qp)
    }

    /// Starts no WQE from `index` on. No such WQE may have started.
    pub fn hold_wqes(&mut self, index: u32) {
        self.requester.hold_wqes(index);
    }

    /// Completes the oldest WQE, which is held back, and sends nothing for it.
    pub fn drop_oldest_wqe(&mut self, context: &mut EngineContext) {
        self.requester.skip_wqe();
        match self.qp.complete_unsent(context) {
            Ok(()) => self.try_finish_close(context),
            Err(error) => self.fail(context, error.into(), &[]),
        }
    }

    /// Fails the oldest WQE, which is held back, and terminates the stream.
    pub fn fail_oldest_wqe(&mut self, context: &mut EngineContext, error: WqeError) {
        self.fail(context, self.qp.attach_oldest_wr_id(error).into(), &[]);
    }
}
