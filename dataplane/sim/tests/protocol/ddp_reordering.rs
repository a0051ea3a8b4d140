//! DDP segments that are reordered or interleaved within an in-order TCP stream.

use crate::support::*;

fn open_stream_with_two_receives() -> (Stream, Region) {
    let mut stream = Fixture::new().open_stream();
    stream.post_receives(2);
    let memory = stream.fixture.memory.clone();
    (stream, memory)
}

#[test] // DDP-9, DDP-10
fn segments_of_one_message_are_placed_in_any_order() {
    let ((mut stream, memory), data) = (open_stream_with_two_receives(), make_pattern(300));
    stream.send(&[
        encode_send_segment(1, 100, false, &data[100..200]),
        encode_send_segment(1, 0, false, &data[..100]),
        encode_send_segment(1, 200, true, &data[200..]),
    ]);
    assert_eq!(
        (stream.poll_results(), memory.read_bytes(0, 300)),
        (vec![(0, Status::Success, 300)], data.clone())
    );

    stream.send(&[2, 1, 0].map(|third| {
        encode_tagged(
            WRITE,
            third == 0,
            memory.make_remote(5000 + third * 100),
            &data[third * 100..][..100],
        )
    }));
    assert_eq!(memory.read_bytes(5000, 300), data);
}

#[test] // DDP-10
fn interleaved_messages_complete_in_order() {
    let (mut stream, memory) = open_stream_with_two_receives();
    stream.send(&[
        encode_send_segment(1, 0, false, b"on"),
        encode_send_segment(2, 0, false, b"tw"),
        encode_send_segment(1, 2, true, b"e"),
        encode_send_segment(2, 2, true, b"o!"),
    ]);
    assert_eq!(
        stream.poll_results(),
        [(0, Status::Success, 3), (1, Status::Success, 4)]
    );
    assert_eq!(
        [memory.read_bytes(0, 3), memory.read_bytes(1000, 4)].concat(),
        b"onetwo!"
    );
}

#[test] // DDP-9
fn tagged_messages_may_interleave_with_send() {
    let (mut stream, memory) = open_stream_with_two_receives();
    stream
        .qp
        .post(9, SendOp::Read(SINK), &[memory.make_sge(4, 2)]);
    stream.collect_segments();
    let between = [
        encode_write(memory.make_remote(2), b"cd"),
        encode_tagged(READ_RESPONSE, true, memory.make_remote(4), b"ef"),
    ];
    stream.send(
        &[
            &[encode_send_segment(1, 0, false, b"a")][..],
            &between,
            &[encode_send_segment(1, 1, true, b"b")],
        ]
        .concat(),
    );
    assert_eq!(
        stream.poll_results(),
        [(9, Status::Success, 2), (0, Status::Success, 2)]
    );
    assert_eq!(memory.read_bytes(0, 6), b"abcdef");
}

#[test] // DDP-10, RDMAP-11, RDMAP-15
fn early_message_waits_for_preceding_messages() {
    let (mut stream, memory) = open_stream_with_two_receives();
    stream.send(&[
        encode_send(2, b"second"),
        encode_read_request(1, memory.make_remote(0), 5),
    ]);
    assert_eq!(
        (stream.poll_results().len(), stream.collect_segments().len()),
        (0, 0)
    );
    stream.send(&[encode_send(1, b"first")]);
    assert_eq!(
        stream.poll_results(),
        [(0, Status::Success, 5), (1, Status::Success, 6)]
    );
    assert_eq!(stream.collect_segments(), [encode_read_response(b"first")]);

    // A Send is not delivered while a Write that began before it is incomplete.
    stream.post_receives(1);
    stream.send(&[
        encode_tagged(WRITE, false, memory.make_remote(5000), b"a"),
        encode_send(3, &[]),
    ]);
    assert_eq!(stream.poll_results().len(), 0);
    stream.send(&[encode_write(memory.make_remote(5001), b"b")]);
    assert_eq!(stream.poll_results().len(), 1);
}

#[test] // DDP-12
fn msn_outside_posted_range_terminates() {
    for msn in [1, 3] {
        let (mut stream, memory) = open_stream_with_two_receives();
        stream.send(&[encode_send(1, &[]), encode_send(msn, b"x")]);
        assert_eq!(
            (stream.expect_terminate_code(), memory.read_bytes(0, 3000)),
            ([0x12, 0x03], vec![0; 3000])
        );
    }
}

#[test]
fn gaps_and_messages_in_progress_are_bounded() {
    let mut stream = Fixture::new().open_stream();
    stream.post_receives(16);
    let gaps = |msn| (0..32).map(move |gap| encode_send_segment(msn, 2 * gap + 1, false, b"x"));
    stream.send(&(1..=3).flat_map(gaps).collect::<Vec<_>>());
    assert!(stream.is_alive());
    stream.send(&[encode_send_segment(3, 65, false, b"x")]);
    assert_eq!(stream.expect_terminate_code(), [0x10, 0x00]);

    let mut stream = Fixture::new().open_stream();
    stream.post_receives(16);
    stream.send(
        &(1..=9)
            .map(|msn| encode_send_segment(msn, 0, false, b"x"))
            .collect::<Vec<_>>(),
    );
    assert_eq!(stream.expect_terminate_code(), [0x12, 0x02]);
}

#[test] // DDP-8
fn transmitted_messages_are_not_interleaved() {
    let (mut stream, memory) = open_stream_with_two_receives();
    (0..8).for_each(|id| {
        stream.qp.post(
            id,
            SendOp::Write(Remote {
                stag: Stag(1),
                offset: 0,
            }),
            &[memory.make_sge(0, 60_000)],
        )
    });
    stream.send(
        &(1..=8)
            .map(|msn| encode_read_request(msn, memory.make_remote(0), 60_000))
            .collect::<Vec<_>>(),
    );
    let segments = stream.collect_segments();
    let messages: Vec<_> = segments
        .split_inclusive(|segment| segment[0] & 0x40 != 0)
        .collect();
    assert_eq!(messages.len(), 16);
    assert!(messages.iter().all(|message| {
        message
            .iter()
            .all(|segment| segment[1..6] == message[0][1..6])
    }));
}
