//! The addressing of an out-of-band connection, and its encoding in MPA private data.

use std::net::{IpAddr, Ipv4Addr};

use rnic_protocol::{HandPeer, Result};
use rnic_queues::{QpId, QpType};

/// Starts the private data of the MPA Request and Reply, and selects IB compatibility mode. Each
/// row has the magic of a QP type, that type, and the type that its peer must have.
const MAGICS: [(&[u8; 8], QpType, QpType); 4] = [
    (b"rnic-qp1", QpType::Rc, QpType::Rc),
    (b"rnic-uc1", QpType::Uc, QpType::Uc),
    (b"rnic-xs1", QpType::XrcSend, QpType::XrcRecv),
    (b"rnic-xr1", QpType::XrcRecv, QpType::XrcSend),
];

#[derive(Clone, Copy)]
pub(crate) struct QpPath {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub remote_qp: QpId,
    pub traffic_class: u8,
}

impl QpPath {
    /// `select_source` returns the local address that routes to a remote address.
    pub fn resolve(
        peer: HandPeer,
        traffic_class: u8,
        is_local: impl Fn(IpAddr) -> bool,
        select_source: impl Fn(IpAddr) -> Result<IpAddr>,
    ) -> Result<Self> {
        let address = peer.address.map(|ip| ip.to_canonical());
        let (local, remote) = match address.filter(|&ip| !is_local(ip)) {
            Some(remote) => {
                let is_usable = |ip: &IpAddr| ip.is_ipv4() == remote.is_ipv4() && is_local(*ip);
                let requested = peer.source.map(|ip| ip.to_canonical()).filter(is_usable);
                (requested.unwrap_or(select_source(remote)?), remote)
            }
            // Two QPs of this RNIC must match whichever of its addresses each one names.
            None => (Ipv4Addr::LOCALHOST.into(), Ipv4Addr::LOCALHOST.into()),
        };
        Ok(Self {
            local,
            remote,
            remote_qp: peer.qp,
            traffic_class,
        })
    }
}

/// Returns `None` if a QP of `source_type` has no connection.
pub(super) fn encode_private_data(
    destination: QpId,
    source: QpId,
    source_type: QpType,
) -> Option<Vec<u8>> {
    let (magic, ..) = MAGICS.iter().find(|row| row.1 == source_type)?;
    Some(
        [
            &magic[..],
            &destination.0.to_be_bytes(),
            &source.0.to_be_bytes(),
        ]
        .concat(),
    )
}

/// Returns the destination and source QP numbers, and the type that the destination must have.
pub(super) fn decode_private_data(bytes: &[u8]) -> Option<(QpId, QpId, QpType)> {
    let (magic, numbers) = bytes.split_first_chunk()?;
    let &(_, _, destination_type) = MAGICS.iter().find(|row| row.0 == magic)?;
    let (&[destination, source], []) = numbers.as_chunks() else {
        return None;
    };
    Some((
        QpId(u32::from_be_bytes(destination)),
        QpId(u32::from_be_bytes(source)),
        destination_type,
    ))
}
