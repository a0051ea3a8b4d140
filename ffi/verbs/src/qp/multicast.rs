//! Attaches UD QPs to multicast groups.

use std::ffi::c_int;
use std::net::IpAddr;

use super::Qp;
use crate::call::{self, Result};
use crate::gid;
use crate::sys::*;

/// The multicast QP number.
pub const MULTICAST_QP_NUM: u32 = 0xff_ffff;

pub fn attach_qp(qp: &Qp, group: IpAddr) -> Result<()> {
    let mut groups = qp.multicast_groups.lock();
    qp.raw.attach_multicast(group)?;
    groups.insert(group);
    Ok(())
}

pub fn detach_qp(qp: &Qp, group: IpAddr) -> Result<()> {
    let mut groups = qp.multicast_groups.lock();
    // Removed first, so that the QP can be destroyed after the RNIC has stopped.
    groups.remove(&group);
    Ok(qp.raw.detach_multicast(group)?)
}

/// RoCE has no multicast LIDs, so `lid` is ignored.
#[unsafe(no_mangle)]
extern "C" fn ibv_attach_mcast(qp: &Qp, gid: &ibv_gid, _lid: u16) -> c_int {
    call::return_errno("ibv_attach_mcast", || attach_qp(qp, gid::to_address(*gid)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_detach_mcast(qp: &Qp, gid: &ibv_gid, _lid: u16) -> c_int {
    call::return_errno("ibv_detach_mcast", || detach_qp(qp, gid::to_address(*gid)))
}
