//! `ibv_wr_*`: builds a batch of work requests, and posts all of them or none.

use std::cell::RefCell;
use std::ffi::c_int;
use std::ops::Range;

use parking_lot::Mutex;
use rnic_api::raw::{Destination, Payload, PostError, SendOp, SendWork, Sge, SrqId, Stag};

use super::{Qp, post, strict};
use crate::abi::{cast_function, slice_from_c};
use crate::address_handle::{self, Ah};
use crate::call::{self, Error, Result};
use crate::call_site::{CallSite, CallerFrame, define_entry_point};
use crate::check;
use crate::memory::Mw;
use crate::object::field;
use crate::sys::*;
use crate::tools::thread_sanitizer;
use crate::work_request::{self, decode_immediate, to_remote};

pub const SUPPORTED_SEND_OPS: ibv_qp_create_send_ops_flags = IBV_QP_EX_WITH_SEND
    | IBV_QP_EX_WITH_SEND_WITH_IMM
    | IBV_QP_EX_WITH_SEND_WITH_INV
    | IBV_QP_EX_WITH_RDMA_WRITE
    | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
    | IBV_QP_EX_WITH_RDMA_READ
    | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
    | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
    | IBV_QP_EX_WITH_ATOMIC_WRITE
    | IBV_QP_EX_WITH_LOCAL_INV
    | IBV_QP_EX_WITH_BIND_MW;

/// The batch between `ibv_wr_start` and `ibv_wr_complete` or `ibv_wr_abort`.
#[derive(Default)]
pub struct OpenBatch {
    /// Held while the batch is open.
    lock: Mutex<()>,
    batch: RefCell<Batch>,
}

/// The vectors keep their capacity between batches.
#[derive(Default)]
struct Batch {
    requests: Vec<(SendWork, PayloadRange, Option<Destination>)>,
    sges: Vec<Sge>,
    bytes: Vec<u8>,
    /// The first error, which `ibv_wr_complete` returns.
    error: Option<Error>,
}

enum PayloadRange {
    Sges(Range<usize>),
    Inline(Range<usize>),
}

impl Batch {
    fn set_last_payload(&mut self, data: PayloadRange) {
        if let Some(request) = self.requests.last_mut() {
            request.1 = data;
        }
    }

    fn record_error(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    fn requests(&self) -> impl Iterator<Item = (&SendWork, Payload<'_>, Option<&Destination>)> {
        self.requests
            .iter()
            .map(|(work, data, destination)| match data {
                PayloadRange::Sges(range) => (
                    work,
                    Payload::Sges(&self.sges[range.clone()]),
                    destination.as_ref(),
                ),
                PayloadRange::Inline(range) => (
                    work,
                    Payload::Inline(&self.bytes[range.clone()]),
                    destination.as_ref(),
                ),
            })
    }

    #[inline(always)]
    fn post(&mut self, qp: &Qp) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)?;
        if qp.process.strict {
            (self.requests())
                .try_for_each(|(work, payload, _)| strict::check_send(qp, &work.op, &payload))?;
        }
        let mut sender = qp.raw.sender();
        if (sender.room() as usize) < self.requests.len() {
            return Err(work_request::convert_post_error(
                PostError::Full,
                qp.raw.capacity(),
            ));
        }
        (self.requests())
            .try_for_each(|(work, payload, destination)| {
                sender.check_qp_type(&work.op, destination)?;
                sender.check(work, payload)
            })
            .map_err(|error| work_request::convert_post_error(error, qp.raw.capacity()))?;
        // SAFETY: the buffers stay valid and unmodified until completion, as ibv_wr_post(3) requires.
        (self.requests()).try_for_each(|(work, payload, destination)| unsafe {
            post::push(qp, &mut sender, work, payload, destination)
        })
    }
}

/// Returns an `ibv_qp_ex` with only its function table filled in.
pub fn create_function_table() -> ibv_qp_ex {
    // SAFETY: each function has the signature of its table entry, with references for pointers.
    unsafe {
        ibv_qp_ex {
            wr_start: cast_function(start_batch as _),
            wr_complete: cast_function(match check::is_tracing_posts() {
                true => enter_traced_completion as _,
                false => complete_batch as _,
            }),
            wr_abort: cast_function(close_batch as _),
            wr_send: cast_function(send as _),
            wr_send_imm: cast_function(send_imm as _),
            wr_send_inv: cast_function(send_inv as _),
            wr_rdma_write: cast_function(rdma_write as _),
            wr_rdma_write_imm: cast_function(rdma_write_imm as _),
            wr_rdma_read: cast_function(rdma_read as _),
            wr_atomic_cmp_swp: cast_function(atomic_cmp_swp as _),
            wr_atomic_fetch_add: cast_function(atomic_fetch_add as _),
            wr_atomic_write: cast_function(atomic_write as _),
            wr_set_xrc_srqn: cast_function(set_xrc_srqn as _),
            wr_set_ud_addr: cast_function(set_ud_addr as _),
            wr_local_inv: cast_function(local_inv as _),
            wr_bind_mw: cast_function(bind_mw as _),
            wr_set_sge: cast_function(set_sge as _),
            wr_set_sge_list: cast_function(set_sge_list as _),
            wr_set_inline_data: cast_function(set_inline_data as _),
            wr_set_inline_data_list: cast_function(set_inline_data_list as _),
            ..Default::default()
        }
    }
}

#[inline]
fn add_request(qp: &Qp, op: SendOp) {
    let work =
        work_request::build_send_work(field!(qp, wr_id).get(), op, field!(qp, wr_flags).get());
    let requests = &mut qp.batch.batch.borrow_mut().requests;
    requests.push((work, PayloadRange::Sges(0..0), None));
}

#[inline]
fn set_sges(qp: &Qp, sges: &[Sge]) {
    let (mut batch, capacity) = (qp.batch.batch.borrow_mut(), qp.raw.capacity());
    // Bounds the copy below.
    if sges.len() > capacity.send_sges as usize {
        return batch.record_error(work_request::convert_post_error(
            PostError::TooManySges,
            capacity,
        ));
    }
    let start = batch.sges.len();
    batch.sges.extend_from_slice(sges);
    batch.set_last_payload(PayloadRange::Sges(start..start + sges.len()));
}

#[inline]
fn set_inline<'a>(qp: &Qp, segments: impl Iterator<Item = &'a [u8]> + Clone) {
    let (mut batch, capacity) = (qp.batch.batch.borrow_mut(), qp.raw.capacity());
    let len: usize = segments.clone().map(<[u8]>::len).sum();
    // Bounds the copy below.
    if len > capacity.inline as usize {
        return batch.record_error(work_request::convert_post_error(
            PostError::InlineTooLong,
            capacity,
        ));
    }
    let start = batch.bytes.len();
    segments.for_each(|segment| batch.bytes.extend_from_slice(segment));
    batch.set_last_payload(PayloadRange::Inline(start..start + len));
}

extern "C" fn start_batch(qp: &Qp) {
    std::mem::forget(qp.batch.lock.lock());
}

unsafe extern "C" fn complete_batch(qp: &Qp) -> c_int {
    let status = call::return_post_errno("ibv_wr_complete", qp.process.is_embedded, || {
        qp.batch.batch.borrow_mut().post(qp)
    });
    // SAFETY: ibv_wr_post(3) requires `ibv_wr_start` on this thread before `ibv_wr_complete`.
    unsafe { close_batch(qp) };
    status
}

define_entry_point!(enter_traced_completion, complete_traced_batch);

/// Like [`complete_batch`], for a program under a debugging tool.
unsafe extern "C" fn complete_traced_batch(
    qp: &Qp,
    _: usize,
    _: usize,
    frame: CallerFrame,
) -> c_int {
    let status = call::return_post_errno("ibv_wr_complete", qp.process.is_embedded, || {
        thread_sanitizer::release();
        let (site, epoch) = (
            CallSite::from_frame(frame),
            qp.raw.load_remote_access_epoch(),
        );
        let (tracker, mut batch) = (check::lock_tracker(qp.process), qp.batch.batch.borrow_mut());
        rnic_os::sanitizer::ignore_accesses(|| batch.post(qp))?;
        if let Some(mut tracker) = tracker {
            for (work, payload, _) in batch.requests() {
                let sges = match payload {
                    Payload::Sges(sges) => sges,
                    Payload::Inline(_) | Payload::InlinePieces(_) => &[],
                };
                tracker.add_send(qp.raw.id(), epoch, site, work, sges);
            }
        }
        Ok(())
    });
    // SAFETY: ibv_wr_post(3) requires `ibv_wr_start` on this thread before `ibv_wr_complete`.
    unsafe { close_batch(qp) };
    status
}

/// # Safety
/// This thread has called `start_batch`.
unsafe extern "C" fn close_batch(qp: &Qp) {
    let mut batch = qp.batch.batch.borrow_mut();
    batch.requests.clear();
    batch.sges.clear();
    batch.bytes.clear();
    batch.error = None;
    drop(batch);
    // SAFETY: `start_batch` locked the mutex on this thread and leaked the guard.
    unsafe { qp.batch.lock.force_unlock(Default::default()) };
}

extern "C" fn send(qp: &Qp) {
    add_request(qp, SendOp::Send);
}

extern "C" fn send_imm(qp: &Qp, data: u32) {
    add_request(qp, SendOp::SendImmediate(decode_immediate(data)));
}

extern "C" fn send_inv(qp: &Qp, rkey: u32) {
    add_request(qp, SendOp::SendInvalidate(Stag(rkey)));
}

extern "C" fn rdma_write(qp: &Qp, rkey: u32, addr: u64) {
    add_request(qp, SendOp::Write(to_remote(rkey, addr)));
}

extern "C" fn rdma_write_imm(qp: &Qp, rkey: u32, addr: u64, data: u32) {
    add_request(
        qp,
        SendOp::WriteImmediate(to_remote(rkey, addr), decode_immediate(data)),
    );
}

extern "C" fn rdma_read(qp: &Qp, rkey: u32, addr: u64) {
    add_request(qp, SendOp::Read(to_remote(rkey, addr)));
}

extern "C" fn atomic_cmp_swp(qp: &Qp, rkey: u32, addr: u64, compare: u64, swap: u64) {
    add_request(
        qp,
        work_request::build_compare_swap(to_remote(rkey, addr), compare, swap),
    );
}

extern "C" fn atomic_fetch_add(qp: &Qp, rkey: u32, addr: u64, add: u64) {
    add_request(
        qp,
        work_request::build_fetch_add(to_remote(rkey, addr), add),
    );
}

unsafe extern "C" fn atomic_write(qp: &Qp, rkey: u32, addr: u64, value: *const u64) {
    // SAFETY: `value` points to 8 bytes, as ibv_wr_post(3) requires.
    let value = unsafe { value.read_unaligned() };
    add_request(qp, SendOp::AtomicWrite(to_remote(rkey, addr), value));
}

extern "C" fn local_inv(qp: &Qp, rkey: u32) {
    add_request(qp, SendOp::LocalInvalidate(Stag(rkey)));
}

extern "C" fn bind_mw(qp: &Qp, window: Option<&Mw>, rkey: u32, info: &ibv_mw_bind_info) {
    match work_request::build_type_2_bind(window, rkey, info) {
        Ok(op) => add_request(qp, op),
        Err(error) => qp.batch.batch.borrow_mut().record_error(error),
    }
}

/// Bind MW and Local Invalidate WRs have no destination, but programs may set one on every WR.
extern "C" fn set_xrc_srqn(qp: &Qp, srq: u32) {
    if let Some((work, _, destination)) = qp.batch.batch.borrow_mut().requests.last_mut()
        && !matches!(work.op, SendOp::Bind(_) | SendOp::LocalInvalidate(_))
    {
        *destination = Some(Destination::RemoteSrq(SrqId(srq)));
    }
}

extern "C" fn set_ud_addr(qp: &Qp, ah: Option<&Ah>, remote_qpn: u32, qkey: u32) {
    let batch = &mut *qp.batch.batch.borrow_mut();
    match (
        address_handle::to_destination(ah, remote_qpn, qkey),
        batch.requests.last_mut(),
    ) {
        (Ok(destination), Some(request)) => request.2 = Some(destination),
        (Ok(_), None) => {}
        (Err(error), _) => batch.record_error(error),
    }
}

extern "C" fn set_sge(qp: &Qp, lkey: u32, addr: u64, len: u32) {
    let lkey = Stag(lkey);
    set_sges(qp, &[Sge { addr, len, lkey }]);
}

unsafe extern "C" fn set_sge_list(qp: &Qp, count: usize, list: *const Sge) {
    // SAFETY: `list` points to `count` SGEs, as ibv_wr_post(3) requires.
    set_sges(qp, unsafe { slice_from_c(list, count) });
}

unsafe extern "C" fn set_inline_data(qp: &Qp, start: *const u8, len: usize) {
    // SAFETY: `start` points to `len` bytes, as ibv_wr_post(3) requires.
    set_inline(qp, std::iter::once(unsafe { slice_from_c(start, len) }));
}

unsafe extern "C" fn set_inline_data_list(qp: &Qp, count: usize, list: *const ibv_data_buf) {
    // SAFETY: `list` has `count` entries, and each points to `length` bytes, as ibv_wr_post(3)
    // requires.
    let segments = unsafe {
        (slice_from_c(list, count).iter())
            .map(|segment| slice_from_c(segment.addr.cast::<u8>(), segment.length))
    };
    set_inline(qp, segments);
}
