//! The fields of a send WQE that only UD and XRC QPs use.
//!
//! | QP type | Word | Contents |
//! |---|---|---|
//! | XRC | 3, high half | the remote SRQ number |
//! | UD | 2 and 3 | the destination GID |
//! | UD | 4 | the immediate data, and the Q_Key in the high half |
//! | UD | last | remote QP number (24 bits), flow label (20), source GID index (4), traffic class (8), hop limit (8) |

use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::Ordering::Relaxed;

use super::wqe::{OFFSET, OPERAND, STAGS};
use crate::ring::{PostError, pack_halves};
use crate::sync::AtomicU64;
use crate::{AddressVector, Destination, QpId, SendOp, SrqId, UdDestination};

/// The bytes at the end of a UD QP's slot that are not available for the payload.
pub(super) const UD_TRAILER_LEN: u32 = 8;

const QP_MASK: u32 = 0xff_ffff;
const FLOW_LABEL_MASK: u32 = 0xf_ffff;

/// Checks that `op` can have `destination`.
#[inline]
pub(super) fn check(op: &SendOp, destination: &Destination) -> Result<(), PostError> {
    match (destination, op) {
        (Destination::Ud(_), SendOp::Send | SendOp::SendImmediate(_)) => Ok(()),
        (Destination::Ud(_), _) | (_, SendOp::Bind(_) | SendOp::LocalInvalidate(_)) => {
            Err(PostError::WrongQpType)
        }
        (Destination::RemoteSrq(_), _) => Ok(()),
    }
}

/// Adds `destination` to a WQE whose other fields have been stored.
#[inline(always)]
pub(super) fn store(slot: &[AtomicU64], destination: &Destination) {
    let store_high_half = |index: usize, value: u32| {
        slot[index].store(
            pack_halves(slot[index].load(Relaxed) as u32, value),
            Relaxed,
        );
    };
    match *destination {
        Destination::RemoteSrq(srq) => store_high_half(STAGS, srq.0),
        Destination::Ud(UdDestination { path, qp, qkey }) => {
            let gid = match path.address {
                IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
                IpAddr::V6(address) => address.to_bits(),
            };
            slot[OFFSET].store(gid as u64, Relaxed);
            slot[STAGS].store((gid >> 64) as u64, Relaxed);
            store_high_half(OPERAND, qkey);
            let trailer = u64::from(qp.0 & QP_MASK)
                | u64::from(path.flow_label & FLOW_LABEL_MASK) << 24
                | u64::from(path.source_index & 0xf) << 44
                | u64::from(path.traffic_class) << 48
                | u64::from(path.hop_limit) << 56;
            slot[slot.len() - 1].store(trailer, Relaxed);
        }
    }
}

#[inline]
pub(super) fn load_remote_srq(slot: &[AtomicU64]) -> SrqId {
    SrqId((slot[STAGS].load(Relaxed) >> 32) as u32)
}

#[inline(always)]
pub(super) fn load_ud(slot: &[AtomicU64]) -> UdDestination {
    let gid = u128::from(slot[STAGS].load(Relaxed)) << 64 | u128::from(slot[OFFSET].load(Relaxed));
    let trailer = slot[slot.len() - 1].load(Relaxed);
    UdDestination {
        path: AddressVector {
            address: Ipv6Addr::from_bits(gid).to_canonical(),
            flow_label: (trailer >> 24) as u32 & FLOW_LABEL_MASK,
            source_index: (trailer >> 44) as u8 & 0xf,
            traffic_class: (trailer >> 48) as u8,
            hop_limit: (trailer >> 56) as u8,
        },
        qp: QpId(trailer as u32 & QP_MASK),
        qkey: (slot[OPERAND].load(Relaxed) >> 32) as u32,
    }
}
