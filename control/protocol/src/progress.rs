//! The calls through which an application's own threads run a shard.

use rnic_queues::AppId;

/// A shard in the application's process: an embedded RNIC's only shard, or a local shard.
pub trait InlineProgress: Send + Sync {
    /// Runs one poll iteration. Called when a CQ or a channel is empty. Returns whether it executed
    /// a peer's one-sided operation, which produces no CQE.
    fn poll(&self) -> bool;

    /// Counts as a [`Self::poll`], but runs no iteration. Called by an application that is still
    /// handling its last completions, so that the progress thread leaves the shard to it.
    fn skip_poll(&self);

    /// Transmits the new WQEs of the QP in `doorbell_slot` of `app`. Returns false if the QP is not
    /// connected on this shard or they are left for a batch. The caller must then ring its doorbell.
    fn transmit(&self, app: AppId, doorbell_slot: u32) -> bool;

    /// Makes the progress thread responsible for the shard, because the application may block. It
    /// does nothing while the application makes its waits through [`Self::poll_until`].
    fn prepare_to_block(&self);

    /// Polls until `is_done`, and returns true. After a short time it makes the progress thread
    /// responsible for the shard instead, and returns false: the caller may then block.
    fn poll_until(&self, is_done: &mut dyn FnMut() -> bool) -> bool;
}
