//! A running RNIC: its port, its control plane, and the threads that drive its shards.
//!
//! [`Node::open`] starts no shard. [`Node::run`] then spawns one thread per shard, and
//! [`Node::embed`] lets the application's own calls poll the shard. The control plane has no
//! thread: the thread that polls a shard also processes that shard's events, and a control call
//! locks the control plane.

mod applications;
mod host;
mod management;
mod node;
mod port;
mod port_params;
mod running;
mod runtime;
mod session;
mod shard_thread;
mod socket_port;
mod sockets;

pub use host::{check_host, resolve_attach_group};
pub use management::{NodeInfo, Topic};
pub use node::Node;
pub use port::open_port;
pub use running::Running;
pub use session::Session;
pub use shard_thread::Guest;
