//! The statistics that shards report, as plain data.
//!
//! The dataplane fills these types and the control protocol carries them. They have their own crate
//! so that a client can decode them without linking the dataplane. Their field names are the JSON
//! fields of `rnic stat`.

#![forbid(unsafe_code)]

mod activity;
mod connection;
mod datagram;
mod shard;

pub use activity::{Activity, ActivityReport, ObjectKind};
pub use connection::{ConnId, ConnectionReport, ConnectionState};
pub use datagram::DatagramDrop;
pub use shard::{Counters, ShardReport, Traffic};
