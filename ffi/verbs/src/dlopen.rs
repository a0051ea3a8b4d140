//! A program that opens libibverbs or librdmacm with `dlopen` gets this library, which depends on both.
//!
//! `dlopen` and `dlvsym` use their return address to select the search path and to resolve `RTLD_NEXT`.
//! So the interposers add no stack frame: they select a function and jump to it.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;

use crate::redirect::{Arguments, redirect};

redirect!(dlopen, choose_dlopen);
redirect!(dlvsym, choose_dlvsym);

/// Whether the last path component of `text` starts with one of `prefixes`.
///
/// # Safety
/// `text` is null or a C string.
unsafe fn has_name_prefix(text: *const c_char, prefixes: &[&str]) -> bool {
    // SAFETY: `text` is not null, so it is a C string.
    let path = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes());
    let name = path.and_then(|path| path.rsplit(|&byte| byte == b'/').next());
    name.is_some_and(|name| {
        prefixes
            .iter()
            .any(|prefix| name.starts_with(prefix.as_bytes()))
    })
}

unsafe extern "C" fn choose_dlopen([path, ..]: &mut Arguments) -> *mut c_void {
    let mut library = MaybeUninit::uninit();
    // SAFETY: `path` is null or a C string, as dlopen(3) requires. `dladdr` fills `library` on success.
    unsafe {
        if has_name_prefix(*path as _, &["libibverbs.so", "librdmacm.so"])
            && libc::dladdr(choose_dlopen as _, library.as_mut_ptr()) != 0
        {
            *path = library.assume_init().dli_fname as _;
        }
        libc::dlsym(libc::RTLD_NEXT, c"dlopen".as_ptr())
    }
}

/// Our symbols are unversioned, so the real `dlvsym` would skip them and return rdma-core's.
unsafe extern "C" fn choose_dlvsym([_, _, version, ..]: &mut Arguments) -> *mut c_void {
    // SAFETY: `version` is a C string, as dlvsym(3) requires. `dlsym` takes the same first two
    // arguments.
    unsafe {
        match has_name_prefix(*version as _, &["IBVERBS_", "RDMACM_"]) {
            true => libc::dlsym as _,
            false => libc::dlsym(libc::RTLD_NEXT, c"dlvsym".as_ptr()),
        }
    }
}
