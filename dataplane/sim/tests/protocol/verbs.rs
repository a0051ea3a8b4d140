//! The verbs semantics that an application relies on.

use rnic_queues::{Arm, Bind, Payload, PostError, SendWork, Sge, WindowKind};

use crate::support::*;

fn send_read_response(stream: &mut Stream, len: usize) {
    let sink = stream.fixture.memory.make_remote(0);
    stream.send(&[encode_tagged(READ_RESPONSE, true, sink, &vec![1; len])]);
}

#[test] // VERB-1
fn fences_wait_for_earlier_read() {
    let mut stream = Fixture::new().open_stream();
    let app = stream.fixture.app.clone();
    let own = app.register(Memory::zeroed(8), app.pd, ALL_ACCESS, Some(stream.qp.id));
    stream.qp.post(
        1,
        SendOp::Read(SINK),
        &[stream.fixture.memory.make_sge(0, 1)],
    );
    stream.qp.post_with_flags(
        2,
        SendOp::LocalInvalidate(own.stag),
        SendFlags::LOCAL_FENCE,
        &[],
    );
    stream.collect_segments();
    stream.send(&[encode_write(own.make_remote(0), b"in time")]);
    send_read_response(&mut stream, 1);
    assert_eq!(
        (stream.poll_results().len(), own.read_bytes(0, 7)),
        (1, b"in time".into())
    );

    stream.qp.post(
        3,
        SendOp::Read(SINK),
        &[stream.fixture.memory.make_sge(0, 1)],
    );
    stream
        .qp
        .post_with_flags(4, SendOp::Send, SendFlags::FENCE, &[]);
    assert_eq!(stream.collect_segments().len(), 1);
    send_read_response(&mut stream, 1);
    assert_eq!(stream.collect_segments(), [encode_send(1, &[])]);
    stream.send(&[encode_write(own.make_remote(0), b"x")]);
    assert_eq!(stream.expect_terminate_code(), [0x11, 0x00]);
}

#[test] // VERB-2
fn read_fails_when_ord_is_0() {
    let fixture = Fixture::new();
    let mut stream = fixture.open_stream_on(
        fixture.app.create_qp(),
        &Params {
            ord: 0,
            ..Params::default()
        },
    );
    stream.qp.post(1, SendOp::Read(SINK), &[]);
    assert_eq!(stream.poll_results(), [(1, Status::LocalQpOperation, 0)]);
}

fn bind_mw(stream: &mut Stream, kind: WindowKind, region: &Region) -> Stag {
    let app = &stream.fixture.app;
    let window = reply!(app.call(Request::CreateMw(app.pd, kind)), Stag(stag));
    let bind = Bind {
        window,
        region: region.stag,
        addr: 10,
        len: 4,
        access: Access::REMOTE_WRITE,
    };
    stream
        .qp
        .post_with_flags(0, SendOp::Bind(bind), SendFlags::empty(), &[]);
    stream.fixture.run_until_idle();
    window
}

#[test] // VERB-3, SEC-1, SEC-2
fn mw_grants_access_to_bound_range() {
    for (kind, shared) in [(WindowKind::Domain, true), (WindowKind::Stream, false)] {
        let fixture = Fixture::new();
        let (mut stream, mut other) = (fixture.open_stream(), fixture.open_stream());
        let region = fixture
            .app
            .create_mr(20, Access::LOCAL_WRITE | Access::BIND);
        let stag = bind_mw(&mut stream, kind, &region);
        other.send(&[encode_write(Remote { stag, offset: 10 }, b"o")]);
        stream.send(&[
            encode_write(Remote { stag, offset: 11 }, b"abc"),
            encode_write(Remote { stag, offset: 9 }, b"xx"),
        ]);
        assert_eq!(
            (stream.expect_terminate_code(), other.is_alive()),
            ([0x11, 0x01], shared)
        );
        assert_eq!(
            region.read_bytes(9, 6),
            if shared { b"\0oabc\0" } else { b"\0\0abc\0" }
        );
    }
}

#[test] // VERB-3
fn read_with_invalidate_invalidates_sink() {
    let mut stream = Fixture::new().open_stream();
    let app = stream.fixture.app.clone();
    let sink = app.register(Memory::zeroed(8), app.pd, ALL_ACCESS, Some(stream.qp.id));
    stream
        .qp
        .post(1, SendOp::ReadInvalidate(SINK), &[sink.make_sge(0, 2)]);
    stream.collect_segments();
    stream.send(&[
        encode_tagged(READ_RESPONSE, true, sink.make_remote(0), b"ok"),
        encode_write(sink.make_remote(0), b"no"),
    ]);
    assert_eq!(
        (stream.expect_terminate_code(), sink.read_bytes(0, 2)),
        ([0x11, 0x00], b"ok".into())
    );
    assert_eq!(stream.poll_results(), [(1, Status::Success, 2)]);
}

#[test] // VERB-4, RDMAP-17, SEC-4
fn only_stag_bound_to_stream_can_be_invalidated() {
    for (case, by_peer) in (0..7).flat_map(|case| [(case, true), (case, false)]) {
        let fixture = Fixture::new();
        let (mut stream, app) = (fixture.open_stream(), &fixture.app);
        let own = |access| app.register(Memory::zeroed(20), app.pd, access, Some(stream.qp.id));
        let (plain, private, windowed) = (
            own(ALL_ACCESS),
            own(Access::LOCAL_WRITE),
            own(ALL_ACCESS | Access::BIND),
        );
        let others = app.register(
            Memory::zeroed(8),
            app.pd,
            ALL_ACCESS,
            Some(app.create_qp().id),
        );
        bind_mw(&mut stream, WindowKind::Stream, &windowed);
        let foreign = app.create_sibling().create_mr(8, ALL_ACCESS);
        let stag = [
            Stag(0),
            Stag(plain.stag.0 ^ 1),
            foreign.stag,
            others.stag,
            fixture.memory.stag,
            windowed.stag,
            private.stag,
        ][case];
        if by_peer {
            stream.post_receives(1);
            stream.send(&[encode_send_invalidate(1, stag)]);
            assert_eq!(
                (stream.expect_terminate_code(), stream.poll_results()),
                ([0x01, 0x09], vec![(0, Status::Flushed, 0)])
            );
        } else {
            stream.qp.post(1, SendOp::LocalInvalidate(stag), &[]);
            assert_eq!(
                stream.poll_results()[0].1 == Status::Success,
                stag == private.stag,
                "case {case}"
            );
        }
    }
}

#[test] // VERB-5
fn full_sq_rejects_post_and_error_state_flushes_all_wqes() {
    let mut qp = Fixture::new().app.create_qp();
    let work = |wr_id| SendWork {
        wr_id,
        op: SendOp::Send,
        flags: SendFlags::empty(),
    };
    (0..32).for_each(|id| qp.try_post(&work(id), Payload::Inline(b"x")).unwrap());
    assert_eq!(
        qp.try_post(&work(32), Payload::Inline(b"x")),
        Err(PostError::Full)
    );
    qp.app.call_ok(Request::ModifyQp(
        qp.id,
        QpChange {
            state: Some(QpState::Error),
            ..QpChange::default()
        },
    ));
    assert!(
        qp.cq
            .drain()
            .iter()
            .map(|it| (it.wr_id, it.status))
            .eq((0..32).map(|id| (id, Status::Flushed)))
    );
}

#[test] // VERB-6
fn cq_notifies_once_per_arm() {
    let mut stream = Fixture::new().open_stream();
    let (app, cq) = (stream.fixture.app.clone(), stream.qp.cq.clone());
    stream.post_receives(8);
    let mut count_notifications = |arm: Option<Arm>, segments: &[Vec<u8>]| {
        arm.inspect(|&arm| cq.arm(arm));
        stream.send(segments);
        app.take_event_count(&AsyncEvent::Completion(cq.0))
    };
    assert_eq!(count_notifications(None, &[encode_send(1, &[])]), 0);
    assert_eq!(count_notifications(Some(Arm::Next), &[]), 0);
    assert_eq!(
        count_notifications(None, &[encode_send(2, &[]), encode_send(3, &[])]),
        1
    );
    assert_eq!(
        count_notifications(Some(Arm::Solicited), &[encode_send(4, &[])]),
        0
    );
    assert_eq!(
        count_notifications(None, &[encode_untagged(SEND_SOLICITED, true, 0, 5, 0, &[])]),
        1
    );
    assert_eq!(
        count_notifications(Some(Arm::Solicited), &[encode_send(1, &[])]),
        1
    );
}

#[test] // VERB-7
fn read_sink_needs_remote_write_only_in_strict_mode() {
    for strict in [false, true] {
        let fixture = Fixture::new();
        fixture.app.call_ok(Request::SetStrict(strict));
        let (mut stream, sink) = (
            fixture.open_stream(),
            fixture.app.create_mr(8, Access::LOCAL_WRITE),
        );
        stream.qp.post(
            1,
            SendOp::Send,
            &[Sge {
                addr: 1,
                len: 0,
                lkey: Stag(0),
            }],
        );
        stream
            .qp
            .post(2, SendOp::Read(SINK), &[sink.make_sge(0, 2)]);
        stream.fixture.run_until_idle();
        stream.send(&[
            encode_tagged(READ_RESPONSE, true, sink.make_remote(0), b"ok"),
            encode_write(sink.make_remote(0), b"no"),
        ]);
        let (read, bytes) = if strict {
            ((2, Status::LocalProtection, 0), b"\0\0")
        } else {
            ((2, Status::Success, 2), b"ok")
        };
        assert_eq!(
            (stream.poll_results(), sink.read_bytes(0, 2)),
            (vec![(1, Status::Success, 0), read], bytes.into())
        );
        assert!(!stream.is_alive());
    }
}

#[test] // VERB-7
fn remote_access_requires_qp_access_flag() {
    let mut stream = Fixture::new().open_stream();
    let (app, target) = (
        stream.fixture.app.clone(),
        stream.fixture.memory.make_remote(0),
    );
    app.call_ok(Request::ModifyQp(
        stream.qp.id,
        QpChange {
            access: Some(Access::REMOTE_READ),
            ..QpChange::default()
        },
    ));
    stream.send(&[encode_read_request(1, target, 1)]);
    assert_eq!(stream.collect_segments(), [encode_read_response(&[0])]);
    stream.send(&[encode_write(target, b"x")]);
    assert_eq!(stream.expect_terminate_code(), [0x11, 0x02]);
    assert_eq!(
        app.take_event_count(&AsyncEvent::Qp(stream.qp.id, QpEvent::AccessError)),
        1
    );
}

#[test] // VERB-8
fn qps_on_srq_leak_no_resources() {
    let mut pair = Pair::new();
    let [client, server] = pair.apps.clone();
    let ((srq, _), cqs) = (
        server.create_srq(4),
        [client.create_cq(4), server.create_cq(4)],
    );
    let before = server.get_statistics().applications;
    for _ in 0..1000 {
        let (active, mut passive) = (
            client.create_qp_with(&cqs[0], |_| {}),
            server.create_qp_with(&cqs[1], |new| new.srq = Some(srq)),
        );
        pair.network
            .connect(&active, &mut passive, make_address(2), &Params::default())
            .unwrap();
        client.call_ok(Request::Disconnect(active.endpoint));
        pair.network
            .run_until(SECOND, || passive.take_disconnected_event())
            .unwrap();
        server.call_ok(Request::Disconnect(passive.endpoint));
        assert_eq!(
            server.take_event_count(&AsyncEvent::Qp(passive.id, QpEvent::LastReceive)),
            1
        );
        for qp in [active, passive] {
            qp.app.call_ok(Request::DestroyQp(qp.id));
            qp.app.call_ok(Request::CloseEndpoint(qp.endpoint));
        }
    }
    pair.network.run_for(SECOND);
    assert_eq!(
        (
            server.get_statistics().applications,
            server.count_connections(),
            client.count_connections()
        ),
        (before, 0, 0)
    );
}
