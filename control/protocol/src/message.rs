//! Requests, replies and asynchronous events.

use std::net::{IpAddr, SocketAddr};

use rnic_queues::{
    Access, Bind, BlockLayout, CompletionLayout, CqId, GuardLayout, PdId, QpFaults, QpId,
    ReceiveLayout, SrqId, Stag, WindowKind,
};
use serde::{Deserialize, Serialize};

use crate::connection::{EndpointId, Failure, Params, PeerParams};
use crate::queues::{QpChange, QpEvent, QpInitAttributes, QpLayout, QpStatus, XrcSrqAttributes};
use crate::statistics::{ConnectionPage, Cursor, Datagram, Frame, QpReport, Statistics};

/// The attributes of an MR that is to be registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MrAttributes {
    /// The PD.
    pub pd: PdId,
    /// The tagged offset of the first byte.
    pub iova: u64,
    /// The access flags.
    pub access: Access,
    /// Restricts the MR to this QP.
    pub stream: Option<QpId>,
    /// Whether the MR gets a mapping guard. The reply is then [`Reply::GuardedMr`].
    pub is_guarded: bool,
    /// An MR to reregister. The new MR keeps its STag.
    pub replaces: Option<Stag>,
    /// The STag to use, from [`Request::ReserveStags`]. By default the RNIC chooses one.
    pub reserved_stag: Option<Stag>,
}

/// A request from an application. The reply is [`Reply::Done`] unless another is named.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Sets whether QPs created from now on reject what an iWARP adapter would reject.
    SetStrict(bool),
    /// Returns the link state as [`Reply::Flag`].
    IsLinkUp,
    /// Subscribes to [`AsyncEvent::PortState`]. Returns whether the port is active as
    /// [`Reply::Flag`].
    WatchPort,
    /// Returns the local address that routes to this address as [`Reply::Source`].
    SelectSource(IpAddr),

    /// Allocates a PD. Returns [`Reply::Pd`].
    CreatePd,
    /// Deallocates a PD. Fails while it contains any object.
    DestroyPd(PdId),
    /// Allocates an MW. Returns [`Reply::Stag`].
    CreateMw(PdId, WindowKind),
    /// Deregisters an MR or deallocates an MW. After the reply, no shard accesses its memory.
    Deregister(Stag),
    /// Returns whether any MW is bound to this MR as [`Reply::Flag`].
    HasBoundMws(Stag),

    /// Ends the reservation of these unused STags, and reserves a batch of new ones for the
    /// application's local shard. Returns [`Reply::Stags`].
    ReserveStags(Vec<Stag>),
    /// Like `CreateMw`, with a reserved STag.
    ExportMw(PdId, WindowKind, Stag),
    /// Invalidates an exported MR if the flag says that the local shard has. Returns whether either
    /// process has invalidated it as [`Reply::Flag`].
    MergeInvalidation(Stag, bool),
    /// Executes a bind of a type 1 MW, which has been posted to this QP of this PD.
    BindMw(PdId, QpId, Bind),
    /// Declares that the RNIC has all MRs and MWs of an application with a local shard.
    MarkMemoryExported,

    /// Creates a CQ. Returns [`Reply::Cq`].
    CreateCq {
        /// The minimum number of CQEs.
        depth: u32,
        /// Whether the CQ can be armed for [`AsyncEvent::Completion`].
        notify: bool,
    },
    /// Grows a CQ to at least this number of CQEs. Returns [`Reply::Cq`].
    ResizeCq(CqId, u32),
    /// Destroys a CQ. Fails while a QP uses it.
    DestroyCq(CqId),

    /// Creates an SRQ. Returns [`Reply::Srq`].
    CreateSrq {
        /// The PD.
        pd: PdId,
        /// The minimum number of WQEs.
        depth: u32,
        /// The maximum number of SGEs in a WQE.
        sges: u32,
    },
    /// Creates an XRC SRQ. Returns [`Reply::Srq`].
    CreateXrcSrq(XrcSrqAttributes),
    /// Returns whether another application has an XRC domain for the file with this device number and
    /// inode number, as [`Reply::Flag`]. A PD that is given becomes such a domain.
    OpenXrcFile((u64, u64), Option<PdId>),
    /// Sets `srq_limit`, which arms [`AsyncEvent::SrqLimit`]. 0 disarms it.
    SetSrqLimit(SrqId, u32),
    /// Returns `srq_limit` as [`Reply::Count`].
    SrqLimit(SrqId),
    /// Destroys an SRQ. Fails while a QP uses it, except for an XRC SRQ.
    DestroySrq(SrqId),

    /// Creates a QP. Returns [`Reply::Qp`].
    CreateQp(QpInitAttributes),
    /// Modifies a QP. On failure, no attribute is changed.
    ModifyQp(QpId, QpChange),
    /// Returns [`Reply::QpStatus`].
    QueryQp(QpId),
    /// Returns whether any application has a connected-mode QP with this number as [`Reply::Flag`].
    HasQp(QpId),
    /// Destroys a QP and closes its connection. After the reply, no shard accesses its rings or
    /// buffers.
    DestroyQp(QpId),
    /// Makes a UD QP receive the datagrams of a multicast group.
    AttachMulticast(QpId, IpAddr),
    /// Reverses `AttachMulticast`.
    DetachMulticast(QpId, IpAddr),

    /// Binds to an address, with an ephemeral port if the port is 0. The flag is `IPV6_V6ONLY`.
    /// Returns [`Reply::Bound`].
    Bind(EndpointId, SocketAddr, bool),
    /// Listens for connection requests on the bound address.
    Listen(EndpointId),
    /// Starts an active open. [`AsyncEvent::Established`] or [`AsyncEvent::Failed`] follows.
    Connect(EndpointId, SocketAddr, QpId, Params),
    /// Accepts an [`AsyncEvent::Request`]. [`AsyncEvent::Established`] or [`AsyncEvent::Failed`]
    /// follows.
    Accept(EndpointId, QpId, Params),
    /// Rejects an [`AsyncEvent::Request`], with this private data.
    Reject(EndpointId, Vec<u8>),
    /// Starts a graceful close. Does nothing if the connection is already closed.
    Disconnect(EndpointId),
    /// Closes the connection without completing posted work.
    Abort(EndpointId),
    /// Unbinds the endpoint, and closes its listener or connection. No event follows.
    CloseEndpoint(EndpointId),
    /// Creates an endpoint in the UDP port space. It can bind, listen and reject, but not connect.
    CreateUdpEndpoint(EndpointId),
    /// Sends a SIDR request with this private data. [`AsyncEvent::ServiceResolved`] or
    /// [`AsyncEvent::Failed`] follows.
    ResolveService(EndpointId, SocketAddr, Vec<u8>),
    /// Answers the [`AsyncEvent::Request`] of a UDP endpoint with a QP number, Q_Key and private data.
    AcceptService(EndpointId, QpId, u32, Vec<u8>),

    /// A request that only the user who runs the RNIC may make.
    Inspect(Inspect),
    /// Makes the QPs that are created from now on count their traffic, and injects these faults into
    /// them. Returns [`Reply::Activity`]. It can succeed only once.
    Instrument(QpFaults),
}

/// Requests that span all applications.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Inspect {
    /// Returns [`Reply::Statistics`].
    Statistics,
    /// Returns the page at this cursor as [`Reply::Connections`].
    Connections(Cursor),
    /// Starts a packet capture.
    StartCapture,
    /// Returns the buffered frames as [`Reply::Frames`], without blocking.
    ReadCapture,
    /// Stops the capture.
    StopCapture,
    /// Subscribes to [`AsyncEvent::Datagram`].
    ReceiveDatagrams,
    /// Sends a management datagram. Delivery is unreliable.
    SendDatagram(Datagram),
    /// Returns a page of the QPs from this number on as [`Reply::QueuePairs`].
    QueuePairs(QpId),
}

/// The result of a successful [`Request`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The request has no result value.
    Done,
    /// A Boolean result.
    Flag(bool),
    /// A numeric result.
    Count(u32),
    /// A local IP address.
    Source(IpAddr),
    /// The address that the endpoint is bound to.
    Bound(SocketAddr),
    /// A new PD.
    Pd(PdId),
    /// The STag of a new MR or MW.
    Stag(Stag),
    /// Reserved STags.
    Stags(Vec<Stag>),
    /// The request would connect a QP on one of the RNIC's shards, and has changed nothing. Repeat it
    /// after [`Request::MarkMemoryExported`].
    ExportRequired,
    /// The STag of a new MR, and the layout of its mapping guard.
    GuardedMr(Stag, GuardLayout),
    /// A CQ, and the layout of its newest ring.
    Cq(CqId, CompletionLayout),
    /// A new SRQ, and the layout of its ring.
    Srq(SrqId, ReceiveLayout),
    /// A new QP.
    Qp(QpLayout),
    /// A QP's state and attributes.
    QpStatus(QpStatus),
    /// The statistics of the whole RNIC.
    Statistics(Box<Statistics>),
    /// One page of the connection list.
    Connections(ConnectionPage),
    /// Captured frames, and the number of frames dropped since the capture started.
    Frames(Vec<Frame>, u64),
    /// The layout of the application's [`Activity`](crate::Activity).
    Activity(BlockLayout),
    /// QPs in the order of their numbers. It is empty after the last.
    QueuePairs(Vec<QpReport>),
}

/// An asynchronous event for an application.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AsyncEvent {
    /// A connection request has arrived.
    Request {
        /// The listening endpoint.
        listener: EndpointId,
        /// A new endpoint, on which to accept or reject the request.
        endpoint: EndpointId,
        /// The local address.
        local: SocketAddr,
        /// The remote address.
        remote: SocketAddr,
        /// The parameters of the MPA Request.
        peer: PeerParams,
        /// The index of the shard that runs the connection.
        shard: usize,
    },
    /// The connection is established, and its QP is in RTS.
    Established {
        /// The connection's endpoint.
        endpoint: EndpointId,
        /// The local address.
        local: SocketAddr,
        /// The remote address.
        remote: SocketAddr,
        /// The parameters of the peer's MPA Request or Reply.
        peer: PeerParams,
    },
    /// The peer has accepted a [`Request::ResolveService`].
    ServiceResolved {
        /// The endpoint of the request.
        endpoint: EndpointId,
        /// The number of the peer's UD QP.
        qp: QpId,
        /// Its Q_Key.
        qkey: u32,
        /// The peer's private data, padded with zeros.
        private_data: Vec<u8>,
    },
    /// Connection setup has failed. The QP is unchanged.
    Failed(EndpointId, Failure),
    /// The connection is closed. The error message is `None` if either application requested the
    /// close.
    Disconnected(EndpointId, Option<String>),
    /// An armed CQ has a new CQE.
    Completion(CqId),
    /// A CQ has overflowed.
    CqOverflow(CqId),
    /// The number of WQEs in an SRQ has fallen below its `srq_limit`.
    SrqLimit(SrqId),
    /// An asynchronous event of a QP.
    Qp(QpId, QpEvent),
    /// The QP has entered the error state. Ringing its doorbell flushes newly posted receive WQEs.
    QpFailed(QpId),
    /// A management datagram has arrived.
    Datagram(Datagram),
    /// The port has become active (`true`), or has lost its link.
    PortState(bool),
    /// The RNIC has stopped. This is the last event.
    Stopped,
    /// An inbound message has waited a second for a receive WQE of this QP.
    LongReceiveWait(QpId),
}

/// The receiver of an application's asynchronous events.
pub trait EventSink: Send + Sync {
    /// Delivers an event. Shard threads call this, so it must not block or call the control plane.
    fn notify(&self, event: AsyncEvent);
}
