//! CRC32C from the system's ISA-L (Debian's `libisal-dev`), which selects an implementation for the
//! CPU at run time.

use std::ffi::c_int;

#[link(name = "isal")]
unsafe extern "C" {
    fn crc32_iscsi(bytes: *const u8, len: c_int, state: u32) -> u32;
}

/// Returns the CRC32C of `bytes` (RFC 3720 §12.1).
#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    // SAFETY: `crc32_iscsi` only reads `chunk`, whose length fits in a `c_int`.
    let update =
        |state, chunk: &[u8]| unsafe { crc32_iscsi(chunk.as_ptr(), chunk.len() as c_int, state) };
    !bytes.chunks(1 << 30).fold(!0, update)
}

/// Whether ISA-L has a CRC32C with VPCLMULQDQ on AVX-512 for this CPU. False if the user has disabled
/// AVX-512 with `GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX512F`.
#[cfg(target_arch = "x86_64")]
pub fn has_avx512_crc() -> bool {
    /// `struct cpuid_feature` of <sys/platform/x86.h>: EAX, EBX, ECX and EDX of one CPUID leaf.
    #[repr(C)]
    struct CpuidFeature {
        present: [u32; 4],
        active: [u32; 4],
    }
    const CPUID_INDEX_7: u32 = 1;
    const EBX_AVX512F: u32 = 1 << 16;
    unsafe extern "C" {
        safe fn __x86_get_cpuid_feature_leaf(index: u32) -> &'static CpuidFeature;
    }
    __x86_get_cpuid_feature_leaf(CPUID_INDEX_7).active[1] & EBX_AVX512F != 0
        && is_x86_feature_detected!("vpclmulqdq")
}
