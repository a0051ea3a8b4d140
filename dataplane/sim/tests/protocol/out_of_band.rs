//! QPs that are connected out of band, with `ibv_modify_qp` and no rdma_cm, as on InfiniBand.

use std::cell::Cell;
use std::rc::Rc;

use rnic_protocol::{BY_HAND_PORT, HandPeer};
use rnic_queues::QpId;

use crate::support::*;

/// Moves `qp` to RTR, with the QP `remote_qp` at 192.0.2.`host` as its destination.
fn move_to_rtr(qp: &TestQp, host: u8, remote_qp: QpId) {
    let peer = Some(HandPeer {
        address: Some(make_address(host).ip()),
        source: None,
        qp: remote_qp,
    });
    qp.modify(
        QpState::ReadyToReceive,
        QpChange {
            peer,
            ird: Some(4),
            ..QpChange::default()
        },
    );
}

fn create_connected_qps(pair: &mut Pair, change: QpChange) -> [TestQp; 2] {
    let qps = pair.apps.each_ref().map(App::create_qp);
    connect_qps(pair, &qps, change);
    qps
}

fn connect_qps(pair: &mut Pair, qps: &[TestQp; 2], change: QpChange) {
    for own in 0..2 {
        move_to_rtr(&qps[own], 2 - own as u8, qps[1 - own].id);
        qps[own].modify(
            QpState::ReadyToSend,
            QpChange {
                ord: Some(4),
                ..change
            },
        );
    }
    pair.network.run_for(SECOND / 10);
}

#[test]
fn either_side_may_reach_rtr_late_and_stay_in_rtr() {
    for (early, delay_seconds) in [(0, 5), (1, 5), (0, 0)] {
        let mut pair = Pair::new();
        let mut qps = pair.apps.each_ref().map(App::create_qp);
        move_to_rtr(&qps[early], 2 - early as u8, qps[1 - early].id);
        qps[early].modify(
            QpState::ReadyToSend,
            QpChange {
                // 8.6 s with the default retry_cnt of 7.
                timeout: Some(18),
                ..QpChange::default()
            },
        );
        qps[early].post(1, SendOp::SendImmediate(7), &[]);
        pair.network.run_for(delay_seconds * SECOND);
        qps[1 - early].post_receive(2, &[]);
        move_to_rtr(&qps[1 - early], 1 + early as u8, qps[early].id);
        pair.network.run_for(SECOND / 5);
        assert_eq!(pair.poll_results(&qps[early]), [(1, Status::Success)]);
        assert_eq!(qps[1 - early].cq.drain()[0].extra, Extra::Immediate(7));
        assert_eq!(qps[1 - early].query_status().state, QpState::ReadyToReceive);
    }
}

#[test]
fn only_configured_remote_qp_is_accepted_and_only_after_rtr() {
    let fixture = Fixture::with_config(|config| {
        config.port.as_mut().unwrap().address[0] = "192.0.2.9/24".parse().unwrap()
    });
    let qp = fixture.app.create_qp();
    let try_connect = |source_qpn: u32| {
        let socket = fixture
            .peer
            .connect((make_address(9).ip(), BY_HAND_PORT).into());
        socket.write(&encode_mpa_request(
            ENHANCED,
            2,
            &[
                &encode_ird_ord(0x8001, 0x8001)[..],
                b"rnic-qp1",
                &qp.id.0.to_be_bytes(),
                &source_qpn.to_be_bytes(),
            ]
            .concat(),
        ));
        fixture.run_until_idle();
        socket.read().get(16).map(|flags| flags & REJECT == 0)
    };
    assert_eq!(try_connect(55), None);
    move_to_rtr(&qp, 3, QpId(55));
    assert_eq!(try_connect(55), Some(false));
    qp.modify(QpState::Reset, QpChange::default());
    qp.modify(QpState::Init, QpChange::default());
    move_to_rtr(&qp, 2, QpId(55));
    assert_eq!(
        [try_connect(56), try_connect(55), try_connect(55)],
        [Some(false), Some(true), Some(false)]
    );
}

#[test]
fn error_is_reported_on_failing_work_request() {
    for (case, status) in [
        Status::RemoteAccess,
        Status::RemoteInvalidRequest,
        Status::RnrRetryExceeded,
    ]
    .into_iter()
    .enumerate()
    {
        let mut pair = Pair::new();
        let change = QpChange {
            rnr_retry: Some(2),
            access: Some(Access::REMOTE_WRITE),
            ..QpChange::default()
        };
        let [mut qp, _peer] = create_connected_qps(&mut pair, change);
        let (good, one) = (
            SendOp::Write(pair.memory[1].make_remote(0)),
            [pair.memory[0].make_sge(0, 1)],
        );
        let bad = [
            SendOp::Write(pair.memory[1].make_remote(65536)),
            SendOp::Read(pair.memory[1].make_remote(0)),
            SendOp::Send,
        ][case];
        (1..)
            .zip([good, bad, good])
            .for_each(|(id, op)| qp.post(id, op, &one));
        assert_eq!(
            pair.poll_results(&qp),
            [(1, Status::Success), (2, status), (3, Status::Flushed)]
        );
        assert_eq!(qp.query_status().state, QpState::Error);
    }
}

#[test]
fn destroyed_or_unreachable_peer_exceeds_retry_count() {
    let change = QpChange {
        timeout: Some(14),
        ..QpChange::default()
    };
    for case in 0..3 {
        let mut pair = Pair::new();
        let [mut qp, peer] = create_connected_qps(&mut pair, change);
        match case {
            0 => peer.app.call_ok(Request::DestroyQp(peer.id)),
            1 => pair.network.set_filter(|_, _| false),
            _ => {
                qp = pair.apps[0].create_qp();
                move_to_rtr(&qp, 2, QpId(12345));
                qp.modify(QpState::ReadyToSend, change);
            }
        }
        qp.post_receive(2, &[]);
        assert_eq!(pair.poll_results(&qp), []);
        qp.post(1, SendOp::Send, &[]);
        pair.network.run_for(11 * SECOND);
        assert_eq!(
            pair.poll_results(&qp),
            [(1, Status::RetryExceeded), (2, Status::Flushed)]
        );
        assert_eq!(qp.query_status().state, QpState::Error);
    }
}

/// `ibv_srq_pingpong` exits with Sends outstanding, and fails if it polls an error first.
#[test]
fn send_to_destroyed_peer_fails_only_after_an_adapter_would_have_retried() {
    for is_posted_first in [false, true] {
        let mut pair = Pair::new();
        let [mut qp, peer] = create_connected_qps(&mut pair, QpChange::default());
        if is_posted_first {
            qp.post(1, SendOp::Send, &[]);
        }
        peer.app.call_ok(Request::DestroyQp(peer.id));
        if !is_posted_first {
            pair.network.run_for(3 * SECOND);
            qp.post(1, SendOp::Send, &[]);
        }
        pair.network.run_for(Duration::from_millis(400));
        assert_eq!(pair.poll_results(&qp), []);
        pair.network.run_for(Duration::from_millis(150));
        assert_eq!(pair.poll_results(&qp), [(1, Status::RetryExceeded)]);
    }
}

#[test]
fn qps_reconnect_after_reset() {
    let mut pair = Pair::new();
    let mut qps = create_connected_qps(&mut pair, QpChange::default());
    for round in 0..3 {
        qps[1].post_receive(round, &[]);
        qps[1].post_receive(99, &[]);
        qps[0].post(round, SendOp::Send, &[]);
        assert_eq!(
            [pair.poll_results(&qps[0]), pair.poll_results(&qps[1])],
            [[(round, Status::Success)]; 2]
        );
        for qp in &qps {
            qp.modify(QpState::Reset, QpChange::default());
            qp.modify(QpState::Init, QpChange::default());
        }
        connect_qps(&mut pair, &qps, QpChange::default());
    }
}

/// Moves `qp` to RTS, with a `timeout` and `retry_cnt` that give the minimum of 2 s.
fn move_to_rts(qp: &TestQp, host: u8, peer: QpId) {
    move_to_rtr(qp, host, peer);
    let change = QpChange {
        timeout: Some(14),
        retry_count: Some(3),
        ..QpChange::default()
    };
    qp.modify(QpState::ReadyToSend, change);
}

#[test]
fn many_pairs_connect_with_one_attempt_each_and_wait_without_polling() {
    const PAIR_COUNT: usize = 400;
    // The host indices of the side that reaches RTS first, and of the other side.
    for hosts in [[0, 1], [1, 0], [0, 0]] {
        let mut pair = Pair::new();
        let frame_count = Rc::new(Cell::new(0));
        let counter = frame_count.clone();
        pair.network.set_filter(move |_, frame| {
            let is_ipv4 = frame[12..14] == [0x08, 0x00];
            counter.update(|count| count + usize::from(is_ipv4));
            true
        });
        let cqs = hosts.map(|host| pair.apps[host].create_cq(1024));
        let mut sides = [0, 1].map(|side| {
            let create_qp = |_| pair.apps[hosts[side]].create_qp_with(&cqs[side], |_| {});
            Vec::from_iter((0..PAIR_COUNT).map(create_qp))
        });
        let move_side_to_rts = |side: usize| {
            for (qp, peer) in sides[side].iter().zip(&sides[1 - side]) {
                move_to_rts(qp, hosts[1 - side] as u8 + 1, peer.id);
            }
        };
        move_side_to_rts(0);
        pair.network.run_for(SECOND);
        // A SYN and an RST for each QP with a remote peer.
        let remote_count = usize::from(hosts[0] != hosts[1]) * PAIR_COUNT;
        assert_eq!(frame_count.take(), 2 * remote_count);

        let count_polls = || pair.apps[hosts[0]].get_statistics().shards[0].polls;
        let poll_count = count_polls();
        pair.network.run_for(60 * SECOND);
        assert_eq!(frame_count.get(), 0);
        assert!(count_polls() - poll_count < 10);

        move_side_to_rts(1);
        for (side, qps) in sides.iter_mut().enumerate() {
            let op = SendOp::Write(pair.memory[hosts[1 - side]].make_remote(0));
            qps.iter_mut().for_each(|qp| qp.post(1, op, &[]));
        }
        pair.network.run_for(SECOND / 10);
        for cq in cqs {
            let statuses = Vec::from_iter(cq.drain().iter().map(|it| it.status));
            assert_eq!(statuses, [Status::Success; PAIR_COUNT]);
        }
        assert!(frame_count.get() <= 25 * PAIR_COUNT, "{frame_count:?}");
    }
}

#[test]
fn simultaneous_attempts_leave_one_connection() {
    for (early, delay_micros) in
        (0..2).flat_map(|early| (0..12).map(move |step| (early, step * 15)))
    {
        let mut pair = Pair::new();
        for node in 0..2 {
            pair.network.conditions_mut(node).delay = Duration::from_micros(20);
        }
        let qps = pair.apps.each_ref().map(App::create_qp);
        move_to_rts(&qps[early], 2 - early as u8, qps[1 - early].id);
        pair.network.run_for(Duration::from_micros(delay_micros));
        move_to_rts(&qps[1 - early], 1 + early as u8, qps[early].id);
        pair.network.run_for(SECOND / 10);
        assert_eq!(pair.apps.each_ref().map(App::count_connections), [1, 1]);
    }
}

#[test]
fn timeout_and_retry_cnt_bound_the_wait_from_the_first_post() {
    // The peer stays in INIT on this RNIC or on another; its host is absent; its frames are lost.
    for (host, is_link_up) in [(1, true), (2, true), (9, true), (2, false)] {
        // 4.096 µs * 2^timeout * (retry_cnt + 1), and at least 2 s.
        for (timeout, retry_count, expected_millis) in [(14, 3, 2000), (18, 4, 5369)] {
            let mut pair = Pair::new();
            let _resolved_neighbors = pair.connect_qps();
            pair.network.set_filter(move |_, _| is_link_up);
            let (mut qp, peer) = (
                pair.apps[0].create_qp(),
                pair.apps[usize::from(host == 2)].create_qp(),
            );
            move_to_rtr(&qp, host, peer.id);
            let change = QpChange {
                timeout: Some(timeout),
                retry_count: Some(retry_count),
                ..QpChange::default()
            };
            qp.modify(QpState::ReadyToSend, change);
            pair.network.run_for(3 * SECOND);
            qp.post(1, SendOp::Send, &[]);
            pair.network
                .run_for(Duration::from_millis(expected_millis - 30));
            assert_eq!(pair.poll_results(&qp), [], "host {host}");
            assert_eq!(
                pair.poll_results(&qp),
                [(1, Status::RetryExceeded)],
                "host {host}"
            );
        }
    }
}

#[test]
fn posted_wqe_retries_lost_connection_attempt() {
    let mut pair = Pair::new();
    let mut qps = pair.apps.each_ref().map(App::create_qp);
    pair.network.set_filter(|_, _| false);
    move_to_rts(&qps[0], 2, qps[1].id);
    move_to_rts(&qps[1], 1, qps[0].id);
    pair.network.run_for(60 * SECOND);
    pair.network.set_filter(|_, _| true);
    qps[1].post(1, SendOp::Write(pair.memory[0].make_remote(0)), &[]);
    assert_eq!(pair.poll_results(&qps[1]), [(1, Status::Success)]);
}
