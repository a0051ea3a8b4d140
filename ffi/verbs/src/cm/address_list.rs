//! The results of librdmacm's `rdma_getaddrinfo`.

use std::ffi::{c_char, c_int};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use crate::call::{self, Error, Result};
use crate::sys::rdma_addrinfo;

// librdmacm's definitions, which this library does not interpose.
unsafe extern "C" {
    fn rdma_getaddrinfo(
        node: *const c_char,
        service: *const c_char,
        hints: Option<&rdma_addrinfo>,
        result: &mut *mut rdma_addrinfo,
    ) -> c_int;
    fn rdma_freeaddrinfo(list: *mut rdma_addrinfo);
}

/// A result of `rdma_getaddrinfo` that the program has not queried yet.
pub struct AddressList(NonNull<rdma_addrinfo>);

impl AddressList {
    /// Transfers the list to the program, which frees it with `rdma_freeaddrinfo`.
    pub fn into_raw(self) -> *mut rdma_addrinfo {
        ManuallyDrop::new(self).0.as_ptr()
    }

    /// # Safety
    /// `node` and `service` are null or C strings, and the pointers in `hints` are valid.
    pub unsafe fn resolve(
        node: *const c_char,
        service: *const c_char,
        hints: Option<&rdma_addrinfo>,
    ) -> Result<Self> {
        let mut list = ptr::null_mut();
        // SAFETY: the arguments meet rdma_getaddrinfo(3), as this function requires.
        match unsafe { rdma_getaddrinfo(node, service, hints, &mut list) } {
            0 => NonNull::new(list).map(Self).ok_or(libc::ENODATA),
            -1 => Err(call::get_errno()),
            // librdmacm also stores an `EAI_*` code in `errno`.
            code => Err(code),
        }
        .map_err(Error::silent)
    }
}

impl Drop for AddressList {
    fn drop(&mut self) {
        // SAFETY: `rdma_getaddrinfo` returned the list, and this is its only owner.
        unsafe { rdma_freeaddrinfo(self.0.as_ptr()) };
    }
}
