//! The QP attributes of an id's connection, for `rdma_init_qp_attr` and `ibv_query_qp`.

use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;

use super::datagram;
use super::id::{ConnectionParams, ConnectionState, Id};
use crate::call::{self, Error};
use crate::device::PORT;
use crate::gid;
use crate::object::field;
use crate::qp::modify::REMOTE_ACCESS;
use crate::qp::validate::{CM_DEST_QP_NUM, TO_INIT, TO_RTR, TO_RTS};
use crate::sys::*;

/// The largest `retry_cnt` and `rnr_retry`. For `rnr_retry`, it means infinite.
pub const MAX_RETRY_COUNT: u8 = 7;
/// About 1 s, unless `RDMA_OPTION_ID_ACK_TIMEOUT` is set.
const DEFAULT_ACK_TIMEOUT: u8 = 18;
/// 0.64 ms.
const MIN_RNR_TIMER: u8 = 12;
const HOP_LIMIT: u8 = 64;

impl ConnectionParams {
    /// Fills in what `param` leaves out: the peer's request, or else the maximum.
    pub fn new(id: &Id, connection: &ConnectionState, param: Option<&rdma_conn_param>) -> Self {
        const MAX_READ_DEPTH: u8 = RDMA_MAX_RESP_RES as u8;
        let limits = &id.process.rnic.device().limits;
        let (ird, ord) = (connection.requested).unwrap_or((MAX_READ_DEPTH, MAX_READ_DEPTH));
        let get_depth = |given: Option<u8>, default: u8, limit: u16| {
            let depth = given.filter(|&depth| depth != MAX_READ_DEPTH);
            u16::from(depth.unwrap_or(default)).min(limit) as u8
        };
        let get_count = |given: Option<u8>| given.unwrap_or(u8::MAX).min(MAX_RETRY_COUNT);
        Self {
            ird: get_depth(
                param.map(|param| param.responder_resources),
                ird,
                limits.ird,
            ),
            ord: get_depth(param.map(|param| param.initiator_depth), ord, limits.ord),
            retry_count: get_count(param.map(|param| param.retry_count)),
            rnr_retry_count: get_count(param.map(|param| param.rnr_retry_count)),
        }
    }
}

/// Returns the attributes of all three transitions. Both PSNs are 0, because TCP orders the messages.
pub fn get_qp_attributes(id: &Id, connection: &ConnectionState) -> ibv_qp_attr {
    let params = (connection.params).unwrap_or_else(|| ConnectionParams::new(id, connection, None));
    let source = gid::to_address(field!(id, id.route.addr.addr.ibaddr.sgid).get());
    let addresses = gid::get_addresses(id.process);
    let sgid_index = addresses.iter().position(|&address| address == source);
    ibv_qp_attr {
        qp_access_flags: REMOTE_ACCESS,
        port_num: PORT,
        path_mtu: IBV_MTU_4096,
        ah_attr: ibv_ah_attr {
            grh: ibv_global_route {
                dgid: field!(id, id.route.addr.addr.ibaddr.dgid).get(),
                sgid_index: sgid_index.unwrap_or(0) as u8,
                hop_limit: HOP_LIMIT,
                traffic_class: connection.tos,
                flow_label: 0,
            },
            is_global: 1,
            port_num: PORT,
            ..Default::default()
        },
        max_dest_rd_atomic: params.ird,
        max_rd_atomic: params.ord,
        min_rnr_timer: MIN_RNR_TIMER,
        timeout: connection
            .ack_timeout
            .unwrap_or(DEFAULT_ACK_TIMEOUT)
            .min(31),
        retry_cnt: params.retry_count,
        rnr_retry: params.rnr_retry_count,
        ..Default::default()
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_init_qp_attr(
    id: &Id,
    attr: &mut ibv_qp_attr,
    mask: &mut MaybeUninit<c_uint>,
) -> c_int {
    call::return_minus_one("rdma_init_qp_attr", || {
        if id.is_udp() {
            let (ud_attr, ud_mask) = datagram::get_transition(attr.qp_state)?;
            *attr = ud_attr;
            mask.write(ud_mask);
            return Ok(());
        }
        mask.write(match attr.qp_state {
            IBV_QPS_INIT => IBV_QP_STATE | TO_INIT,
            IBV_QPS_RTR => IBV_QP_STATE | TO_RTR,
            IBV_QPS_RTS => IBV_QP_STATE | TO_RTS,
            _ => return Err(Error::invalid("qp_state must be INIT, RTR or RTS")),
        });
        *attr = ibv_qp_attr {
            qp_state: attr.qp_state,
            dest_qp_num: CM_DEST_QP_NUM,
            ..get_qp_attributes(id, &id.connection.lock())
        };
        Ok(())
    })
}
