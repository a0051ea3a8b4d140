//! The full verbs API, in which the caller is responsible for the lifetime of its buffers.
//!
//! Every handle can be shared between threads, keeps its parent objects alive, and destroys its
//! object when its last clone is dropped. Open an [`Rnic`], create a [`Pd`], a [`Cq`] and a [`Qp`],
//! and connect the QP through an [`Endpoint`], whose [`Event`]s arrive on a [`Channel`].

mod allocations;
mod channel;
mod client;
mod cq;
mod descriptor;
mod dispatcher;
mod endpoint;
mod event;
mod guard;
mod idle;
mod inspect;
mod memory;
mod open;
mod qp;
mod readiness;
mod receiver;
mod rnic;
mod slots;
mod srq;

pub use channel::Channel;
pub use cq::{Cq, CqConfig};
pub use endpoint::Endpoint;
pub use event::{DeviceEvent, Event};
pub use guard::RegionGuard;
pub use inspect::Capture;
pub use memory::{Allocation, Pd, Region, RegionOptions, Window};
pub use qp::{Qp, QpConfig, Sender};
pub use rnic::Rnic;
#[cfg(feature = "embedded")]
pub use rnic_node::{Guest, Node, NodeInfo, Running, Topic};
pub use rnic_protocol::{
    Activity, ActivityReport, AppStatistics, BY_HAND_PORT, Capacity, ConnectionReport, Device,
    EndpointId, Error, ErrorKind, Failure, FailureRecord, Frame, HandPeer, Limits,
    MAX_MULTICAST_ATTACHMENTS, ObjectKind, Params, PeerParams, PortStatistics, QpChange, QpEvent,
    QpReport, QpState, QpStatus, QpWait, Result, ShardReport, Statistics,
};
pub use rnic_queues::{
    Access, AddressVector, AppId, Bind, Completion, CqId, DeniedAccess, Destination, Extra,
    MAX_INLINE, MAX_SGES, Opcode, PageState, Payload, PdId, PeerQp, PostError, QpFaults, QpId,
    QpType, Remote, SendFlags, SendOp, SendWork, Sge, SrqId, Stag, Status, UdDestination, Wake,
    WindowKind,
};
pub use srq::{Srq, SrqConfig};
