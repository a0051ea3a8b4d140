//! Connection setup (RFC 5044 §7, RFC 6581).

use rnic_protocol::PeerParams;

use crate::support::*;

const PEER_TO_PEER: u16 = 0x8000;
/// The RTR message types. `RTR_SEND` is a bit of the IRD word, and the others of the ORD word.
const RTR_SEND: u16 = 0x4000;
const RTR_WRITE: u16 = 0x8000;
const RTR_READ: u16 = 0x4000;
const RTR_TARGET: Remote = Remote {
    stag: Stag(1),
    offset: 0,
};

fn take_connect_request(fixture: &Fixture) -> Option<(rnic_protocol::EndpointId, PeerParams)> {
    fixture.app.take_event(|event| match event {
        AsyncEvent::Request { endpoint, peer, .. } => Some((*endpoint, peer.clone())),
        _ => None,
    })
}

fn take_failure(app: &App) -> Option<Failure> {
    app.take_event(|event| match event {
        AsyncEvent::Failed(_, failure) => Some(failure.clone()),
        _ => None,
    })
}

fn make_params(ird: u16, ord: u16) -> Params {
    Params {
        ird,
        ord,
        ..Params::default()
    }
}

#[test] // CM-1, CM-2, CM-3, CM-10
fn invalid_mpa_request_closes_tcp_without_reply() {
    for (frame, expected) in [
        (
            b"GET / HTTP/1.1\r\nHost: x\r\n\r\n".to_vec(),
            "does not speak MPA",
        ),
        (encode_mpa_reply(CRC, 1, &[]), "does not speak MPA"),
        (encode_mpa_request(CRC, 0, &[]), "revision 0"),
        (encode_mpa_request(CRC, 3, &[]), "revision 3"),
        (encode_mpa_request(CRC, 1, &[0; 513]), "513 bytes"),
        (encode_mpa_request(ENHANCED, 2, &[0; 3]), "3 bytes"),
    ] {
        let fixture = Fixture::new();
        let socket = fixture.connect_and_send(&frame);
        assert!(
            socket.read().is_empty()
                && !socket.tcp().may_recv()
                && take_connect_request(&fixture).is_none()
        );
        let cause = fixture.app.get_statistics().failures.remove(0).cause;
        assert!(cause.contains(expected), "{cause}");
    }
}

#[test] // CM-1
fn mpa_request_instead_of_reply_fails_connection() {
    let fixture = Fixture::new();
    let (stream, _) = fixture.connect_to_peer(
        &encode_mpa_request(CRC, 1, &[]),
        fixture.app.create_qp(),
        Params::default(),
    );
    assert!(
        matches!(take_failure(&fixture.app), Some(Failure::Other(message)) if message.contains("MPA"))
    );
    assert!(!stream.socket.tcp().may_recv());
}

#[test] // CM-2, CM-3, CM-11
fn non_enhanced_request_gets_non_enhanced_reply_and_reserved_flags_are_ignored() {
    for (revision, len) in [(1, 0), (1, 512), (2, 7)] {
        let fixture = Fixture::new();
        let socket = fixture.connect_and_send(&encode_mpa_request(
            CRC | REJECT | 0x0F,
            revision,
            &make_pattern(len),
        ));
        let (endpoint, peer) = take_connect_request(&fixture).unwrap();
        assert_eq!(peer.private_data, make_pattern(len));
        let params = Params {
            private_data: b"hello".into(),
            ..Params::default()
        };
        fixture.app.call_ok(Request::Accept(
            endpoint,
            fixture.app.create_qp().id,
            params,
        ));
        fixture.run_until_idle();
        assert_eq!(socket.read(), encode_mpa_reply(CRC, revision, b"hello"));
    }
}

#[test] // CM-6, CM-15
fn reject_carries_private_data_in_both_roles() {
    let fixture = Fixture::new();
    let socket = fixture.connect_and_send(&encode_mpa_request(CRC, 1, &[]));
    fixture.app.call_ok(Request::Reject(
        take_connect_request(&fixture).unwrap().0,
        b"go away".into(),
    ));
    fixture.run_until_idle();
    assert_eq!(socket.read(), encode_mpa_reply(CRC | REJECT, 1, b"go away"));

    let reply = encode_mpa_reply(
        REJECT | ENHANCED,
        2,
        &[encode_ird_ord(3, 40), b"busy".into()].concat(),
    );
    let (mut stream, _) =
        fixture.connect_to_peer(&reply, fixture.app.create_qp(), Params::default());
    let Some(Failure::Rejected(peer)) = take_failure(&fixture.app) else {
        panic!("no rejection")
    };
    assert_eq!(
        (peer.ird, peer.ord, &*peer.private_data),
        (3, 40, &b"busy"[..])
    );
    assert!(stream.collect_segments().is_empty());
    assert_eq!(stream.qp.query_status().state, QpState::Init);
}

#[test] // CM-7
fn responder_sends_nothing_before_first_fpdu() {
    let (fixture, first) = (Fixture::new(), encode_write(Remote::default(), &[]));
    let mut qp = fixture.app.create_qp();
    qp.post(0, SendOp::Send, &[]);
    let (mut stream, _) = fixture.accept_from_peer(
        &encode_mpa_request(CRC | MARKERS, 1, &[]),
        qp,
        &Params::default(),
    );
    fixture.run_for(SECOND);
    assert!(stream.unread.is_empty() && stream.socket.read().is_empty());
    stream.send(&[first]);
    assert_eq!(stream.collect_segments(), [encode_send(1, &[])]);
}

#[test]
fn responder_sends_first_if_configured() {
    let fixture = Fixture::with_config(|config| config.mpa.speak_first = true);
    let mut qp = fixture.app.create_qp();
    qp.post(0, SendOp::Send, &[]);
    let (mut stream, _) =
        fixture.accept_from_peer(&encode_mpa_request(CRC, 1, &[]), qp, &Params::default());
    fixture.run_for(SECOND);
    assert_eq!(stream.collect_segments(), [encode_send(1, &[])]);
}

#[test] // CM-8
fn setup_times_out_on_missing_or_partial_mpa_frame() {
    let fixture = Fixture::new();
    let sockets = [
        fixture.connect_and_send(&[]),
        fixture.connect_and_send(&encode_mpa_request(CRC, 1, &[0; 9])[..25]),
    ];
    let (_listener, qp) = (fixture.peer.listen(7471), fixture.app.create_qp());
    qp.start_connect(make_address(2), Params::default());
    fixture.run_for(9 * SECOND);
    assert!(sockets.iter().all(|it| it.tcp().may_recv()) && take_failure(&fixture.app).is_none());
    fixture.run_for(2 * SECOND);
    assert!(sockets.iter().all(|it| !it.tcp().may_recv()));
    assert_eq!(take_failure(&fixture.app), Some(Failure::TimedOut));
}

#[test] // CM-8
fn late_accept_succeeds_before_timeout_and_fails_once_per_side_after() {
    for (seconds, connects) in [(5, true), (20, false)] {
        let mut pair = Pair::new();
        let [active, mut passive] = pair.apps.each_ref().map(App::create_qp);
        active.start_connect(make_address(2), Params::default());
        pair.network.run_for(seconds * SECOND);
        assert_eq!(passive.try_accept(&Params::default()).is_some(), connects);
        pair.network.run_for(SECOND);
        assert_eq!(active.take_established_event().is_some(), connects);
        for app in &pair.apps {
            assert_eq!(
                std::iter::from_fn(|| take_failure(app)).count(),
                usize::from(!connects)
            );
        }
    }
}

#[test] // CM-9
fn fpdu_in_same_segment_as_startup_frame_is_placed() {
    let fixture = Fixture::new();
    let fpdu = |offset| {
        Framer {
            markers: false,
            crc: true,
            offset: 0,
        }
        .frame(&encode_write(fixture.memory.make_remote(offset), b"kept"))
    };
    fixture.accept_from_peer(
        &[encode_mpa_request(CRC, 1, &[]), fpdu(0)].concat(),
        fixture.app.create_qp(),
        &Params::default(),
    );
    let plain = Params {
        revision: Some(1),
        ..Params::default()
    };
    fixture.connect_to_peer(
        &[encode_mpa_reply(CRC, 1, &[]), fpdu(4)].concat(),
        fixture.app.create_qp(),
        plain,
    );
    assert_eq!(fixture.memory.read_bytes(0, 8), b"keptkept");
}

#[test] // MPA-4, CM-10, CM-12, CM-18
fn initiator_offers_all_rtr_types_and_falls_back_to_revision_1() {
    let fixture = Fixture::new();
    let (first, qp) = (fixture.peer.listen(7471), fixture.app.create_qp());
    qp.start_connect(
        make_address(2),
        Params {
            private_data: b"hi".into(),
            ..make_params(3, 5)
        },
    );
    fixture.run_until_idle();
    let enhanced = encode_ird_ord(PEER_TO_PEER | RTR_SEND | 3, RTR_WRITE | RTR_READ | 5);
    assert_eq!(
        first.read(),
        encode_mpa_request(CRC | ENHANCED, 2, &[enhanced, b"hi".into()].concat())
    );
    first.tcp().close();
    let second = fixture.peer.listen(7471);
    fixture.run_for(SECOND);
    assert_eq!(second.read(), encode_mpa_request(CRC, 1, b"hi"));
    second.write(&encode_mpa_reply(CRC, 1, &[]));
    fixture.run_until_idle();
    assert!(qp.take_established_event().is_some());
}

#[test] // CM-12
fn revision_1_reply_to_enhanced_request_fails() {
    let fixture = Fixture::new();
    fixture.connect_to_peer(
        &encode_mpa_reply(CRC, 1, &[]),
        fixture.app.create_qp(),
        Params::default(),
    );
    assert!(
        matches!(take_failure(&fixture.app), Some(Failure::Other(message)) if message.contains("form of our Request"))
    );
}

#[test] // CM-13, CM-15, CM-16, CM-17, CM-18
fn reply_negotiates_ird_ord_and_rtr_type() {
    const UNSPECIFIED: u16 = 0x3FFF;
    for (requested, ird, expected) in [
        (encode_ird_ord(2, 9), 8, encode_ird_ord(8, 2)),
        (
            encode_ird_ord(UNSPECIFIED, 4),
            8,
            encode_ird_ord(8, UNSPECIFIED),
        ),
        (
            encode_ird_ord(4, UNSPECIFIED),
            8,
            encode_ird_ord(UNSPECIFIED, 4),
        ),
        (
            encode_ird_ord(RTR_SEND | 4, RTR_WRITE | 4),
            8,
            encode_ird_ord(8, 4),
        ),
        (
            encode_ird_ord(PEER_TO_PEER | 4, RTR_WRITE | 4),
            8,
            encode_ird_ord(PEER_TO_PEER | 8, RTR_WRITE | 4),
        ),
        (
            encode_ird_ord(PEER_TO_PEER | 4, RTR_READ | 4),
            0,
            encode_ird_ord(PEER_TO_PEER | 1, RTR_READ | 4),
        ),
        (
            encode_ird_ord(PEER_TO_PEER | 4, 4),
            8,
            encode_ird_ord(PEER_TO_PEER | RTR_SEND | 8, RTR_WRITE | RTR_READ | 4),
        ),
    ] {
        let fixture = Fixture::new();
        let (_, reply) = fixture.accept_from_peer(
            &encode_mpa_request(CRC | ENHANCED, 2, &requested),
            fixture.app.create_qp(),
            &make_params(ird, 6),
        );
        assert_eq!(
            reply,
            encode_mpa_reply(CRC | ENHANCED, 2, &expected),
            "{requested:x?}"
        );
    }
    let fixture = Fixture::new();
    fixture.connect_and_send(&encode_mpa_request(ENHANCED, 2, &encode_ird_ord(2, 9)));
    assert!(matches!(
        take_connect_request(&fixture),
        Some((_, PeerParams { ird: 2, ord: 9, .. }))
    ));
}

#[test] // CM-14, CM-19
fn initiator_adopts_reply_parameters_or_terminates() {
    let connect = |words: Vec<u8>| {
        let fixture = Fixture::new();
        fixture
            .connect_to_peer(
                &encode_mpa_reply(CRC | ENHANCED, 2, &words),
                fixture.app.create_qp(),
                make_params(4, 8),
            )
            .0
    };
    let status = connect(encode_ird_ord(2, 4)).qp.query_status();
    assert_eq!((status.ird, status.ord), (4, 2));
    for (words, code) in [
        (encode_ird_ord(8, 5), 6),
        (encode_ird_ord(PEER_TO_PEER | 8, 4), 7),
    ] {
        let mut stream = connect(words);
        assert_eq!(
            stream.collect_segments(),
            [encode_untagged(
                TERMINATE,
                true,
                2,
                1,
                0,
                &[0x20, code, 0, 0]
            )]
        );
        assert!(take_failure(&stream.fixture.app).is_some());
    }
}

#[test] // CM-18, CM-19
fn each_rtr_type_is_sent_and_consumed_without_completion() {
    for (ird, ord, rtr, next_send) in [
        (RTR_SEND, 0, encode_send(1, &[]), 2),
        (0, RTR_WRITE, encode_write(RTR_TARGET, &[]), 1),
        (
            0,
            RTR_READ,
            encode_read_request_to(RTR_TARGET, 1, RTR_TARGET, 0),
            1,
        ),
    ] {
        let (fixture, words) = (
            Fixture::new(),
            encode_ird_ord(PEER_TO_PEER | ird | 4, ord | 4),
        );
        let responses: Vec<_> = (ord == RTR_READ)
            .then(|| encode_tagged(READ_RESPONSE, true, RTR_TARGET, &[]))
            .into_iter()
            .collect();

        let (mut stream, _) = fixture.connect_to_peer(
            &encode_mpa_reply(CRC | ENHANCED, 2, &words),
            fixture.app.create_qp(),
            Params::default(),
        );
        stream.qp.post(7, SendOp::Send, &[]);
        assert_eq!(
            stream.collect_segments(),
            [rtr.clone(), encode_send(next_send, &[])]
        );
        stream.send(&responses);
        assert_eq!(stream.poll_results(), [(7, Status::Success, 0)]);

        let (mut stream, _) = fixture.accept_from_peer(
            &encode_mpa_request(CRC | ENHANCED, 2, &words),
            fixture.app.create_qp(),
            &Params::default(),
        );
        stream.post_receives(2);
        assert!(stream.qp.take_established_event().is_none());
        stream.send(&[rtr, encode_send(next_send, b"real")]);
        assert!(stream.qp.take_established_event().is_some());
        assert_eq!(
            (stream.poll_results(), stream.collect_segments()),
            (vec![(0, Status::Success, 4)], responses)
        );
    }
}

#[test]
fn passive_side_may_send_first() {
    let mut pair = Pair::new();
    let [mut active, mut passive] = pair.connect_qps();
    active.post_receive(1, &[]);
    passive.post(2, SendOp::Send, &[]);
    assert_eq!(pair.poll_results(&active), [(1, Status::Success)]);
}

#[test]
fn connect_failure_reports_cause() {
    for (to, expected) in [
        ("192.0.2.2:9", Failure::Refused),
        ("192.0.2.77:9", Failure::Unreachable),
        ("[2001:db8::77]:9", Failure::Unreachable),
    ] {
        let mut pair = Pair::new();
        pair.apps[0]
            .create_qp()
            .start_connect(to.parse().unwrap(), Params::default());
        assert_eq!(
            pair.network
                .run_until(20 * SECOND, || take_failure(&pair.apps[0])),
            Some(expected)
        );
    }
}
