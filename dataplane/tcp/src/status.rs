//! The states, errors and statistics that a connection reports.

use crate::clock::Nanos;

/// The reason that a connection ended without a graceful close.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TcpError {
    /// The SYN was answered with an RST.
    #[error("the peer refused the connection")]
    Refused,
    /// An RST arrived after the peer's SYN.
    #[error("the peer reset the connection")]
    Reset,
    /// No segment arrived within [`crate::TcpParams::peer_timeout`].
    #[error("the peer stopped answering")]
    PeerTimeout,
    /// No data was acknowledged within [`crate::TcpParams::stall_timeout`].
    #[error(
        "the peer acknowledged no data within tcp.stall_timeout: its receive window is closed, or the path MTU is too small"
    )]
    PeerStalled,
}

/// The state of a connection (RFC 9293 §3.3.2), with the closing states combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// SYN-SENT. The SYN may still be waiting for its route.
    SynSent,
    /// SYN-RECEIVED.
    SynReceived,
    /// ESTABLISHED, FIN-WAIT-1, FIN-WAIT-2, CLOSE-WAIT, CLOSING or LAST-ACK.
    Established,
    /// TIME-WAIT or CLOSED, after a graceful close.
    Closed,
    /// The connection has failed.
    Failed(TcpError),
}

/// The result of [`crate::Connection::transmit`], which determines when to call it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransmitStatus {
    /// Call again after a segment or a timeout, or when the writer has new data.
    Idle,
    /// The connection has used its scheduling quantum. Call again in the next poll iteration.
    QuantumExpired,
    /// Call again when the port's transmit queue has a free slot.
    PortFull,
    /// The next hop is being resolved. Call again when the link's route epoch changes.
    Resolving,
    /// Resolution of the next hop timed out.
    Unreachable,
}

/// The statistics of one connection.
#[derive(Clone, Copy, Debug)]
pub struct Statistics {
    /// The number of bytes that the peer has acknowledged.
    pub bytes_sent: u64,
    /// The number of bytes received in order.
    pub bytes_received: u64,
    /// The number of segments that were retransmitted, as lost or as a probe.
    pub retransmissions: u64,
    /// The smoothed round-trip time.
    pub srtt: Nanos,
}
