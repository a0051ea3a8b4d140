//! The simulator: real shards and control planes, on a virtual clock and a network with injected
//! faults.
//!
//! A [`Network`] connects hosts, each of which has [`App`]s that own [`TestQp`]s. A [`Peer`] is a
//! plain TCP host, through which a test sends arbitrary bytes. [`model`] checks random workloads
//! against a reference model. A run is determined by its seed. A shard is polled only when a real
//! thread would have been woken, so a lost wakeup shows as a stall. An application may have a
//! local shard, as an attached program does.

#![forbid(unsafe_code)]

mod app;
mod host;
mod local_shard;
pub mod model;
mod network;
mod peer;
mod qp;
mod wake_flag;

pub use app::{App, Region};
pub use local_shard::PeerMemory;
pub use network::{Network, create_config};
pub use peer::{Peer, Socket};
pub use qp::{Cq, TestQp};
pub use rnic_link::testing::Conditions;
