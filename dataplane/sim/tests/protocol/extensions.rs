//! The extensions that two rnic peers negotiate on an rdma_cm connection. Other peers see only
//! standard iWARP.

use rnic_config::Config;

use crate::support::*;

fn create_params(acknowledged: bool, infinite_rnr_retry: bool) -> Params {
    Params {
        acknowledged,
        infinite_rnr_retry,
        ..Params::default()
    }
}

fn create_pair(change: impl Fn(&mut Config)) -> Pair {
    let mut network = Network::new(1);
    let apps = [1, 2].map(|host| {
        let mut config = rnic_sim::create_config(host, 1);
        change(&mut config);
        network.add_host(config, 1)
    });
    apps[1].listen(7471);
    Pair {
        network,
        memory: apps
            .each_ref()
            .map(|app| app.create_mr(64 << 10, ALL_ACCESS)),
        apps,
    }
}

/// Starts connecting, so that the work requests posted next are the first that each QP sends.
fn start_connecting(pair: &mut Pair, params: &[Params; 2]) -> [TestQp; 2] {
    let [active, mut passive] = pair.apps.each_ref().map(App::create_qp);
    active.start_connect(make_address(2), params[0].clone());
    (pair
        .network
        .run_until(SECOND, || passive.try_accept(&params[1])))
    .unwrap();
    [active, passive]
}

#[test]
fn send_with_immediate_is_delivered_in_both_directions() {
    for acknowledged in [[false, false], [true, false], [false, true], [true, true]] {
        let mut pair = Pair::new();
        let mut qps = start_connecting(&mut pair, &acknowledged.map(|it| create_params(it, false)));
        for (index, qp) in qps.iter_mut().enumerate() {
            let sges = [pair.memory[index].make_sge(0, 10)];
            qp.post(1, SendOp::SendImmediate(7 + index as u64), &sges);
            qp.post(2, SendOp::Send, &[]);
        }
        pair.network.run_for(SECOND / 10);
        for (index, qp) in qps.iter_mut().enumerate() {
            qp.post_receive(3, &[pair.memory[index].make_sge(100, 10)]);
            qp.post_receive(4, &[]);
        }
        pair.network.run_for(SECOND / 10);
        for (index, qp) in qps.iter().enumerate() {
            let mut completions = qp.cq.drain();
            completions.sort_by_key(|it| it.wr_id);
            assert!(completions.iter().all(|it| it.status == Status::Success));
            let received: Vec<_> =
                (completions[2..].iter().map(|it| (it.byte_len, it.extra))).collect();
            let immediate = Extra::Immediate(8 - index as u64);
            assert_eq!(received, [(10, immediate), (0, Extra::None)]);
        }
    }
}

#[test]
fn bad_rkey_fails_that_request_at_either_end() {
    for (requester, is_peer_acknowledged) in [(0, false), (0, true), (1, false), (1, true)] {
        let mut pair = Pair::new();
        let params = [0, 1].map(|qp| create_params(qp == requester || is_peer_acknowledged, false));
        let mut qps = start_connecting(&mut pair, &params);
        let good = pair.memory[1 - requester].make_remote(0);
        let bad = Remote {
            stag: Stag(good.stag.0 ^ 0x100),
            ..good
        };
        let ops = [
            SendOp::Write(good),
            SendOp::Read(good),
            SendOp::Write(bad),
            SendOp::Write(good),
        ];
        for (wr_id, op) in (1..).zip(ops) {
            qps[requester].post(wr_id, op, &[pair.memory[requester].make_sge(0, 8)]);
        }
        let expected = [
            Status::Success,
            Status::Success,
            Status::RemoteAccess,
            Status::Flushed,
        ];
        assert_eq!(
            pair.poll_results(&qps[requester]),
            Vec::from_iter((1..).zip(expected))
        );
    }
}

#[test]
fn infinite_rnr_retry_at_either_end_overrides_receive_wait() {
    for acknowledged in [false, true] {
        for is_infinite in [[true, false], [false, true], [false, false]] {
            let mut pair = create_pair(|config| config.rdma.receive_wait = 2 * SECOND);
            let params = is_infinite.map(|it| create_params(acknowledged, it));
            let [mut sender, mut receiver] = start_connecting(&mut pair, &params);
            sender.post(1, SendOp::Send, &[]);
            pair.network.run_for(70 * SECOND);
            receiver.post_receive(2, &[]);
            receiver.ring_doorbell();
            pair.network.run_for(SECOND);
            let (send_status, receive_status) = match is_infinite {
                [false, false] if acknowledged => (Status::RnrRetryExceeded, Status::Flushed),
                [false, false] => (Status::Success, Status::Flushed),
                _ => (Status::Success, Status::Success),
            };
            assert_eq!(pair.poll_results(&sender), [(1, send_status)]);
            assert_eq!(pair.poll_results(&receiver), [(2, receive_status)]);
        }
    }
}

#[test]
fn close_flushes_an_unacknowledged_send_at_either_end() {
    for closing_index in 0..2 {
        let mut pair = Pair::new();
        let mut qps = start_connecting(&mut pair, &[true; 2].map(|it| create_params(it, true)));
        qps[0].post(1, SendOp::Send, &[]);
        assert_eq!(pair.poll_results(&qps[0]), []);
        qps[closing_index]
            .app
            .call_ok(Request::Disconnect(qps[closing_index].endpoint));
        pair.network.run_for(2 * SECOND);
        assert_eq!(pair.poll_results(&qps[0]), [(1, Status::Flushed)]);
        assert_eq!(
            qps.each_ref().map(TestQp::take_disconnected_event),
            [Some(None), Some(None)]
        );
    }
}

#[test]
fn strict_peer_negotiates_no_extensions() {
    for strict_index in 0..2 {
        for (op, expected) in [
            (SendOp::SendImmediate(7), Status::LocalQpOperation),
            (SendOp::Send, Status::Success),
        ] {
            let mut pair = Pair::new();
            pair.apps[strict_index].call_ok(Request::SetStrict(true));
            let mut qps = start_connecting(&mut pair, &[true; 2].map(|it| create_params(it, true)));
            qps[1 - strict_index].post(1, op, &[]);
            assert_eq!(pair.poll_results(&qps[1 - strict_index]), [(1, expected)]);
            assert_eq!(qps[strict_index].query_status().state, QpState::Error);
        }
    }
}

#[test]
fn foreign_responder_sees_only_standard_iwarp() {
    // The Reply allows one RTR message type, as siw does, or all three, as rnic does.
    for (ird, ord) in [(0x8004, 0x8004), (0xC004, 0xC004)] {
        let fixture = Fixture::new();
        let params = Params {
            private_data: make_pattern(508),
            ..create_params(true, true)
        };
        let reply = encode_mpa_reply(CRC | ENHANCED, 2, &encode_ird_ord(ird, ord));
        let (mut stream, sent_request) =
            fixture.connect_to_peer(&reply, fixture.app.create_qp(), params);
        let private_data = [&encode_ird_ord(0xC010, 0xC010)[..], &make_pattern(508)].concat();
        assert_eq!(
            sent_request,
            encode_mpa_request(CRC | ENHANCED, 2, &private_data)
        );

        stream.qp.post(1, SendOp::Send, &[]);
        stream.qp.post(2, SendOp::SendImmediate(7), &[]);
        fixture.run_for(2 * SECOND);
        let expected = [(1, Status::Success, 0), (2, Status::LocalQpOperation, 0)];
        assert_eq!(stream.poll_results(), expected);
        let segments = stream.collect_segments();
        let empty_write = encode_write(
            Remote {
                stag: Stag(1),
                offset: 0,
            },
            &[],
        );
        assert_eq!(segments[0][..6], empty_write[..6]);
        assert_eq!(segments[0].len(), empty_write.len());
        assert_eq!(segments[1], encode_untagged(SEND, true, 0, 1, 0, &[]));
        assert_eq!(
            segments[2][..18],
            encode_untagged(TERMINATE, true, 2, 1, 0, &[])
        );
        assert_eq!(segments.len(), 3);
    }
}

#[test]
fn foreign_initiator_sees_only_standard_iwarp() {
    let fixture = Fixture::new();
    let request = encode_mpa_request(CRC | ENHANCED, 2, &encode_ird_ord(0xC004, 0xC004));
    let (mut stream, sent_reply) = fixture.accept_from_peer(
        &request,
        fixture.app.create_qp(),
        &create_params(true, true),
    );
    assert_eq!(
        sent_reply,
        encode_mpa_reply(CRC | ENHANCED, 2, &encode_ird_ord(0xC010, 0xC004))
    );
    stream.qp.post(1, SendOp::Send, &[]);
    stream.send(&[encode_write(Remote::default(), &[])]);
    assert_eq!(
        stream.collect_segments(),
        [encode_untagged(SEND, true, 0, 1, 0, &[])]
    );
    assert_eq!(stream.poll_results(), [(1, Status::Success, 0)]);
}
