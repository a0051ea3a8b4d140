//! The parameters and failures of connection setup.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The ID of an endpoint within one application.
///
/// The application assigns IDs below 2^63. The control plane assigns the others to connection
/// requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct EndpointId(pub u64);

impl EndpointId {
    /// Whether the control plane created the endpoint for a connection request.
    pub fn is_incoming(self) -> bool {
        self.0 >> 63 != 0
    }
}

/// The local parameters of a connect or an accept. `None` selects the value in the configuration.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Params {
    /// Private data for the remote application: at most 508 bytes.
    pub private_data: Vec<u8>,
    /// The IRD: the maximum number of inbound Reads and atomics. Clamped to the device's limit.
    pub ird: u16,
    /// The ORD: the maximum number of outstanding outbound Reads and atomics. Clamped to the
    /// device's limit and to the peer's IRD.
    pub ord: u16,
    /// Whether to request MPA CRCs.
    pub crc: Option<bool>,
    /// Whether to request MPA markers in the inbound stream.
    pub markers: Option<bool>,
    /// The MPA revision of a Request: 1 or 2.
    pub revision: Option<u8>,
    /// Whether a Request selects peer-to-peer mode (RFC 6581), in which either side may send first.
    pub peer_to_peer: Option<bool>,
    /// With an rnic peer: whether a Send waits for a receive WQE regardless of `rdma.receive_wait`,
    /// as with an `rnr_retry_count` of 7.
    pub infinite_rnr_retry: bool,
    /// With an rnic peer: whether Sends and Writes complete only after the peer has acknowledged
    /// them, as on InfiniBand. A remote error then fails the work request that caused it.
    pub acknowledged: bool,
    /// The IP traffic class (TOS). Its upper six bits are the DSCP of the connection's packets.
    pub traffic_class: u8,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            private_data: Vec::new(),
            ird: 16,
            ord: 16,
            crc: None,
            markers: None,
            revision: None,
            peer_to_peer: None,
            infinite_rnr_retry: false,
            acknowledged: false,
            traffic_class: 0,
        }
    }
}

/// The parameters in the peer's MPA Request or Reply.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerParams {
    /// The remote application's private data.
    pub private_data: Vec<u8>,
    /// The peer's IRD, or `rdma.max_ord` if it sent none.
    pub ird: u16,
    /// The peer's ORD, or `rdma.max_ird` if it sent none.
    pub ord: u16,
    /// Whether the peer requests MPA CRCs.
    pub crc: bool,
    /// Whether the peer requests MPA markers in the stream that it receives.
    pub markers: bool,
    /// The MPA revision.
    pub revision: u8,
    /// Whether the connection is in peer-to-peer mode, in which either side may send first.
    pub peer_to_peer: bool,
}

/// The reason that connection setup failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    /// The TCP connection was refused.
    Refused,
    /// The peer's MPA Reply rejected the connection.
    Rejected(PeerParams),
    /// ARP or neighbor discovery failed.
    Unreachable,
    /// `tcp.connect_timeout` or `mpa.setup_timeout` expired.
    TimedOut,
    /// Any other reason, as a message.
    Other(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Refused => {
                "connection refused: nothing listens at that port, or the peer has reached its connection limit"
            }
            Self::Rejected(_) => "the peer rejected the connection",
            Self::Unreachable => "the host is unreachable",
            Self::TimedOut => "connection setup timed out",
            Self::Other(message) => message,
        })
    }
}

impl std::error::Error for Failure {}
