//! Copies that never tear a naturally aligned word of registered memory, of up to 8 bytes.
//!
//! `memcpy` has no such guarantee: it aligns its loop to the destination, and overlaps its first
//! and last moves at any byte offset.

use std::sync::atomic::{Ordering, fence};

/// The largest word that is never torn, in bytes.
pub(super) const WORD_SIZE: usize = 8;
/// A copy of at least this length, which exceeds a jumbo frame, prefetches within its loop. So its
/// cache misses overlap its moves.
pub(super) const LONG_COPY_LEN: usize = 12 << 10;

/// The bytes of a word that a segment boundary has split, kept until the adjacent segment.
#[derive(Clone, Copy, Debug, Default)]
pub struct PartialWord {
    /// Zero after the first `len`.
    bytes: [u8; WORD_SIZE],
    len: u8,
}

impl PartialWord {
    /// The number of buffered bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len.into()
    }

    /// Whether no bytes are buffered.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(super) fn as_slice(&self) -> &[u8] {
        &self.bytes[..self.len()]
    }

    /// The buffered bytes, followed by zeros.
    #[inline]
    pub(super) fn to_word(self) -> [u8; WORD_SIZE] {
        self.bytes
    }

    /// The last `len` bytes of `word`. `len` is between 1 and 7.
    #[inline]
    pub(super) fn from_suffix(word: [u8; WORD_SIZE], len: usize) -> Self {
        Self {
            bytes: (u64::from_le_bytes(word) >> (8 * (WORD_SIZE - len))).to_le_bytes(),
            len: len as u8,
        }
    }

    /// The buffered bytes, followed by as many of `next` as complete the word.
    #[inline]
    pub(super) fn complete_word(self, next: [u8; WORD_SIZE]) -> [u8; WORD_SIZE] {
        (u64::from_le_bytes(self.bytes) | u64::from_le_bytes(next) << (8 * self.len)).to_le_bytes()
    }

    /// Appends `bytes`. The total length must stay below `WORD_SIZE`.
    #[inline]
    pub(super) fn append(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.bytes[usize::from(self.len)] = byte;
            self.len += 1;
        }
    }
}

/// The size of the largest naturally aligned word at `address` within `len` bytes. `len` is not 0.
#[inline]
pub(super) fn get_word_size(address: usize, len: usize) -> usize {
    1 << (address | WORD_SIZE).trailing_zeros().min(len.ilog2())
}

/// Fills `output`, which is shorter than a word, from the start of `word`, without calling `memcpy`.
#[inline(always)]
pub(super) fn store_prefix(mut output: &mut [u8], word: [u8; WORD_SIZE]) {
    let mut word = u64::from_le_bytes(word);
    for size in [4, 2, 1] {
        if let Some(part) = output.split_off_mut(..size) {
            part.copy_from_slice(&word.to_le_bytes()[..size]);
            word >>= 8 * size;
        }
    }
}

/// Stores `bytes` at `destination`. The last word is stored last, with release ordering.
///
/// # Safety
/// `bytes.len()` bytes at `destination` are writable, and no reference covers them.
#[inline(always)]
pub(super) unsafe fn store(destination: *mut u8, bytes: &[u8]) {
    // SAFETY: `bytes` is readable, and the caller guarantees that `destination` is writable for
    // that length and covered by no reference, so the ranges do not overlap.
    unsafe { copy::<true>(bytes.as_ptr(), destination, bytes.len()) }
}

/// Fills `output` from `source`.
///
/// # Safety
/// `output.len()` bytes at `source` are readable.
#[inline(always)]
pub(super) unsafe fn load(source: *const u8, output: &mut [u8]) {
    // SAFETY: `output` is writable and exclusively borrowed, and the caller guarantees that
    // `source` is readable for that length.
    unsafe { copy::<false>(source, output.as_mut_ptr(), output.len()) }
}

/// Words are aligned to `destination` if `IS_STORE`, and otherwise to `source`.
///
/// # Safety
/// Both ranges are valid for `len` bytes, and do not overlap.
#[inline(always)]
unsafe fn copy<const IS_STORE: bool>(source: *const u8, destination: *mut u8, len: usize) {
    let address = if IS_STORE {
        destination.addr()
    } else {
        source.addr()
    };
    let mut offset = 0;
    while offset < len {
        // Whole words in bulk, except the last of a store.
        let bulk_len = (len - offset - usize::from(IS_STORE)) & !(WORD_SIZE - 1);
        let (source, destination) = (
            source.wrapping_add(offset),
            destination.wrapping_add(offset),
        );
        #[cfg(target_arch = "x86_64")]
        if bulk_len >= VECTOR_SIZE
            && (address + offset).is_multiple_of(WORD_SIZE)
            && is_x86_feature_detected!("avx")
        {
            // SAFETY: AVX is present, and `bulk_len` is a multiple of 8, is at least 32 and remains
            // in both ranges.
            unsafe { copy_vectors(destination, source, bulk_len) };
            offset += bulk_len;
            continue;
        }
        let size = get_word_size(address + offset, len - offset);
        if IS_STORE && len - offset <= WORD_SIZE {
            fence(Ordering::Release);
        }
        // SAFETY: `size` bytes remain in both ranges, and the registered side is aligned to `size`.
        unsafe {
            match size {
                8 => copy_word::<u64, IS_STORE>(source, destination),
                4 => copy_word::<u32, IS_STORE>(source, destination),
                2 => copy_word::<u16, IS_STORE>(source, destination),
                _ => copy_word::<u8, IS_STORE>(source, destination),
            }
        }
        offset += size;
    }
}

/// # Safety
/// Both pointers are valid for a `T`. `destination` is aligned if `IS_STORE`, and otherwise `source`.
#[inline(always)]
unsafe fn copy_word<T, const IS_STORE: bool>(source: *const u8, destination: *mut u8) {
    let (source, destination) = (source.cast::<T>(), destination.cast::<T>());
    // SAFETY: the volatile access is on the aligned side, and any bits are a valid integer.
    unsafe {
        if IS_STORE {
            destination.write_volatile(source.read_unaligned());
        } else {
            destination.write_unaligned(source.read_volatile());
        }
    }
}

#[cfg(target_arch = "x86_64")]
const VECTOR_SIZE: usize = 32;

/// Copies 128 bytes at the offset `rax`, advances it, and compares it with the last offset, `rcx`.
#[cfg(target_arch = "x86_64")]
macro_rules! copy_block {
    () => {
        concat!(
            "vmovdqu ymm0, [rsi + rax]\n",
            "vmovdqu ymm1, [rsi + rax + 32]\n",
            "vmovdqu ymm2, [rsi + rax + 64]\n",
            "vmovdqu ymm3, [rsi + rax + 96]\n",
            "vmovdqu [rdi + rax], ymm0\n",
            "vmovdqu [rdi + rax + 32], ymm1\n",
            "vmovdqu [rdi + rax + 64], ymm2\n",
            "vmovdqu [rdi + rax + 96], ymm3\n",
            "sub rax, -128\n",
            "cmp rax, rcx\n",
        )
    };
}

/// Copies with vector moves whose offsets are all multiples of 8. A cache line boundary may split a
/// move, but never an aligned word in it. The compiler would turn intrinsics back into `memcpy`.
///
/// # Safety
/// The processor has AVX. Both ranges are valid for `len` bytes, a multiple of 8 that is at least 32.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
unsafe extern "sysv64" fn copy_vectors(destination: *mut u8, source: *const u8, len: usize) {
    std::arch::naked_asm!(
        // The first vector; then rax is the offset at which the destination is best aligned.
        "vmovdqu ymm0, [rsi]",
        "vmovdqu [rdi], ymm0",
        "cmp rdx, 64",
        "jbe 5f",
        "mov eax, edi",
        "or rax, -32",
        "neg rax",
        "and eax, -8",
        // 128 bytes for each iteration.
        "lea rcx, [rdx - 128]",
        "cmp rax, rcx",
        "jg 3f",
        "cmp rdx, {long_len}",
        "jae 6f",
        ".p2align 4",
        "2:",
        copy_block!(),
        "jle 2b",
        // 32 bytes for each iteration, while more than 32 remain.
        "3:",
        "lea rcx, [rdx - 32]",
        "cmp rax, rcx",
        "jge 5f",
        "4:",
        "vmovdqu ymm0, [rsi + rax]",
        "vmovdqu [rdi + rax], ymm0",
        "add rax, 32",
        "cmp rax, rcx",
        "jl 4b",
        // The last vector, which may overlap the one before.
        "5:",
        "vmovdqu ymm0, [rsi + rdx - 32]",
        "vmovdqu [rdi + rdx - 32], ymm0",
        "vzeroupper",
        "ret",
        // The 128-byte loop of a long copy. A prefetch beyond either range cannot fault, and a
        // processor without `prefetchw` ignores it.
        ".p2align 4",
        "6:",
        "prefetcht0 [rsi + rax + 1024]",
        "prefetcht0 [rsi + rax + 1088]",
        "prefetchw [rdi + rax + 1024]",
        "prefetchw [rdi + rax + 1088]",
        copy_block!(),
        "jle 6b",
        "jmp 3b",
        long_len = const LONG_COPY_LEN,
    )
}
