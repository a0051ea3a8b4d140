//! The ID, state and counters of one connection.

use std::net::SocketAddr;

use rnic_queues::{AppId, QpId};
use serde::{Deserialize, Serialize};

/// A connection ID. The control plane assigns those of active opens, below 2^63, and shards the
/// rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ConnId(pub u64);

impl ConnId {
    const INCOMING: u64 = 1 << 63;
    const SHARD_SHIFT: u32 = 47;

    /// The ID of the incoming connection number `serial` of `shard`.
    pub fn incoming(shard: u16, serial: u64) -> Self {
        let serial = serial % (1 << Self::SHARD_SHIFT);
        Self(Self::INCOMING | u64::from(shard) << Self::SHARD_SHIFT | serial)
    }

    /// The shard of an incoming connection, or `None` for an active open.
    pub fn incoming_shard(self) -> Option<u16> {
        (self.0 >= Self::INCOMING).then_some((self.0 >> Self::SHARD_SHIFT) as u16)
    }
}

/// The state of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConnectionState {
    /// An active open is in progress.
    Connecting,
    /// A passive open is in progress.
    Accepting,
    /// The connection is in RDMA mode.
    Established,
    /// The connection is closing.
    Closing,
}

impl ConnectionState {
    /// The name of the state in JSON and in tables.
    pub fn label(self) -> &'static str {
        match self {
            Self::Connecting => "connecting",
            Self::Accepting => "accepting",
            Self::Established => "established",
            Self::Closing => "closing",
        }
    }
}

/// The state and counters of one connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConnectionReport {
    /// The connection ID.
    pub conn: ConnId,
    /// The connection's QP, while it has one.
    pub qp: Option<QpId>,
    /// The application that owns `qp`.
    pub app: Option<AppId>,
    /// The local address.
    pub local: SocketAddr,
    /// The remote address.
    pub remote: SocketAddr,
    /// The state.
    pub state: ConnectionState,
    /// TCP bytes that the peer has acknowledged.
    pub bytes_sent: u64,
    /// TCP bytes received in order.
    pub bytes_received: u64,
    /// The number of TCP data retransmissions.
    pub retransmissions: u64,
    /// The smoothed round-trip time in nanoseconds.
    pub rtt_ns: u64,
    /// Whether the peer's flow control window holds back data or completions.
    #[serde(default)]
    pub window_closed: bool,
}
