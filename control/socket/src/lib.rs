//! The system calls behind connections on the kernel's TCP: the traits of [`rnic_shard::socket`].
//!
//! The [`SocketService`] in an RNIC's process opens every socket, and closes it last. A shard, which
//! may be in an attached program, moves the data with a [`TcpSocket`] and an [`EpollPoller`].

mod monitor;
mod options;
mod poller;
mod service;
mod tcp_socket;

pub use options::TcpOptions;
pub use poller::EpollPoller;
pub use service::SocketService;
pub use tcp_socket::TcpSocket;
