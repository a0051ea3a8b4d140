//! The attribute masks and values that `ibv_modify_qp` accepts.

use std::ffi::c_uint;

use rnic_api::raw::{Limits, QpType};

use crate::call::{Error, Result, require};
use crate::device::require_port;
use crate::sys::*;

pub const TO_INIT: c_uint = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
/// The attributes that describe the remote QP.
pub const PATH: c_uint = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
/// The attributes of the two sides of a reliable QP.
const RESPONDER: c_uint = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
const REQUESTER: c_uint = IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
pub const TO_RTR: c_uint = PATH | RESPONDER;
pub const TO_RTS: c_uint = IBV_QP_SQ_PSN | REQUESTER | IBV_QP_TIMEOUT;
const OPTIONAL_IN_RTR: c_uint = IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX;
const OPTIONAL_IN_RTS: c_uint = IBV_QP_CUR_STATE
    | IBV_QP_ALT_PATH
    | IBV_QP_ACCESS_FLAGS
    | IBV_QP_MIN_RNR_TIMER
    | IBV_QP_PATH_MIG_STATE;
/// All mask bits up to the last of the InfiniBand specification.
const STANDARD: c_uint = (IBV_QP_DEST_QPN << 1) - 1;

/// QP numbers and PSNs have 24 bits.
pub const MAX_24_BIT: u32 = 0xff_ffff;
/// The `dest_qp_num` from `rdma_init_qp_attr`. It is no QP number: rdma_cm supplies the peer.
pub const CM_DEST_QP_NUM: u32 = 0x8000_0001;

fn get_state_name(state: ibv_qp_state) -> &'static str {
    let names = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"];
    names.get(state as usize).unwrap_or(&"an unknown state")
}

/// The attributes of an RC QP that a QP of `qp_type` lacks.
fn get_absent_attributes(qp_type: QpType) -> c_uint {
    match qp_type {
        QpType::Rc => 0,
        QpType::Uc => RESPONDER | REQUESTER | IBV_QP_TIMEOUT,
        QpType::Ud => {
            RESPONDER
                | REQUESTER
                | IBV_QP_TIMEOUT
                | PATH
                | IBV_QP_ACCESS_FLAGS
                | IBV_QP_PATH_MIG_STATE
        }
        QpType::XrcSend => RESPONDER,
        QpType::XrcRecv => REQUESTER,
    }
}

/// Removes the attributes that Linux ignores for an XRC QP, because programs pass an RC QP's.
pub fn remove_ignored_attributes(qp_type: QpType, mask: c_uint) -> c_uint {
    match qp_type {
        QpType::XrcSend | QpType::XrcRecv => mask & !get_absent_attributes(qp_type),
        QpType::Rc | QpType::Uc | QpType::Ud => mask,
    }
}

/// Checks `mask` against the required and optional attributes of a transition, as Linux's
/// `ib_modify_qp_is_ok` does.
pub fn check_transition(
    qp_type: QpType,
    from: ibv_qp_state,
    to: ibv_qp_state,
    mask: c_uint,
) -> Result<()> {
    let transition = format_args!(
        "the transition from {} to {}",
        get_state_name(from),
        get_state_name(to)
    );
    let qkey = if qp_type == QpType::Ud {
        IBV_QP_QKEY
    } else {
        0
    };
    let (required, optional) = match (from, to) {
        (_, IBV_QPS_RESET) => (0, 0),
        (IBV_QPS_INIT..=IBV_QPS_ERR, IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (TO_INIT | qkey, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, TO_INIT | qkey),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (TO_RTR, OPTIONAL_IN_RTR | qkey),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (TO_RTS, OPTIONAL_IN_RTS | qkey),
        (IBV_QPS_RTS, IBV_QPS_RTS) => (0, OPTIONAL_IN_RTS | qkey),
        (IBV_QPS_SQE, IBV_QPS_RTS) => (0, IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | qkey),
        (IBV_QPS_RTS, IBV_QPS_SQD) => (0, IBV_QP_EN_SQD_ASYNC_NOTIFY),
        _ => return Err(Error::invalid(format_args!("{transition} is invalid"))),
    };
    let absent = get_absent_attributes(qp_type);
    let (required, optional) = (required & !absent, optional & !absent);
    let missing = required & !mask;
    require(
        missing == 0,
        format_args!("attr_mask {mask:#x} lacks {missing:#x}, which {transition} requires"),
    )?;
    let extra = mask & !(IBV_QP_STATE | required | optional);
    require(
        extra == 0,
        format_args!("attr_mask {mask:#x} has {extra:#x}, which {transition} does not permit"),
    )
}

/// Checks the values of the attributes in `mask`.
pub fn check_values(attr: &ibv_qp_attr, mask: c_uint, limits: &Limits) -> Result<()> {
    let has = |bit| mask & bit != 0;
    if has(IBV_QP_ALT_PATH | IBV_QP_CAP | IBV_QP_RATE_LIMIT) {
        let feature = "alternate paths, rate limits or resizing a QP";
        return Err(Error::unsupported(feature));
    }
    require(
        !has(!STANDARD),
        format_args!("attr_mask {mask:#x} has unknown bits"),
    )?;
    if has(IBV_QP_PORT) {
        require_port(attr.port_num)?;
    }
    if has(IBV_QP_AV) {
        require_port(attr.ah_attr.port_num)?;
    }
    macro_rules! check_ranges {
        ($($bit:ident: $field:ident in $range:expr,)*) => {$(
            if has($bit) {
                let (name, value, range) = (stringify!($field), u32::from(attr.$field), $range);
                require(range.contains(&value), format_args!("{name} is {value}, outside {range:?}"))?;
            }
        )*};
    }
    check_ranges! {
        IBV_QP_PKEY_INDEX: pkey_index in 0..=0,
        IBV_QP_PATH_MTU: path_mtu in IBV_MTU_256..=IBV_MTU_4096,
        IBV_QP_PATH_MIG_STATE: path_mig_state in IBV_MIG_MIGRATED..=IBV_MIG_ARMED,
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic in 0..=u32::from(limits.ird),
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic in 0..=u32::from(limits.ord),
        IBV_QP_TIMEOUT: timeout in 0..=31,
        IBV_QP_RETRY_CNT: retry_cnt in 0..=7,
        IBV_QP_RNR_RETRY: rnr_retry in 0..=7,
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer in 0..=31,
    }
    if attr.dest_qp_num != CM_DEST_QP_NUM {
        check_ranges! { IBV_QP_DEST_QPN: dest_qp_num in 0..=MAX_24_BIT, }
    }
    Ok(())
}
