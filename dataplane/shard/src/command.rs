//! The commands that the control plane sends to a shard.

use std::net::SocketAddr;
use std::sync::Arc;

use rnic_iwarp::MpaParams;
use rnic_link::Capture;
use rnic_qp::RcRetryAttributes;
use rnic_queues::{
    Access, AppId, Doorbell, QpId, QpSpec, RingEnd, RingSegment, SharedMemory, Side, SrqId,
    StagEntry, Wake,
};
use rnic_roce::UdAttributes;
use serde::{Deserialize, Serialize};

use crate::socket::Socket;
use crate::{CloseReason, ConnId, DatagramCommand, LinkPeer, ListenerId};

/// One side of the shared memory between two local shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PeerId {
    /// The pair of shards. The control plane allocates it.
    pub pair: u64,
    /// The side that the receiver of the command uses.
    pub side: Side,
}

/// One end of a ring between two local shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RingId {
    /// The pair and the side.
    pub peer: PeerId,
    /// The slot's index among all segments of the pair.
    pub slot: u32,
}

/// A command. One that refers to an object that no longer exists does nothing.
pub enum Command {
    /// Assigns a QP to the shard.
    Qp(QpSpec, QpCommand),
    /// Changes a connection or its QP.
    Connection(ConnectionCommand),
    /// Installs the STag of an MR or MW. Sent to every shard.
    InstallStag(Arc<StagEntry>),
    /// Revokes the STag with this index.
    RevokeStag(u32),
    /// Starts to poll an application's doorbell.
    AddDoorbell {
        /// The application.
        app: AppId,
        /// The doorbell for this shard, in the application's queue memory.
        doorbell: Doorbell,
    },
    /// Stops polling an application's doorbell.
    RemoveDoorbell {
        /// The application.
        app: AppId,
    },
    /// Removes all listeners, and closes every connection gracefully.
    CloseAll,
    /// A no-op. Waiting for its sequence number guarantees that all earlier events of this shard
    /// are queued.
    Barrier,
    /// Requests [`crate::Event::Report`].
    Report {
        /// An opaque value that the event returns.
        token: u64,
    },
    /// Requests [`crate::Event::Connections`].
    ListConnections {
        /// An opaque value that the event returns.
        token: u64,
        /// 0, or `next` of the previous page.
        start_index: u32,
    },
    /// For a shard with a [`crate::TcpNetwork`].
    Tcp(TcpCommand),
    /// For a shard with a [`crate::RingNetwork`].
    Ring(RingCommand),
    /// Starts to poll the doorbell of another local shard.
    AddPeer {
        /// The pair and the side.
        peer: PeerId,
        /// [`crate::PEER_MEMORY_LEN`] bytes that hold the doorbells of both sides.
        memory: Arc<SharedMemory>,
        /// Wakes the other shard.
        wake: Arc<dyn Wake>,
    },
    /// Adds the segment with this index to the rings that are shared with a peer.
    AddSegment(PeerId, u32, RingSegment),
    /// For the shard's datagram router.
    Datagram(DatagramCommand),
    /// Adds a ring for datagrams, and the waker of the shard at its other end.
    AddDatagramLink(LinkPeer, Box<RingEnd>, Arc<dyn Wake>),
    /// Executes a [`QpCommand::Connect`] on a socket that is connecting. `None` fails it.
    ConnectSocket(QpSpec, QpCommand, Option<Arc<dyn Socket>>),
    /// Starts a passive open on a socket whose MPA Request is unread. `None` fails it.
    AcceptSocket(PassiveOpen, Option<Arc<dyn Socket>>),
}

/// An incoming connection on the kernel's TCP.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PassiveOpen {
    /// The ID of the new connection.
    pub conn: ConnId,
    /// The ID to report in [`crate::Event::Request`].
    pub listener: ListenerId,
    /// The local address.
    pub local: SocketAddr,
    /// The remote address.
    pub remote: SocketAddr,
}

/// What a shard does with the QP of [`Command::Qp`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum QpCommand {
    /// Starts an active open. The QP's rings are not accessed unless the connection is established.
    ///
    /// Over TCP, the shard retries a refused connection for 500 ms, and falls back to MPA revision 1
    /// after a reset. A local shard waits for [`RingCommand::Attach`].
    Connect {
        /// The ID of the new connection.
        conn: ConnId,
        /// The source address. If the port is 0, TCP allocates an ephemeral one.
        local: SocketAddr,
        /// The destination address.
        remote: SocketAddr,
        /// The parameters of the MPA Request.
        params: MpaParams,
    },
    /// Accepts an MPA Request. The QP's rings are not accessed if the connection has closed.
    Accept {
        /// From [`crate::Event::Request`].
        conn: ConnId,
        /// The parameters of the MPA Reply.
        params: MpaParams,
    },
    /// Starts to run a UD QP, or updates its attributes.
    OpenUd(UdAttributes),
    /// Moves the QP to the error state. Its WQEs are flushed until it is released.
    SetError,
    /// Marks its peer as unreachable. The next send WQE moves the QP to the error state.
    MarkPeerUnreachable,
    /// Requests one [`crate::Event::Doorbell`] for a QP that has no stream yet.
    WatchDoorbell,
}

/// A change to a connection or its QP.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ConnectionCommand {
    /// Accepts an MPA Request, and then echoes every byte. This is the peer of a QP whose
    /// `dest_qp_num` is its own number.
    AcceptEcho {
        /// From [`crate::Event::Request`].
        conn: ConnId,
        /// The parameters of the MPA Reply.
        params: MpaParams,
    },
    /// Rejects an MPA Request.
    Reject {
        /// From [`crate::Event::Request`].
        conn: ConnId,
        /// The private data of the MPA Reply.
        private_data: Vec<u8>,
    },
    /// Closes a connection in any state.
    Disconnect {
        /// The connection.
        conn: ConnId,
        /// Whether posted work requests complete first.
        graceful: bool,
    },
    /// Modifies a QP that is connected or connecting. `None` leaves an attribute unchanged.
    ModifyQp {
        /// The QP.
        qp: QpId,
        /// The remote access flags.
        access: Option<Access>,
        /// The maximum number of outstanding Reads and atomics.
        ord: Option<u16>,
        /// The retry attributes, for a QP in IB compatibility mode.
        retry: Option<RcRetryAttributes>,
    },
    /// Makes an XRC receive QP stop using this SRQ, which is no longer in its table.
    DeselectSrq(QpId, SrqId),
    /// Stops all access to a QP's rings, and closes its connection.
    ReleaseQp(QpId),
}

/// A command for TCP or the link.
pub enum TcpCommand {
    /// Starts to accept connections. Sent to every shard.
    Listen {
        /// The ID to report in [`crate::Event::Request`].
        id: ListenerId,
        /// The local address, which can be a wildcard, and the port.
        address: SocketAddr,
        /// Whether `::` excludes IPv4, as with `IPV6_V6ONLY`.
        v6_only: bool,
    },
    /// Removes a listener. Connections whose MPA Request has been reported are not affected.
    Unlisten(ListenerId),
    /// Starts to receive RoCEv2 packets.
    AcceptDatagrams,
    /// Starts or stops packet capture.
    Capture(Option<Capture>),
}

/// A command for the rings of a local shard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RingCommand {
    /// Gives the connection of a [`QpCommand::Connect`] its ring.
    Attach(ConnId, RingId),
    /// Starts a passive open.
    Incoming {
        /// The ID of the new connection.
        conn: ConnId,
        /// Its ring.
        ring: RingId,
        /// The ID to report in [`crate::Event::Request`].
        listener: ListenerId,
        /// The local address.
        local: SocketAddr,
        /// The remote address.
        remote: SocketAddr,
    },
    /// Fails the connection of a [`QpCommand::Connect`] that has no ring.
    Fail(ConnId, CloseReason),
    /// Answers an initiator's [`crate::Event::Established`]. Until then it reads no FPDU, also on a socket.
    OpenInput(ConnId),
    /// The other end of the connection's ring has been released, whether or not it has closed the ring.
    PeerGone(ConnId),
    /// Unmaps the memory that is shared with a peer. No connection uses it.
    RemovePeer(PeerId),
    /// Enables or disables [`crate::Event::Captured`].
    Capture(bool),
}
