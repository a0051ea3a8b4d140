//! Payload patterns that depend on the operation and the offset, to detect stale or misplaced data.

use anyhow::{Result, bail};

const STEP: u64 = 0x9E37_79B9_7F4A_7C15;

/// Mixes `number` so that consecutive inputs differ in all 64 bits.
pub fn hash(number: u64) -> u64 {
    let spread = number.wrapping_add(1).wrapping_mul(STEP);
    (spread ^ spread >> 29).wrapping_mul(STEP).rotate_left(32)
}

/// Fills `bytes` with the pattern for `seed`.
pub fn fill(bytes: &mut [u8], seed: u64) {
    let mut value = hash(seed);
    let (words, rest) = bytes.as_chunks_mut();
    for word in words {
        *word = value.to_le_bytes();
        value = value.wrapping_add(STEP);
    }
    rest.copy_from_slice(&value.to_le_bytes()[..rest.len()]);
}

/// Fills `sink` with the complement of `expected`, so that any unwritten byte fails [`compare`].
pub fn poison(sink: &mut [u8], expected: &[u8]) {
    for (byte, expected) in sink.iter_mut().zip(expected) {
        *byte = !expected;
    }
}

/// Compares two slices of equal length. The error names the first byte that differs.
pub fn compare(actual: &[u8], expected: &[u8]) -> Result<()> {
    if actual == expected {
        return Ok(());
    }
    let mut mismatches = (0..actual.len()).filter(|&index| actual[index] != expected[index]);
    let first = mismatches.next().unwrap_or_default();
    bail!(
        "data mismatch in {} of {} bytes: byte {first} is {:#04x}, expected {:#04x}",
        mismatches.count() + 1,
        actual.len(),
        actual[first],
        expected[first],
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_payload(seed: u64) -> [u8; 61] {
        let mut bytes = [0; 61];
        fill(&mut bytes, seed);
        bytes
    }

    #[test]
    fn error_names_the_mismatched_byte() {
        let expected = create_payload(7);
        compare(&create_payload(7), &expected).unwrap();
        for index in 0..expected.len() {
            let mut actual = expected;
            actual[index] ^= 1;
            let message = compare(&actual, &expected).unwrap_err().to_string();
            assert!(message.contains(&format!("1 of 61 bytes: byte {index} ")));
        }
    }

    #[test]
    fn stale_shifted_and_unwritten_bytes_are_detected() {
        let expected = create_payload(7);
        assert!(compare(&create_payload(6), &expected).is_err());
        assert!(compare(&expected[8..], &expected[..53]).is_err());
        let mut sink = expected;
        poison(&mut sink, &expected);
        let message = compare(&sink, &expected).unwrap_err().to_string();
        assert!(message.contains("61 of 61"));
    }
}
