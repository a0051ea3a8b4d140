//! Isolation between peers and between applications (RFC 5042).

use std::collections::BTreeSet;

use rnic_protocol::ErrorKind;

use crate::support::*;

#[test] // SEC-1
fn stag_is_inaccessible_from_other_pd_or_stream() {
    let fixture = Fixture::new();
    let (app, owner) = (&fixture.app, fixture.open_stream());
    let other_pd = reply!(app.call(Request::CreatePd), Pd(pd));
    for region in [
        app.register(Memory::zeroed(8), other_pd, ALL_ACCESS, None),
        app.register(Memory::zeroed(8), app.pd, ALL_ACCESS, Some(owner.qp.id)),
        app.create_sibling().create_mr(8, ALL_ACCESS),
    ] {
        let mut stream = fixture.open_stream();
        stream.send(&[encode_write(region.make_remote(0), b"x")]);
        assert_eq!(
            (stream.expect_terminate_code(), region.read_bytes(0, 1)),
            ([0x11, 0x02], vec![0])
        );
    }
    assert!(owner.is_alive());
}

#[test] // SEC-3
fn deregistration_stops_placement_between_segments() {
    for is_send in [false, true] {
        let mut stream = Fixture::new().open_stream();
        let memory = stream.fixture.memory.clone();
        let half = |at: usize, last| match is_send {
            true => encode_send_segment(1, at as u32, last, b"one word"),
            false => encode_tagged(WRITE, last, memory.make_remote(at), b"one word"),
        };
        stream.post_receives(1);
        stream.send(&[half(0, false)]);
        stream.fixture.app.call_ok(Request::Deregister(memory.stag));
        stream.send(&[half(8, true)]);
        assert_eq!(
            (stream.is_alive(), memory.read_bytes(0, 16)),
            (false, [*b"one word", [0; 8]].concat())
        );
    }
}

#[test] // SEC-3
fn terminate_for_deregistered_read_source_echoes_remaining_range() {
    let mut stream = Fixture::new().open_stream();
    let source = stream.fixture.app.create_mr(1 << 20, ALL_ACCESS);
    stream.send(&[encode_read_request(1, source.make_remote(0), 1 << 20)]);
    stream.fixture.app.call_ok(Request::Deregister(source.stag));
    let mut segments = stream.collect_segments();
    let terminate = segments.pop().unwrap();
    let sent: usize = segments.iter().map(|it| it.len() - 14).sum();
    let remaining_request = encode_read_request_to(
        Remote {
            offset: SINK.offset + sent as u64,
            ..SINK
        },
        1,
        source.make_remote(sent),
        (1 << 20) - sent as u32,
    );
    assert_eq!(
        terminate[18..],
        [&[0x01, 0x00, 0xE0, 0, 0, 46][..], &remaining_request].concat()
    );
}

#[test] // SEC-5
fn stags_are_uniformly_distributed_and_not_reused() {
    let app = Fixture::new().app;
    let next = |_| {
        let stag = app.create_mr(0, ALL_ACCESS).stag;
        app.call_ok(Request::Deregister(stag));
        stag.0
    };
    let stags: Vec<_> = (0..1000).map(next).collect();
    assert_eq!(stags.iter().collect::<BTreeSet<_>>().len(), 1000);
    for bit in 0..32 {
        let set = stags.iter().filter(|&stag| stag >> bit & 1 == 1).count();
        assert!((400..600).contains(&set), "bit {bit} is set in {set}");
    }
}

#[test] // SEC-6
fn cq_overrun_fails_only_qps_of_that_cq() {
    let fixture = Fixture::new();
    let small = fixture.app.create_cq(2);
    let (mut stream, mut other) = (
        fixture.open_stream_on(
            fixture.app.create_qp_with(&small, |_| {}),
            &Params::default(),
        ),
        fixture.open_stream(),
    );
    stream.post_receives(3);
    stream.send(&[
        encode_send(1, &[]),
        encode_send(2, &[]),
        encode_send(3, &[]),
    ]);
    assert_eq!(
        (
            stream.expect_terminate_code(),
            fixture
                .app
                .take_event_count(&AsyncEvent::CqOverflow(small.0))
        ),
        ([0, 0], 1)
    );
    other.post_receives(1);
    other.send(&[encode_send(1, b"x")]);
    assert_eq!(other.poll_results(), [(0, Status::Success, 1)]);
}

#[test] // SEC-8
fn application_cannot_use_objects_or_mrs_of_another() {
    let fixture = Fixture::new();
    let (victim, other_app) = (fixture.open_stream(), fixture.app.create_sibling());
    for request in [
        Request::DestroyQp(victim.qp.id),
        Request::QueryQp(victim.qp.id),
        Request::DestroyCq(victim.qp.cq.0),
        Request::Deregister(fixture.memory.stag),
        Request::DestroyPd(fixture.app.pd),
        Request::CreateSrq {
            pd: fixture.app.pd,
            depth: 1,
            sges: 1,
        },
        Request::Abort(victim.qp.endpoint),
    ] {
        assert_eq!(
            other_app.call(request).unwrap_err().kind,
            ErrorKind::Invalid
        );
    }
    let mut own = other_app.create_qp();
    other_app.listen(7000);
    let active = other_app.create_qp();
    fixture
        .network
        .borrow_mut()
        .connect(
            &active,
            &mut own,
            "127.0.0.1:7000".parse().unwrap(),
            &Params::default(),
        )
        .unwrap();
    own.post(1, SendOp::Send, &[fixture.memory.make_sge(0, 8)]);
    fixture.run_until_idle();
    assert_eq!(
        (own.cq.drain()[0].status, victim.is_alive()),
        (Status::LocalProtection, true)
    );
}

#[test]
fn initial_sequence_numbers_and_source_ports_are_randomized() {
    let fixture = Fixture::new();
    let syns = std::rc::Rc::new(std::cell::RefCell::new(Vec::new()));
    let seen = syns.clone();
    fixture.network.borrow_mut().set_filter(move |_, frame| {
        let is_syn = frame[12..14] == [8, 0] && frame[47] & 0x3F == 2;
        seen.borrow_mut()
            .extend(is_syn.then(|| [frame[34], frame[38]]));
        !is_syn
    });
    (0..200).for_each(|_| {
        fixture
            .app
            .create_qp()
            .start_connect(make_address(2), Params::default())
    });
    fixture.run_until_idle();
    for field in 0..2 {
        assert!(
            syns.borrow()
                .iter()
                .map(|it| it[field])
                .collect::<BTreeSet<_>>()
                .len()
                > 100
        );
    }
}
