//! CRC32C (RFC 5044 §4.4), alone or during a copy, with the fastest implementation for the CPU.
//!
//! `benches/crc.rs` compares the implementations.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

/// Returns the CRC32C of `bytes`.
#[inline]
pub fn compute_crc32c(bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(pclmul_crc) = x86::select_pclmul_crc(bytes.len()) {
        return pclmul_crc.compute_crc32c(bytes);
    }
    cfg_select! {
        feature = "isal" => rnic_isal::crc32c(bytes),
        _ => crc32c::crc32c(bytes),
    }
}

/// Fills `buffer[range]` from `source`, and returns the CRC32C of all of `buffer`, in one pass.
/// Returns `None` and copies nothing if `range` is short or not a multiple of 8 bytes, or if a
/// separate copy and [`compute_crc32c`] are faster on this CPU.
///
/// Another thread may write to `source`. The CRC covers the bytes that were stored, and no word at
/// a multiple of 8 bytes from an aligned `source` is torn.
///
/// # Safety
/// `range.len()` bytes at `source` are readable.
#[inline]
pub unsafe fn try_copy_with_crc32c(
    source: *const u8,
    buffer: &mut [u8],
    range: Range<usize>,
) -> Option<u32> {
    cfg_select! {
        // SAFETY: the caller guarantees `source`.
        target_arch = "x86_64" => unsafe {
            x86::select_pclmul_crc(range.len())?.try_copy_with_crc32c(source, buffer, range)
        },
        _ => {
            let _ = (source, buffer, range);
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test] // MPA-3
    fn check_value_matches_iscsi_crc32c() {
        assert_eq!(compute_crc32c(b"123456789"), 0xE306_9283);
    }

    #[test]
    fn crc_matches_independent_library_at_every_length() {
        let bytes: Vec<u8> = (0..3000u32).map(|i| (i * i / 7) as u8).collect();
        for end in 0..bytes.len() {
            let part = &bytes[end % 61..end];
            assert_eq!(compute_crc32c(part), crc32c::crc32c(part), "end {end}");
        }
    }
}
