//! Direct data placement (RFC 5041).

use crate::support::*;

#[test] // DDP-1, DDP-12, DDP-13, DDP-14, RDMAP-1, RDMAP-2, RDMAP-5, RDMAP-18, RDMAP-19, SEC-2, EXT-11
fn invalid_segment_is_not_placed_and_terminate_echoes_header() {
    let set_byte = |mut segment: Vec<u8>, index: usize, byte| {
        segment[index] = byte;
        segment
    };
    for case in 0.. {
        let mut stream = Fixture::new().open_stream();
        let (app, memory) = (stream.fixture.app.clone(), stream.fixture.memory.clone());
        let read_only = app.register(memory.memory.clone(), app.pd, Access::REMOTE_READ, None);
        let Some((segment, code)) = [
            (
                set_byte(encode_write(memory.make_remote(0), b"x"), 0, 0xC2),
                [0x11, 0x04],
            ),
            (set_byte(encode_send(1, b"x"), 0, 0x40), [0x12, 0x06]),
            (set_byte(encode_send(1, b"x"), 1, 0x03), [0x02, 0x05]),
            (encode_untagged(SEND, true, 4, 1, 0, b"x"), [0x12, 0x01]),
            (encode_untagged(SEND, true, 1, 1, 0, b"x"), [0x02, 0x06]),
            (encode_untagged(WRITE, true, 0, 1, 0, b"x"), [0x02, 0x06]),
            (encode_untagged(15, true, 0, 1, 0, b"x"), [0x02, 0x06]),
            (
                encode_tagged(SEND, true, memory.make_remote(0), b"x"),
                [0x02, 0x06],
            ),
            (encode_send(2, b"x"), [0x12, 0x03]),
            (encode_send(0, b"x"), [0x12, 0x03]),
            (encode_send_segment(1, 1001, false, b"x"), [0x12, 0x04]),
            (encode_send(1, &[1; 1001]), [0x12, 0x05]),
            (
                encode_untagged(IMMEDIATE, true, 0, 1, 0, &[1; 7]),
                [0x02, 0x07],
            ),
            (
                encode_write(
                    Remote {
                        stag: Stag(memory.stag.0 ^ 1),
                        offset: 0,
                    },
                    b"x",
                ),
                [0x11, 0x00],
            ),
            (encode_write(memory.make_remote(65535), b"xy"), [0x11, 0x01]),
            (encode_write(read_only.make_remote(0), b"x"), [0x11, 0x02]),
            (
                encode_write(memory.make_remote(usize::MAX), b"xy"),
                [0x11, 0x03],
            ),
        ]
        .into_iter()
        .nth(case) else {
            return;
        };
        stream.post_receives(1);
        stream.send(&[
            segment.clone(),
            encode_write(memory.make_remote(0), b"too late"),
            encode_send(9, b"not the first fault"),
        ]);
        let header = &segment[..if segment[0] & 0x80 == 0 { 18 } else { 14 }];
        let expected = [
            &code[..],
            &[0xC0, 0],
            &(segment.len() as u16).to_be_bytes(),
            header,
        ]
        .concat();
        assert_eq!(stream.expect_terminate(), expected, "case {case}");
        assert!(
            memory.memory.to_vec().iter().all(|&byte| byte == 0),
            "case {case}"
        );
        assert!(matches!(stream.poll_results()[..], [(0, status, 0)] if status != Status::Success));
        assert!(stream.qp.take_disconnected_event().flatten().is_some());
    }
}

#[test] // DDP-14
fn segment_shorter_than_header_terminates() {
    for len in [0, 1, 13, 17] {
        let mut stream = Fixture::new().open_stream();
        stream.send(&[encode_send(1, &[])[..len].to_vec()]);
        assert_eq!(stream.expect_terminate_code(), [0x10, 0x00]);
    }
}

#[test] // DDP-1, DDP-7, DDP-9, DDP-11, DDP-12, RDMAP-1, RDMAP-3, RDMAP-4, RDMAP-5, SEC-2
fn unusual_valid_segments_are_accepted() {
    let mut stream = Fixture::new().open_stream();
    let memory = stream.fixture.memory.clone();
    let mut reserved = encode_send(1, &make_pattern(1000));
    reserved[0] |= 0x3C;
    reserved[1] |= 0x30;
    reserved[2..6].fill(0xFF);
    stream.post_receives(4);
    stream.send(&[
        encode_write(
            Remote {
                stag: Stag(u32::MAX),
                offset: u64::MAX,
            },
            &[],
        ),
        encode_write(memory.make_remote(65535), b"z"),
        reserved,
        encode_send(2, &[]),
        encode_send_segment(3, 0, false, b"abcd"),
        encode_send_segment(3, 2, false, b"cd"),
        encode_send_segment(3, 4, true, b"e"),
    ]);
    assert_eq!(
        stream.poll_results(),
        [
            (0, Status::Success, 1000),
            (1, Status::Success, 0),
            (2, Status::Success, 5)
        ]
    );
    assert_eq!(
        (memory.read_bytes(0, 1000), memory.read_bytes(2000, 5)),
        (make_pattern(1000), b"abcde".into())
    );
    assert_eq!(memory.read_bytes(65535, 1), b"z");
}

#[test] // DDP-6
fn msn_is_per_queue_and_wraps() {
    let mut stream =
        Fixture::with_config(|config| config.rdma.first_msn = Some(u32::MAX)).open_stream();
    stream.post_receives(3);
    for msn in [u32::MAX, 0, 1] {
        stream.send(&[
            encode_send(msn, b"x"),
            encode_read_request(msn, Remote::default(), 0),
        ]);
        stream
            .qp
            .post_with_flags(9, SendOp::Send, SendFlags::empty(), &[]);
        assert_eq!(
            stream.collect_segments(),
            [encode_read_response(&[]), encode_send(msn, &[])]
        );
    }
    assert_eq!(stream.poll_results().len(), 3);
    stream.post_receives(1);
    stream.send(&[encode_send(u32::MAX, b"stale")]);
    assert_eq!(stream.expect_terminate_code(), [0x12, 0x03]);
}

#[test] // DDP-9
fn send_with_missing_bytes_is_not_delivered() {
    let mut stream = Fixture::new().open_stream();
    stream.post_receives(1);
    stream.send(&[
        encode_send_segment(1, 0, false, &[1; 100]),
        encode_send_segment(1, 101, true, &[1; 100]),
    ]);
    assert_eq!(
        (stream.expect_terminate_code(), stream.poll_results()),
        ([0x12, 0x04], vec![(0, Status::Flushed, 0)])
    );
}

#[test] // DDP-15
fn graceful_close_sends_posted_wqes_and_flushes_later_ones() {
    let mut stream = Fixture::new().open_stream();
    let all = stream.fixture.memory.make_sge(0, 60_000);
    (0..10).for_each(|id| stream.qp.post(id, SendOp::Write(SINK), &[all]));
    stream
        .fixture
        .app
        .call_ok(Request::Disconnect(stream.qp.endpoint));
    stream.fixture.run_until_idle();
    stream.qp.post(10, SendOp::Send, &[]);
    assert_eq!(
        stream
            .collect_segments()
            .iter()
            .map(|it| it.len() - 14)
            .sum::<usize>(),
        600_000
    );
    let expected =
        (0..10)
            .map(|id| (id, Status::Success, 60_000))
            .chain([(10, Status::Flushed, 0)]);
    assert_eq!(stream.poll_results(), expected.collect::<Vec<_>>());
    assert_eq!(
        (
            stream.qp.take_disconnected_event(),
            stream.socket.tcp().may_recv()
        ),
        (Some(None), false)
    );
}

#[test] // DDP-15
fn read_request_before_fin_gets_response() {
    let mut stream = Fixture::new().open_stream();
    let fpdu = stream.outbound.frame(&encode_read_request(
        1,
        stream.fixture.memory.make_remote(0),
        60_000,
    ));
    stream.socket.tcp().send_slice(&fpdu).unwrap();
    stream.socket.tcp().close();
    assert_eq!(
        stream
            .collect_segments()
            .iter()
            .map(|it| it.len() - 14)
            .sum::<usize>(),
        60_000
    );
    assert_eq!(stream.qp.take_disconnected_event(), Some(None));
}

#[test] // DDP-15
fn abortive_close_sends_rst() {
    let mut stream = Fixture::new().open_stream();
    stream.post_receives(1);
    stream
        .fixture
        .app
        .call_ok(Request::Abort(stream.qp.endpoint));
    assert_eq!(stream.poll_results(), [(0, Status::Flushed, 0)]);
    assert!(!stream.socket.tcp().is_open());
}
