//! Opens and closes contexts, and fills in their function tables.

use std::ffi::c_int;
use std::mem::offset_of;
use std::ptr;

use crate::abi::cast_function;
use crate::call::{self, Result};
use crate::device::{Context, ContextState, get_device};
use crate::event_queue::EventQueue;
use crate::object::{Object, Owned};
use crate::process::Process;
use crate::qp::post;
use crate::sys::*;
use crate::{cq, cq_ex, memory, parent_domain, poll, qp, query, srq, traced, xrcd};

type VerbsContext = Object<verbs_context, ContextState>;
const CONTEXT_OFFSET: usize = offset_of!(verbs_context, context);
const _: () = assert!(CONTEXT_OFFSET + size_of::<Context>() == size_of::<VerbsContext>());

pub fn open_context<'a>(process: &'static Process, is_cm_context: bool) -> Result<&'a Context> {
    let events = EventQueue::new(process)?;
    events.channel()?.subscribe_to_device()?;
    let mut c = create_function_table();
    traced::trace_operations(process, &mut c.context.ops);
    c.sz = size_of::<verbs_context>();
    c.priv_ = crate::fallback::ibverbs::get_private_state().cast();
    c.context.abi_compat = ptr::without_provenance_mut(usize::MAX);
    c.context.device = get_device();
    c.context.cmd_fd = -1;
    c.context.async_fd = events.fd;
    c.context.num_comp_vectors = process.rnic.device().shards as c_int;
    let outer = VerbsContext::create(
        c,
        ContextState {
            process,
            events,
            is_cm_context,
        },
    );
    // SAFETY: the assertion above shows that the end of a `VerbsContext` has the layout of a `Context`.
    Ok(unsafe { &*outer.as_c().byte_add(CONTEXT_OFFSET).cast() })
}

/// Returns the function table that the inline functions of `verbs.h` call. They fail with `EOPNOTSUPP`
/// if an entry is null.
fn create_function_table() -> verbs_context {
    // SAFETY: each function has the signature of its table entry, with references for pointers.
    unsafe {
        let ops = ibv_context_ops {
            alloc_mw: cast_function(memory::alloc_mw as _),
            dealloc_mw: cast_function(memory::dealloc_mw as _),
            bind_mw: cast_function(post::bind_mw as _),
            post_send: cast_function(post::post_send as _),
            post_recv: cast_function(post::post_recv as _),
            post_srq_recv: cast_function(srq::post_srq_recv as _),
            poll_cq: cast_function(poll::poll_cq as _),
            req_notify_cq: cast_function(cq::req_notify_cq as _),
            ..Default::default()
        };
        verbs_context {
            query_device_ex: cast_function(query::query_device_ex as _),
            query_port: cast_function(query::query_port as _),
            create_cq_ex: cast_function(cq_ex::create_cq_ex as _),
            create_qp_ex: cast_function(qp::create_qp_ex as _),
            create_srq_ex: cast_function(srq::create_srq_ex as _),
            alloc_td: cast_function(parent_domain::alloc_td as _),
            dealloc_td: cast_function(parent_domain::dealloc_td as _),
            alloc_parent_domain: cast_function(parent_domain::alloc_parent_domain as _),
            open_xrcd: cast_function(xrcd::open_xrcd as _),
            close_xrcd: cast_function(xrcd::close_xrcd as _),
            open_qp: cast_function(xrcd::open_qp as _),
            get_srq_num: cast_function(srq::get_srq_num as _),
            context: ibv_context {
                ops,
                ..Default::default()
            },
            ..Default::default()
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(_: *mut ibv_device) -> *mut ibv_context {
    call::return_pointer("ibv_open_device", || {
        Ok(open_context(Process::get()?, false)?.as_c())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(context: Owned<Context>) -> c_int {
    call::return_minus_one("ibv_close_device", || {
        let context = context.get()?;
        context.events.close();
        // SAFETY: `open_context` allocated the context at this offset in a `VerbsContext`.
        unsafe { Owned::<VerbsContext>::new(context.as_c().byte_sub(CONTEXT_OFFSET)) }.free();
        Ok(())
    })
}
