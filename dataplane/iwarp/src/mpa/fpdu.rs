//! MPA framing (RFC 5044 §4): length, ULPDU, pad and CRC, with or without markers.

use std::ops::{Range, RangeInclusive};

use rnic_crc::compute_crc32c;
use rnic_queues::{AccessError, PartialWord, Span};

use super::markers::Markers;
use crate::bytes::{field, put};
use crate::error::StreamError;

/// The longest FPDU that the length field can encode, markers included.
pub const MAX_FPDU: usize = 66_064;
/// The minimum segment size, in which the next FPDU always fits.
pub const MIN_EMSS: usize = 144;

const LENGTH: usize = 2;
const CRC: usize = 4;
/// The shortest ULPDU that the upper layer sends.
const MIN_ULPDU_LEN: usize = 14;
const _: () = assert!(MAX_FPDU <= rnic_qp::Scratch::CAPACITY);
/// RFC 5044 §3.
const MULPDU: RangeInclusive<usize> = 128..=64_768;
/// A message is fragmented to fill the rest of a TCP segment only if a ULPDU of this length fits.
const MIN_FRAGMENT_LEN: usize = 256;

/// The minimum payload for which [`FpduWriter::write_from_span`] is faster than a separate copy.
const MIN_ONE_PASS_LEN: u32 = 512;

/// The framing options and the current offset of one direction of a stream.
#[derive(Clone, Copy, Debug)]
pub struct Framing {
    /// Whether CRCs are generated and checked.
    pub crc: bool,
    /// Whether it carries markers.
    pub markers: bool,
    /// The offset of the next FPDU from the end of the startup frame.
    pub offset: u64,
}

/// The result of [`Framing::parse`].
#[derive(Debug, PartialEq, Eq)]
pub enum Parsed<'a> {
    /// A complete FPDU with a valid CRC and valid markers.
    Fpdu {
        /// Its ULPDU, without markers.
        ulpdu: &'a [u8],
        /// Its length on the wire.
        wire_len: usize,
    },
    /// At least this many bytes are needed.
    Incomplete(usize),
}

impl Framing {
    /// A direction at offset 0.
    pub fn new(crc: bool, markers: bool) -> Self {
        Self {
            crc,
            markers,
            offset: 0,
        }
    }

    /// Advances the offset by `bytes`.
    #[inline]
    pub fn advance(&mut self, bytes: usize) {
        self.offset = self.offset.wrapping_add(bytes as u64);
    }

    /// Checks the FPDU at the start of `bytes`. With markers, its ULPDU is reassembled in `scratch`.
    #[inline(always)]
    pub fn parse<'a>(
        &self,
        bytes: &'a [u8],
        scratch: &'a mut Vec<u8>,
    ) -> Result<Parsed<'a>, StreamError> {
        let markers = self.markers.then(|| Markers::at(self.offset));
        let at = markers.map_or(0, Markers::length_field);
        if bytes.len() < at + LENGTH {
            return Ok(Parsed::Incomplete(at + LENGTH));
        }
        let ulpdu_len = usize::from(u16::from_be_bytes(field(bytes, at)));
        let plain = get_unmarked_len(ulpdu_len);
        let wire_len = markers.map_or(plain, |markers| markers.wire_len(plain));
        let Some(mut fpdu) = bytes.get(..wire_len) else {
            return Ok(Parsed::Incomplete(wire_len));
        };
        let covered = wire_len - CRC;
        if self.crc && compute_crc32c(&fpdu[..covered]) != u32::from_le_bytes(field(fpdu, covered))
        {
            return Err(StreamError::Crc);
        }
        if let Some(markers) = markers {
            if !markers.strip(fpdu, scratch) {
                return Err(StreamError::Marker);
            }
            fpdu = scratch;
        }
        let ulpdu = &fpdu[LENGTH..LENGTH + ulpdu_len];
        Ok(Parsed::Fpdu { ulpdu, wire_len })
    }

    /// The index of the first FPDU that a marker identifies in `bytes`, which begin at `self.offset`.
    pub fn find_first_fpdu(mut self, bytes: &[u8], scratch: &mut Vec<u8>) -> Option<usize> {
        let marked = Markers::at(self.offset).find_fpdu_start(bytes)?;
        // `bytes` begin with an FPDU if valid FPDUs lead from there to the marked one.
        let mut position = 0;
        while let Ok(Parsed::Fpdu { wire_len, .. }) = self.parse(&bytes[position..marked], scratch)
        {
            position += wire_len;
            self.advance(wire_len);
        }
        Some(if position == marked { 0 } else { marked })
    }

    /// RFC 5044 §4.5: the longest ULPDU whose FPDU fits, at any stream offset, in `capacity`.
    #[inline]
    fn get_max_ulpdu_len(&self, capacity: usize) -> usize {
        let markers = if self.markers {
            Markers::get_max_overhead(capacity)
        } else {
            0
        };
        (capacity & !3).saturating_sub(LENGTH + CRC + markers)
    }

    /// The longest ULPDU that is sent in TCP segments of `emss` bytes.
    #[inline]
    pub fn mulpdu(&self, emss: usize) -> usize {
        self.get_max_ulpdu_len(emss)
            .clamp(*MULPDU.start(), *MULPDU.end())
    }
}

/// The length of an FPDU without its markers.
#[inline]
fn get_unmarked_len(ulpdu_len: usize) -> usize {
    ((LENGTH + ulpdu_len + 3) & !3) + CRC
}

/// Fills consecutive TCP segments with whole FPDUs. A segment starts only once the previous is full.
pub struct FpduWriter<'a> {
    framing: Framing,
    fpdus: u64,
    output: &'a mut [u8],
    len: usize,
    emss: usize,
    /// The part of `output` that the current TCP segment occupies.
    segment: Range<usize>,
    /// The start of the FPDU that has no CRC yet, or `len`. The delay avoids a store-forwarding stall.
    last_fpdu_start: usize,
    mulpdu: usize,
}

impl<'a> FpduWriter<'a> {
    /// A writer of segments of `emss` bytes.
    #[inline]
    pub fn new(framing: Framing, output: &'a mut [u8], emss: usize) -> Self {
        let emss = emss.max(MIN_EMSS);
        Self {
            mulpdu: framing.mulpdu(emss),
            framing,
            fpdus: 0,
            emss,
            segment: 0..emss.min(output.len()),
            last_fpdu_start: 0,
            output,
            len: 0,
        }
    }

    /// Returns how many bytes and FPDUs it has written.
    #[inline]
    pub fn finish(mut self) -> (usize, u64) {
        self.add_crc();
        (self.len, self.fpdus)
    }

    /// The stream offset after the last FPDU written.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.framing.offset
    }

    /// Whether not even an FPDU without payload would fit.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.segment.end - self.len < get_unmarked_len(MIN_ULPDU_LEN)
    }

    /// The longest ULPDU that can be written now.
    #[inline]
    pub fn capacity(&self) -> usize {
        let left = self.segment.end - self.len;
        self.framing.get_max_ulpdu_len(left).min(self.mulpdu)
    }

    /// How many of a message's `remaining` bytes the next FPDU should carry, if it is written now.
    /// No message is fragmented for a TCP segment that cannot be full.
    #[inline]
    pub fn get_next_payload_len(&self, header_len: usize, remaining: u32) -> Option<u32> {
        let capacity = self.capacity();
        let payload = capacity.checked_sub(header_len)?;
        if remaining as usize <= payload {
            return Some(remaining);
        }
        let min_len = if self.len == self.segment.start {
            *MULPDU.start()
        } else {
            MIN_FRAGMENT_LEN.min(self.mulpdu)
        };
        (capacity >= min_len && self.segment.len() == self.emss).then_some(payload as u32)
    }

    /// Writes an FPDU of `header` and the `payload_len` bytes that `fill` supplies, unless that fails.
    ///
    /// # Panics
    /// If header and payload together exceed [`capacity`](Self::capacity).
    #[inline(always)]
    pub fn write<const H: usize, E>(
        &mut self,
        header: [u8; H],
        payload_len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let fpdu = self.start_fpdu(header, payload_len);
        fill(&mut fpdu[LENGTH + H..][..payload_len])?;
        let plain = fpdu.len();
        self.finish_fpdu(plain);
        Ok(())
    }

    /// If a message with `remaining` bytes left should use [`Self::write_from_span`], returns an
    /// upper limit of the payload that the rest of the output can hold.
    #[inline]
    pub fn get_one_pass_len(&self, remaining: u32) -> Option<u32> {
        (remaining >= MIN_ONE_PASS_LEN && self.framing.crc && !self.framing.markers)
            .then(|| (self.output.len() - self.len).min(remaining as usize) as u32)
    }

    /// Like [`Self::write`], if [`Self::get_one_pass_len`] allows it. Consumes the payload from
    /// `source`, and computes the CRC during the copy.
    #[inline(always)]
    pub fn write_from_span<const H: usize>(
        &mut self,
        header: [u8; H],
        payload_len: usize,
        source: &mut Span,
        partial: &mut PartialWord,
    ) -> Result<(), AccessError> {
        let fpdu = self.start_fpdu(header, payload_len);
        let (wire_len, payload) = (fpdu.len(), LENGTH + H..LENGTH + H + payload_len);
        let (covered, field) = fpdu.split_at_mut(wire_len - CRC);
        let crc = source.consume_with_crc32c(partial, covered, payload)?;
        put(field, 0, crc.to_le_bytes());
        self.add_crc();
        self.advance(wire_len);
        self.last_fpdu_start = self.len;
        Ok(())
    }

    /// Writes the length, the header and the pad, and returns the FPDU without markers.
    #[inline(always)]
    fn start_fpdu<const H: usize>(&mut self, header: [u8; H], payload_len: usize) -> &mut [u8] {
        let ulpdu_len = H + payload_len;
        let plain = get_unmarked_len(ulpdu_len);
        let fpdu = &mut self.output[self.len..][..plain];
        // Zero the pad with one store. The header or payload overwrites the rest of that word.
        put(fpdu, plain - CRC - 4, [0; 4]);
        put(fpdu, 0, (ulpdu_len as u16).to_be_bytes());
        put(fpdu, LENGTH, header);
        fpdu
    }

    /// Writes an FPDU of `header` and `payload`, and returns whether it fits.
    #[inline]
    pub fn try_write<const H: usize>(&mut self, header: [u8; H], payload: &[u8]) -> bool {
        let copy = |output: &mut [u8]| {
            output.copy_from_slice(payload);
            Ok::<(), std::convert::Infallible>(())
        };
        H + payload.len() <= self.capacity() && self.write(header, payload.len(), copy).is_ok()
    }

    #[inline(always)]
    fn finish_fpdu(&mut self, plain: usize) {
        let mut wire_len = plain;
        if self.framing.markers {
            let markers = Markers::at(self.framing.offset);
            markers.insert(&mut self.output[self.len..], plain);
            wire_len = markers.wire_len(plain);
        }
        self.add_crc();
        self.last_fpdu_start = self.len;
        self.advance(wire_len);
    }

    #[inline(always)]
    fn advance(&mut self, wire_len: usize) {
        self.framing.advance(wire_len);
        self.len += wire_len;
        self.fpdus += 1;
        if self.len == self.segment.end {
            self.segment = self.len..self.output.len().min(self.len + self.emss);
        }
    }

    #[inline(always)]
    fn add_crc(&mut self) {
        if let Some((covered, field)) =
            self.output[self.last_fpdu_start..self.len].split_last_chunk_mut()
        {
            let crc = if self.framing.crc {
                compute_crc32c(covered)
            } else {
                0
            };
            *field = crc.to_le_bytes();
        }
    }
}
