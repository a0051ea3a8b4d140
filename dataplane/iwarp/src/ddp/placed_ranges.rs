//! The byte ranges of a message that have been placed.

use std::ops::Range;

use crate::error::StreamError;

/// The maximum number of gaps in one message.
const MAX_GAPS: usize = 32;

/// In-order segments only advance `prefix`. Only out-of-order segments allocate.
#[derive(Debug, Default)]
pub(crate) struct PlacedRanges {
    prefix: u32,
    /// Sorted. No range is adjacent to another or to the prefix.
    out_of_order_ranges: Vec<Range<u32>>,
}

impl PlacedRanges {
    /// Records a segment. Returns whether it contained a byte that had not been placed.
    #[inline]
    pub fn add(&mut self, bytes: Range<u32>) -> Result<bool, StreamError> {
        if bytes.start == self.prefix && self.out_of_order_ranges.is_empty() {
            self.prefix = bytes.end;
            return Ok(!bytes.is_empty());
        }
        self.add_out_of_order(bytes)
    }

    #[cold]
    fn add_out_of_order(&mut self, mut bytes: Range<u32>) -> Result<bool, StreamError> {
        let contains_bytes =
            |range: &Range<u32>| range.start <= bytes.start && bytes.end <= range.end;
        if bytes.is_empty()
            || bytes.end <= self.prefix
            || self.out_of_order_ranges.iter().any(contains_bytes)
        {
            return Ok(false);
        }
        let first = self
            .out_of_order_ranges
            .partition_point(|range| range.end < bytes.start);
        let end = self
            .out_of_order_ranges
            .partition_point(|range| range.start <= bytes.end);
        for merged in self.out_of_order_ranges.drain(first..end) {
            bytes = bytes.start.min(merged.start)..bytes.end.max(merged.end);
        }
        if bytes.start <= self.prefix {
            self.prefix = bytes.end;
        } else if self.out_of_order_ranges.len() < MAX_GAPS {
            self.out_of_order_ranges.insert(first, bytes);
        } else {
            return Err(StreamError::TooManyGaps);
        }
        Ok(true)
    }

    /// Whether the first `len` bytes have been placed, and no others.
    #[inline]
    pub fn is_exactly(&self, len: u32) -> bool {
        self.prefix == len && self.out_of_order_ranges.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn placed_ranges_match_bitmap_model() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..500 {
            let (mut placed, mut bits) = (PlacedRanges::default(), 0u64);
            for _ in 0..40 {
                let (start, len) = (rng.random_range(0..24), rng.random_range(0..8));
                let new = ((1 << len) - 1) << start;
                assert_eq!(placed.add(start..start + len), Ok(new & !bits != 0));
                bits |= new;
                for len in 0..32 {
                    assert_eq!(placed.is_exactly(len), bits == (1 << len) - 1);
                }
            }
        }
    }
}
