//! Unsupported calls, which fail with `EOPNOTSUPP` and log the missing feature. [`crate::fallback`]
//! handles the calls that are newer than this list.

use std::ffi::{c_int, c_void};

use crate::call::{self, Error};

const COMPLETION_COUNTERS: &str = "completion counters";
const DMA_HANDLES: &str = "DMA handles";
const IMPORT: &str = "sharing objects between processes";

/// Defines entry points that ignore their arguments and fail with the return convention `$convention`.
macro_rules! define_unsupported {
    ($convention:ident -> $result:ty { $($name:ident: $feature:expr,)* }) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $result {
            call::$convention(stringify!($name), || Err(Error::unsupported($feature)))
        }
    )*};
}

define_unsupported!(return_pointer -> *mut c_void {
    ibv_alloc_dmah: DMA_HANDLES,
    ibv_create_comp_cntr: COMPLETION_COUNTERS,
    ibv_import_device: IMPORT,
    ibv_import_dm: IMPORT,
    ibv_import_mr: IMPORT,
    ibv_import_pd: IMPORT,
});

define_unsupported!(return_errno -> c_int {
    ibv_resolve_eth_l2_from_gid: "MAC address lookups",
    ibv_unimport_dm: IMPORT,
    ibv_unimport_mr: IMPORT,
    ibv_unimport_pd: IMPORT,
    ibv_set_ece: "ECE",
    ibv_dealloc_dmah: DMA_HANDLES,
    ibv_destroy_comp_cntr: COMPLETION_COUNTERS,
    ibv_inc_comp_cntr: COMPLETION_COUNTERS,
    ibv_inc_err_comp_cntr: COMPLETION_COUNTERS,
    ibv_qp_attach_comp_cntr: COMPLETION_COUNTERS,
    ibv_read_comp_cntr: COMPLETION_COUNTERS,
    ibv_read_err_comp_cntr: COMPLETION_COUNTERS,
    ibv_set_comp_cntr: COMPLETION_COUNTERS,
    ibv_set_err_comp_cntr: COMPLETION_COUNTERS,
});

define_unsupported!(return_minus_one -> c_int {
    ibv_dm_export_dmabuf_fd: "device memory",
    rdma_set_local_ece: "ECE",
});

/// UCX and libfabric test for support with the descriptor -1.
#[unsafe(no_mangle)]
extern "C" fn ibv_reg_dmabuf_mr(
    _: *mut c_void,
    _: u64,
    _: usize,
    _: u64,
    fd: c_int,
) -> *mut c_void {
    let error = Error::unsupported("dma-buf regions");
    call::return_pointer("ibv_reg_dmabuf_mr", || {
        Err(if fd < 0 { error.into_quiet() } else { error })
    })
}

/// Programs call this to test for ECE support, so its failure is not logged.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_ece() -> c_int {
    call::return_errno("ibv_query_ece", || Err(Error::silent(libc::EOPNOTSUPP)))
}

/// Programs call this on each connection, and continue without ECE, so its failure is not logged.
#[unsafe(no_mangle)]
extern "C" fn rdma_get_remote_ece() -> c_int {
    call::return_minus_one("rdma_get_remote_ece", || {
        Err(Error::silent(libc::EOPNOTSUPP))
    })
}

/// A capability query, so its failure is not logged.
///
/// # Safety
/// `caps` points to `caps_len` writable bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_comp_cntr_caps(
    _context: *mut c_void,
    caps: *mut u8,
    caps_len: usize,
) -> c_int {
    // SAFETY: `caps_len` is the size of the caller's `ibv_comp_cntr_caps`.
    unsafe { caps.write_bytes(0, caps_len) };
    call::return_errno("ibv_query_comp_cntr_caps", || {
        Err(Error::silent(libc::EOPNOTSUPP))
    })
}
