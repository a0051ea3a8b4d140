//! `rdma_resolve_addrinfo` and `rdma_query_addrinfo`, from rdma-core 60 and later.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use super::address_list::AddressList;
use super::id::Id;
use super::{dispatch, event};
use crate::call::{self, Error};
use crate::sys::{rdma_addrinfo, rdma_cm_event_type};

/// Resolve the service through InfiniBand's subnet administrator.
const RAI_SA: c_int = 0x10;
const RDMA_CM_EVENT_ADDRINFO_RESOLVED: rdma_cm_event_type = 16;

/// Like librdmacm's, this resolves a host name before it returns.
///
/// # Safety
/// As for [`AddressList::resolve`].
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_resolve_addrinfo(
    id: &Id,
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
) -> c_int {
    dispatch::run_operation(id, "rdma_resolve_addrinfo", || {
        if hints.is_some_and(|hints| hints.ai_flags & RAI_SA != 0) {
            return Err(Error::unsupported("InfiniBand service names (RAI_SA)"));
        }
        // SAFETY: the arguments are passed on unchanged.
        let list = unsafe { AddressList::resolve(node, service, hints) }?;
        match &mut id.connection.lock().address_list {
            Some(_) => return Err(Error::silent(libc::EBUSY)),
            slot => *slot = Some(list),
        }
        event::post_local_event(&id.endpoint, RDMA_CM_EVENT_ADDRINFO_RESOLVED, 0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_query_addrinfo(id: &Id, out: &mut MaybeUninit<*mut rdma_addrinfo>) -> c_int {
    call::return_minus_one("rdma_query_addrinfo", || {
        let list = id.connection.lock().address_list.take();
        out.write(list.ok_or(Error::silent(libc::ENOENT))?.into_raw());
        Ok(())
    })
}
