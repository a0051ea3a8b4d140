//! The unit of the shard's timers: nanoseconds since its epoch.

pub(crate) use rnic_tcp::{NEVER, Nanos, to_nanos};
