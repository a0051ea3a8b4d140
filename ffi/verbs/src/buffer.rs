//! `ibv_buf` handles and `ibv_reg_mr_ex`, from rdma-core 59 and later.
//!
//! The types are declared here because the build may use the headers of rdma-core 44.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use crate::call::{self, Error, Result, require};
use crate::object::Owned;
use crate::sys::{ibv_mr, ibv_pd};

// `enum ibv_mr_init_attr_mask`.
const MASK_IOVA: u64 = 1 << 0;
const MASK_ADDR: u64 = 1 << 1;
const MASK_FD: u64 = 1 << 2;
const MASK_FD_OFFSET: u64 = 1 << 3;
const MASK_DMAH: u64 = 1 << 4;
const MASK_BUF: u64 = 1 << 5;

unsafe extern "C" {
    /// This library's own export.
    fn ibv_reg_mr_iova2(
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        iova: u64,
        access: c_uint,
    ) -> *mut ibv_mr;
}

/// `struct ibv_mr_init_attr`. Only the fields that `comp_mask` selects may be read: the others can
/// be uninitialized, and the structure of an older release ends before `buf`.
#[repr(C)]
struct MrInitAttr {
    length: usize,
    access: c_uint,
    comp_mask: u64,
    iova: u64,
    addr: *mut c_void,
    fd: c_int,
    fd_offset: u64,
    dmah: *mut c_void,
    buf: *const Buffer,
}

/// What the opaque `struct ibv_buf` points to.
struct Buffer {
    pd: *mut ibv_pd,
    addr: *mut c_void,
    len: usize,
}

impl Buffer {
    fn check_registration(&self, pd: *mut ibv_pd, addr: *mut c_void, length: usize) -> Result<()> {
        require(pd == self.pd, "pd is not the PD that allocated buf")?;
        let offset = addr.addr().checked_sub(self.addr.addr());
        let end = offset.and_then(|offset| offset.checked_add(length));
        require(
            end.is_some_and(|end| end <= self.len),
            format_args!(
                "addr and length {length} exceed buf, which has {} bytes",
                self.len
            ),
        )
    }
}

/// Returns the `addr` and `iova` that `attr` requests.
///
/// # Safety
/// As for [`ibv_reg_mr_ex`].
unsafe fn parse_addresses(pd: *mut ibv_pd, attr: *const MrInitAttr) -> Result<(*mut c_void, u64)> {
    // SAFETY: every release has these two fields.
    let (mask, length) = unsafe { ((*attr).comp_mask, (*attr).length) };
    let has = |bits| mask & bits != 0;
    if has(MASK_ADDR) == has(MASK_FD) || has(MASK_FD) != has(MASK_FD_OFFSET) {
        return Err(Error::invalid(format_args!(
            "comp_mask {mask:#x} must select either addr, or fd and fd_offset"
        )));
    }
    if has(!(MASK_IOVA | MASK_ADDR | MASK_BUF)) {
        return Err(match () {
            _ if has(MASK_FD) => Error::unsupported("dma-buf regions"),
            _ if has(MASK_DMAH) => Error::unsupported("DMA handles"),
            _ => Error::unsupported(format_args!("comp_mask {mask:#x}")),
        });
    }
    // SAFETY: each field is read only if `mask` selects it, and `buf` is null or a live handle.
    unsafe {
        let addr = (*attr).addr;
        if has(MASK_BUF) {
            let buffer = (*attr).buf.as_ref();
            let buffer = buffer.ok_or_else(|| Error::invalid("buf is NULL"))?;
            buffer.check_registration(pd, addr, length)?;
        }
        let iova = has(MASK_IOVA).then(|| (*attr).iova);
        Ok((addr, iova.unwrap_or(addr.addr() as u64)))
    }
}

/// # Safety
/// `pd` is a live PD, and `attr` is filled in as ibv_reg_mr(3) requires.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_ex(pd: *mut ibv_pd, attr: *const MrInitAttr) -> *mut ibv_mr {
    // SAFETY: `pd` and `attr` are passed on unchanged, and every release has `length` and `access`.
    unsafe {
        match call::run_guarded("ibv_reg_mr_ex", || parse_addresses(pd, attr)) {
            Ok((addr, iova)) => ibv_reg_mr_iova2(pd, addr, (*attr).length, iova, (*attr).access),
            Err(_) => ptr::null_mut(),
        }
    }
}

/// # Safety
/// `pd` is a live PD, and `buf` is null or a live handle.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_buf_mr(
    pd: *mut ibv_pd,
    buf: *const Buffer,
    addr: *mut c_void,
    length: usize,
    access: c_uint,
) -> *mut ibv_mr {
    let attr = MrInitAttr {
        length,
        access,
        comp_mask: MASK_ADDR | MASK_BUF,
        iova: 0,
        addr,
        fd: -1,
        fd_offset: 0,
        dmah: ptr::null_mut(),
        buf,
    };
    // SAFETY: every field of `attr` is initialized.
    unsafe { ibv_reg_mr_ex(pd, &attr) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_buf(
    pd: *mut ibv_pd,
    len: usize,
    handle: &mut MaybeUninit<Box<Buffer>>,
) -> *mut c_void {
    call::return_pointer("ibv_alloc_buf", || {
        let mut addr = ptr::null_mut();
        // SAFETY: `addr` is writable, and the alignment is a power of two.
        match unsafe { libc::posix_memalign(&mut addr, rustix::param::page_size(), len) } {
            0 => Ok(handle.write(Box::new(Buffer { pd, addr, len })).addr),
            errno => Err(Error::silent(errno)),
        }
    })
}

/// # Safety
/// `handle` is from `ibv_alloc_buf`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_buf(handle: Owned<Buffer>) {
    if let Ok(buffer) = handle.get() {
        // SAFETY: `posix_memalign` returned `addr`, and its only handle is freed below.
        unsafe { libc::free(buffer.addr) };
    }
    handle.free();
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_user_buf(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    len: usize,
    dmabuf_fd: c_int,
) -> *mut Buffer {
    call::return_pointer("ibv_alloc_user_buf", || match dmabuf_fd {
        -1 => Ok(Box::into_raw(Box::new(Buffer { pd, addr, len }))),
        _ => Err(Error::unsupported("dma-buf regions")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_user_buf(handle: Owned<Buffer>) {
    handle.free();
}

/// ibv_alloc_buf(3) specifies `ENODATA` for a buffer that is not a dma-buf.
#[unsafe(no_mangle)]
extern "C" fn ibv_export_buf_dmabuf_fd(_handle: *const Buffer) -> c_int {
    call::return_minus_one("ibv_export_buf_dmabuf_fd", || {
        Err(Error::silent(libc::ENODATA))
    })
}
