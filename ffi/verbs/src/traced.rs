//! The data path's entry points for a program under `--check`, `--stat`, valgrind or ThreadSanitizer.
//!
//! Each calls the usual entry point, and records what it has done. Only such a program's function
//! tables have them.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Once;

use rnic_api::raw::{SendOp, Sge};
use rnic_os::sanitizer::ignore_accesses;

use crate::abi::{cast_function, slice_from_c};
use crate::call;
use crate::call_site::{CallSite, CallerFrame, define_entry_point};
use crate::check::{self, ReceiveQueueId, Tracker};
use crate::cq::Cq;
use crate::memory::Mw;
use crate::poll;
use crate::process::Process;
use crate::qp::{Qp, post};
use crate::srq::{self, Srq};
use crate::sys::*;
use crate::tools::thread_sanitizer;
use crate::work_request::{WorkRequest, build_send_work, get_sges, parse_opcode};

/// Replaces the entries of `ops` that a program under a debugging tool needs traced.
pub fn trace_operations(process: &Process, ops: &mut ibv_context_ops) {
    static EXIT_HANDLER: Once = Once::new();
    // SAFETY: each function has the signature of its table entry, with references for pointers. The
    // exit handler is in this library, which is never unloaded.
    unsafe {
        if check::is_enabled() {
            EXIT_HANDLER.call_once(|| _ = libc::atexit(check::finish));
        }
        if check::is_tracing_posts() {
            ops.post_send = cast_function(enter_post_send as _);
            ops.post_recv = cast_function(enter_post_recv as _);
            ops.post_srq_recv = cast_function(enter_post_srq_recv as _);
            ops.bind_mw = cast_function(enter_bind_mw as _);
        }
        if poll::is_traced(process) {
            ops.poll_cq = cast_function(poll_cq as _);
        }
    }
}

define_entry_point!(enter_post_send, post_send);
define_entry_point!(enter_post_recv, post_recv);
define_entry_point!(enter_post_srq_recv, post_srq_recv);
define_entry_point!(enter_bind_mw, bind_mw);

type BadRequest<'a, 'b, W> = Option<&'b mut MaybeUninit<&'a W>>;

/// Calls `post`, and then `record` for each request that it has posted. The tracker stays locked, so
/// it sees the requests of all threads in their order, and each before its completion.
///
/// # Safety
/// `first` starts a valid list of requests.
#[inline]
unsafe fn trace_list<'a, W: WorkRequest>(
    process: &'static Process,
    (first, bad_wr): (Option<&'a W>, BadRequest<'a, '_, W>),
    post: impl FnOnce(BadRequest<'a, '_, W>) -> c_int,
    mut record: impl FnMut(&mut Tracker, &W) -> call::Result<()>,
) -> c_int {
    thread_sanitizer::release();
    let (Some(mut tracker), Some(head)) = (check::lock_tracker(process), first) else {
        return ignore_accesses(|| post(bad_wr));
    };
    let mut failed = MaybeUninit::new(head);
    let status = ignore_accesses(|| post(Some(&mut failed)));
    // SAFETY: it was initialized above.
    let failed = (status != 0).then(|| unsafe { failed.assume_init() });
    (failed.zip(bad_wr)).map(|(failed, bad_wr)| bad_wr.write(failed));
    // SAFETY: `next` is null or points to a valid request.
    let mut posted = std::iter::successors(first, |&wr| unsafe { wr.next().as_ref() })
        .take_while(|&wr| failed.is_none_or(|failed| !ptr::eq(wr, failed)));
    call::return_post_errno("--check", false, || {
        posted.try_for_each(|wr| record(&mut tracker, wr))
    });
    status
}

unsafe extern "C" fn post_send<'a>(
    qp: &Qp,
    first: Option<&'a ibv_send_wr>,
    bad_wr: BadRequest<'a, '_, ibv_send_wr>,
    frame: CallerFrame,
) -> c_int {
    let (site, epoch) = (
        CallSite::from_frame(frame),
        qp.raw.load_remote_access_epoch(),
    );
    // SAFETY: each request in the list and its SGEs are valid, as ibv_post_send(3) requires.
    unsafe {
        let post = |bad_wr: BadRequest<'a, '_, _>| post::post_send(qp, first, bad_wr);
        trace_list(qp.process, (first, bad_wr), post, |tracker, wr| {
            let work = build_send_work(wr.wr_id, parse_opcode(wr)?, wr.send_flags);
            let sges: &[Sge] = match work.op {
                SendOp::Bind(_) | SendOp::LocalInvalidate(_) | SendOp::AtomicWrite(..) => &[],
                SendOp::Read(_) | SendOp::FetchAdd { .. } | SendOp::CmpSwap { .. } => {
                    get_sges(wr.sg_list, wr.num_sge)?
                }
                _ if wr.send_flags & IBV_SEND_INLINE != 0 => &[],
                _ => get_sges(wr.sg_list, wr.num_sge)?,
            };
            tracker.add_send(qp.raw.id(), epoch, site, &work, sges);
            Ok(())
        })
    }
}

/// # Safety
/// `first` starts a valid list of requests and their SGEs, as ibv_post_recv(3) requires.
#[inline]
unsafe fn trace_receives<'a>(
    (process, queue, frame): (&'static Process, ReceiveQueueId, CallerFrame),
    list: (Option<&'a ibv_recv_wr>, BadRequest<'a, '_, ibv_recv_wr>),
    post: impl FnOnce(BadRequest<'a, '_, ibv_recv_wr>) -> c_int,
) -> c_int {
    let site = CallSite::from_frame(frame);
    // SAFETY: the caller guarantees the list, in which each `sg_list` has `num_sge` SGEs.
    unsafe {
        trace_list(process, list, post, |tracker, wr| {
            tracker.add_receive(queue, site, wr.wr_id, get_sges(wr.sg_list, wr.num_sge)?);
            Ok(())
        })
    }
}

unsafe extern "C" fn post_recv<'a>(
    qp: &Qp,
    first: Option<&'a ibv_recv_wr>,
    bad_wr: BadRequest<'a, '_, ibv_recv_wr>,
    frame: CallerFrame,
) -> c_int {
    let target = (qp.process, ReceiveQueueId::Qp(qp.raw.id()), frame);
    // SAFETY: the list is valid, as ibv_post_recv(3) requires.
    unsafe { trace_receives(target, (first, bad_wr), |it| post::post_recv(qp, first, it)) }
}

unsafe extern "C" fn post_srq_recv<'a>(
    srq: &Srq,
    first: Option<&'a ibv_recv_wr>,
    bad_wr: BadRequest<'a, '_, ibv_recv_wr>,
    frame: CallerFrame,
) -> c_int {
    let target = (srq.process, ReceiveQueueId::Srq(srq.raw.id()), frame);
    // SAFETY: the list is valid, as ibv_post_srq_recv(3) requires.
    unsafe {
        trace_receives(target, (first, bad_wr), |it| {
            srq::post_srq_recv(srq, first, it)
        })
    }
}

extern "C" fn bind_mw(qp: &Qp, window: &Mw, request: &ibv_mw_bind, frame: CallerFrame) -> c_int {
    thread_sanitizer::release();
    let tracker = check::lock_tracker(qp.process);
    let status = post::bind_mw(qp, window, request);
    if let (Some(mut tracker), 0) = (tracker, status)
        && let Ok(bind) = crate::work_request::build_bind(window, 0, &request.bind_info)
    {
        let work = build_send_work(request.wr_id, SendOp::Bind(bind), request.send_flags);
        tracker.add_send(qp.raw.id(), 0, CallSite::from_frame(frame), &work, &[]);
    }
    status
}

unsafe extern "C" fn poll_cq(cq: &Cq, max_count: c_int, out: *mut MaybeUninit<ibv_wc>) -> c_int {
    // SAFETY: `out` has `max_count` entries, as ibv_poll_cq(3) requires, and the poll has initialized
    // the first `count`.
    unsafe {
        let count = ignore_accesses(|| poll::poll_cq(cq, max_count, out));
        if count > 0 {
            poll::trace_completions(cq, slice_from_c(out.cast(), count as usize));
        }
        count
    }
}
