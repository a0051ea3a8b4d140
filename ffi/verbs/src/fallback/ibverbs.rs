//! The operation table for calls that reach the real libibverbs.
//!
//! libibverbs dispatches each exported call through a table in `verbs_context.priv`. The layout of
//! that table and the return convention of each entry depend on the release, so the loaded library
//! builds it: it initializes every provider's context with entries that fail with `EOPNOTSUPP`.

use std::ffi::{c_int, c_void};
use std::mem::{offset_of, transmute};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::sys::{ibv_context, verbs_context};

/// `_verbs_init_and_alloc_context`, which providers call. It is the same in releases 44 to 66.
type AllocateContext = unsafe extern "C" fn(
    device: *mut c_void,
    cmd_fd: c_int,
    alloc_size: usize,
    context_offset: usize,
    driver_id: u32,
) -> *mut *mut c_void;

/// An upper bound on the size of rdma-core's `verbs_device` and `verbs_context`, in words.
const MAX_STRUCT_WORDS: usize = 1024;

/// How many words `verbs_context.priv` precedes `verbs_context.context.device` by. This is ABI.
const PRIV_DISTANCE: usize = (offset_of!(verbs_context, context) + offset_of!(ibv_context, device)
    - offset_of!(verbs_context, priv_))
    / size_of::<usize>();

/// Returns the `verbs_context.priv` of every context, or null if libibverbs cannot create one.
pub fn get_private_state() -> *mut c_void {
    static STATE: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    // No lock is held across `dlsym`, which takes the dynamic linker's. A race leaks one table.
    let mut state = STATE.load(Ordering::Acquire);
    if state.is_null() {
        state = create_private_state().unwrap_or_default();
        STATE.store(state, Ordering::Release);
    }
    state
}

fn create_private_state() -> Option<*mut c_void> {
    let name = c"_verbs_init_and_alloc_context";
    // SAFETY: `name` is a C string, and the symbol is null or a function of this type.
    let allocate_context = unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        transmute::<*mut c_void, Option<AllocateContext>>(symbol)
    }?;
    // The call increments this device's reference count. Nothing uses it afterwards.
    let mut device = vec![0_usize; MAX_STRUCT_WORDS];
    let device = device.as_mut_ptr().cast();
    // SAFETY: `device` is zeroed and large enough, and the one ioctl on descriptor -1 fails. The
    // result is null or `MAX_STRUCT_WORDS` words from `calloc`, which `priv` does not point into.
    unsafe {
        let context = allocate_context(device, -1, MAX_STRUCT_WORDS * size_of::<usize>(), 0, 0);
        if context.is_null() {
            return None;
        }
        // A release adds fields at the start of `verbs_context`, so search for a known one.
        let words = std::slice::from_raw_parts(context, MAX_STRUCT_WORDS);
        let device_index = words.iter().position(|&word| word == device);
        let state = device_index.and_then(|index| Some(words[index.checked_sub(PRIV_DISTANCE)?]));
        libc::free(context.cast());
        state
    }
}
