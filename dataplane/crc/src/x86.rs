//! CRC32C on two execution units at once, optionally during a copy.
//!
//! The input is processed in blocks of 128 bytes. The first half of a block goes through the `crc32`
//! instruction from a zero state, so that consecutive blocks overlap in the pipeline. The result is
//! XORed into the second half, which carry-less multiplication folds into the next block's.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::Range;
use std::sync::LazyLock;

const BLOCK_LEN: usize = 128;
const LANE_LEN: usize = 16;
const LANE_COUNT: usize = 4;
/// The copy runs this many bytes ahead of the CRC, which then seldom waits for a store.
const COPY_DISTANCE: usize = 2 * BLOCK_LEN;
const MIN_COPY_LEN: usize = BLOCK_LEN + COPY_DISTANCE;
/// Prefetches reach into the source of the next FPDU.
const PREFETCH_DISTANCE: usize = 2048;
/// The Castagnoli polynomial, bit-reflected.
const POLYNOMIAL: u32 = 0x82F6_3B78;

/// The four 16-byte accumulators.
type Lanes = [__m128i; LANE_COUNT];

/// Proof that the CPU has the instructions of this module.
#[derive(Clone, Copy)]
pub struct PclmulCrc(());

/// Returns this implementation, unless ISA-L is faster for `len` bytes or the CPU cannot run them.
#[inline]
pub fn select_pclmul_crc(len: usize) -> Option<PclmulCrc> {
    static SELECTION: LazyLock<(Option<PclmulCrc>, bool)> = LazyLock::new(|| {
        let prefers_isal = cfg_select! {
            feature = "isal" => rnic_isal::has_avx512_crc(),
            _ => false,
        };
        (PclmulCrc::detect(), prefers_isal)
    });
    let (pclmul_crc, prefers_isal) = *SELECTION;
    pclmul_crc.filter(|_| !prefers_isal || len < BLOCK_LEN)
}

impl PclmulCrc {
    /// Requires AVX2 because earlier CPUs have a slow `pclmulqdq`.
    fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("pclmulqdq"))
            .then_some(Self(()))
    }

    #[inline]
    pub fn compute_crc32c(self, bytes: &[u8]) -> u32 {
        // SAFETY: `detect` has checked the CPU.
        unsafe { compute_crc32c(bytes) }
    }

    /// # Safety
    /// `range.len()` bytes at `source` are readable.
    #[inline]
    pub unsafe fn try_copy_with_crc32c(
        self,
        source: *const u8,
        buffer: &mut [u8],
        range: Range<usize>,
    ) -> Option<u32> {
        let (buffer, suffix) = buffer.split_at_mut(range.end);
        let (prefix, output) = buffer.split_at_mut(range.start);
        // SAFETY: `detect` has checked the CPU, and the caller guarantees `source`.
        (output.len() >= MIN_COPY_LEN && output.len().is_multiple_of(8))
            .then(|| unsafe { copy_with_crc32c(source, prefix, output, suffix) })
    }
}

/// Returns `x^exponent` modulo the polynomial, bit-reflected.
const fn compute_power(exponent: usize) -> i64 {
    let (mut value, mut count) = (1_u32 << 31, 0);
    while count < exponent {
        value = value >> 1 ^ POLYNOMIAL & (value & 1).wrapping_neg();
        count += 1;
    }
    value as i64
}

/// Returns a lane that has the same effect on the CRC as `lane`, `DISTANCE` bytes later.
#[inline]
#[target_feature(enable = "avx,pclmulqdq,sse4.2")]
fn fold_lane<const DISTANCE: usize>(lane: __m128i) -> __m128i {
    let factors = _mm_set_epi64x(
        const { compute_power(8 * DISTANCE - 33) },
        const { compute_power(8 * DISTANCE + 31) },
    );
    _mm_xor_si128(
        _mm_clmulepi64_si128::<0x00>(lane, factors),
        _mm_clmulepi64_si128::<0x11>(lane, factors),
    )
}

/// Returns the second half of `block`, combined with the CRC of `state` and the first half.
#[inline]
#[target_feature(enable = "avx,pclmulqdq,sse4.2")]
fn reduce_block(state: u32, block: &[u8; BLOCK_LEN]) -> Lanes {
    let (first, second) = block.split_at(BLOCK_LEN / 2);
    let mut state = u64::from(state);
    for word in first.as_chunks().0 {
        state = _mm_crc32_u64(state, u64::from_le_bytes(*word));
    }
    let vectors = second.as_chunks::<LANE_LEN>().0;
    // SAFETY: each reference covers the 16 bytes of its load, which needs no alignment.
    let load = |index: usize| unsafe { _mm_loadu_si128(vectors[index].as_ptr().cast()) };
    let first_lane = _mm_xor_si128(load(0), _mm_cvtsi64_si128(state as i64));
    [first_lane, load(1), load(2), load(3)]
}

#[inline]
#[target_feature(enable = "avx,pclmulqdq,sse4.2")]
fn add_block(lanes: Lanes, block: &[u8; BLOCK_LEN]) -> Lanes {
    let mut next = reduce_block(0, block);
    for index in 0..LANE_COUNT {
        next[index] = _mm_xor_si128(next[index], fold_lane::<BLOCK_LEN>(lanes[index]));
    }
    next
}

#[inline]
#[target_feature(enable = "avx,pclmulqdq,sse4.2")]
fn reduce_lanes([first, second, third, fourth]: Lanes) -> u32 {
    let lane = _mm_xor_si128(
        _mm_xor_si128(fold_lane::<48>(first), fold_lane::<32>(second)),
        _mm_xor_si128(fold_lane::<16>(third), fourth),
    );
    let state = _mm_crc32_u64(0, _mm_cvtsi128_si64(lane) as u64);
    _mm_crc32_u64(state, _mm_extract_epi64::<1>(lane) as u64) as u32
}

/// Updates `state` with one dependency chain, which is fastest for a short input.
#[inline]
#[target_feature(enable = "sse4.2")]
fn update_serially(state: u32, bytes: &[u8]) -> u32 {
    let (words, mut rest) = bytes.as_chunks();
    let mut state = u64::from(state);
    for word in words {
        state = _mm_crc32_u64(state, u64::from_le_bytes(*word));
    }
    let mut state = state as u32;
    if let Some((word, tail)) = rest.split_first_chunk() {
        (state, rest) = (_mm_crc32_u32(state, u32::from_le_bytes(*word)), tail);
    }
    for &byte in rest {
        state = _mm_crc32_u8(state, byte);
    }
    state
}

#[target_feature(enable = "avx,pclmulqdq,sse4.2")]
fn compute_crc32c(bytes: &[u8]) -> u32 {
    let (head, blocks) = bytes.as_rchunks();
    let state = update_serially(!0, head);
    let Some((first, blocks)) = blocks.split_first() else {
        return !state;
    };
    let mut lanes = reduce_block(state, first);
    for block in blocks {
        lanes = add_block(lanes, block);
    }
    !reduce_lanes(lanes)
}

/// Fills `output` from `source`, and returns the CRC of `prefix`, `output` and `suffix`.
///
/// # Safety
/// `output.len()` bytes at `source` are readable. That length is at least `MIN_COPY_LEN`.
#[target_feature(enable = "avx,pclmulqdq,sse4.2")]
unsafe fn copy_with_crc32c(
    source: *const u8,
    prefix: &[u8],
    output: &mut [u8],
    suffix: &[u8],
) -> u32 {
    let (head_len, len) = (output.len() % BLOCK_LEN, output.len());
    let output = output.as_mut_ptr();
    // SAFETY: every offset is at most `len - BLOCK_LEN`. Bytes are referenced only after the last
    // store to them.
    let lanes = unsafe {
        let copy_at = |offset| copy_block(source.add(offset), output.add(offset));
        let get_block = |offset| &*output.add(offset).cast::<[u8; BLOCK_LEN]>();
        copy_at(0);
        for index in 0..MIN_COPY_LEN / BLOCK_LEN {
            copy_at(head_len + index * BLOCK_LEN);
        }
        let state = update_serially(update_serially(!0, prefix), &get_block(0)[..head_len]);
        let mut lanes = reduce_block(state, get_block(head_len));
        let mut offset = head_len + BLOCK_LEN;
        while offset + COPY_DISTANCE < len {
            copy_at(offset + COPY_DISTANCE);
            lanes = add_block(lanes, get_block(offset));
            offset += BLOCK_LEN;
        }
        for index in 0..COPY_DISTANCE / BLOCK_LEN {
            lanes = add_block(lanes, get_block(offset + index * BLOCK_LEN));
        }
        lanes
    };
    let state = reduce_lanes(lanes);
    _mm256_zeroupper();
    !update_serially(state, suffix)
}

/// Copies in assembly, because another thread may be writing to `source`. A cache line boundary may
/// split a move, but never an aligned word in it.
///
/// # Safety
/// Both pointers are valid for `BLOCK_LEN` bytes.
#[inline]
#[target_feature(enable = "avx")]
unsafe fn copy_block(source: *const u8, destination: *mut u8) {
    // SAFETY: the caller guarantees both ranges, and a prefetch never faults.
    unsafe {
        asm!(
            "prefetcht0 [{source} + {distance}]",
            "prefetcht0 [{source} + {distance} + 64]",
            "vmovdqu {a}, [{source}]",
            "vmovdqu {b}, [{source} + 32]",
            "vmovdqu [{destination}], {a}",
            "vmovdqu [{destination} + 32], {b}",
            "vmovdqu {a}, [{source} + 64]",
            "vmovdqu {b}, [{source} + 96]",
            "vmovdqu [{destination} + 64], {a}",
            "vmovdqu [{destination} + 96], {b}",
            source = in(reg) source,
            destination = in(reg) destination,
            distance = const PREFETCH_DISTANCE,
            a = out(ymm_reg) _,
            b = out(ymm_reg) _,
            options(nostack, preserves_flags),
        );
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

    use rand::rngs::SmallRng;
    use rand::{Rng, RngExt, SeedableRng};

    use super::*;

    #[test]
    fn pclmul_crc_matches_isal_for_random_lengths_and_alignments() {
        let Some(pclmul_crc) = PclmulCrc::detect() else {
            return;
        };
        let mut rng = SmallRng::seed_from_u64(1);
        let mut source = vec![0; 1 << 17];
        rng.fill_bytes(&mut source);
        for round in 0..3000 {
            let max_len = if round % 100 == 0 { 66_000 } else { 2000 };
            let len = rng.random_range(MIN_COPY_LEN..max_len) & !7;
            let [source_start, start, prefix_len, suffix_len] =
                [64; 4].map(|limit| rng.random_range(0..limit));
            let source = &source[source_start..][..len];
            let mut actual = vec![0; start + prefix_len + len + suffix_len];
            rng.fill_bytes(&mut actual);
            let range = prefix_len..prefix_len + len;
            let mut expected = actual.clone();
            expected[start..][range.clone()].copy_from_slice(source);
            let expected_crc = rnic_isal::crc32c(&expected[start..]);

            // SAFETY: `source` has the length of `range`.
            let crc = unsafe {
                pclmul_crc.try_copy_with_crc32c(source.as_ptr(), &mut actual[start..], range)
            };
            assert!(actual == expected, "round {round}");
            assert_eq!(crc, Some(expected_crc), "round {round}");
            assert_eq!(pclmul_crc.compute_crc32c(&actual[start..]), expected_crc);
        }
    }

    #[test]
    fn crc_covers_stored_bytes_while_source_changes() {
        let Some(pclmul_crc) = PclmulCrc::detect() else {
            return;
        };
        let words = [const { AtomicU64::new(0) }; 178];
        let is_done = AtomicBool::new(false);
        let is_consistent = |_| {
            let buffer = &mut [0; 8 * 178];
            // SAFETY: `words` has the length of `buffer`.
            let crc = unsafe {
                pclmul_crc.try_copy_with_crc32c(words.as_ptr().cast(), buffer, 0..8 * 178)
            };
            let has_whole_words =
                (buffer.as_chunks::<8>().0.iter()).all(|word| *word == [word[0]; 8]);
            has_whole_words && crc == Some(rnic_isal::crc32c(buffer))
        };
        let is_always_consistent = std::thread::scope(|scope| {
            scope.spawn(|| {
                for byte in (0..=u8::MAX).cycle().take_while(|_| !is_done.load(Relaxed)) {
                    let value = u64::from_ne_bytes([byte; 8]);
                    words.iter().for_each(|word| word.store(value, Relaxed));
                }
            });
            let result = (0..10_000).all(is_consistent);
            is_done.store(true, Relaxed);
            result
        });
        assert!(is_always_consistent);
    }
}
