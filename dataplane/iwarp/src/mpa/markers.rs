//! The positions and contents of markers (RFC 5044 §4.2, §4.3).

use crate::bytes::{field, put};

const INTERVAL: usize = 512;
const SIZE: usize = 4;
const DATA_PER_INTERVAL: usize = INTERVAL - SIZE;

/// The markers in the bytes that follow one stream offset.
#[derive(Clone, Copy)]
pub(super) struct Markers {
    /// The distance from that offset to the first marker.
    first: usize,
}

impl Markers {
    pub(super) fn at(stream_offset: u64) -> Self {
        Self {
            first: (stream_offset.wrapping_neg() % INTERVAL as u64) as usize,
        }
    }

    /// The maximum number of marker bytes in `capacity` bytes, at any stream offset.
    pub(super) fn get_max_overhead(capacity: usize) -> usize {
        SIZE * capacity.div_ceil(INTERVAL)
    }

    /// The offset of the FPDU's length field, which follows the marker if the FPDU starts with one.
    pub(super) fn length_field(self) -> usize {
        if self.first == 0 { SIZE } else { 0 }
    }

    /// The length with markers of an FPDU of `plain` bytes. A marker at its end belongs to the next FPDU.
    pub(super) fn wire_len(self, plain: usize) -> usize {
        plain + SIZE * self.count(plain)
    }

    fn count(self, plain: usize) -> usize {
        plain.saturating_sub(self.first).div_ceil(DATA_PER_INTERVAL)
    }

    fn pointer(self, position: usize) -> usize {
        position.saturating_sub(self.length_field())
    }

    /// Inserts the markers, in place, into the first `plain` bytes of `fpdu`.
    pub(super) fn insert(self, fpdu: &mut [u8], plain: usize) {
        for index in (0..self.count(plain)).rev() {
            let from = self.first + DATA_PER_INTERVAL * index;
            let position = self.first + INTERVAL * index;
            fpdu.copy_within(from..plain.min(from + DATA_PER_INTERVAL), position + SIZE);
            put(
                fpdu,
                position,
                (self.pointer(position) as u32).to_be_bytes(),
            );
        }
    }

    /// Copies `fpdu` to `plain` without its markers. Returns false if an FPDU pointer is wrong.
    pub(super) fn strip(self, fpdu: &[u8], plain: &mut Vec<u8>) -> bool {
        let (head, marked) = fpdu.split_at(self.first.min(fpdu.len()));
        plain.clear();
        plain.extend_from_slice(head);
        marked.chunks(INTERVAL).enumerate().all(|(index, chunk)| {
            plain.extend_from_slice(&chunk[SIZE..]);
            read_pointer(chunk, 0) == self.pointer(self.first + INTERVAL * index)
        })
    }

    /// The first index in `bytes` that one of their markers identifies as the start of an FPDU.
    pub(super) fn find_fpdu_start(self, bytes: &[u8]) -> Option<usize> {
        (self.first..bytes.len().saturating_sub(SIZE - 1))
            .step_by(INTERVAL)
            .find_map(|position| {
                let pointed = position.checked_sub(read_pointer(bytes, position))?;
                let follows_marker = (pointed + DATA_PER_INTERVAL) % INTERVAL == self.first;
                pointed.checked_sub(if follows_marker { SIZE } else { 0 })
            })
    }
}

/// RFC 5044 §4.2: the receiver ignores the upper 16 bits and the lowest two.
fn read_pointer(bytes: &[u8], position: usize) -> usize {
    usize::from(u16::from_be_bytes(field(bytes, position + 2)) & !3)
}
