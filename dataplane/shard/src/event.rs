//! The events that a shard reports to the control plane.

use std::net::SocketAddr;
use std::time::Duration;

use rnic_iwarp::{NegotiatedParams, PeerMpaParams};
use rnic_link::Capture;
use rnic_qp::QpEvent;
use rnic_queues::QpId;
use serde::{Deserialize, Serialize};

use crate::{CloseReason, ConnId, ConnectionReport, DatagramEvent, ListenerId, ShardReport};

/// The state in which a closed connection leaves its QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QpDisposition {
    /// The shard no longer has the QP: its rings were never accessed, or it was released.
    NotRetained,
    /// The QP is in IB compatibility mode, and enters the error state on its next send WQE. The
    /// shard retains it until it is released.
    PeerLost,
    /// The QP is in the error state and flushed. The shard retains it until it is released.
    Failed,
}

/// A part of the byte stream of a connection that has no frames.
#[derive(Debug, Serialize, Deserialize)]
pub struct CapturedBytes {
    /// Whether the reporting end wrote them.
    pub is_outbound: bool,
    /// Their stream offset.
    pub offset: u64,
    /// The stream offset of the opposite direction, up to which bytes have been reported.
    pub opposite_offset: u64,
    /// The bytes.
    pub bytes: Vec<u8>,
}

impl CapturedBytes {
    /// Records them as one TCP segment of the connection between `local` and `remote`.
    pub fn record(&self, capture: &Capture, now: Duration, local: SocketAddr, remote: SocketAddr) {
        let addresses = match self.is_outbound {
            true => (local, remote),
            false => (remote, local),
        };
        let offsets = (self.offset, self.opposite_offset);
        capture.record_segment(now, addresses, offsets, &self.bytes);
    }
}

/// An event. A shard reports its events in order.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// A valid MPA Request awaits [`crate::Command::Accept`] or [`crate::Command::Reject`].
    Request {
        /// The ID of the new connection.
        conn: ConnId,
        /// The listener that matched.
        listener: ListenerId,
        /// The local address.
        local: SocketAddr,
        /// The remote address.
        remote: SocketAddr,
        /// The parameters of the MPA Request.
        peer: PeerMpaParams,
    },
    /// Setup has completed, and the QP processes work requests.
    Established {
        /// The connection.
        conn: ConnId,
        /// The local address.
        local: SocketAddr,
        /// The remote address.
        remote: SocketAddr,
        /// The parameters of the peer's MPA Request or Reply.
        peer: PeerMpaParams,
        /// The negotiated parameters.
        negotiated: NegotiatedParams,
    },
    /// The peer has disconnected, but its last Sends wait for receive WQEs. [`Event::Closed`]
    /// follows once they are delivered or the application closes.
    PeerDisconnected {
        /// The connection.
        conn: ConnId,
        /// The reason for the disconnect.
        reason: CloseReason,
    },
    /// The response to [`crate::Command::WatchDoorbell`]: the QP may have new send WQEs.
    Doorbell(QpId),
    /// The final event of a connection from [`crate::Command::Connect`] or [`Event::Request`].
    Closed {
        /// The connection.
        conn: ConnId,
        /// The remote address.
        remote: SocketAddr,
        /// The close reason.
        reason: CloseReason,
        /// The resulting state of its QP.
        qp: QpDisposition,
    },
    /// An incoming connection closed without a valid MPA Request. Dropped if the event queue is full.
    BadRequest {
        /// The remote address.
        remote: SocketAddr,
        /// The close reason.
        reason: CloseReason,
    },
    /// A local shard has dropped a connection, and no longer accesses its ring or socket.
    RingReleased(ConnId),
    /// During a capture, bytes that a local shard has written or consumed.
    Captured(ConnId, CapturedBytes),
    /// An asynchronous event.
    Qp(QpId, QpEvent),
    /// An event of the datagram router.
    Datagram(DatagramEvent),
    /// The response to [`crate::Command::Report`].
    Report {
        /// The command's `token`.
        token: u64,
        /// The statistics.
        report: Box<ShardReport>,
    },
    /// The response to [`crate::Command::ListConnections`].
    Connections {
        /// The command's `token`.
        token: u64,
        /// A page, which may be empty.
        connections: Vec<ConnectionReport>,
        /// The start index of the next page, if there is one.
        next: Option<u32>,
    },
}
