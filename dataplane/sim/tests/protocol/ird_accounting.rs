//! IRD and ORD accounting. An IRD slot is freed before the peer can receive the last byte of the
//! response.

use crate::support::*;

fn open_stream_with_depth_1(fixture: &Fixture) -> Stream {
    fixture.open_stream_on(
        fixture.app.create_qp(),
        &Params {
            ird: 1,
            ord: 1,
            ..Params::default()
        },
    )
}

#[test] // RDMAP-10
fn request_immediately_after_response_does_not_exceed_ird() {
    let fixture = Fixture::new();
    let (mut stream, source) = (
        open_stream_with_depth_1(&fixture),
        fixture.memory.make_remote(0),
    );
    for msn in 1..=100_000 {
        let (request, expected) = match msn % 16 {
            0 => (encode_read_request(msn, source, 3000), READ_RESPONSE),
            1..6 => (
                encode_atomic_request(msn, 0, source, [1, 0, 0, 0]),
                ATOMIC_RESPONSE,
            ),
            kind => (
                encode_read_request(msn, source, kind % 2 * 8),
                READ_RESPONSE,
            ),
        };
        stream.socket.write(&stream.outbound.frame(&request));
        let is_last = |segment: &Vec<u8>| segment[0] & 0x40 != 0;
        let last = fixture
            .network
            .borrow_mut()
            .run_until(SECOND, || stream.poll_segments().pop().filter(is_last));
        assert_eq!(last.unwrap()[1] & 0x0F, expected);
    }
}

#[test] // RDMAP-10, VERB-2
fn second_read_waits_for_last_response_segment_at_ord_1() {
    let fixture = Fixture::new();
    let mut stream = open_stream_with_depth_1(&fixture);
    stream
        .qp
        .post(1, SendOp::Read(SINK), &[fixture.memory.make_sge(0, 2)]);
    stream
        .qp
        .post(2, SendOp::Read(SINK), &[fixture.memory.make_sge(8, 2)]);
    assert_eq!(stream.collect_segments().len(), 1);

    stream.send(&[encode_tagged(
        READ_RESPONSE,
        false,
        fixture.memory.make_remote(0),
        b"ab",
    )]);
    assert_eq!(stream.collect_segments().len(), 0);

    stream.send(&[encode_tagged(
        READ_RESPONSE,
        true,
        fixture.memory.make_remote(2),
        b"",
    )]);
    assert_eq!(
        stream.collect_segments(),
        [encode_read_request_to(
            fixture.memory.make_remote(8),
            2,
            SINK,
            2
        )]
    );
}

#[test] // RDMAP-10, SEC-6
fn exceeding_ird_terminates_only_that_stream() {
    let fixture = Fixture::new();
    let (mut violating, mut conforming) = (
        open_stream_with_depth_1(&fixture),
        open_stream_with_depth_1(&fixture),
    );
    let large = fixture.app.create_mr(4 << 20, ALL_ACCESS);

    // The peer reads nothing from TCP, so the first response is still pending at the second
    // request.
    violating.send(&[encode_read_request(1, large.make_remote(0), 4 << 20)]);
    violating.send(&[encode_read_request(2, large.make_remote(0), 1)]);

    conforming.send(&[encode_read_request(1, large.make_remote(0), 1)]);
    assert_eq!(conforming.collect_segments(), [encode_read_response(&[0])]);
    assert_eq!(violating.expect_terminate_code(), [0x12, 0x02]);
}
