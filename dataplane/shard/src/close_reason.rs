//! The reason that a connection closed.

use std::io;

use rnic_iwarp::{PeerMpaParams, SetupError, StreamCloseReason};
use rnic_link::RouteError;
use serde::{Deserialize, Serialize};

/// The reason that a connection closed, or that its setup failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum CloseReason {
    /// The peer refused the LLP connection. In TCP, an RST answered the SYN.
    #[error("connection refused")]
    Refused,
    /// The peer's MPA Reply has the Reject bit set.
    #[error("the peer rejected the connection")]
    Rejected(PeerMpaParams),
    /// There is no route from the local address to the remote address.
    #[error("{0}")]
    NoRoute(RouteError),
    /// ARP or neighbor discovery timed out.
    #[error("host unreachable: address resolution timed out")]
    Unreachable,
    /// `connect_timeout` or `setup_timeout` of [`crate::ShardParams`] expired.
    #[error("connection setup timed out")]
    SetupTimeout,
    /// A connection with the same 4-tuple exists, or no ephemeral port is free.
    #[error("the local address and port are in use")]
    AddressInUse,
    /// The flow of the requested source port is steered to the shard with this index.
    #[error("the connection belongs to shard {0}")]
    WrongShard(u16),
    /// `max_connections` or [`crate::MAX_PENDING`] was reached, or buffer allocation failed.
    #[error("there are too many connections")]
    TooManyConnections,
    /// The peer's MPA Request or Reply is invalid.
    #[error("{0}")]
    Setup(SetupError),
    /// The peer closed or reset the LLP connection before RDMA mode.
    #[error("the peer closed the connection during setup")]
    ClosedDuringSetup,
    /// The local application rejected the connection or canceled its setup.
    #[error("connection setup was canceled")]
    Canceled,
    /// [`crate::ShardParams::partial_fpdu_timeout`] expired.
    #[error("the peer sent part of an FPDU, and not the rest within tcp.stall_timeout")]
    PartialFpdu,
    /// The peer's closed receive window blocked work that was posted before a graceful close.
    #[error("graceful close timed out: the peer's receive window stayed closed")]
    CloseStalled,
    /// The peer stopped responding to the LLP's probes.
    #[error("the peer stopped answering")]
    PeerTimeout,
    /// The peer responds to the LLP's probes, but acknowledges no data.
    #[error(
        "the peer acknowledged no data within tcp.stall_timeout: its receive window is closed, or the path MTU is too small"
    )]
    PeerStalled,
    /// The peer's end of a shared ring has invalid positions.
    #[error("the peer has corrupted the connection's shared memory")]
    CorruptRing,
    /// The shared memory of a local connection could not be created or mapped.
    #[error(
        "cannot set up the connection's shared memory: a process may have reached its limit of descriptors (ulimit -n), address space (ulimit -v) or file size (ulimit -f)"
    )]
    NoSharedMemory,
    /// The iWARP stream closed.
    #[error("{0}")]
    Stream(StreamCloseReason),
    /// The descriptor of the connection's socket could not be passed to the program.
    #[error(
        "cannot receive the connection's socket: a process has reached its limit of descriptors (ulimit -n)"
    )]
    NoDescriptor,
    /// A system call on the connection's socket failed with this `errno`.
    #[error("socket error: {}", io::Error::from_raw_os_error(*.0))]
    Socket(i32),
}

impl CloseReason {
    /// The application requested an abortive close, or moved the QP to the error state.
    pub(crate) const ABORTED: Self = Self::Stream(StreamCloseReason::Aborted);
    /// The application destroyed or reset the QP.
    pub const QP_RELEASED: Self = Self::Stream(StreamCloseReason::QpReleased);
    /// The peer closed the LLP connection gracefully.
    pub(crate) const PEER_CLOSED: Self = Self::Stream(StreamCloseReason::PeerClosed);
    /// The peer reset the LLP connection.
    pub(crate) const RESET: Self = Self::Stream(StreamCloseReason::LlpReset);

    /// Converts the error of a system call on a connection's socket.
    pub fn from_socket_error(error: &io::Error) -> Self {
        use io::ErrorKind as Kind;
        match error.kind() {
            Kind::ConnectionRefused => Self::Refused,
            Kind::ConnectionReset | Kind::BrokenPipe => Self::RESET,
            Kind::TimedOut => Self::PeerTimeout,
            Kind::HostUnreachable => Self::Unreachable,
            Kind::AddrInUse => Self::AddressInUse,
            _ => Self::Socket(error.raw_os_error().unwrap_or_default()),
        }
    }

    /// The metrics label.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::Rejected(_) => "rejected",
            Self::NoRoute(_) => "no_route",
            Self::Unreachable => "unreachable",
            Self::SetupTimeout => "setup_timed_out",
            Self::AddressInUse => "address_in_use",
            Self::WrongShard(_) => "wrong_shard",
            Self::TooManyConnections => "too_many_connections",
            Self::Setup(error) => error.label(),
            Self::ClosedDuringSetup => "closed_during_setup",
            Self::PartialFpdu | Self::CloseStalled => "stalled",
            Self::Canceled => "withdrawn",
            Self::PeerTimeout => "peer_silent",
            Self::PeerStalled => "peer_stalled",
            Self::CorruptRing => "corrupt_ring",
            Self::NoSharedMemory => "no_shared_memory",
            Self::Stream(reason) => reason.label(),
            Self::NoDescriptor => "no_descriptor",
            Self::Socket(_) => "socket_error",
        }
    }

    /// Whether the local or the remote application requested the close.
    pub fn is_orderly(&self) -> bool {
        match self {
            Self::Canceled => true,
            Self::Stream(reason) => reason.is_orderly(),
            _ => false,
        }
    }
}
