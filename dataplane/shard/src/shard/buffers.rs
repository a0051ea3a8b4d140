//! The flush of inbound segments that were buffered to share a system call.

use super::Shard;
use crate::network::Network;
use crate::qp_registry::QpOwner;

impl<N: Network> Shard<N> {
    /// Stores the segments that the last burst left in buffers. No command may run before this.
    #[inline(always)]
    pub(super) fn flush_buffers(&mut self) {
        if self.cx.memory_mut().buffers().has_unflushed_qps() {
            self.flush_buffers_of_qps();
        }
    }

    #[inline(never)]
    fn flush_buffers_of_qps(&mut self) {
        while let Some(qp) = self.cx.memory_mut().buffers().pop_unflushed_qp() {
            if let Some(QpOwner::Transport(index)) = self.cx.qps_mut().get_owner(qp)
                && let Some(connection) = self.scheduler[index].get_connection()
                && !connection.flush_buffers(&mut self.cx)
            {
                self.scheduler.schedule(index);
            }
        }
    }
}
