//! Translates the work requests of `verbs.h` into those of [`rnic_api::raw`].

use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;

use rnic_api::raw::{Bind, PostError, Remote, SendFlags, SendOp, SendWork, Sge, Stag};

use crate::abi::slice_from_c;
use crate::call::{Error, Result, require};
use crate::memory::{self, Mw};
use crate::object::field;
use crate::sys::*;

const _: () = assert!(size_of::<Sge>() == size_of::<ibv_sge>());

/// # Safety
/// If `count` is positive, `list` points to `count` initialized SGEs that outlive the result.
#[inline]
pub unsafe fn get_sges<'a>(list: *const ibv_sge, count: c_int) -> Result<&'a [Sge]> {
    require(count >= 0, "num_sge is negative")?;
    // SAFETY: `list` has `count` elements, and `Sge` has the layout of `ibv_sge`.
    Ok(unsafe { slice_from_c(list.cast(), count as usize) })
}

/// Converts a failed post to its `errno`. `limits` are the queue's, and are logged with the reason.
#[cold]
pub fn convert_post_error(error: PostError, limits: impl std::fmt::Debug) -> Error {
    match error {
        PostError::Full => Error::silent(libc::ENOMEM),
        PostError::Stopped => Error::new(libc::ENODEV, error),
        _ => Error::invalid(format_args!("{error} ({limits:?})")),
    }
}

#[inline]
pub fn to_remote(rkey: u32, offset: u64) -> Remote {
    let stag = Stag(rkey);
    Remote { stag, offset }
}

/// Converts immediate data from network byte order to the low half of iWARP's 8-byte field.
#[inline]
pub fn decode_immediate(data: u32) -> u64 {
    u32::from_be(data).into()
}

#[inline]
pub fn build_fetch_add(target: Remote, add: u64) -> SendOp {
    let mask = 0;
    SendOp::FetchAdd { target, add, mask }
}

#[inline]
pub fn build_compare_swap(target: Remote, compare: u64, swap: u64) -> SendOp {
    SendOp::CmpSwap {
        target,
        compare,
        compare_mask: u64::MAX,
        swap,
        swap_mask: u64::MAX,
    }
}

/// Builds the bind of `window`. The low byte of `rkey` is its new key.
pub fn build_bind(window: &Mw, rkey: u32, info: &ibv_mw_bind_info) -> Result<Bind> {
    // SAFETY: `info.mr` is null or a live MR, as ibv_bind_mw(3) requires.
    let region = unsafe { info.mr.as_ref() };
    Ok(Bind {
        window: Stag::new(window.raw.stag().index(), rkey as u8),
        region: Stag(region.map_or(0, |region| region.lkey)),
        addr: info.addr,
        len: info.length,
        access: memory::parse_access_flags(info.mw_access_flags)?,
    })
}

/// Builds `IBV_WR_BIND_MW`, which requires a type 2 MW.
pub fn build_type_2_bind(
    window: Option<&Mw>,
    rkey: u32,
    info: &ibv_mw_bind_info,
) -> Result<SendOp> {
    match window.filter(|window| field!(window, type_).get() == IBV_MW_TYPE_2) {
        Some(window) => Ok(SendOp::Bind(build_bind(window, rkey, info)?)),
        None => Err(Error::invalid(
            "IBV_WR_BIND_MW requires an MW of type IBV_MW_TYPE_2",
        )),
    }
}

#[inline]
pub fn build_send_work(wr_id: u64, op: SendOp, flags: c_uint) -> SendWork {
    // These three flags have the same values in `SendFlags`.
    let flags = flags & (IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED);
    let flags = SendFlags::from_bits_retain(flags as u8);
    SendWork { wr_id, op, flags }
}

/// # Safety
/// The SGEs of `wr` are valid, as ibv_post_send(3) requires.
#[inline(never)]
unsafe fn load_atomic_write_value(wr: &ibv_send_wr) -> Result<u64> {
    // SAFETY: `sg_list` has `num_sge` SGEs, and the `addr` of an inline SGE is a virtual address.
    unsafe {
        match get_sges(wr.sg_list, wr.num_sge)? {
            [Sge { addr, len: 8, .. }] if wr.send_flags & IBV_SEND_INLINE != 0 => {
                Ok((*addr as *const u64).read_unaligned())
            }
            _ => Err(Error::invalid(
                "IBV_WR_ATOMIC_WRITE needs IBV_SEND_INLINE and one SGE of 8 bytes",
            )),
        }
    }
}

/// # Safety
/// `wr` and its SGEs are valid, as ibv_post_send(3) requires.
#[inline(always)]
pub unsafe fn parse_opcode(wr: &ibv_send_wr) -> Result<SendOp> {
    // SAFETY: each union member is read only for the opcodes that initialize it.
    unsafe {
        let rdma = || to_remote(wr.wr.rdma.rkey, wr.wr.rdma.remote_addr);
        let atomic = || to_remote(wr.wr.atomic.rkey, wr.wr.atomic.remote_addr);
        let data = || decode_immediate(wr.__bindgen_anon_1.imm_data);
        let invalidated = || Stag(wr.__bindgen_anon_1.invalidate_rkey);
        Ok(match wr.opcode {
            IBV_WR_SEND => SendOp::Send,
            IBV_WR_SEND_WITH_IMM => SendOp::SendImmediate(data()),
            IBV_WR_SEND_WITH_INV => SendOp::SendInvalidate(invalidated()),
            IBV_WR_RDMA_WRITE => SendOp::Write(rdma()),
            IBV_WR_RDMA_WRITE_WITH_IMM => SendOp::WriteImmediate(rdma(), data()),
            IBV_WR_ATOMIC_WRITE => SendOp::AtomicWrite(rdma(), load_atomic_write_value(wr)?),
            IBV_WR_RDMA_READ => SendOp::Read(rdma()),
            IBV_WR_ATOMIC_FETCH_AND_ADD => build_fetch_add(atomic(), wr.wr.atomic.compare_add),
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                build_compare_swap(atomic(), wr.wr.atomic.compare_add, wr.wr.atomic.swap)
            }
            IBV_WR_LOCAL_INV => SendOp::LocalInvalidate(invalidated()),
            IBV_WR_BIND_MW => {
                let bind = &wr.__bindgen_anon_2.bind_mw;
                build_type_2_bind(Mw::from_c(bind.mw), bind.rkey, &bind.bind_info)?
            }
            other => {
                return Err(Error::invalid(format_args!("invalid opcode {other}")));
            }
        })
    }
}

/// The fields that `ibv_send_wr` and `ibv_recv_wr` share.
pub trait WorkRequest {
    fn wr_id(&self) -> u64;
    fn next(&self) -> *const Self;
}

macro_rules! impl_work_request {
    ($($type:ty),*) => {$(
        impl WorkRequest for $type {
            #[inline]
            fn wr_id(&self) -> u64 {
                self.wr_id
            }

            #[inline]
            fn next(&self) -> *const Self {
                self.next
            }
        }
    )*};
}

impl_work_request!(ibv_send_wr, ibv_recv_wr);

/// Posts a linked list of work requests. Stops at the first failure, and stores that request in `bad_wr`.
///
/// # Safety
/// Each `next` in the list is null or points to a valid request.
#[inline]
pub unsafe fn post_list<'a, W: WorkRequest>(
    first: Option<&'a W>,
    mut bad_wr: Option<&mut MaybeUninit<&'a W>>,
    mut post: impl FnMut(&W) -> Result<()>,
) -> Result<()> {
    // SAFETY: `next` is null or points to a valid request.
    std::iter::successors(first, |&wr| unsafe { wr.next().as_ref() }).try_for_each(|wr| {
        post(wr).map_err(|error| {
            bad_wr.take().map(|bad_wr| bad_wr.write(wr));
            error.with_wr_id(wr.wr_id())
        })
    })
}

/// # Safety
/// `first` starts a valid list of requests and their SGEs, as ibv_post_recv(3) requires.
#[inline]
pub unsafe fn post_receives<'a>(
    first: Option<&'a ibv_recv_wr>,
    bad_wr: Option<&mut MaybeUninit<&'a ibv_recv_wr>>,
    post: impl Fn(u64, &[Sge]) -> Result<()>,
) -> Result<()> {
    // SAFETY: each `next` is null or a valid request, and each `sg_list` has `num_sge` SGEs.
    unsafe {
        post_list(first, bad_wr, |wr| {
            post(wr.wr_id, get_sges(wr.sg_list, wr.num_sge)?)
        })
    }
}
