//! Binding, listening, and address and route resolution.

use std::ffi::c_int;
use std::net::{Ipv4Addr, SocketAddr};

use libc::sockaddr;

use super::id::{Id, Phase};
use super::{address, datagram, dispatch, event};
use crate::call::{self, Error, Result, log_once, require};
use crate::sys::*;

fn bind_id(id: &Id, local: SocketAddr) -> Result<SocketAddr> {
    let v6_only = id.connection.lock().v6_only;
    let bound = id
        .endpoint
        .bind_with(local, v6_only)
        .map_err(|error| match error.errno() {
            // Not logged: libraries find RDMA addresses by trying to bind each of the kernel's.
            errno @ libc::EADDRNOTAVAIL if local.port() == 0 => Error::silent(errno),
            _ => error.into(),
        })?;
    id.connection.lock().bound = Some(bound);
    if local.port() != 0 && !id.is_udp() {
        crate::shared_ports::record_rdma_port(id.process, local.port());
    }
    // As on Linux, a loopback address is bound to no device, unless the RNIC has no other address.
    // libfabric would otherwise use it as the device's address.
    match bound.ip().is_loopback() && !id.process.rnic.device().addresses.is_empty() {
        true => id.set_source_address(bound),
        false => id.set_local_address(bound)?,
    }
    Ok(bound)
}

fn resolve_address(id: &Id, local: Option<SocketAddr>, remote: SocketAddr) -> Result<()> {
    let connection = id.connection.lock();
    require(
        connection.phase == Phase::New,
        "the id is already resolved, listening or connected",
    )?;
    let mut bound = connection.bound;
    drop(connection);
    // Without an explicit source address or port, the RNIC selects the source port when it connects.
    let requested = local.filter(|local| local.port() != 0 || !local.ip().is_unspecified());
    if let (None, Some(requested)) = (bound, requested) {
        bound = Some(bind_id(id, requested)?);
    }
    let remote = match remote {
        _ if !remote.ip().is_unspecified() => remote,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, remote.port()).into(),
        SocketAddr::V6(_) => (std::net::Ipv6Addr::LOCALHOST, remote.port()).into(),
    };
    let source = match id.process.rnic.source_for(remote.ip()) {
        Ok(source) => source,
        Err(_) if id.is_udp() && remote.ip().is_multicast() => {
            datagram::select_multicast_source(id.process, remote.ip())
        }
        Err(error) => {
            log_once(format_args!("rdma_resolve_addr: {error}"));
            return event::post_local_event(&id.endpoint, RDMA_CM_EVENT_ADDR_ERROR, error.errno());
        }
    };
    id.set_local_address(match bound {
        Some(bound) if !bound.ip().is_unspecified() => bound,
        _ => SocketAddr::new(source, bound.map_or(0, |bound| bound.port())),
    })?;
    id.set_remote_address(remote);
    id.connection.lock().phase = Phase::AddressResolved;
    event::post_local_event(&id.endpoint, RDMA_CM_EVENT_ADDR_RESOLVED, 0)
}

/// # Safety
/// As for [`address::from_c`].
pub unsafe fn parse_required_address(address: *const sockaddr) -> Result<SocketAddr> {
    // SAFETY: `address` is null or a complete socket address.
    unsafe { address::from_c(address) }?
        .ok_or_else(|| Error::invalid("the address is NULL or AF_UNSPEC"))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_bind_addr(id: &Id, local: *const sockaddr) -> c_int {
    call::return_minus_one("rdma_bind_addr", || {
        // SAFETY: `local` is null or a complete socket address, as rdma_bind_addr(3) requires.
        bind_id(id, unsafe { parse_required_address(local) }?).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: &Id, _backlog: c_int) -> c_int {
    call::return_minus_one("rdma_listen", || {
        let bound = id.connection.lock().bound;
        let local = bound.map_or_else(|| bind_id(id, (Ipv4Addr::UNSPECIFIED, 0).into()), Ok)?;
        id.endpoint.listen()?;
        tracing::debug!("listening on {local}");
        id.connection.lock().phase = Phase::Listening;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_resolve_addr(
    id: &Id,
    local: *const sockaddr,
    remote: *const sockaddr,
    _timeout_ms: c_int,
) -> c_int {
    // SAFETY: each address is null or complete, as rdma_resolve_addr(3) requires.
    dispatch::run_operation(id, "rdma_resolve_addr", || unsafe {
        resolve_address(id, address::from_c(local)?, parse_required_address(remote)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn rdma_resolve_route(id: &Id, _timeout_ms: c_int) -> c_int {
    dispatch::run_operation(id, "rdma_resolve_route", || {
        let mut connection = id.connection.lock();
        let is_resolved = connection.phase == Phase::AddressResolved;
        require(
            is_resolved,
            "the id's address is not resolved; call rdma_resolve_addr first",
        )?;
        connection.phase = Phase::RouteResolved;
        event::post_local_event(&id.endpoint, RDMA_CM_EVENT_ROUTE_RESOLVED, 0)
    })
}
