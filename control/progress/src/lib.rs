//! Runs a shard from several threads, in the dataplane or in an attached program.
//!
//! A [`ShardSlot`] holds a shard under a lock, and lets one thread sleep until it has work. An
//! [`InlineDriver`] runs that shard from the application's own calls, and from a progress thread while
//! the application does not poll.

mod batcher;
mod inline;
mod shard_slot;
mod shutdown;
mod wakeup;

pub use inline::{InlineDriver, ShardHost};
pub use shard_slot::{PendingEvents, ShardSlot};
pub use shutdown::Shutdown;
pub use wakeup::WakeupFd;
