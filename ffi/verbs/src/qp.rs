//! Creates and destroys QPs.

mod batch;
pub mod modify;
pub mod multicast;
pub mod post;
mod query;
mod strict;
pub mod validate;

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::net::IpAddr;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use parking_lot::Mutex;
use rnic_api::raw::{self, Capacity, ObjectKind, QpConfig, QpId, QpState, QpType};

use self::batch::OpenBatch;
use self::modify::Attributes;
use crate::call::{self, Error, Result, log_once, require};
use crate::check::{self, QpInfo};
use crate::cq::Cq;
use crate::device::Context;
use crate::mappings;
use crate::memory::Pd;
use crate::object::{LiveObject, Object, Owned, Registry, UnackedEvents, field, require_unused};
use crate::process::{Process, ProcessLocal};
use crate::srq::Srq;
use crate::sys::*;
use crate::xrcd::Xrcd;

pub struct QueuePair {
    _live: LiveObject,
    pub raw: raw::Qp,
    pub process: &'static Process,
    pub events: UnackedEvents,
    pub attributes: Mutex<Attributes>,
    pub batch: OpenBatch,
    pub multicast_groups: Mutex<BTreeSet<IpAddr>>,
    /// Whether the CM has reported the connection as established.
    pub is_established: AtomicBool,
    /// Whether `log_qp_error` has run since the last reset, or has nothing to log.
    pub is_error_logged: AtomicBool,
    signal_all: bool,
    is_on_cm_context: bool,
    is_extended: bool,
}

/// Every QP is an `ibv_qp_ex`, which starts with an `ibv_qp`.
pub type Qp = Object<ibv_qp_ex, QueuePair>;

/// The live objects, by the ID that their events carry.
pub static QPS: ProcessLocal<Registry<raw::QpId, Qp>> = ProcessLocal::new();

impl Qp {
    /// Creates a QP, and writes its actual capacity to `attr.cap`.
    pub fn new<'a>(pd: &Pd, attr: &mut ibv_qp_init_attr, is_extended: bool) -> Result<&'a Self> {
        let qp_type = parse_qp_type(attr.qp_type)?;
        if qp_type == QpType::Ud && pd.process.strict {
            return Err(strict::create_error("have UD QPs"));
        }
        let reason = "an XRC receive QP needs ibv_create_qp_ex with IBV_QP_INIT_ATTR_XRCD";
        require(qp_type != QpType::XrcRecv, reason)?;
        // An XRC send QP has no receive side, so those attributes may be uninitialized.
        let is_xrc = qp_type == QpType::XrcSend;
        let (recv_cq, srq) = match is_xrc {
            true => (attr.send_cq, ptr::null_mut()),
            false => (attr.recv_cq, attr.srq),
        };
        let c = ibv_qp {
            pd: pd.as_c(),
            send_cq: attr.send_cq,
            recv_cq,
            srq,
            ..Default::default()
        };
        // SAFETY: each of these fields is null or a live object, as ibv_create_qp(3) requires.
        let (send_cq, receive_cq, srq) = unsafe {
            (
                Cq::from_c(c.send_cq),
                Cq::from_c(c.recv_cq),
                Srq::from_c(c.srq),
            )
        };
        let (send_cq, receive_cq) = (send_cq.zip(receive_cq))
            .ok_or_else(|| Error::invalid("send_cq and recv_cq must not be NULL"))?;
        let if_has_rq = |requested| {
            if srq.is_some() || is_xrc {
                0
            } else {
                requested
            }
        };
        let raw = pd.raw.create_qp(&QpConfig {
            qp_type,
            srq: srq.map(|srq| &srq.raw),
            events: Some(&pd.context().events.channel()?),
            capacity: Capacity {
                sends: attr.cap.max_send_wr,
                receives: if_has_rq(attr.cap.max_recv_wr),
                send_sges: attr.cap.max_send_sge,
                receive_sges: if_has_rq(attr.cap.max_recv_sge),
                inline: attr.cap.max_inline_data,
            },
            signal_all: attr.sq_sig_all != 0,
            initial: QpState::Reset,
            ..QpConfig::new(&send_cq.raw, &receive_cq.raw)
        });
        // No attribute reports the inline limit, so libraries search for it with QPs of one WQE.
        let is_probe =
            attr.cap.max_send_wr == 1 && attr.cap.max_inline_data as usize > raw::MAX_INLINE;
        let raw = raw.map_err(|error| match is_probe {
            true => Error::from(error).into_quiet(),
            false => error.into(),
        })?;
        Ok(Self::from_raw(pd.context(), raw, c, attr, is_extended))
    }

    /// Creates an XRC receive QP, which has no queues that the program can use.
    fn new_xrc_target<'a>(xrcd: &Xrcd, attr: &mut ibv_qp_init_attr) -> Result<&'a Self> {
        let raw = xrcd.pd.create_qp(&QpConfig {
            qp_type: QpType::XrcRecv,
            events: Some(&xrcd.context().events.channel()?),
            capacity: Capacity {
                sends: 0,
                receives: 0,
                ..Capacity::default()
            },
            initial: QpState::Reset,
            ..QpConfig::new(xrcd.unused_cq(), xrcd.unused_cq())
        })?;
        Ok(Self::from_raw(
            xrcd.context(),
            raw,
            ibv_qp::default(),
            attr,
            false,
        ))
    }

    /// `c` has the QP's PD, CQs and SRQ.
    fn from_raw<'a>(
        context: &Context,
        raw: raw::Qp,
        c: ibv_qp,
        attr: &mut ibv_qp_init_attr,
        is_extended: bool,
    ) -> &'a Self {
        let requested = std::mem::replace(&mut attr.cap, get_qp_cap(&raw));
        let qp_base = ibv_qp {
            context: context.as_c(),
            qp_context: attr.qp_context,
            handle: raw.id().0,
            qp_num: raw.id().0,
            state: IBV_QPS_RESET,
            qp_type: attr.qp_type,
            ..c
        };
        let c = ibv_qp_ex {
            qp_base,
            ..batch::create_function_table()
        };
        let state = QueuePair {
            _live: LiveObject::new(context.process, ObjectKind::Qp),
            raw,
            process: context.process,
            events: UnackedEvents::default(),
            attributes: Mutex::default(),
            batch: OpenBatch::default(),
            multicast_groups: Mutex::default(),
            is_established: AtomicBool::new(false),
            is_error_logged: AtomicBool::new(false),
            signal_all: attr.sq_sig_all != 0,
            is_extended,
            is_on_cm_context: context.is_cm_context,
        };
        let qp = Self::create(c, state);
        // SAFETY: `ibv_destroy_qp` removes the QP from the registry before it frees it.
        unsafe { QPS.get(context.process).insert(qp.raw.id(), qp) };
        if let Some(mut tracker) = check::lock_tracker(context.process) {
            // SAFETY: each field is null or a live object.
            // `ibv_destroy_qp` removes the QP from the tracker before it frees it.
            unsafe {
                let get_id =
                    |cq: *mut ibv_cq| Cq::from_c(cq).map_or(raw::CqId(0), |cq| cq.raw.id());
                let info = QpInfo {
                    send_cq: get_id(qp_base.send_cq),
                    receive_cq: get_id(qp_base.recv_cq),
                    srq: Srq::from_c(qp_base.srq).map(|srq| srq.raw.id()),
                    max_send_wr: requested.max_send_wr,
                    max_recv_wr: requested.max_recv_wr,
                    signal_all: qp.signal_all,
                };
                tracker.add_qp(&qp.raw, info);
            }
        }
        qp
    }

    pub fn as_qp(&self) -> *mut ibv_qp {
        self.as_c().cast()
    }

    /// Sets `ibv_qp.state`.
    pub fn set_c_state(&self, state: ibv_qp_state) {
        self.state_field().store(state, Ordering::Relaxed);
    }

    /// Returns `ibv_qp.state`.
    #[inline]
    pub fn get_c_state(&self) -> ibv_qp_state {
        self.state_field().load(Ordering::Relaxed)
    }

    /// Returns SQE in place of a `state` of RTS, if a send has failed since the last move to RTS.
    fn apply_send_queue_error(&self, state: ibv_qp_state) -> ibv_qp_state {
        match state {
            IBV_QPS_RTS if self.raw.has_send_queue_error() => IBV_QPS_SQE,
            _ => state,
        }
    }

    /// Atomic, because `ibv_query_qp` and the CM's events write it while other threads post.
    #[inline]
    fn state_field(&self) -> &AtomicU32 {
        // SAFETY: the field is an aligned `u32` that lives as long as `self`, and this library
        // accesses it only here.
        unsafe { AtomicU32::from_ptr(field!(self, qp_base.state).as_ptr()) }
    }
}

/// Logs the cause of a QP's error, once. A completion status or an event type does not identify it.
#[cold]
pub fn log_qp_error(process: &'static Process, id: QpId) {
    mappings::report_accesses_to_freed_memory();
    // The query runs under the registry's lock, which `ibv_destroy_qp` waits for. A clone of the
    // handle would keep the QP, and its CQs, SRQ and PD, alive after that call had returned.
    let reason = QPS.get(process).with(id, |qp| {
        let was_logged = qp.is_error_logged.swap(true, Ordering::Relaxed);
        (!was_logged).then(|| qp.raw.query().ok()?.error)?
    });
    if let Some(reason) = reason.flatten() {
        log_once(format_args!("QP {id}: {reason}"));
    }
}

fn parse_qp_type(qp_type: ibv_qp_type) -> Result<QpType> {
    let kind = match qp_type {
        IBV_QPT_RC => return Ok(QpType::Rc),
        IBV_QPT_UC => return Ok(QpType::Uc),
        IBV_QPT_XRC_SEND => return Ok(QpType::XrcSend),
        IBV_QPT_XRC_RECV => return Ok(QpType::XrcRecv),
        IBV_QPT_UD => return Ok(QpType::Ud),
        IBV_QPT_RAW_PACKET => "raw packet",
        IBV_QPT_DRIVER => "driver-specific",
        _ => return Err(Error::invalid(format_args!("qp_type {qp_type} is invalid"))),
    };
    let feature = format_args!("{kind} QPs");
    Err(Error::unsupported(feature))
}

fn get_qp_cap(qp: &raw::Qp) -> ibv_qp_cap {
    if qp.qp_type() == QpType::XrcRecv {
        return ibv_qp_cap::default();
    }
    let capacity = qp.capacity();
    ibv_qp_cap {
        max_send_wr: capacity.sends,
        max_recv_wr: capacity.receives,
        max_send_sge: capacity.send_sges,
        max_recv_sge: capacity.receive_sges,
        max_inline_data: capacity.inline,
    }
}

/// The supported fields of an `ibv_qp_init_attr_ex`.
pub struct ExtendedQpAttributes<'a> {
    pub pd: Option<&'a Pd>,
    pub base: &'a mut ibv_qp_init_attr,
    /// Whether the program requested the `ibv_wr_*` interface.
    pub has_send_ops: bool,
}

impl<'a> ExtendedQpAttributes<'a> {
    pub fn new(attr: &'a mut ibv_qp_init_attr_ex) -> Result<Self> {
        let has = |field| attr.comp_mask & field != 0;
        let has_send_ops = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
        if has_send_ops && attr.send_ops_flags & !u64::from(batch::SUPPORTED_SEND_OPS) != 0 {
            return Err(Error::unsupported("TSO or Flush"));
        }
        let supported_mask = IBV_QP_INIT_ATTR_PD
            | IBV_QP_INIT_ATTR_XRCD
            | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS
            | IBV_QP_INIT_ATTR_CREATE_FLAGS;
        if has(!supported_mask) || (has(IBV_QP_INIT_ATTR_CREATE_FLAGS) && attr.create_flags != 0) {
            return Err(Error::unsupported("TSO, RSS or creation flags"));
        }
        // SAFETY: `comp_mask` selects `pd`, so it is null or a live PD.
        let pd = has(IBV_QP_INIT_ATTR_PD).then(|| unsafe { Pd::from_c(attr.pd) });
        Ok(Self {
            pd: pd.flatten(),
            // SAFETY: `ibv_qp_init_attr_ex` starts with the fields of `ibv_qp_init_attr`, as `verbs.h`
            // also assumes.
            base: unsafe { &mut *ptr::from_mut(attr).cast() },
            has_send_ops,
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(pd: &Pd, attr: &mut ibv_qp_init_attr) -> *mut ibv_qp {
    call::return_pointer("ibv_create_qp", || Ok(Qp::new(pd, attr, false)?.as_qp()))
}

pub extern "C" fn create_qp_ex(_: &Context, attr: &mut ibv_qp_init_attr_ex) -> *mut ibv_qp {
    call::return_pointer("ibv_create_qp_ex", || {
        let has_xrcd = attr.comp_mask & IBV_QP_INIT_ATTR_XRCD != 0;
        let xrcd = has_xrcd.then_some(attr.xrcd);
        let attr = ExtendedQpAttributes::new(attr)?;
        if attr.base.qp_type == IBV_QPT_XRC_RECV {
            // SAFETY: `comp_mask` selects `xrcd`, so it is null or a live XRC domain.
            let xrcd = (xrcd.and_then(|xrcd| unsafe { Xrcd::from_c(xrcd) }))
                .ok_or_else(|| Error::invalid("xrcd is NULL or missing from comp_mask"))?;
            return Ok(Qp::new_xrc_target(xrcd, attr.base)?.as_qp());
        }
        let pd = (attr.pd).ok_or_else(|| Error::invalid("pd is NULL or missing from comp_mask"))?;
        Ok(Qp::new(pd, attr.base, attr.has_send_ops)?.as_qp())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: &Qp) -> Option<&Qp> {
    qp.is_extended.then_some(qp)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_qp(owned: Owned<Qp>) -> c_int {
    call::return_errno("ibv_destroy_qp", || {
        let qp = owned.get()?;
        require_unused(!qp.multicast_groups.lock().is_empty(), "a multicast group")?;
        let process = qp.process;
        check::events::require_acks(process, &qp.events)?;
        QPS.get(process).remove(qp.raw.id());
        qp.events.wait();
        if let Some(mut tracker) = check::lock_tracker(process) {
            tracker.remove_qp(qp.raw.id());
        }
        owned.free();
        if QPS.get(process).is_empty() {
            // The program may call `_exit`, as fio's jobs do, which ends an embedded RNIC without a
            // drain, and loses the queued log lines.
            process.rnic.linger(crate::process::EXIT_DRAIN_TIMEOUT);
            rnic_os::log::flush();
        }
        Ok(())
    })
}
