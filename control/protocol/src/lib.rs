//! The control protocol between an application and an RNIC, which may be in another process.
//!
//! An application sends a [`Request`] on its [`ControlChannel`] and gets a [`Reply`] or an
//! [`Error`]. The RNIC delivers [`AsyncEvent`]s to the application's [`EventSink`]. WQEs and CQEs
//! do not use this protocol: they travel in the shared rings of `rnic-queues`.

#![deny(unsafe_code)]

#[allow(
    unsafe_code,
    reason = "it refers to memory that the application registers"
)]
mod channel;
pub mod checks;
mod connection;
mod device;
mod error;
mod lid;
mod local;
mod message;
mod progress;
mod queues;
mod registry;
mod session;
mod statistics;

pub use channel::{ControlChannel, MemoryRange};
pub use connection::{EndpointId, Failure, Params, PeerParams};
pub use device::{ClientInfo, Device, Limits};
pub use error::{Error, ErrorKind, Result};
pub use local::{LocalCommand, LocalShardSink, STAG_BATCH_SIZE, ShardEvent};
pub use message::{AsyncEvent, EventSink, Inspect, MrAttributes, Reply, Request};
pub use progress::InlineProgress;
pub use queues::{
    Capacity, HandPeer, QpChange, QpEvent, QpInitAttributes, QpLayout, QpState, QpStatus,
    XrcSrqAttributes,
};
pub use registry::MemoryRegistry;
pub use rnic_stats::{
    Activity, ActivityReport, ConnectionReport, ConnectionState, ObjectKind, ShardReport,
};
pub use session::{LocalShardInfo, SessionInfo};
pub use statistics::{
    AppStatistics, ConnectionPage, Cursor, Datagram, FailureRecord, Frame, PortStatistics,
    QpReport, QpWait, Statistics,
};

/// The version of everything that an application and an RNIC share: the messages of this crate,
/// those of the attach socket, and the layout of the rings. Increment it with each change to any of
/// them. Builds with the same value interoperate.
pub const ABI_VERSION: u32 = 5;

/// The maximum number of pairs of a QP and a multicast group in one application.
pub const MAX_MULTICAST_ATTACHMENTS: u32 = 8192;

/// The TCP port of out-of-band connections, which `ibv_modify_qp` sets up without rdma_cm.
pub const BY_HAND_PORT: u16 = 4792;
