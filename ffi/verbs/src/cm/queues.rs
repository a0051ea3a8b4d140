//! The QP, CQs and SRQ that belong to a CM id.

use std::cell::Cell;
use std::ffi::c_int;

use super::datagram;
use super::id::Id;
use crate::call::{self, Error, Result, require};
use crate::cq::{CompletionChannel, Cq, ibv_destroy_comp_channel, ibv_destroy_cq};
use crate::memory::Pd;
use crate::object::{Owned, field};
use crate::qp::{ExtendedQpAttributes, Qp, ibv_destroy_qp, modify};
use crate::srq::{Srq, ibv_destroy_srq};
use crate::sys::*;

/// Returns `given`, or else the id's PD.
fn select_pd<'a>(id: &Id, given: Option<&'a Pd>) -> Result<&'a Pd> {
    // SAFETY: `id.pd` is null, the default PD, or a PD that the program keeps while it uses the id.
    let pd = given.or_else(|| unsafe { Pd::from_c(field!(id, id.pd).get()) });
    pd.ok_or_else(|| Error::invalid("the id is not yet bound to a device"))
}

/// Creates a CQ with a completion channel, and stores both in the given fields of the id.
fn create_cq(
    id: &Id,
    pd: &Pd,
    depth: u32,
    channel_field: &Cell<*mut ibv_comp_channel>,
    cq_field: &Cell<*mut ibv_cq>,
) -> Result<*mut ibv_cq> {
    let channel = CompletionChannel::new(pd.context())?;
    channel_field.set(channel.as_c());
    let context = id.as_id().cast();
    let cq = Cq::new(pd.context(), depth.max(1), context, Some(channel), 0)?;
    cq_field.set(cq.as_c().cast());
    Ok(cq.as_c().cast())
}

/// Destroys the id's CQs and channels. rsockets stores one CQ and one channel in both pairs of fields.
fn destroy_cqs(id: &Id) {
    fn get_distinct<T>([first, second]: [*mut T; 2]) -> impl Iterator<Item = *mut T> {
        let second = Some(second).filter(|&second| second != first);
        [first].into_iter().chain(second).filter(|p| !p.is_null())
    }
    let cqs = [field!(id, id.recv_cq), field!(id, id.send_cq)].map(Cell::take);
    let channels = [
        field!(id, id.recv_cq_channel).take(),
        field!(id, id.send_cq_channel).take(),
    ];
    // SAFETY: the id owned these objects, its fields are now null, and each is destroyed once.
    unsafe {
        get_distinct(cqs).for_each(|cq| _ = ibv_destroy_cq(Owned::new(cq)));
        get_distinct(channels)
            .for_each(|channel| _ = ibv_destroy_comp_channel(Owned::new(channel)));
    }
}

fn create_qp(id: &Id, attr: ExtendedQpAttributes<'_>) -> Result<()> {
    let (pd, c_id) = (select_pd(id, attr.pd)?, field!(id, id).get());
    require(c_id.qp.is_null(), "the id already has a QP")?;
    let or = |given: *mut ibv_cq, c_id| if given.is_null() { c_id } else { given };
    let mut base = ibv_qp_init_attr {
        send_cq: or(attr.base.send_cq, c_id.send_cq),
        recv_cq: or(attr.base.recv_cq, c_id.recv_cq),
        ..*attr.base
    };
    if base.srq.is_null() {
        base.srq = c_id.srq;
    }
    let created = create_qp_with_cqs(id, pd, &mut base, attr.has_send_ops);
    let qp = created.inspect_err(|_| destroy_cqs(id))?;
    *attr.base = base;
    field!(id, id.qp).set(qp.as_qp());
    field!(id, id.pd).set(pd.as_c());
    match base.qp_type {
        IBV_QPT_UD => datagram::prepare_qp(qp),
        _ => modify::prepare_for_cm(qp),
    }
}

fn create_qp_with_cqs(
    id: &Id,
    pd: &Pd,
    attr: &mut ibv_qp_init_attr,
    has_send_ops: bool,
) -> Result<&'static Qp> {
    if attr.send_cq.is_null() {
        let depth = attr.cap.max_send_wr;
        let channel = field!(id, id.send_cq_channel);
        attr.send_cq = create_cq(id, pd, depth, channel, field!(id, id.send_cq))?;
    }
    if attr.recv_cq.is_null() {
        // SAFETY: `attr.srq` is null or a live SRQ, as rdma_create_qp(3) requires.
        let srq = unsafe { Srq::from_c(attr.srq) };
        let depth = srq.map_or(attr.cap.max_recv_wr, |srq| srq.raw.depth());
        let channel = field!(id, id.recv_cq_channel);
        attr.recv_cq = create_cq(id, pd, depth, channel, field!(id, id.recv_cq))?;
    }
    Qp::new(pd, attr, has_send_ops)
}

fn attach_srq(id: &Id, create: impl FnOnce() -> Result<&'static Srq>) -> Result<()> {
    let reason = "the id already has an SRQ";
    require(field!(id, id.srq).get().is_null(), reason)?;
    let srq = create()?;
    field!(id, id.srq).set(srq.as_c());
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_create_qp(id: &Id, pd: Option<&Pd>, base: &mut ibv_qp_init_attr) -> c_int {
    call::return_minus_one("rdma_create_qp", || {
        create_qp(
            id,
            ExtendedQpAttributes {
                pd,
                base,
                has_send_ops: false,
            },
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp_ex(id: &Id, attr: &mut ibv_qp_init_attr_ex) -> c_int {
    call::return_minus_one("rdma_create_qp_ex", || {
        create_qp(id, ExtendedQpAttributes::new(attr)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_qp(id: &Id) {
    let qp = field!(id, id.qp).take();
    // SAFETY: the field was null or an object that the id owned, and `take` leaves it null.
    ibv_destroy_qp(unsafe { Owned::new(qp) });
    destroy_cqs(id);
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_srq(id: &Id, pd: Option<&Pd>, attr: &mut ibv_srq_init_attr) -> c_int {
    call::return_minus_one("rdma_create_srq", || {
        attach_srq(id, || {
            Srq::new(select_pd(id, pd)?, attr.srq_context, &mut attr.attr)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_srq_ex(id: &Id, attr: &mut ibv_srq_init_attr_ex) -> c_int {
    call::return_minus_one("rdma_create_srq_ex", || {
        if attr.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 || attr.pd.is_null() {
            attr.pd = select_pd(id, None)?.as_c();
            attr.comp_mask |= IBV_SRQ_INIT_ATTR_PD;
        }
        attach_srq(id, || Srq::new_ex(attr))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_srq(id: &Id) {
    // SAFETY: the field was null or an object that the id owned, and `take` leaves it null.
    ibv_destroy_srq(unsafe { Owned::new(field!(id, id.srq).take()) });
}
