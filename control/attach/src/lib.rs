//! Lets programs in other processes use a running RNIC.
//!
//! Requests, replies and events use a Unix socket, whose permissions determine who may attach. The
//! rings are in a shared heap, whose descriptor is passed in the handshake. Closing the socket
//! frees all of the program's objects. The server validates everything that a [`Client`] sends.
//!
//! A client runs a local shard, for its connections to the RNIC's other programs.
//!
//! The server requires the default feature `server`, which links the control plane and DPDK.

mod client;
mod control_socket;
mod discovery;
mod error;
mod inherited;
mod local;
mod message;
mod paths;
#[cfg(feature = "server")]
mod server;
mod socket;
mod supervision;
mod wire;

pub use client::Client;
pub use discovery::{find_running_socket, find_socket_to_inspect};
pub use error::{Error, Refusal};
pub use inherited::describe_inherited_socket;
pub use local::{LocalQueues, Translation};
pub use paths::{SYSTEM_SOCKET, ensure_runtime_directory};
pub use rnic_config::HostNetworkRequest;
#[cfg(feature = "server")]
pub use server::{
    Server, ensure_dataplane, raise_descriptor_limit, run_private, serve, serve_embedded,
};
pub use supervision::{SupervisedProgram, Supervision, SupervisorSocket, describe_faults};
