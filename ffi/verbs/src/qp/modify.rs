//! `ibv_modify_qp`, including out-of-band connections, which are made without rdma_cm.

use std::ffi::{c_int, c_uint};
use std::sync::atomic::Ordering;

use rnic_api::raw::{Access, HandPeer, QpChange, QpId, QpState, QpType};

use super::validate::{self, CM_DEST_QP_NUM, MAX_24_BIT, PATH};
use super::{Qp, strict};
use crate::call::{self, Error, Result, require};

use crate::device::{self, PORT};

use crate::sys::*;
use crate::{address_handle, gid, memory};

pub const REMOTE_ACCESS: c_uint =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

const STATES: [(ibv_qp_state, QpState); 6] = [
    (IBV_QPS_RESET, QpState::Reset),
    (IBV_QPS_INIT, QpState::Init),
    (IBV_QPS_RTR, QpState::ReadyToReceive),
    (IBV_QPS_RTS, QpState::ReadyToSend),
    (IBV_QPS_SQD, QpState::Closing),
    (IBV_QPS_ERR, QpState::Error),
];

pub fn state_to_c(state: QpState) -> ibv_qp_state {
    let row = STATES.iter().find(|row| row.1 == state);
    row.map_or(IBV_QPS_UNKNOWN, |row| row.0)
}

fn state_from_c(state: ibv_qp_state) -> Result<QpState> {
    let row = STATES.iter().find(|row| row.0 == state);
    row.map(|row| row.1)
        .ok_or_else(|| Error::invalid(format_args!("qp_state {state} is not a valid target state")))
}

/// How the QP is connected.
#[derive(Clone, Copy, Default, PartialEq)]
enum ConnectionMode {
    #[default]
    Unconnected,
    OutOfBand,
    Cm,
}

/// The attributes set since the last reset.
#[derive(Default)]
pub struct Attributes {
    pub values: ibv_qp_attr,
    connection_mode: ConnectionMode,
}

impl Attributes {
    pub fn is_cm_connected(&self) -> bool {
        self.connection_mode == ConnectionMode::Cm
    }

    fn update(&mut self, attr: &ibv_qp_attr, mask: c_uint) {
        macro_rules! copy {
            ($($bit:ident: $field:ident,)*) => {
                $(if mask & $bit != 0 { self.values.$field = attr.$field })*
            };
        }
        copy! {
            IBV_QP_ACCESS_FLAGS: qp_access_flags,
            IBV_QP_PORT: port_num,
            IBV_QP_QKEY: qkey,
            IBV_QP_AV: ah_attr,
            IBV_QP_PATH_MTU: path_mtu,
            IBV_QP_DEST_QPN: dest_qp_num,
            IBV_QP_RQ_PSN: rq_psn,
            IBV_QP_SQ_PSN: sq_psn,
            IBV_QP_TIMEOUT: timeout,
            IBV_QP_RETRY_CNT: retry_cnt,
            IBV_QP_RNR_RETRY: rnr_retry,
            IBV_QP_MIN_RNR_TIMER: min_rnr_timer,
            IBV_QP_PATH_MIG_STATE: path_mig_state,
        }
        // Linux also truncates PSNs, which programs often take from `lrand48`.
        self.values.rq_psn &= MAX_24_BIT;
        self.values.sq_psn &= MAX_24_BIT;
    }
}

/// Prepares `qp` for the CM: moves it to INIT and enables all remote access, which the MRs then limit.
pub fn prepare_for_cm(qp: &Qp) -> Result<()> {
    let mut attributes = qp.attributes.lock();
    let is_reset = qp.get_c_state() == IBV_QPS_RESET;
    if is_reset || attributes.values.qp_access_flags & REMOTE_ACCESS != REMOTE_ACCESS {
        qp.raw.modify(&QpChange {
            state: is_reset.then_some(QpState::Init),
            access: Some(Access::REMOTE),
            ..Default::default()
        })?;
    }
    if is_reset {
        qp.set_c_state(IBV_QPS_INIT);
    }
    attributes.values.qp_access_flags = REMOTE_ACCESS;
    attributes.values.port_num = PORT;
    attributes.values.path_mtu = IBV_MTU_4096;
    Ok(())
}

/// Records that the CM, and not `ibv_modify_qp`, moves `qp` to RTS, with the attributes `values`.
pub fn mark_cm_connected(qp: &Qp, values: ibv_qp_attr) {
    *qp.attributes.lock() = Attributes {
        values,
        connection_mode: ConnectionMode::Cm,
    };
}

/// Before RTS, send requests may be posted only while the CM is connecting `qp`.
#[cold]
pub fn check_early_send(qp: &Qp) -> Result<()> {
    let is_connecting = qp.attributes.lock().is_cm_connected();
    require(
        is_connecting,
        "the QP is not in RTS (a program that assumes so on iWARP must run without `--iwarp`)",
    )
}

pub fn modify_qp(qp: &Qp, attr: &ibv_qp_attr, mask: c_uint) -> Result<()> {
    let mut attributes = qp.attributes.lock();
    let qp_type = qp.raw.qp_type();
    let mask = validate::remove_ignored_attributes(qp_type, mask);
    let has = |bit| mask & bit != 0;
    let state = (has(IBV_QP_STATE).then(|| state_from_c(attr.qp_state))).transpose()?;
    require(
        !has(IBV_QP_QKEY) || qp_type == QpType::Ud,
        "IBV_QP_QKEY is valid only for a UD QP",
    )?;
    validate::check_values(attr, mask, &qp.process.rnic.device().limits)?;
    match (attributes.connection_mode, state) {
        (ConnectionMode::Cm, None) if has(IBV_QP_ACCESS_FLAGS) => {}
        // Programs written for InfiniBand make the transitions to RTS that the CM has already made.
        (ConnectionMode::Cm, None | Some(QpState::Init))
        | (ConnectionMode::Cm, Some(QpState::ReadyToReceive | QpState::ReadyToSend)) => {
            attributes.update(attr, mask & !IBV_QP_ACCESS_FLAGS);
            return Ok(());
        }
        (ConnectionMode::Cm, _) => {}
        (ConnectionMode::OutOfBand, Some(QpState::Closing)) => {
            return Err(Error::unsupported(
                "the SQD state on a QP connected without rdma_cm",
            ));
        }
        (ConnectionMode::Unconnected, _) if is_iwarp_cm_request(qp, state, mask) => {}
        _ => {
            let from = qp.apply_send_queue_error(qp.get_c_state());
            let to = state.map_or(from, |_| attr.qp_state);
            validate::check_transition(qp_type, from, to, mask)?;
            let reason = format_args!(
                "cur_qp_state is {}, but the QP's state is {from}",
                attr.cur_qp_state
            );
            require(!has(IBV_QP_CUR_STATE) || attr.cur_qp_state == from, reason)?;
        }
    }

    let is_out_of_band =
        state == Some(QpState::ReadyToReceive) && has(PATH) && attr.dest_qp_num != CM_DEST_QP_NUM;
    let access = has(IBV_QP_ACCESS_FLAGS).then(|| memory::parse_access_flags(attr.qp_access_flags));
    // The program expects the flush and the last-WQE event that it causes, even if its peer has left.
    if state == Some(QpState::Error) {
        qp.is_error_logged.store(true, Ordering::Relaxed);
    }
    if state == Some(QpState::ReadyToSend) && qp.raw.has_send_queue_error() {
        qp.is_error_logged.store(false, Ordering::Relaxed);
    }
    qp.raw.modify(&QpChange {
        state,
        access: access.transpose()?.map(|access| access & Access::REMOTE),
        // InfiniBand adapters treat 0 as 1, and programs rely on that.
        ird: has(IBV_QP_MAX_DEST_RD_ATOMIC).then_some(attr.max_dest_rd_atomic.max(1).into()),
        ord: has(IBV_QP_MAX_QP_RD_ATOMIC).then_some(attr.max_rd_atomic.max(1).into()),
        peer: is_out_of_band.then(|| resolve_peer(qp, attr)).transpose()?,
        traffic_class: attr.ah_attr.grh.traffic_class,
        min_rnr_timer: has(IBV_QP_MIN_RNR_TIMER).then_some(attr.min_rnr_timer),
        rnr_retry: has(IBV_QP_RNR_RETRY).then_some(attr.rnr_retry),
        timeout: has(IBV_QP_TIMEOUT).then_some(attr.timeout),
        retry_count: has(IBV_QP_RETRY_CNT).then_some(attr.retry_cnt),
        qkey: has(IBV_QP_QKEY).then_some(attr.qkey),
        sq_psn: has(IBV_QP_SQ_PSN).then_some(attr.sq_psn),
    })?;

    attributes.update(attr, mask);
    if is_out_of_band {
        attributes.connection_mode = ConnectionMode::OutOfBand;
    }
    if state == Some(QpState::Reset) {
        if let Some(mut tracker) = crate::check::lock_tracker(qp.process) {
            tracker.reset_qp(qp.raw.id());
        }
        *attributes = Attributes::default();
        qp.is_established.store(false, Ordering::Relaxed);
        qp.is_error_logged.store(false, Ordering::Relaxed);
    }
    state.inspect(|_| qp.set_c_state(attr.qp_state));
    Ok(())
}

/// Whether this call may prepare a QP for rdma_cm on an iWARP device. Linux's iWARP drivers do
/// not check masks, and programs move such a QP to RTR and RTS with no attributes.
fn is_iwarp_cm_request(qp: &Qp, state: Option<QpState>, mask: c_uint) -> bool {
    !device::is_roce() && state != Some(QpState::Init) && mask & PATH == 0 && qp.is_on_cm_context
}

fn resolve_peer(qp: &Qp, attr: &ibv_qp_attr) -> Result<HandPeer> {
    if qp.process.strict {
        return Err(strict::create_error("connect QPs without rdma_cm"));
    }
    let (path, remote_qp) = (&attr.ah_attr, QpId(attr.dest_qp_num));
    if let Some(reason) = address_handle::describe_foreign_loopback(qp.process, path)
        && !qp.process.rnic.has_qp(remote_qp)
    {
        return Err(Error::new(libc::ENETUNREACH, reason));
    }
    let address = gid::to_address(path.grh.dgid);
    if path.is_global != 0 && !address.is_unspecified() {
        return Ok(HandPeer {
            address: Some(address),
            source: Some(gid::get_address(qp.process, path.grh.sgid_index.into())?),
            qp: remote_qp,
        });
    }
    Ok(HandPeer {
        // Programs that see an Ethernet port leave the LID at 0.
        address: match path.dlid {
            0 => None,
            dlid => address_handle::resolve_lid(qp.process, dlid)?,
        },
        source: None,
        qp: remote_qp,
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: &Qp, attr: &ibv_qp_attr, mask: c_uint) -> c_int {
    call::return_errno("ibv_modify_qp", || modify_qp(qp, attr, mask))
}
