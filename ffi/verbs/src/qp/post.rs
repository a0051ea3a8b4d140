//! Posts lists of work requests to a QP.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use rnic_api::raw::{
    Destination, MAX_INLINE, Payload, PostError, QpType, SendOp, SendWork, Sender, Sge, SrqId,
};

use super::{Qp, modify, strict};
use crate::abi::slice_from_c;
use crate::address_handle::{self, Ah};
use crate::call::{self, Result, require};
use crate::memory::Mw;
use crate::object::field;
use crate::sys::*;
use crate::work_request::{
    build_bind, build_send_work, convert_post_error, get_sges, parse_opcode, post_list,
    post_receives,
};

/// Evaluates `$body`, with a separate copy of its code for each listed value of `$value`. The
/// optimizer specializes each copy for its constant.
macro_rules! specialize {
    ($value:expr, [$($constant:pat),+], $body:expr) => {
        match $value {
            $($constant => $body,)+
            _ => $body,
        }
    };
}

/// # Safety
/// The buffers of `payload` stay valid and unmodified until the request completes.
#[inline(always)]
pub unsafe fn push(
    qp: &Qp,
    sender: &mut Sender<'_>,
    work: &SendWork,
    payload: Payload<'_>,
    destination: Option<&Destination>,
) -> Result<()> {
    if qp.get_c_state() < IBV_QPS_RTS {
        modify::check_early_send(qp)?;
    }
    if qp.process.strict {
        strict::check_send(qp, &work.op, &payload)?;
    }
    // SAFETY: the buffers of `payload` stay valid until the request completes.
    unsafe { sender.push_to(work, payload, destination) }
        .map_err(|error| convert_post_error(error, qp.raw.capacity()))
}

/// Posts a request whose inline data is in several SGEs.
#[inline(never)]
fn push_gathered_inline<'a>(
    qp: &Qp,
    sender: &mut Sender<'_>,
    work: SendWork,
    segments: impl Iterator<Item = &'a [u8]>,
    destination: Option<&Destination>,
) -> Result<()> {
    let (mut buffer, mut len) = ([0; MAX_INLINE], 0);
    for segment in segments {
        let destination = buffer.get_mut(len..len + segment.len());
        destination
            .ok_or_else(|| convert_post_error(PostError::InlineTooLong, qp.raw.capacity()))?
            .copy_from_slice(segment);
        len += segment.len();
    }
    // SAFETY: inline data is copied into the WQE before the call returns.
    unsafe {
        push(
            qp,
            sender,
            &work,
            Payload::Inline(&buffer[..len]),
            destination,
        )
    }
}

/// # Safety
/// `wr`, its SGEs and their buffers are valid, as ibv_post_send(3) requires.
#[inline(always)]
unsafe fn push_request(
    qp: &Qp,
    sender: &mut Sender<'_>,
    wr: &ibv_send_wr,
    destination: Option<&Destination>,
) -> Result<()> {
    // SAFETY: `sg_list` has `num_sge` SGEs, whose buffers stay valid until completion. The `addr` of an
    // inline SGE is a virtual address.
    unsafe {
        let work = build_send_work(wr.wr_id, parse_opcode(wr)?, wr.send_flags);
        let bytes = |sge: &Sge| slice_from_c(sge.addr as *const u8, sge.len as usize);
        let sges = || get_sges(wr.sg_list, wr.num_sge);
        let payload = match work.op {
            SendOp::Bind(_) | SendOp::LocalInvalidate(_) | SendOp::AtomicWrite(..) => {
                Payload::Sges(&[])
            }
            SendOp::Read(_) | SendOp::FetchAdd { .. } | SendOp::CmpSwap { .. } => {
                Payload::Sges(sges()?)
            }
            _ if wr.send_flags & IBV_SEND_INLINE == 0 => Payload::Sges(sges()?),
            _ => match sges()? {
                [sge] => Payload::Inline(bytes(sge)),
                segments => {
                    return push_gathered_inline(
                        qp,
                        sender,
                        work,
                        segments.iter().map(bytes),
                        destination,
                    );
                }
            },
        };
        push(qp, sender, &work, payload, destination)
    }
}

/// Like [`push_request`], for an XRC send QP.
///
/// # Safety
/// As for [`push_request`].
#[inline(never)]
unsafe fn push_xrc_request(qp: &Qp, sender: &mut Sender<'_>, wr: &ibv_send_wr) -> Result<()> {
    let is_local = matches!(wr.opcode, IBV_WR_BIND_MW | IBV_WR_LOCAL_INV);
    // SAFETY: the program sets `remote_srqn` in each request that is sent, and `wr` is valid.
    unsafe {
        let destination =
            (!is_local).then_some(Destination::RemoteSrq(SrqId(wr.qp_type.xrc.remote_srqn)));
        push_request(qp, sender, wr, destination.as_ref())
    }
}

/// Like [`push_request`], for a UD QP.
///
/// # Safety
/// As for [`push_request`].
#[inline(never)]
unsafe fn push_ud_request(qp: &Qp, sender: &mut Sender<'_>, wr: &ibv_send_wr) -> Result<()> {
    if !matches!(wr.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM) {
        return Err(convert_post_error(PostError::WrongQpType, qp.raw.qp_type()));
    }
    // SAFETY: the program sets `wr.ud`, with a null or live AH, in each Send, and `wr` is valid.
    unsafe {
        let ud = wr.wr.ud;
        let destination =
            address_handle::to_destination(Ah::from_c(ud.ah), ud.remote_qpn, ud.remote_qkey)?;
        push_request(qp, sender, wr, Some(&destination))
    }
}

pub unsafe extern "C" fn post_send<'a>(
    qp: &Qp,
    first: Option<&'a ibv_send_wr>,
    bad_wr: Option<&mut MaybeUninit<&'a ibv_send_wr>>,
) -> c_int {
    call::return_post_errno("ibv_post_send", qp.process.is_embedded, || {
        let mut sender = qp.raw.sender();
        // SAFETY: each request in the list, its SGEs and their buffers are valid, as ibv_post_send(3)
        // requires.
        unsafe {
            if qp.raw.qp_type() == QpType::Ud {
                return post_list(first, bad_wr, |wr| push_ud_request(qp, &mut sender, wr));
            }
            if qp.raw.qp_type() == QpType::XrcSend {
                return post_list(first, bad_wr, |wr| push_xrc_request(qp, &mut sender, wr));
            }
            // With a constant opcode, the request stays in registers.
            post_list(first, bad_wr, |wr| {
                specialize!(
                    wr.opcode,
                    [IBV_WR_SEND, IBV_WR_RDMA_WRITE],
                    push_request(qp, &mut sender, wr, None)
                )
            })
        }
    })
}

pub unsafe extern "C" fn post_recv<'a>(
    qp: &Qp,
    first: Option<&'a ibv_recv_wr>,
    bad_wr: Option<&mut MaybeUninit<&'a ibv_recv_wr>>,
) -> c_int {
    // SAFETY: the list is valid and its buffers stay so until completion, as ibv_post_recv(3) requires.
    call::return_post_errno("ibv_post_recv", false, || unsafe {
        post_receives(first, bad_wr, |wr_id, sges| {
            let is_reset = qp.get_c_state() == IBV_QPS_RESET;
            require(!is_reset, "the QP is in the RESET state")?;
            (qp.raw.post_receive(wr_id, sges))
                .map_err(|error| convert_post_error(error, qp.raw.capacity()))
        })
    })
}

pub extern "C" fn bind_mw(qp: &Qp, window: &Mw, request: &ibv_mw_bind) -> c_int {
    call::return_errno("ibv_bind_mw", || {
        require(
            request.bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED == 0,
            "a type 1 MW cannot be bound with IBV_ACCESS_ZERO_BASED",
        )?;
        let next_key = field!(window, rkey).get().wrapping_add(1);
        let bind = build_bind(window, next_key, &request.bind_info)?;
        let work = build_send_work(request.wr_id, SendOp::Bind(bind), request.send_flags);
        // SAFETY: a bind has no buffers.
        unsafe { push(qp, &mut qp.raw.sender(), &work, Payload::Sges(&[]), None) }?;
        field!(window, rkey).set(bind.window.0);
        Ok(())
    })
}
