//! A parser for an MPA stream with markers, written from RFC 5044 with none of our code.

use std::ops::Range;

pub const MARKER_INTERVAL: usize = 512;

pub struct Fpdu {
    /// Its offsets in the stream, markers and CRC included.
    pub range: Range<usize>,
    /// The FPDUPTR of each of its markers.
    pub pointers: Vec<usize>,
}

/// Returns the length of the MPA Request or Reply at the start of `stream` (§7.1).
pub fn get_mpa_frame_length(stream: &[u8]) -> usize {
    20 + usize::from(u16::from_be_bytes([stream[18], stream[19]]))
}

/// Splits `stream`, which starts after the MPA Request or Reply, into FPDUs. Asserts that every
/// marker (§4.3) and every CRC (§4.4) is correct, and that the last FPDU is complete.
pub fn parse_fpdus(stream: &[u8]) -> Vec<Fpdu> {
    let (mut fpdus, mut start) = (Vec::new(), 0_usize);
    while start < stream.len() {
        let header = start + 4 * usize::from(start.is_multiple_of(MARKER_INTERVAL));
        let ulpdu_length = usize::from(u16::from_be_bytes([stream[header], stream[header + 1]]));
        let (mut end, mut pointers) = (start, Vec::new());
        // The length field, the ULPDU and the pad, and then the CRC.
        for _word in 0..(2 + ulpdu_length).div_ceil(4) + 1 {
            if end.is_multiple_of(MARKER_INTERVAL) {
                let expected = end.saturating_sub(header);
                let marker = &stream[end..end + 4];
                assert_eq!(marker, (expected as u32).to_be_bytes(), "marker at {end}");
                pointers.push(expected);
                end += 4;
            }
            end += 4;
        }
        let (covered, crc) = stream[start..end].split_last_chunk().unwrap();
        assert_eq!(
            *crc,
            crc32c::crc32c(covered).to_le_bytes(),
            "CRC of {start}..{end}"
        );
        fpdus.push(Fpdu {
            range: start..end,
            pointers,
        });
        start = end;
    }
    fpdus
}
