//! Shared receive queues.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::MaybeUninit;

use rnic_api::raw::{self, ObjectKind, SrqConfig};

use crate::call::{self, Error, Result, require};
use crate::check::{self, ReceiveQueueId};
use crate::cq::Cq;
use crate::device::Context;
use crate::memory::Pd;
use crate::object::{LiveObject, Object, Owned, Registry, UnackedEvents, require_unused};
use crate::process::{Process, ProcessLocal};
use crate::sys::*;
use crate::work_request::{convert_post_error, post_receives};
use crate::xrcd::Xrcd;

pub struct SrqState {
    _live: LiveObject,
    pub raw: raw::Srq,
    pub process: &'static Process,
    pub events: UnackedEvents,
    is_xrc: bool,
}

pub type Srq = Object<ibv_srq, SrqState>;

/// The live objects, by the ID that their events carry.
pub static SRQS: ProcessLocal<Registry<raw::SrqId, Srq>> = ProcessLocal::new();

impl Srq {
    /// Creates an SRQ, and writes its actual capacity to `attr`.
    pub fn new<'a>(pd: &Pd, srq_context: *mut c_void, attr: &mut ibv_srq_attr) -> Result<&'a Self> {
        Self::with_xrc(pd, srq_context, attr, None)
    }

    fn with_xrc<'a>(
        pd: &Pd,
        srq_context: *mut c_void,
        attr: &mut ibv_srq_attr,
        xrc: Option<(&Xrcd, &Cq)>,
    ) -> Result<&'a Self> {
        require(attr.max_wr > 0, "max_wr must be at least 1")?;
        let channel = pd.context().events.channel()?;
        let config = SrqConfig {
            depth: attr.max_wr,
            sges: attr.max_sge,
            events: Some(&channel),
        };
        let raw = match xrc {
            Some((xrcd, cq)) => pd.raw.create_xrc_srq(&config, &xrcd.pd, &cq.raw),
            None => pd.raw.create_srq(&config),
        }?;
        (attr.max_wr, attr.max_sge) = (raw.depth(), raw.sges());
        let c = ibv_srq {
            context: pd.context().as_c(),
            srq_context,
            pd: pd.as_c(),
            handle: raw.id().0,
            ..Default::default()
        };
        let state = SrqState {
            _live: LiveObject::new(pd.process, ObjectKind::Srq),
            raw,
            process: pd.process,
            events: UnackedEvents::default(),
            is_xrc: xrc.is_some(),
        };
        let srq = Self::create(c, state);
        // SAFETY: `ibv_destroy_srq` removes the SRQ from the registry before it frees it.
        unsafe { SRQS.get(pd.process).insert(srq.raw.id(), srq) };
        if let Some(((_, cq), mut tracker)) = xrc.zip(check::lock_tracker(pd.process)) {
            tracker.add_xrc_srq(srq.raw.id(), cq.raw.id());
        }
        Ok(srq)
    }

    pub fn new_ex<'a>(attr: &mut ibv_srq_init_attr_ex) -> Result<&'a Self> {
        let has_type = attr.comp_mask & IBV_SRQ_INIT_ATTR_TYPE != 0;
        let xrc = match has_type.then_some(attr.srq_type) {
            None | Some(IBV_SRQT_BASIC) => None,
            Some(IBV_SRQT_XRC) => Some(get_xrc_parents(attr)?),
            Some(_) => return Err(Error::unsupported("tag matching")),
        };
        let has_pd = attr.comp_mask & IBV_SRQ_INIT_ATTR_PD != 0;
        // SAFETY: `comp_mask` selects `pd`, so it is null or a live PD.
        let pd = has_pd.then(|| unsafe { Pd::from_c(attr.pd) }).flatten();
        let pd = pd.ok_or_else(|| Error::invalid("pd is NULL or missing from comp_mask"))?;
        Self::with_xrc(pd, attr.srq_context, &mut attr.attr, xrc)
    }
}

fn get_xrc_parents<'a>(attr: &ibv_srq_init_attr_ex) -> Result<(&'a Xrcd, &'a Cq)> {
    let required = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    // SAFETY: `comp_mask` selects both fields, so each is null or a live object.
    let parents = (attr.comp_mask & required == required)
        .then(|| unsafe { Xrcd::from_c(attr.xrcd).zip(Cq::from_c(attr.cq)) });
    (parents.flatten())
        .ok_or_else(|| Error::invalid("xrcd or cq is NULL or missing from comp_mask"))
}

pub extern "C" fn get_srq_num(srq: &Srq, out: &mut MaybeUninit<u32>) -> c_int {
    call::return_errno("ibv_get_srq_num", || {
        require(srq.is_xrc, "only an XRC SRQ has a number")?;
        out.write(srq.raw.id().0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(pd: &Pd, attr: &mut ibv_srq_init_attr) -> *mut ibv_srq {
    call::return_pointer("ibv_create_srq", || {
        Ok(Srq::new(pd, attr.srq_context, &mut attr.attr)?.as_c())
    })
}

pub extern "C" fn create_srq_ex(_: &Context, attr: &mut ibv_srq_init_attr_ex) -> *mut ibv_srq {
    call::return_pointer("ibv_create_srq_ex", || Ok(Srq::new_ex(attr)?.as_c()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(srq: &Srq, attr: &ibv_srq_attr, mask: c_uint) -> c_int {
    call::return_errno("ibv_modify_srq", || {
        if mask & IBV_SRQ_MAX_WR != 0 {
            return Err(Error::unsupported("resizing an SRQ"));
        }
        if mask & IBV_SRQ_LIMIT != 0 {
            srq.raw.set_limit(attr.srq_limit)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(srq: &Srq, out: &mut MaybeUninit<ibv_srq_attr>) -> c_int {
    call::return_errno("ibv_query_srq", || {
        out.write(ibv_srq_attr {
            max_wr: srq.raw.depth(),
            max_sge: srq.raw.sges(),
            srq_limit: srq.raw.limit(),
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_srq(owned: Owned<Srq>) -> c_int {
    call::return_errno("ibv_destroy_srq", || {
        let srq = owned.get()?;
        require_unused(srq.raw.in_use(), "a QP")?;
        check::events::require_acks(srq.process, &srq.events)?;
        SRQS.get(srq.process).remove(srq.raw.id());
        srq.events.wait();
        if let Some(mut tracker) = check::lock_tracker(srq.process) {
            tracker.remove_receive_queue(ReceiveQueueId::Srq(srq.raw.id()));
        }
        owned.free();
        Ok(())
    })
}

pub unsafe extern "C" fn post_srq_recv<'a>(
    srq: &Srq,
    first: Option<&'a ibv_recv_wr>,
    bad_wr: Option<&mut MaybeUninit<&'a ibv_recv_wr>>,
) -> c_int {
    // SAFETY: the list is valid and its buffers stay so until completion, as ibv_post_srq_recv(3)
    // requires.
    call::return_post_errno("ibv_post_srq_recv", false, || unsafe {
        post_receives(first, bad_wr, |wr_id, sges| {
            (srq.raw.post_receive(wr_id, sges)).map_err(|error| {
                convert_post_error(error, format_args!("max_sge is {}", srq.raw.sges()))
            })
        })
    })
}
