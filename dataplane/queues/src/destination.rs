//! The destination that each send WQE of a UD or XRC QP carries.

use std::net::IpAddr;

use crate::{QpId, SrqId};

/// The contents of an address handle: the fields of a RoCEv2 GRH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressVector {
    /// The destination GID, which may be a multicast address.
    pub address: IpAddr,
    /// The index of the source GID, below [`Self::MAX_SOURCE_COUNT`].
    pub source_index: u8,
    /// The IPv6 traffic class or IPv4 type of service.
    pub traffic_class: u8,
    /// The IPv6 hop limit or IPv4 time to live.
    pub hop_limit: u8,
    /// The flow label, which has 20 bits.
    pub flow_label: u32,
}

impl AddressVector {
    /// The number of GIDs that `source_index` can select from.
    pub const MAX_SOURCE_COUNT: usize = 16;
}

/// The destination of a datagram, as in `ibv_send_wr.wr.ud`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdDestination {
    /// The path to the remote port.
    pub path: AddressVector,
    /// The remote QP number, or `0xffffff` for multicast.
    pub qp: QpId,
    /// The Q_Key. If its high bit is set, the sending QP's own Q_Key is sent instead.
    pub qkey: u32,
}

/// The destination of one send work request, for the QP types that have no fixed one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// For a UD QP.
    Ud(UdDestination),
    /// For an XRC send QP: the number of the remote SRQ. Binds and local invalidations have none.
    RemoteSrq(SrqId),
}
