//! Joining and leaving multicast groups. On RoCEv2, a group's GID is its IP address.

use std::ffi::{c_int, c_void};
use std::net::IpAddr;

use libc::sockaddr;

use super::datagram::get_qp;
use super::id::{Id, Membership};
use super::resolve::parse_required_address;
use super::{dispatch, event};
use crate::call::{self, Error, Result, require};
use crate::object::field;
use crate::qp::multicast::detach_qp;
use crate::sys::*;

fn join_group(id: &Id, group: IpAddr, is_send_only: bool, context: *mut c_void) -> Result<()> {
    require(id.is_udp(), "the id's port space is not RDMA_PS_UDP")?;
    require(
        !field!(id, id.verbs).get().is_null(),
        "the id is not yet bound to a device",
    )?;
    require(
        group.is_multicast(),
        format_args!("{group} is not a multicast address"),
    )?;
    let memberships = &mut id.connection.lock().memberships;
    if memberships
        .iter()
        .any(|membership| membership.group == group)
    {
        return Err(Error::new(
            libc::EADDRINUSE,
            format_args!("the id has already joined {group}"),
        ));
    }
    event::post_local_event(&id.endpoint, RDMA_CM_EVENT_MULTICAST_JOIN, 0)?;
    memberships.push(Membership {
        group,
        context: context.expose_provenance(),
        is_send_only,
        is_reported: false,
    });
    Ok(())
}

fn leave_group(id: &Id, group: IpAddr) -> Result<()> {
    let memberships = &mut id.connection.lock().memberships;
    let index = (memberships
        .iter()
        .position(|membership| membership.group == group))
    .ok_or_else(|| {
        Error::new(
            libc::EADDRNOTAVAIL,
            format_args!("the id has not joined {group}"),
        )
    })?;
    memberships.remove(index);
    let attached_qp = get_qp(id).filter(|qp| qp.multicast_groups.lock().contains(&group));
    attached_qp.map_or(Ok(()), |qp| detach_qp(qp, group))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_join_multicast(
    id: &Id,
    address: *const sockaddr,
    context: *mut c_void,
) -> c_int {
    dispatch::run_operation(id, "rdma_join_multicast", || {
        // SAFETY: `address` is null or a complete socket address, as rdma_join_multicast(3) requires.
        join_group(
            id,
            unsafe { parse_required_address(address) }?.ip(),
            false,
            context,
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_join_multicast_ex(
    id: &Id,
    attr: &rdma_cm_join_mc_attr_ex,
    context: *mut c_void,
) -> c_int {
    dispatch::run_operation(id, "rdma_join_multicast_ex", || {
        let (mask, flags) = (attr.comp_mask, attr.join_flags);
        let expected_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
        require(
            mask == expected_mask,
            format_args!("comp_mask is {mask:#x}, expected {expected_mask:#x}"),
        )?;
        require(
            flags < RDMA_MC_JOIN_FLAG_RESERVED,
            format_args!("join_flags {flags} is unknown"),
        )?;
        // SAFETY: `addr` is null or a complete socket address, as rdma_join_multicast_ex(3) requires.
        let group = unsafe { parse_required_address(attr.addr) }?.ip();
        join_group(
            id,
            group,
            flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER,
            context,
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_leave_multicast(id: &Id, address: *const sockaddr) -> c_int {
    call::return_minus_one("rdma_leave_multicast", || {
        // SAFETY: `address` is null or a complete socket address, as rdma_leave_multicast(3) requires.
        leave_group(id, unsafe { parse_required_address(address) }?.ip())
    })
}
