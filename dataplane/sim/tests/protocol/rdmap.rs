//! The RDMA operations (RFC 5040).

use crate::support::*;

const SOURCE: Remote = Remote {
    stag: Stag(0x55),
    offset: 8,
};

#[test] // RDMAP-2, RDMAP-3, RDMAP-6
fn each_operation_encodes_its_header() {
    let mut stream = Fixture::new().open_stream();
    let memory = stream.fixture.memory.clone();
    memory.memory.write(0, b"x");
    let (one, solicited) = ([memory.make_sge(0, 1)], SendFlags::SOLICITED);
    stream.qp.post(0, SendOp::Send, &one);
    stream.qp.post(0, SendOp::SendInvalidate(Stag(5)), &one);
    stream.qp.post_with_flags(0, SendOp::Send, solicited, &one);
    stream
        .qp
        .post_with_flags(0, SendOp::SendInvalidate(Stag(5)), solicited, &one);
    stream.qp.post(0, SendOp::Write(SOURCE), &one);
    stream
        .qp
        .post(0, SendOp::Read(SOURCE), &[memory.make_sge(16, 3)]);
    let mut both = encode_send_invalidate(4, Stag(5));
    both[1] = 0x46;
    let plain = [
        encode_send(1, b"x"),
        encode_send_invalidate(2, Stag(5)),
        encode_untagged(SEND_SOLICITED, true, 0, 3, 0, b"x"),
    ];
    let rest = [
        both,
        encode_write(SOURCE, b"x"),
        encode_read_request_to(memory.make_remote(16), 1, SOURCE, 3),
    ];
    assert_eq!(stream.collect_segments(), [plain, rest].concat());
}

#[test] // RDMAP-7, RDMAP-9, RDMAP-11, RDMAP-12, RDMAP-15
fn reads_observe_earlier_messages_and_respond_in_order() {
    let mut stream = Fixture::new().open_stream();
    let memory = stream.fixture.memory.clone();
    stream.post_receives(1);
    stream.send(&[
        encode_write(memory.make_remote(5000), b"written"),
        encode_send(1, b"sent"),
        encode_read_request(1, memory.make_remote(5000), 7),
        encode_read_request(
            2,
            Remote {
                stag: Stag(0),
                offset: u64::MAX,
            },
            0,
        ),
        encode_read_request(3, memory.make_remote(0), 4),
    ]);
    assert_eq!(
        stream.collect_segments(),
        [
            encode_read_response(b"written"),
            encode_read_response(b""),
            encode_read_response(b"sent")
        ]
    );
    assert_eq!(stream.poll_results(), [(0, Status::Success, 4)]);
}

#[test] // RDMAP-8, SEC-2
fn terminate_for_invalid_read_echoes_request() {
    for (case, code) in [0, 1, 2, 3, 4].into_iter().enumerate() {
        let mut stream = Fixture::new().open_stream();
        let (app, memory) = (stream.fixture.app.clone(), stream.fixture.memory.clone());
        let source = [
            Remote {
                stag: Stag(memory.stag.0 ^ 0x100),
                offset: 0,
            },
            memory.make_remote(65535),
            app.create_mr(8, Access::LOCAL_WRITE | Access::REMOTE_WRITE)
                .make_remote(0),
            app.create_sibling().create_mr(8, ALL_ACCESS).make_remote(0),
            memory.make_remote(usize::MAX),
        ][case];
        let request = encode_read_request(1, source, 2);
        stream.send(std::slice::from_ref(&request));
        assert_eq!(
            stream.expect_terminate(),
            [&[0x01, code, 0xE0, 0, 0, 46][..], &request].concat()
        );
    }
}

#[test] // RDMAP-7
fn read_response_must_match_outstanding_request() {
    for (case, code) in [[0x11, 0x00], [0x11, 0x01], [0x11, 0x01], [0x11, 0x01]]
        .into_iter()
        .enumerate()
    {
        let mut stream = Fixture::new().open_stream();
        let (memory, other) = (
            stream.fixture.memory.clone(),
            stream.fixture.app.create_mr(8, ALL_ACCESS),
        );
        stream
            .qp
            .post(1, SendOp::Read(SOURCE), &[memory.make_sge(0, 4)]);
        stream.fixture.run_until_idle();
        let (to, payload) = [
            (other.make_remote(0), 4),
            (memory.make_remote(0), 5),
            (memory.make_remote(0), 3),
            (memory.make_remote(1), 3),
        ][case];
        stream.send(&[encode_tagged(READ_RESPONSE, true, to, &vec![1; payload])]);
        assert_eq!(
            (stream.expect_terminate_code(), stream.poll_results()),
            (code, vec![(1, Status::BadResponse, 0)])
        );
        assert_eq!(
            (other.read_bytes(0, 8), memory.read_bytes(4, 4)),
            (vec![0; 8], vec![0; 4])
        );
    }
    let mut stream = Fixture::new().open_stream();
    stream.send(&[encode_tagged(
        READ_RESPONSE,
        true,
        stream.fixture.memory.make_remote(0),
        b"unasked",
    )]);
    assert_eq!(
        (
            stream.expect_terminate_code(),
            stream.fixture.memory.read_bytes(0, 7)
        ),
        ([0x02, 0x06], vec![0; 7])
    );
}

#[test] // RDMAP-13
fn send_does_not_complete_before_earlier_read() {
    let mut stream = Fixture::new().open_stream();
    let memory = stream.fixture.memory.clone();
    stream
        .qp
        .post(1, SendOp::Read(SOURCE), &[memory.make_sge(0, 4)]);
    stream.qp.post(2, SendOp::Send, &[]);
    assert_eq!(stream.collect_segments().len(), 2);
    stream.send(&[encode_tagged(
        READ_RESPONSE,
        false,
        memory.make_remote(0),
        b"ab",
    )]);
    assert_eq!(stream.poll_results(), []);
    stream.send(&[encode_tagged(
        READ_RESPONSE,
        true,
        memory.make_remote(2),
        b"cd",
    )]);
    assert_eq!(
        stream.poll_results(),
        [(1, Status::Success, 4), (2, Status::Success, 0)]
    );
    assert_eq!(memory.read_bytes(0, 4), b"abcd");
}

#[test] // RDMAP-14
fn write_completes_only_after_tcp_accepts_all_bytes() {
    let mut stream = Fixture::new().open_stream();
    let large = stream.fixture.app.create_mr(1 << 20, ALL_ACCESS);
    stream
        .qp
        .post(1, SendOp::Write(SINK), &[large.make_sge(0, 1 << 20)]);
    stream.fixture.run_for(SECOND);
    assert_eq!(stream.poll_results(), []);
    stream.collect_segments();
    assert_eq!(stream.poll_results(), [(1, Status::Success, 1 << 20)]);
}

#[test] // RDMAP-17
fn send_with_invalidate_invalidates_stag_of_its_stream() {
    let mut stream = Fixture::new().open_stream();
    let app = stream.fixture.app.clone();
    let region = app.register(Memory::zeroed(8), app.pd, ALL_ACCESS, Some(stream.qp.id));
    stream.post_receives(1);
    stream.send(&[
        encode_write(region.make_remote(0), b"a"),
        encode_send_invalidate(1, region.stag),
    ]);
    assert_eq!(
        stream.poll_completions()[0].extra,
        Extra::Invalidated(region.stag)
    );
    stream.send(&[encode_write(region.make_remote(1), b"b")]);
    assert_eq!(
        (stream.expect_terminate_code(), region.read_bytes(0, 2)),
        ([0x11, 0x00], b"a\0".into())
    );
}

#[test] // RDMAP-18, VERB-5
fn local_error_sends_terminate_instead_of_message() {
    let mut stream = Fixture::new().open_stream();
    let past_the_end = stream.fixture.memory.make_sge(60_000, 6000);
    for (id, sges) in [(1, &[][..]), (2, &[past_the_end]), (3, &[])] {
        stream
            .qp
            .post_with_flags(id, SendOp::Send, SendFlags::empty(), sges);
    }
    assert_eq!(
        stream.collect_segments(),
        [
            encode_send(1, &[]),
            encode_untagged(TERMINATE, true, 2, 1, 0, &[0; 4])
        ]
    );
    assert_eq!(
        stream.poll_results(),
        [(2, Status::LocalProtection, 0), (3, Status::Flushed, 0)]
    );
}

#[test] // RDMAP-20
fn terminate_needs_no_receive_wqe_and_gets_no_reply() {
    let mut stream = Fixture::new().open_stream();
    stream.qp.post(
        1,
        SendOp::Read(SOURCE),
        &[stream.fixture.memory.make_sge(0, 4)],
    );
    stream
        .qp
        .post_with_flags(2, SendOp::Send, SendFlags::FENCE, &[]);
    let request = stream.collect_segments().remove(0);
    stream.send(&[encode_untagged(
        TERMINATE,
        true,
        2,
        1,
        0,
        &[&[0x01, 0x01, 0xE0, 0, 0, 46][..], &request].concat(),
    )]);
    assert_eq!(
        stream.poll_results(),
        [(1, Status::RemoteAccess, 0), (2, Status::Flushed, 0)]
    );
    assert!(stream.collect_segments().is_empty());
    assert!(
        stream
            .qp
            .take_disconnected_event()
            .flatten()
            .unwrap()
            .contains("(0/1/01)")
    );
}
