//! Parent domains and thread domains. Both are hints: every object is thread-safe, and queues are
//! in memory that is shared with the RNIC, so a parent domain's allocator is never called.

use std::ffi::c_int;
use std::sync::Arc;

use crate::call::{self, Error, require};
use crate::device::Context;
use crate::memory::{Pd, PdState};
use crate::object::{LiveObject, Object, Owned, require_unused};
use crate::sys::*;
use rnic_api::raw::ObjectKind;

/// Each parent domain holds a clone of its thread domain's `Arc`.
type ThreadDomain = Object<ibv_td, Arc<()>>;

pub extern "C" fn alloc_td(context: &Context, attr: &ibv_td_init_attr) -> *mut ibv_td {
    call::return_pointer("ibv_alloc_td", || {
        require(attr.comp_mask == 0, "comp_mask must be 0")?;
        let context = context.as_c();
        Ok(ThreadDomain::create(ibv_td { context }, Arc::default()).as_c())
    })
}

pub extern "C" fn dealloc_td(td: Owned<ThreadDomain>) -> c_int {
    call::return_errno("ibv_dealloc_td", || {
        require_unused(Arc::strong_count(td.get()?) > 1, "a parent domain")?;
        td.free();
        Ok(())
    })
}

pub extern "C" fn alloc_parent_domain(
    _: &Context,
    attr: &ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    call::return_pointer("ibv_alloc_parent_domain", || {
        let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
        let reason = format_args!("comp_mask {:#x} has unknown bits", attr.comp_mask);
        require(attr.comp_mask & !known == 0, reason)?;
        // SAFETY: each field is null or a live object, as ibv_alloc_parent_domain(3) requires.
        let (pd, td) = unsafe { (Pd::from_c(attr.pd), ThreadDomain::from_c(attr.td)) };
        let pd = pd.ok_or_else(|| Error::invalid("pd must not be NULL"))?;
        let state = PdState {
            _live: Some(LiveObject::new(pd.process, ObjectKind::Pd)),
            raw: pd.raw.create_alias(),
            process: pd.process,
            _thread_domain: td.map(|td| Arc::clone(td)),
        };
        Ok(Pd::create(pd.c_struct().get(), state).as_c())
    })
}
