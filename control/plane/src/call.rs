//! The state of a call that has to wait for shards.

use rnic_protocol::Reply;
use rnic_queues::{QpId, QpSpec};

use crate::shards::{Barrier, ShardId, Shards};

/// The progress of a call.
#[derive(Debug)]
pub enum CallStatus {
    /// The call has completed.
    Ready(Reply),
    /// Poll the shards, then pass this to [`ControlPlane::resume`](crate::ControlPlane::resume).
    Waiting(PendingCall),
}

/// A call that waits until shards have executed its commands.
#[derive(Debug)]
pub struct PendingCall {
    pub(crate) barrier: Barrier,
    pub(crate) continuation: Continuation,
}

/// What remains to be done once the barrier has been passed.
#[derive(Debug)]
pub(crate) enum Continuation {
    Reply(Reply),
    /// Discard the WQEs of a QP that has been reset.
    DiscardWqes(Box<QpSpec>),
    QueryQp(QpId),
    /// Collect the shards' reports with this token.
    Statistics(u64),
    /// Collect the page of connections with this token.
    Connections(u64),
}

impl CallStatus {
    pub(crate) const DONE: Self = Self::Ready(Reply::Done);

    pub(crate) fn continue_after(barrier: Barrier, continuation: Continuation) -> Self {
        Self::Waiting(PendingCall {
            barrier,
            continuation,
        })
    }

    /// Replies once every shard has executed the commands sent so far.
    pub(crate) fn reply_after_all_shards(shards: &Shards, reply: Reply) -> Self {
        Self::continue_after(shards.create_global_barrier(), Continuation::Reply(reply))
    }

    /// Replies [`Reply::Done`] once `shard`, if any, has executed the commands sent so far.
    pub(crate) fn finish_after_shard(shards: &Shards, shard: Option<ShardId>) -> Self {
        Self::continue_after(
            shards.create_barrier(shard),
            Continuation::Reply(Reply::Done),
        )
    }
}
