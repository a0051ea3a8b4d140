//! `ibv_query_qp`.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use rnic_api::raw::{PeerQp, QpState, QpStatus};

use super::modify::state_to_c;
use super::{Qp, get_qp_cap};
use crate::call::{self, Result};
use crate::object::field;
use crate::sys::*;

/// The peer's QP number arrives with its first FPDU, up to a round trip after the connection is
/// established or accepted. A query waits this long for it.
const PEER_QP_TIMEOUT: Duration = Duration::from_secs(1);
const PEER_QP_POLL_INTERVAL: Duration = Duration::from_micros(200);

/// Returns the status of a QP that rdma_cm connects, and its `dest_qp_num`, which is 0 if unknown.
fn query_cm_qp(qp: &Qp) -> Result<(QpStatus, u32)> {
    let deadline = Instant::now() + PEER_QP_TIMEOUT;
    loop {
        let (peer, status) = (qp.raw.get_peer_qp(), qp.raw.query()?);
        let may_arrive = qp.is_established.load(Ordering::Relaxed)
            && status.state != QpState::Error
            && Instant::now() < deadline;
        match peer {
            PeerQp::Known(peer) => return Ok((status, peer.0)),
            PeerQp::Pending if may_arrive => thread::sleep(PEER_QP_POLL_INTERVAL),
            PeerQp::Pending | PeerQp::Unavailable => return Ok((status, 0)),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: &Qp,
    attr: &mut MaybeUninit<ibv_qp_attr>,
    _mask: c_int,
    init_attr: &mut MaybeUninit<ibv_qp_init_attr>,
) -> c_int {
    call::return_errno("ibv_query_qp", || {
        let (values, is_cm_connected) = {
            let attributes = qp.attributes.lock();
            (attributes.values, attributes.is_cm_connected())
        };
        let (status, dest_qp_num) = match is_cm_connected {
            true => query_cm_qp(qp)?,
            false => (qp.raw.query()?, values.dest_qp_num),
        };
        let state = qp.apply_send_queue_error(state_to_c(status.state));
        let cap = get_qp_cap(&qp.raw);
        qp.set_c_state(state);
        attr.write(ibv_qp_attr {
            qp_state: state,
            cur_qp_state: state,
            cap,
            max_dest_rd_atomic: status.ird.try_into().unwrap_or(u8::MAX),
            max_rd_atomic: status.ord.try_into().unwrap_or(u8::MAX),
            dest_qp_num,
            sq_draining: (state == IBV_QPS_SQD).into(),
            ..values
        });
        init_attr.write(ibv_qp_init_attr {
            qp_context: field!(qp, qp_base.qp_context).get(),
            send_cq: field!(qp, qp_base.send_cq).get(),
            recv_cq: field!(qp, qp_base.recv_cq).get(),
            srq: field!(qp, qp_base.srq).get(),
            cap,
            qp_type: field!(qp, qp_base.qp_type).get(),
            sq_sig_all: qp.signal_all.into(),
        });
        Ok(())
    })
}

/// Returns 0: only the last byte of a message is guaranteed to be placed last.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_: &Qp, _: ibv_wr_opcode, _flags: u32) -> c_int {
    0
}
