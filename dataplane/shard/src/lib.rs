//! A shard: the part of the RNIC that runs on one CPU core, as a value that is polled.
//!
//! The caller runs [`Shard::poll`] until it returns false. If [`Shard::prepare_to_sleep`] then
//! returns true, the caller can sleep until [`Shard::deadline`]. The control plane holds the
//! [`ShardHandle`], through which it submits [`Command`]s and receives [`Event`]s.
//!
//! - `scheduler` has the ready list and the timers. Each of its entries is a `transport`.
//! - `qp_registry` maps doorbells to entries, and `polled_set` polls the most active rings.
//! - `connection` is the state machine of an iWARP connection. It runs over an `llp`.
//! - `datagram` routes the datagrams of UD QPs.
//! - `network` opens LLP connections and finds those with input. A shard in the dataplane has a
//!   [`TcpNetwork`]. The *local shard* in each attached program has a [`RingNetwork`].
//!   Either can also have a [`SocketNetwork`], whose system calls are the traits of [`socket`].

#![forbid(unsafe_code)]

mod close_reason;
mod command;
mod connection;
mod connection_table;
mod context;
mod datagram;
mod datagram_messages;
mod event;
mod fault_schedule;
mod flow;
mod listeners;
mod llp;
mod mailbox;
mod network;
mod params;
mod polled_set;
mod probe;
mod qp_registry;
mod scheduler;
mod shard;
pub mod socket;
mod time;
mod transport;
mod ud_transport;

pub use close_reason::CloseReason;
pub use command::{
    Command, ConnectionCommand, PassiveOpen, PeerId, QpCommand, RingCommand, RingId, TcpCommand,
};
pub use connection::REFUSED_RETRY_TIMEOUT;
pub use connection_table::MAX_PENDING;
pub use datagram::DatagramSocket;
pub use datagram_messages::{DatagramCommand, DatagramEvent, LinkPeer, QpPrefix};
pub use event::{CapturedBytes, Event, QpDisposition};
pub use listeners::{ListenerId, Listeners};
pub use mailbox::{CommandSequence, ShardHandle};
pub use network::{Network, PEER_MEMORY_LEN, RingNetwork, SocketNetwork, TcpNetwork};
pub use params::ShardParams;
pub use rnic_roce::Header as DatagramHeader;
pub use rnic_roce::packet::UdpEnvelope;
pub use rnic_stats::{ConnId, ConnectionReport, ConnectionState, ShardReport};
pub use shard::Shard;
