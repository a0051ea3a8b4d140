//! The control plane, without IO.
//!
//! [`ControlPlane`] dispatches application requests and shard events to three components:
//!
//! - `objects`: the object table. Applications and their PDs, MRs, MWs, CQs, SRQs, QPs and quotas.
//! - `cm`: the connection manager. Endpoints, connections, and QP state transitions.
//!   It also joins the local shards of two attached programs with a ring.
//! - `inspector`: statistics, packet capture and management datagrams.
//!
//! The caller opens a session with [`ControlPlane::open_session`] and passes each request to
//! [`ControlPlane::call`]. A request that needs the shards returns a [`PendingCall`], which the caller passes
//! to [`ControlPlane::resume`] until it has its reply. Call [`ControlPlane::poll`] whenever a shard
//! has pending events, and at [`ControlPlane::deadline`].

#![forbid(unsafe_code)]

mod call;
mod cm;
mod datagram;
mod failure_log;
mod host;
mod ids;
mod inspector;
mod objects;
mod params;
mod plane;
mod shards;

pub use call::{CallStatus, PendingCall};
pub use host::{HostAddress, HostSystem};
pub use params::{to_link_params, to_shard_params, to_socket_params, to_tcp_params};
pub use plane::ControlPlane;
