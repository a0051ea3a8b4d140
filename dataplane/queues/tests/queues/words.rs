//! No copy tears an aligned word, wherever the segment boundaries fall.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rand::prelude::*;

use super::*;
use crate::backings::open_own_process;

const REGION_LEN: usize = 8192;

/// Runs `test` with direct access and with access through `/proc`. Its second argument is a direct view.
fn for_each_backing(test: impl Fn(&Memory, &Memory)) {
    let mapping = SharedMemory::create(REGION_LEN).unwrap();
    let direct = Memory::shared(Arc::clone(&mapping), 0, REGION_LEN).unwrap();
    test(&direct, &direct);
    test(
        &Memory::foreign(open_own_process(), mapping.as_ptr() as u64, REGION_LEN).unwrap(),
        &direct,
    );
}

/// Returns a message's offset in the MR, and the lengths of its segments.
fn generate_segments(random: &mut StdRng) -> (usize, Vec<usize>) {
    let max_len = *[4, 12, 200, 2600].choose(random).unwrap();
    let lengths = (0..random.random_range(1..4))
        .map(|_| random.random_range(0..max_len))
        .collect();
    (random.random_range(0..64), lengths)
}

/// Asserts that each aligned word within `bytes`, which start at `offset`, has one value in all its bytes.
#[track_caller]
fn assert_uniform_words(offset: usize, bytes: &[u8]) {
    for size in [2, 4, 8] {
        let aligned = bytes
            .get(offset.wrapping_neg() % size..)
            .unwrap_or_default();
        let torn = aligned
            .chunks_exact(size)
            .find(|word| word.iter().any(|&byte| byte != word[0]));
        assert_eq!(torn, None, "message at offset {offset}");
    }
}

#[test]
fn segmented_write_stores_exact_bytes_and_no_partial_word() {
    for_each_backing(|memory, view| {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..500 {
            let (start, lengths) = generate_segments(&mut random);
            let len: usize = lengths.iter().sum();
            let message: Vec<u8> = (0..len).map(|_| random.random_range(1..=255)).collect();
            view.write(0, &[0; REGION_LEN]);
            let (mut partial, mut offset) = (PartialWord::default(), 0);
            for (index, &segment_len) in lengths.iter().enumerate() {
                let is_last = index + 1 == lengths.len();
                let end = if is_last {
                    SegmentEnd::LastOrdered
                } else {
                    SegmentEnd::Continued
                };
                let span = memory
                    .span(start + offset - partial.len(), partial.len() + segment_len)
                    .unwrap();
                span.write_segment(&mut partial, &message[offset..][..segment_len], end)
                    .unwrap();
                offset += segment_len;
                let is_stored: Vec<u8> = view.to_vec()[start..][..len]
                    .iter()
                    .map(|&byte| byte.min(1))
                    .collect();
                assert_uniform_words(start, &is_stored);
            }
            let mut expected = vec![0; REGION_LEN];
            expected[start..][..len].copy_from_slice(&message);
            assert!(
                view.to_vec() == expected,
                "offset {start}, segments {lengths:?}"
            );
        }
    });
}

#[test]
fn segmented_read_loads_exact_bytes_and_each_word_once() {
    for_each_backing(|memory, view| {
        let mut random = StdRng::seed_from_u64(2);
        for _ in 0..500 {
            let (start, lengths) = generate_segments(&mut random);
            let len: usize = lengths.iter().sum();
            let (mut partial, mut message) = (PartialWord::default(), Vec::new());
            for (generation, &segment_len) in (0..).zip(&lengths) {
                // The low bits show the address of a byte, and the high bits when it was loaded.
                let contents: Vec<_> = (0..REGION_LEN)
                    .map(|index| generation << 6 | (index % 61) as u8)
                    .collect();
                view.write(0, &contents);
                let mut span = memory
                    .span(start + message.len(), len - message.len())
                    .unwrap();
                // The segment lies between other bytes, as in an FPDU.
                let (mut buffer, range) = (vec![7; segment_len + 19], 16..16 + segment_len);
                if random.random() {
                    let crc = span.consume_with_crc32c(&mut partial, &mut buffer, range.clone());
                    assert_eq!(crc, Ok(rnic_crc::compute_crc32c(&buffer)));
                    assert_eq!(span.len(), len - message.len() - segment_len);
                } else {
                    span.read_segment(&mut partial, &mut buffer[range.clone()])
                        .unwrap();
                }
                message.extend(buffer.drain(range));
                assert_eq!(buffer, [7; 19]);
            }
            assert!(partial.is_empty());
            assert!(
                message
                    .iter()
                    .map(|byte| usize::from(byte & 63))
                    .eq((start..start + len).map(|index| index % 61))
            );
            assert_uniform_words(
                start,
                &message.iter().map(|byte| byte >> 6).collect::<Vec<_>>(),
            );
        }
    });
}

#[test]
fn concurrent_copies_see_only_whole_words() {
    for_each_backing(|memory, _| {
        for (start, len) in [(0, 8), (4, 4), (1, 7), (2, 4), (8, 11), (3, 77), (8, 1429)] {
            let is_done = AtomicBool::new(false);
            memory.write(start, &vec![0; len]);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    let values = [vec![0; len], vec![0xff; len]];
                    for value in values.iter().cycle().take(5000) {
                        let (span, partial) = (
                            memory.span(start, len).unwrap(),
                            &mut PartialWord::default(),
                        );
                        span.write_segment(partial, value, SegmentEnd::LastOrdered)
                            .unwrap();
                    }
                    is_done.store(true, Relaxed);
                });
                // The output is not aligned like the source.
                let mut buffer = vec![0; len + 5];
                while !is_done.load(Relaxed) {
                    memory.read(start, &mut buffer[5..]);
                    assert_uniform_words(start, &buffer[5..]);
                }
            });
        }
    });
}

#[test]
fn sink_may_move_between_segments() {
    for_each_backing(|memory, view| {
        let mut partial = PartialWord::default();
        let segments = [
            (0, &b"1234567"[..], SegmentEnd::Continued),
            (2, b"890", SegmentEnd::Continued),
            (9, b"", SegmentEnd::Last),
        ];
        view.write(0, &[0; 12]);
        for (start, payload, end) in segments {
            let span = memory.span(start, partial.len() + payload.len()).unwrap();
            span.write_segment(&mut partial, payload, end).unwrap();
        }
        assert_eq!(&view.to_vec()[..12], b"\x00\x001234567890");
    });
}

#[test]
fn long_copies_are_exact_at_every_alignment() {
    const LEN: usize = 20 << 10;
    let memory = Memory::shared(SharedMemory::create(LEN).unwrap(), 0, LEN).unwrap();
    let mut random = StdRng::seed_from_u64(4);
    let mut pattern = vec![0; LEN];
    random.fill(&mut pattern[..]);
    for start in 0..128 {
        let message = &pattern[start..][..random.random_range(12_000..LEN - 128)];
        memory.write(0, &[0; LEN]);
        let span = memory.span(start, message.len()).unwrap();
        span.write_segment(
            &mut PartialWord::default(),
            message,
            SegmentEnd::LastOrdered,
        )
        .unwrap();
        let mut expected = vec![0; LEN];
        expected[start..][..message.len()].copy_from_slice(message);
        assert!(memory.to_vec() == expected, "Write at offset {start}");

        let mut output = vec![0; LEN];
        span.read_segment(
            &mut PartialWord::default(),
            &mut output[start..][..message.len()],
        )
        .unwrap();
        assert!(output == expected, "Read at offset {start}");
    }
}
