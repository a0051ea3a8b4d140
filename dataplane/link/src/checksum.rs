//! The Internet checksum (RFC 1071).
//!
//! Words are summed in native byte order, which §2(B) allows, and the result is swapped once.

/// The ones' complement sum of the big-endian words of `add_bytes`, not complemented.
#[inline]
pub fn sum(bytes: &[u8]) -> u16 {
    Checksum::default().add_bytes(bytes).fold()
}

/// A checksum accumulator. Only the last slice added may have an odd length.
#[derive(Clone, Copy, Default)]
pub(crate) struct Checksum(u64);

impl Checksum {
    #[inline]
    pub fn add_word(self, word: u16) -> Self {
        Self(self.0 + u64::from(word.to_be()))
    }

    #[inline(always)]
    pub fn add_bytes(self, bytes: &[u8]) -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(sum) = avx2::sum(bytes, None) {
            return Self(self.0 + sum);
        }
        Self(self.0 + sum_portable(bytes))
    }

    /// Copies `bytes` to `copy` and sums them in the same loop.
    #[inline(always)]
    pub fn from_copy(bytes: &[u8], copy: &mut [u8]) -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(sum) = avx2::sum(bytes, Some(copy)) {
            return Self(sum);
        }
        copy.copy_from_slice(bytes);
        Self(sum_portable(bytes))
    }

    #[inline]
    pub fn add_sum(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    #[inline]
    pub fn fold(self) -> u16 {
        // Adding a value to its half-width rotation leaves the sum of its halves, including the
        // end-around carry, in the upper half.
        let half = (self.0.wrapping_add(self.0.rotate_left(32)) >> 32) as u32;
        u16::from_be((half.wrapping_add(half.rotate_left(16)) >> 16) as u16)
    }

    /// Whether the summed bytes, including their checksum field, verify.
    #[inline]
    pub fn is_valid(self) -> bool {
        self.fold() == 0xFFFF
    }

    /// Returns the value for the checksum field, which must have been summed as zero.
    #[inline]
    pub fn to_field(self) -> [u8; 2] {
        (!self.fold()).to_be_bytes()
    }
}

#[inline(always)]
fn sum_portable(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let tail = match *rest {
        [a] => [a, 0, 0, 0],
        [a, b] => [a, b, 0, 0],
        [a, b, c] => [a, b, c, 0],
        _ => [0; 4],
    };
    let value = |word: &[u8; 4]| u64::from(u32::from_ne_bytes(*word));
    words.iter().map(value).sum::<u64>() + value(&tail)
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2 {
    use std::arch::x86_64::*;

    const VECTOR_LEN: usize = 32;
    /// The maximum input length for which the sum of all words fits in 32 bits.
    const MAX_LEN: usize = 128 << 10;

    /// The 32 bytes at offset `n` are a mask that selects the last `n` bytes of a vector.
    static TAIL_MASK: [[u8; VECTOR_LEN]; 2] = [[0; VECTOR_LEN], [0xFF; VECTOR_LEN]];

    #[inline(always)]
    pub fn sum(bytes: &[u8], copy: Option<&mut [u8]>) -> Option<u64> {
        let is_applicable =
            (VECTOR_LEN..=MAX_LEN).contains(&bytes.len()) && is_x86_feature_detected!("avx2");
        // SAFETY: `is_applicable` is true only if the CPU supports AVX2.
        is_applicable.then(|| unsafe { sum_vectors(bytes, copy) })?
    }

    #[target_feature(enable = "avx2")]
    fn sum_vectors(bytes: &[u8], copy: Option<&mut [u8]>) -> Option<u64> {
        let (even, odd) = bytes.split_at(bytes.len() & !1);
        let (vectors, rest) = even.as_chunks();
        let mask = TAIL_MASK.as_flattened()[rest.len()..].first_chunk();
        let (last, mask) = (even.last_chunk()?, mask?);
        // Each 32-bit lane holds two words. `lane_sums` adds whole lanes with wraparound, and
        // `high_sums` adds their upper words.
        let mut lane_sums = _mm256_and_si256(load(last), load(mask));
        let mut high_sums = _mm256_srli_epi32::<16>(lane_sums);
        let mut add = |vector| {
            lane_sums = _mm256_add_epi32(lane_sums, load(vector));
            high_sums = _mm256_add_epi32(high_sums, _mm256_srli_epi32::<16>(load(vector)));
        };
        if let Some(copy) = copy {
            for (vector, destination) in vectors.iter().zip(copy.as_chunks_mut().0) {
                add(vector);
                *destination = *vector;
            }
            let tail = bytes.len() - VECTOR_LEN;
            copy[tail..].copy_from_slice(&bytes[tail..]);
        } else {
            vectors.iter().for_each(add);
        }
        let low_sums = _mm256_sub_epi32(lane_sums, _mm256_slli_epi32::<16>(high_sums));
        let sums_x8 = _mm256_add_epi32(low_sums, high_sums);
        let sums_x4 = _mm_add_epi32(
            _mm256_castsi256_si128(sums_x8),
            _mm256_extracti128_si256::<1>(sums_x8),
        );
        let sums_x2 = _mm_add_epi32(sums_x4, _mm_unpackhi_epi64(sums_x4, sums_x4));
        let sums_x2 = _mm_cvtsi128_si64(sums_x2) as u64;
        Some((sums_x2 >> 32) + (sums_x2 & 0xFFFF_FFFF) + odd.first().map_or(0, |&byte| byte.into()))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn load(bytes: &[u8; VECTOR_LEN]) -> __m256i {
        // SAFETY: the reference covers the 32 bytes, and this load needs no alignment.
        unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn compute_reference_sum(bytes: &[u8]) -> u16 {
        bytes.chunks(2).fold(0, |sum: u16, pair| {
            let word = u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]);
            let (sum, carry) = sum.overflowing_add(word);
            sum + u16::from(carry)
        })
    }

    #[test] // RFC 1071 §3
    fn sum_matches_rfc_example() {
        assert_eq!(sum(&[0, 1, 0xF2, 3, 0xF4, 0xF5, 0xF6, 0xF7]), 0xDDF2);
    }

    #[test]
    fn sum_matches_reference_at_every_length_and_alignment() {
        let mut random = vec![0; 140_000];
        SmallRng::seed_from_u64(1).fill_bytes(&mut random);
        for bytes in [random, vec![0xFF; 140_000], vec![0; 140_000]] {
            for len in (0..300).chain([1459, 1460, 65_535, 131_071, 131_072, 131_074]) {
                for start in 0..4 {
                    let slice = &bytes[start..start + len];
                    assert_eq!(
                        sum(slice),
                        compute_reference_sum(slice),
                        "{len} from {start}"
                    );
                    assert_eq!(
                        Checksum(sum_portable(slice)).fold(),
                        compute_reference_sum(slice)
                    );
                    let copy = &mut vec![0x5A; len];
                    assert_eq!(
                        Checksum::from_copy(slice, copy).fold(),
                        compute_reference_sum(slice)
                    );
                    assert_eq!(copy, slice);
                }
            }
        }
    }
}
