//! A checksum of memory that the program may be changing, so that no reference can cover it.

const LANE_COUNT: usize = 8;
const BLOCK_SIZE: usize = 8 * LANE_COUNT;

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct UnalignedWord(u64);

/// A bijection in each argument, so a change within one word always changes the checksum.
#[inline(always)]
fn mix(state: u64, word: u64) -> u64 {
    (state ^ word)
        .wrapping_mul(0x9E37_79B9_7F4A_7C15)
        .rotate_left(29)
}

/// # Safety
/// `len` bytes at `start` are readable.
#[inline]
pub unsafe fn compute_checksum(start: *const u8, len: usize) -> u64 {
    // SAFETY: each call below has an offset at which 8 bytes remain, and the type has no alignment.
    let load_word = |offset| unsafe { start.add(offset).cast::<UnalignedWord>().read_volatile() }.0;
    let mut lanes = [0; LANE_COUNT];
    for block in 0..len / BLOCK_SIZE {
        for (index, lane) in lanes.iter_mut().enumerate() {
            *lane = mix(*lane, load_word(block * BLOCK_SIZE + 8 * index));
        }
    }
    let words = (len / BLOCK_SIZE * LANE_COUNT..len / 8).map(|index| load_word(8 * index));
    // SAFETY: the offsets are below `len`.
    let bytes = (len / 8 * 8..len).map(|offset| unsafe { start.add(offset).read_volatile() });
    (lanes.into_iter().chain(words).chain(bytes.map(u64::from))).fold(0, mix)
}
