//! An aligned word that spans two segments is placed without tearing.

use crate::support::*;

/// Splits the word at offset 8 after 5 bytes.
const SPLIT_OFFSET: usize = 13;

/// Sends a message of 24 bytes in two segments, and checks the start of the MR after each.
fn check_split_message(stream: &mut Stream, segment: impl Fn(usize, bool, &[u8]) -> Vec<u8>) {
    stream.send(&[segment(0, false, &[1; SPLIT_OFFSET])]);
    assert_eq!(
        stream.fixture.memory.read_bytes(0, 16),
        [[1; 8], [0; 8]].concat()
    );
    stream.send(&[segment(SPLIT_OFFSET, true, &[1; 24 - SPLIT_OFFSET])]);
    assert_eq!(
        stream.fixture.memory.read_bytes(0, 25),
        [&[1; 24][..], &[0]].concat()
    );
}

#[test]
fn write_holds_back_split_word() {
    let fixture = Fixture::new();
    check_split_message(&mut fixture.open_stream(), |offset, is_last, payload| {
        encode_tagged(WRITE, is_last, fixture.memory.make_remote(offset), payload)
    });
}

#[test]
fn send_holds_back_split_word() {
    let mut stream = Fixture::new().open_stream();
    stream.post_receives(1);
    check_split_message(&mut stream, |offset, is_last, payload| {
        encode_send_segment(1, offset as u32, is_last, payload)
    });
    assert_eq!(stream.poll_results(), [(0, Status::Success, 24)]);
}

#[test]
fn read_response_holds_back_split_word() {
    let fixture = Fixture::new();
    let mut stream = fixture.open_stream();
    stream.qp.post(
        7,
        SendOp::Read(Remote::default()),
        &[fixture.memory.make_sge(0, 24)],
    );
    assert_eq!(stream.collect_segments().len(), 1);
    check_split_message(&mut stream, |offset, is_last, payload| {
        encode_tagged(
            READ_RESPONSE,
            is_last,
            fixture.memory.make_remote(offset),
            payload,
        )
    });
    assert_eq!(stream.poll_results(), [(7, Status::Success, 24)]);
}

#[test]
fn held_bytes_are_placed_by_empty_or_discontiguous_segment() {
    let fixture = Fixture::new();
    let segment = |offset, is_last, payload| {
        encode_tagged(WRITE, is_last, fixture.memory.make_remote(offset), payload)
    };
    let segments = [
        segment(0, false, b"abc"),
        segment(9, false, b"de"),
        segment(0, true, b""),
    ];
    fixture.open_stream().send(&segments);
    assert_eq!(fixture.memory.read_bytes(0, 12), b"abc\0\0\0\0\0\0de\0");
}
