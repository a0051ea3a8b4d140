//! Connecting, accepting, rejecting and disconnecting.

use std::ffi::c_int;
use std::sync::atomic::Ordering;

use rnic_api::raw::{Params, QpId};

use super::id::{ConnectionParams, Id, Phase};
use super::qp_attributes::{MAX_RETRY_COUNT, get_qp_attributes};
use super::{datagram, dispatch};
use crate::abi::slice_from_c;
use crate::call::{self, Error, Result, require};
use crate::device;
use crate::object::field;
use crate::qp::modify;
use crate::qp::{QPS, Qp};
use crate::sys::*;

/// Returns the id's QP, or else the program's QP that `param.qp_num` identifies.
fn find_qp<'a>(id: &'a Id, param: Option<&rdma_conn_param>) -> Result<&'a Qp> {
    let find_by_number = || (QPS.get(id.process)).with(QpId(param?.qp_num), Qp::as_qp);
    let attached = Some(field!(id, id.qp).get()).filter(|qp| !qp.is_null());
    // SAFETY: the pointer is a live QP, which the program may not destroy during this call.
    let qp = attached
        .or_else(find_by_number)
        .and_then(|qp| unsafe { Qp::from_c(qp) });
    qp.ok_or_else(|| Error::invalid("the id has no QP, and conn_param has no valid qp_num"))
}

/// Prepares the QP and the connection parameters, and calls `start`, which connects or accepts.
fn start_connection(
    id: &Id,
    param: Option<&rdma_conn_param>,
    expected: Phase,
    start: impl FnOnce(&Qp, Params) -> Result<()>,
) -> Result<()> {
    let qp = find_qp(id, param)?;
    let mut connection = id.connection.lock();
    let reason = "the id has no resolved route (rdma_connect) or no pending request (rdma_accept)";
    require(connection.phase == expected, reason)?;
    let given = ConnectionParams::new(id, &connection, param);
    let params = Params {
        private_data: get_param_data(param).to_vec(),
        ird: given.ird.into(),
        ord: given.ord.into(),
        infinite_rnr_retry: given.rnr_retry_count == MAX_RETRY_COUNT,
        traffic_class: connection.tos,
        acknowledged: device::is_roce(),
        ..Default::default()
    };
    modify::prepare_for_cm(qp)?;
    start(qp, params)?;
    connection.params = Some(given);
    modify::mark_cm_connected(qp, get_qp_attributes(id, &connection));
    (connection.phase, connection.qp) = (Phase::Connecting, Some(qp.raw.id()));
    Ok(())
}

fn get_param_data(param: Option<&rdma_conn_param>) -> &[u8] {
    // SAFETY: `private_data` is null or has `private_data_len` bytes, as rdma_connect(3) requires.
    param.map_or(&[], |param| unsafe {
        get_private_data(param.private_data.cast(), param.private_data_len)
    })
}

/// # Safety
/// `start` is null or points to `len` bytes.
unsafe fn get_private_data<'a>(start: *const u8, len: u8) -> &'a [u8] {
    // SAFETY: `start` points to `len` bytes unless it is null, and then the length is 0.
    unsafe { slice_from_c(start, if start.is_null() { 0 } else { len.into() }) }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_connect(id: &Id, param: Option<&rdma_conn_param>) -> c_int {
    dispatch::run_operation(id, "rdma_connect", || {
        if id.is_udp() {
            return datagram::connect(id, get_param_data(param));
        }
        let remote = id.connection.lock().remote;
        let remote = remote.ok_or_else(|| {
            Error::invalid("the id's address is not resolved; call rdma_resolve_addr first")
        })?;
        start_connection(id, param, Phase::RouteResolved, |qp, params| {
            Ok(id.endpoint.connect(remote, &qp.raw, &params)?)
        })
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_accept(id: &Id, param: Option<&rdma_conn_param>) -> c_int {
    if id.is_udp() {
        return call::return_minus_one("rdma_accept", || {
            datagram::accept(id, param, get_param_data(param))
        });
    }
    dispatch::run_operation(id, "rdma_accept", || {
        start_connection(id, param, Phase::Requested, |qp, params| {
            id.endpoint.accept(&qp.raw, &params)?;
            qp.is_established.store(true, Ordering::Relaxed);
            qp.set_c_state(IBV_QPS_RTS);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: &Id, data: *const u8, len: u8) -> c_int {
    call::return_minus_one("rdma_reject", || {
        // SAFETY: `data` is null or points to `len` bytes, as rdma_reject(3) requires.
        let result = id.endpoint.reject(unsafe { get_private_data(data, len) });
        // When two libfabric endpoints connect to each other at once, one withdraws its request.
        result.map_err(|error| match error.kind {
            rnic_api::ErrorKind::PeerGone => call::Error::from(error).into_quiet(),
            _ => error.into(),
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject_ece(id: &Id, data: *const u8, len: u8) -> c_int {
    // SAFETY: `data` is null or points to `len` bytes, as rdma_reject(3) requires.
    unsafe { rdma_reject(id, data, len) }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_disconnect(id: &Id) -> c_int {
    let phase = id.connection.lock().phase;
    match phase {
        _ if id.is_udp() => {
            call::return_minus_one("rdma_disconnect", || Err(Error::silent(libc::EINVAL)))
        }
        // The QP may still hold the peer's last Sends. The call fails only if there is no connection.
        Phase::Closed => call::return_minus_one("rdma_disconnect", || {
            let _ = id.endpoint.disconnect();
            Ok(())
        }),
        Phase::Connecting | Phase::Connected => {
            dispatch::run_operation(id, "rdma_disconnect", || Ok(id.endpoint.disconnect()?))
        }
        _ => call::return_minus_one("rdma_disconnect", || Err(Error::silent(libc::EINVAL))),
    }
}

/// A no-op: the connection is already established when the program receives its event.
#[unsafe(no_mangle)]
extern "C" fn rdma_establish(id: &Id) -> c_int {
    call::return_minus_one("rdma_establish", || {
        let reason = "the id must not have a QP from rdma_create_qp";
        require(field!(id, id.qp).get().is_null(), reason)
    })
}

/// A no-op: on iWARP, no data arrives before the connection is established.
#[unsafe(no_mangle)]
extern "C" fn rdma_notify(_: &Id, _: ibv_event_type) -> c_int {
    0
}
