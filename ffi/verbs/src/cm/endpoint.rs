//! `rdma_create_ep` and `rdma_get_request`, which set up a synchronous id in one call.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;

use super::dispatch;
use super::id::{Id, Phase};
use super::queues::{rdma_create_qp, rdma_destroy_qp, rdma_destroy_srq};
use super::resolve::{rdma_bind_addr, rdma_resolve_addr, rdma_resolve_route};
use crate::call::{self, require};
use crate::memory::Pd;
use crate::object::{Owned, field};
use crate::sys::*;

/// Writes `id` to `out` if `is_ready`. Otherwise destroys it, preserving `errno`.
fn return_or_destroy(id: &Id, is_ready: bool, out: &mut MaybeUninit<*mut rdma_cm_id>) -> c_int {
    if is_ready {
        out.write(id.as_id());
        return 0;
    }
    let errno = call::get_errno();
    // SAFETY: the id is live, and was not returned to the program.
    rdma_destroy_ep(unsafe { Owned::new(id.as_c()) });
    call::set_errno(errno);
    -1
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_create_ep(
    out: &mut MaybeUninit<*mut rdma_cm_id>,
    info: &rdma_addrinfo,
    pd: Option<&Pd>,
    mut attr: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    let create = || Id::new(None, ptr::null_mut(), info.ai_port_space as _);
    let Ok(id) = call::run_guarded("rdma_create_ep", create) else {
        return -1;
    };
    if let Some(attr) = &mut attr {
        attr.qp_type = info.ai_qp_type as _;
    }
    let is_ready = if info.ai_flags as u32 & RAI_PASSIVE != 0 {
        pd.inspect(|pd| field!(id, id.pd).set(pd.as_c()));
        id.connection.lock().qp_attributes = attr.copied();
        // SAFETY: the addresses in `info` are null or complete, as `rdma_getaddrinfo` returns them.
        unsafe { rdma_bind_addr(id, info.ai_src_addr) == 0 }
    } else {
        // SAFETY: the addresses in `info` are null or complete, as `rdma_getaddrinfo` returns them.
        let resolved = unsafe { rdma_resolve_addr(id, info.ai_src_addr, info.ai_dst_addr, 0) };
        resolved == 0
            && rdma_resolve_route(id, 0) == 0
            && attr.is_none_or(|attr| rdma_create_qp(id, pd, attr) == 0)
    };
    return_or_destroy(id, is_ready, out)
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_get_request(
    listener: &Id,
    out: &mut MaybeUninit<*mut rdma_cm_id>,
) -> c_int {
    const NAME: &str = "rdma_get_request";
    let qp_attributes = call::run_guarded(NAME, || {
        let connection = listener.connection.lock();
        let is_valid = listener.is_synchronous() && connection.phase == Phase::Listening;
        require(is_valid, "the id must be synchronous and listening")?;
        Ok(connection.qp_attributes)
    });
    let Ok(qp_attributes) = qp_attributes else {
        return -1;
    };
    let Some(event) = dispatch::wait_for_sync_event(listener.channel(), NAME) else {
        return -1;
    };
    // SAFETY: a synchronous listener's channel delivers only connection requests, each with a new live
    // id. The program keeps the listener's PD while it uses the listener.
    let (id, pd) = unsafe {
        let id = &*field!(event, id).get().cast::<Id>();
        (id, Pd::from_c(field!(listener, id.pd).get()))
    };
    field!(id, id.event).set(event.as_c());
    let is_ready = qp_attributes.is_none_or(|mut attr| rdma_create_qp(id, pd, &mut attr) == 0);
    return_or_destroy(id, is_ready, out)
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_ep(owned: Owned<Id>) {
    call::return_errno("rdma_destroy_ep", || {
        let id = owned.get()?;
        rdma_destroy_qp(id);
        rdma_destroy_srq(id);
        Id::destroy(owned)
    });
}
