//! The commands and events of a shard's datagram router.

use std::net::IpAddr;
use std::ops::Range;

use rnic_qp::QpError;
use rnic_queues::QpId;
use rnic_roce::{Header, PortParams};
use serde::{Deserialize, Serialize};

/// The high 12 bits of a QP number. The UD QPs of one application have a prefix of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QpPrefix(pub u16);

impl QpPrefix {
    /// The prefix of QP 1, which identifies the gateway as the peer of a link.
    pub const GATEWAY: Self = Self(0);
    /// The prefixes of applications. The last one is left out for the multicast QP number.
    pub const APPLICATIONS: Range<u16> = 1..0xfff;
    /// The number of QP numbers that share a prefix.
    pub const QP_COUNT: u32 = 1 << 12;

    /// Returns the prefix of `qp`.
    #[inline]
    pub fn from_qp(qp: QpId) -> Self {
        Self((qp.0 / Self::QP_COUNT) as u16)
    }

    /// Returns the QP number with this prefix and the low bits of `index`.
    pub fn to_qp(self, index: u32) -> QpId {
        QpId(u32::from(self.0) * Self::QP_COUNT + index % Self::QP_COUNT)
    }
}

/// The shard at the other end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkPeer {
    /// The prefix of its QPs. Only the gateway may send datagrams with another source.
    pub prefix: QpPrefix,
    /// Whether it may use controlled Q_Keys.
    pub is_privileged: bool,
}

/// A command for a shard's datagram router.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DatagramCommand {
    /// Stops sending on the links to this prefix, and removes each once it has been read.
    CloseLinks(QpPrefix),
    /// Like `CloseLinks`, and sends later datagrams for this prefix to the gateway.
    UseGateway(QpPrefix),
    /// Makes the gateway copy a multicast group's datagrams to a QP.
    Attach(IpAddr, QpId),
    /// Reverses `Attach`.
    Detach(IpAddr, QpId),
    /// Makes the gateway send a management datagram, whose header must be valid.
    SendMad(Header, Vec<u8>),
    /// Sets [`PortParams::host_addresses`].
    SetHostAddresses(Vec<IpAddr>),
    /// Sets the source addresses and the MTU of the gateway's own QPs.
    SetPortParams(PortParams),
    /// Sets whether the QPs with this prefix may use the gateway's [`crate::DatagramSocket`].
    SetExposed(QpPrefix, bool),
    /// Reports that the control plane has opened that socket.
    RetainSocket,
    /// Makes the gateway release it, once the closed links have been read.
    ReleaseSocket,
}

/// An event of a shard's datagram router.
#[derive(Debug, Serialize, Deserialize)]
pub enum DatagramEvent {
    /// A local shard needs a link to this prefix, or [`DatagramCommand::UseGateway`].
    RouteNeeded(QpPrefix),
    /// A local shard could not map its link to this prefix.
    LinkFailed(QpPrefix),
    /// The cause of a UD QP's error state.
    QpFailed(QpId, QpError),
    /// During a capture, a datagram that a local shard has sent to another.
    Captured(Header, Vec<u8>),
    /// A datagram for QP 1. Dropped if the event queue is full.
    Mad(Header, Vec<u8>),
}
