//! `ibv_poll_cq`: translates CQEs into work completions.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use rnic_api::raw::{self, Completion, Extra, Status};

use crate::call::{self, Result};
use crate::check;
use crate::cq::Cq;
use crate::process::Process;
use crate::qp;
use crate::sys::*;
use crate::tools::thread_sanitizer;

/// Writes completions to the start of `out`, and returns their count.
#[inline]
pub fn poll_completions(cq: &Cq, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
    let (mut slots, mut failed_qp) = (out.iter_mut(), None);
    let result = cq.raw.poll(slots.len(), |completion| {
        if completion.status != Status::Success {
            failed_qp = failed_qp.or(Some(completion.qp));
        }
        slots
            .next()
            .map(|slot| slot.write(to_work_completion(completion)));
    });
    let count = match result {
        // As on an adapter, a fatal device error only flushes the CQ. A forked child gets the error.
        Err(error) if error.kind == raw::ErrorKind::NoDevice && cq.process.is_current() => 0,
        result => result?,
    };
    if let Some(qp) = failed_qp {
        qp::log_qp_error(cq.process, qp);
    }
    Ok(count)
}

#[inline]
fn to_work_completion(completion: Completion) -> ibv_wc {
    let mut src_qp = 0;
    let (wc_flags, imm_data) = match completion.extra {
        Extra::None => (0, 0),
        Extra::Immediate(value) => (IBV_WC_WITH_IMM, (value as u32).to_be()),
        Extra::Invalidated(stag) => (IBV_WC_WITH_INV, stag.0),
        Extra::Datagram {
            source_qp,
            immediate,
        } => {
            src_qp = source_qp.0;
            immediate.map_or((IBV_WC_GRH, 0), |value| {
                (IBV_WC_GRH | IBV_WC_WITH_IMM, value.to_be())
            })
        }
    };
    ibv_wc {
        wr_id: completion.wr_id,
        status: completion.status as ibv_wc_status,
        opcode: completion.opcode as ibv_wc_opcode,
        byte_len: completion.byte_len,
        __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data },
        qp_num: completion.qp.0,
        src_qp,
        wc_flags,
        ..Default::default()
    }
}

/// Whether completions must be passed to [`trace_completions`].
pub fn is_traced(process: &Process) -> bool {
    check::is_tracing_posts() || process.rnic.activity().is_some()
}

/// Records the `completions` that a poll is about to return, for the debugging tools.
#[inline]
pub fn trace_completions(cq: &Cq, completions: &[ibv_wc]) {
    call::return_post_errno("--check", false, || {
        thread_sanitizer::acquire();
        let mut tracker = check::lock_tracker(cq.process);
        for completion in completions {
            if completion.status != IBV_WC_SUCCESS
                && let Some(activity) = cq.process.rnic.activity()
            {
                activity.count_failed_completion(completion.status as usize);
            }
            if let Some(tracker) = &mut tracker {
                tracker.handle_completion(cq.raw.id(), completion);
            }
        }
        Ok(())
    });
}

pub unsafe extern "C" fn poll_cq(
    cq: &Cq,
    max_count: c_int,
    out: *mut MaybeUninit<ibv_wc>,
) -> c_int {
    let out = match usize::try_from(max_count) {
        // SAFETY: `out` points to `max_count` writable entries, as ibv_poll_cq(3) requires.
        Ok(max_count @ 1..) => unsafe { std::slice::from_raw_parts_mut(out, max_count) },
        _ => &mut [],
    };
    call::run_data_path("ibv_poll_cq", cq.process.is_embedded, || {
        poll_completions(cq, out)
    })
    .map_or_else(|errno| -errno, |count| count as c_int)
}
