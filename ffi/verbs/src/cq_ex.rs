//! `ibv_create_cq_ex`, and its interface that polls one completion and reads one field at a time.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use crate::abi::cast_function;
use crate::call::{self, Error, require};
use crate::cq::{CompletionChannel, Cq};
use crate::device::Context;
use crate::object::field;
use crate::poll::{self, poll_completions};
use crate::sys::*;

pub extern "C" fn create_cq_ex(context: &Context, attr: &ibv_cq_init_attr_ex) -> *mut ibv_cq_ex {
    call::return_pointer("ibv_create_cq_ex", || {
        if attr.wc_flags & !u64::from(IBV_WC_STANDARD_FLAGS) != 0 {
            return Err(Error::unsupported("wc_flags outside IBV_WC_STANDARD_FLAGS"));
        }
        let has = |field| attr.comp_mask & field != 0;
        let reason = format_args!("comp_mask {:#x} has unknown bits", attr.comp_mask);
        require(
            !has(!(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD)),
            reason,
        )?;
        if has(IBV_CQ_INIT_ATTR_MASK_FLAGS) && attr.flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0
        {
            return Err(Error::unsupported("IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN"));
        }
        // SAFETY: `attr.channel` is null or a live channel, as ibv_create_cq_ex(3) requires.
        let channel = unsafe { CompletionChannel::from_c(attr.channel) };
        let cq = Cq::new(
            context,
            attr.cqe,
            attr.cq_context,
            channel,
            attr.comp_vector,
        )?;
        cq.c_struct().update(match poll::is_traced(cq.process) {
            true => add_operations::<true>,
            false => add_operations::<false>,
        });
        Ok(cq.as_c())
    })
}

/// Returns `cq` with its function table filled in.
fn add_operations<const IS_TRACED: bool>(cq: ibv_cq_ex) -> ibv_cq_ex {
    // SAFETY: each function has the signature of its table entry, with references for pointers.
    unsafe {
        ibv_cq_ex {
            start_poll: cast_function(start_poll::<IS_TRACED> as _),
            next_poll: cast_function(next_poll::<IS_TRACED> as _),
            end_poll: cast_function(end_poll as _),
            read_opcode: cast_function(read_opcode as _),
            read_byte_len: cast_function(read_byte_len as _),
            read_imm_data: cast_function(read_imm_data as _),
            read_qp_num: cast_function(read_qp_num as _),
            read_wc_flags: cast_function(read_wc_flags as _),
            read_vendor_err: cast_function(read_zero::<u32> as _),
            read_src_qp: cast_function(read_src_qp as _),
            read_slid: cast_function(read_zero::<u32> as _),
            read_sl: cast_function(read_zero::<u8> as _),
            read_dlid_path_bits: cast_function(read_zero::<u8> as _),
            ..cq
        }
    }
}

extern "C" fn start_poll<const IS_TRACED: bool>(cq: &Cq, attr: Option<&ibv_poll_cq_attr>) -> c_int {
    if attr.is_some_and(|attr| attr.comp_mask != 0) {
        return call::return_errno("ibv_start_poll", || require(false, "comp_mask must be 0"));
    }
    let polling = cq.cursor.polling.lock();
    let status = next_poll::<IS_TRACED>(cq);
    if status == 0 {
        std::mem::forget(polling);
    }
    status
}

extern "C" fn next_poll<const IS_TRACED: bool>(cq: &Cq) -> c_int {
    let mut slot = [MaybeUninit::uninit()];
    match call::run_data_path(
        "ibv_next_poll",
        cq.process.is_embedded,
        || match IS_TRACED {
            true => rnic_os::sanitizer::ignore_accesses(|| poll_completions(cq, &mut slot)),
            false => poll_completions(cq, &mut slot),
        },
    ) {
        Ok(0) => libc::ENOENT,
        Ok(_) => {
            // SAFETY: the poll returned 1, so it initialized the slot.
            let completion = unsafe { slot[0].assume_init() };
            if IS_TRACED {
                poll::trace_completions(cq, &[completion]);
            }
            cq.cursor.current.set(completion);
            field!(cq, wr_id).set(completion.wr_id);
            field!(cq, status).set(completion.status);
            0
        }
        Err(errno) => errno,
    }
}

unsafe extern "C" fn end_poll(cq: &Cq) {
    // SAFETY: `ibv_end_poll` follows a successful `start_poll`, which locked the mutex and leaked the
    // guard.
    unsafe { cq.cursor.polling.force_unlock(Default::default()) };
}

extern "C" fn read_opcode(cq: &Cq) -> ibv_wc_opcode {
    cq.cursor.current.get().opcode
}

extern "C" fn read_byte_len(cq: &Cq) -> u32 {
    cq.cursor.current.get().byte_len
}

extern "C" fn read_imm_data(cq: &Cq) -> u32 {
    // SAFETY: both members of the union are a `u32`.
    unsafe { cq.cursor.current.get().__bindgen_anon_1.imm_data }
}

extern "C" fn read_qp_num(cq: &Cq) -> u32 {
    cq.cursor.current.get().qp_num
}

extern "C" fn read_src_qp(cq: &Cq) -> u32 {
    cq.cursor.current.get().src_qp
}

extern "C" fn read_wc_flags(cq: &Cq) -> u32 {
    cq.cursor.current.get().wc_flags
}

/// For the fields that RoCE does not use, or that are vendor-specific.
extern "C" fn read_zero<T: Default>(_: &Cq) -> T {
    T::default()
}
