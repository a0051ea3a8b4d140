//! Ids of `RDMA_PS_UDP`, on which `rdma_connect` finds the peer's UD QP and connects nothing. They
//! also get the events of multicast joins.

use std::ffi::c_uint;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rnic_api::raw::{Failure, PeerParams, QpId};

use super::event::CmEvent;
use super::id::{Id, Phase};
use crate::address_handle;
use crate::call::{Error, Result, log_once, require};
use crate::device::PORT;
use crate::gid;
use crate::object::field;
use crate::process::Process;
use crate::qp::multicast::{MULTICAST_QP_NUM, attach_qp};
use crate::qp::{Qp, modify};
use crate::sys::*;

// The statuses of a SIDR reply, which Linux reports in `rdma_cm_event.status`.
const SIDR_UNSUPPORTED: i32 = 1;
const SIDR_REJECT: i32 = 2;

/// Returns the attributes and the mask of a UD QP's transition to `state`.
pub fn get_transition(state: ibv_qp_state) -> Result<(ibv_qp_attr, c_uint)> {
    let mask = match state {
        IBV_QPS_INIT => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
        IBV_QPS_RTR => 0,
        IBV_QPS_RTS => IBV_QP_SQ_PSN,
        _ => return Err(Error::invalid("qp_state must be INIT, RTR or RTS")),
    };
    let attr = ibv_qp_attr {
        qp_state: state,
        port_num: PORT,
        qkey: RDMA_UDP_QKEY,
        ..Default::default()
    };
    Ok((attr, IBV_QP_STATE | mask))
}

/// Moves a new UD QP to RTS.
pub fn prepare_qp(qp: &Qp) -> Result<()> {
    for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
        let (attr, mask) = get_transition(state)?;
        modify::modify_qp(qp, &attr, mask)?;
    }
    Ok(())
}

/// Returns the local address from which datagrams to `group` are sent.
pub fn select_multicast_source(process: &Process, group: IpAddr) -> IpAddr {
    let mut addresses = gid::get_addresses(process).into_iter();
    (addresses.find(|address| address.is_ipv4() == group.is_ipv4())).unwrap_or(match group {
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    })
}

pub fn get_qp(id: &Id) -> Option<&Qp> {
    // SAFETY: `id.qp` is null or a live QP, which the program keeps while it uses the id.
    unsafe { Qp::from_c(field!(id, id.qp).get()) }
}

pub fn connect(id: &Id, private_data: &[u8]) -> Result<()> {
    let mut connection = id.connection.lock();
    let remote = (connection
        .remote
        .filter(|_| connection.phase == Phase::RouteResolved))
    .ok_or_else(|| Error::invalid("the id has no resolved route"))?;
    id.endpoint.resolve_service(remote, private_data)?;
    connection.phase = Phase::Connecting;
    Ok(())
}

/// No event follows.
pub fn accept(id: &Id, param: Option<&rdma_conn_param>, private_data: &[u8]) -> Result<()> {
    let qp = (get_qp(id)
        .map(|qp| qp.raw.id())
        .or(param.map(|param| QpId(param.qp_num))))
    .ok_or_else(|| Error::invalid("the id has no QP, and conn_param is NULL"))?;
    let mut connection = id.connection.lock();
    require(
        connection.phase == Phase::Requested,
        "the id has no pending request",
    )?;
    id.endpoint
        .accept_service(qp, RDMA_UDP_QKEY, private_data)?;
    connection.phase = Phase::Closed;
    Ok(())
}

/// Creates the event for the peer's `rdma_accept`.
pub fn handle_resolved<'a>(id: &Id, qp: QpId, qkey: u32, private_data: Vec<u8>) -> &'a CmEvent {
    id.connection.lock().phase = Phase::Closed;
    let peer = PeerParams {
        private_data,
        ..Default::default()
    };
    let event = id.create_event(RDMA_CM_EVENT_ESTABLISHED, 0, Some(&peer));
    let destination = gid::to_address(field!(id, id.route.addr.addr.ibaddr.dgid).get());
    set_destination(event, id, destination, qp.0, qkey);
    event
}

/// Creates the event for the oldest join, and attaches the id's QP, as librdmacm does at this point.
/// Returns `None` if the id has left the group since.
pub fn take_join_event<'a>(id: &Id) -> Option<&'a CmEvent> {
    let mut connection = id.connection.lock();
    let membership = connection
        .memberships
        .iter_mut()
        .find(|membership| !membership.is_reported)?;
    membership.is_reported = true;
    let (group, context) = (membership.group, membership.context);
    let result =
        (get_qp(id).filter(|_| !membership.is_send_only)).map_or(Ok(()), |qp| attach_qp(qp, group));
    drop(connection);
    let event = match result {
        Ok(()) => id.create_event(RDMA_CM_EVENT_MULTICAST_JOIN, 0, None),
        Err(error) => {
            log_once(format_args!(
                "rdma_join_multicast: cannot attach the QP to {group}"
            ));
            id.create_event(RDMA_CM_EVENT_MULTICAST_ERROR, error.errno, None)
        }
    };
    set_destination(event, id, group, MULTICAST_QP_NUM, RDMA_UDP_QKEY);
    field!(event, param.ud.private_data).set(std::ptr::with_exposed_provenance(context));
    Some(event)
}

/// Sets the fields of `param.ud` that follow the private data.
fn set_destination(event: &CmEvent, id: &Id, destination: IpAddr, qp_num: u32, qkey: u32) {
    let source = gid::to_address(field!(id, id.route.addr.addr.ibaddr.sgid).get());
    let mut ah_attr = address_handle::build_attributes(id.process, source, destination);
    ah_attr.grh.traffic_class = id.connection.lock().tos;
    field!(event, param.ud).update(|ud| rdma_ud_param {
        ah_attr,
        qp_num,
        qkey,
        ..ud
    });
}

/// Creates the event for a failed `rdma_connect`. As on Linux, it is always `UNREACHABLE`.
pub fn handle_failure<'a>(id: &Id, failure: &Failure) -> &'a CmEvent {
    let (status, peer) = match failure {
        Failure::Refused => (SIDR_UNSUPPORTED, None),
        Failure::Rejected(peer) => (SIDR_REJECT, Some(peer)),
        _ => (-libc::ETIMEDOUT, None),
    };
    id.connection.lock().phase = Phase::Closed;
    id.create_event(RDMA_CM_EVENT_UNREACHABLE, -status, peer)
}
