//! Setup and teardown between correct applications.

use rnic_queues::RingSegment;

use super::*;

#[test]
fn sends_use_ring_between_two_applications_and_within_one() {
    for (mode, indices) in MODES
        .into_iter()
        .flat_map(|mode| [[0, 1], [1, 0], [0, 0]].map(|it| (mode, it)))
    {
        let mut machine = Machine::new();
        let mut qps = machine.connect(mode, indices);
        for len in [0, 64, LONG_LEN] {
            machine.verify_sends(&mut qps, len);
        }
        // Only local shards have peers, and a connection within one application has two.
        let peer_counts = machine
            .apps
            .each_ref()
            .map(|app| app.list_peer_memory().len());
        assert_eq!(
            peer_counts,
            if indices == [0, 0] {
                [2, 0, 0]
            } else {
                [1, 1, 0]
            }
        );
        machine.assert_end_count(2);
    }
}

#[test]
fn application_without_local_shard_is_reached_over_tcp() {
    for (mode, passive_index) in MODES.into_iter().flat_map(|mode| [(mode, 0), (mode, 3)]) {
        let mut machine = Machine::new();
        machine.owner.listen(get_address(3).port());
        let mut qps = [machine.owner.create_qp(), machine.apps[0].create_qp()];
        qps.rotate_left(usize::from(passive_index == 3));
        machine.connect_qps(mode, &mut qps, passive_index);
        machine.verify_sends(&mut qps, 64);
        assert!(machine.apps[0].list_peer_memory().is_empty());
    }
}

#[test]
fn qp_connected_to_itself_receives_its_own_sends() {
    let mut machine = Machine::new();
    let (app, len) = (machine.apps[0].clone(), 10 * LONG_LEN);
    let (source, target) = (create_pattern_mr(&app, len), app.create_mr(len, ALL_ACCESS));
    let mut qp = app.create_qp();
    start_out_of_band(&qp, &qp);
    qp.post_receive(1, &[target.make_sge(0, len)]);
    qp.post(2, SendOp::Send, &[source.make_sge(0, len)]);
    machine.run_for(10 * MILLISECOND);
    assert_eq!(
        drain_results(&qp),
        [(1, Status::Success), (2, Status::Success)]
    );
    assert!(target.memory.to_vec() == make_pattern(len));
    // These FPDUs do not fill a record, so the echo splits some of them between two laps.
    for _ in 0..4 {
        target.memory.write(0, &vec![0; len]);
        for index in 0..30 {
            qp.post_receive(1, &[target.make_sge(index * 25_000, 25_000)]);
            qp.post(2, SendOp::Send, &[source.make_sge(index * 25_000, 25_000)]);
        }
        machine.run_for(10 * MILLISECOND);
        let statuses = Vec::from_iter(qp.cq.drain().iter().map(|it| it.status));
        assert_eq!(statuses, [Status::Success; 60]);
        assert!(target.read_bytes(0, 30 * 25_000) == make_pattern(30 * 25_000));
    }
    assert_eq!(app.list_peer_memory().len(), 2);
    app.call_ok(Request::DestroyQp(qp.id));
    machine.run_for(MILLISECOND);
    machine.assert_end_count(0);
}

#[test]
fn reject_delivers_private_data_and_qp_can_connect_again() {
    let mut machine = Machine::new();
    let mut qps = [0, 1].map(|index| machine.apps[index].create_qp());
    qps[0].start_connect(get_address(1), Params::default());
    machine.run_for(MILLISECOND);
    let endpoint = qps[1].app.take_event(|event| match event {
        AsyncEvent::Request { endpoint, .. } => Some(*endpoint),
        _ => None,
    });
    (qps[1].app).call_ok(Request::Reject(endpoint.unwrap(), b"busy".to_vec()));
    machine.run_for(MILLISECOND);
    let failure = take_failure(&qps[0].app);
    assert!(
        matches!(&failure, Some(Failure::Rejected(peer)) if peer.private_data == b"busy"),
        "{failure:?}"
    );
    machine.assert_end_count(0);
    machine.connect_qps(Mode::RdmaCm, &mut qps, 1);
    machine.verify_sends(&mut qps, 64);
}

#[test]
fn connect_without_listener_is_refused_within_one_second() {
    let mut machine = Machine::new();
    let qp = machine.apps[0].create_qp();
    qp.start_connect(get_address(3), Params::default());
    machine.run_for(SECOND);
    assert_eq!(take_failure(&qp.app), Some(Failure::Refused));
    machine.assert_end_count(0);
}

#[test]
fn listener_that_starts_late_gets_waiting_request() {
    for has_local_shard in [true, false] {
        let mut machine = Machine::new();
        let listener = if has_local_shard {
            &machine.apps[1]
        } else {
            &machine.owner
        };
        let mut qps = [machine.apps[0].create_qp(), listener.create_qp()];
        qps[0].start_connect(get_address(3), Params::default());
        machine.run_for(100 * MILLISECOND);
        qps[1].app.listen(get_address(3).port());
        machine.run_for(SECOND);
        if has_local_shard {
            qps[1]
                .try_accept(&Params::default())
                .expect("the request is reported");
            machine.run_for(MILLISECOND);
            machine.verify_sends(&mut qps, 64);
        } else {
            // The attempt is on a local shard, so only a new one can reach this listener.
            assert_eq!(take_failure(&qps[0].app), Some(Failure::Refused));
            machine.connect_qps(Mode::RdmaCm, &mut qps, 3);
        }
    }
}

#[test]
fn send_without_receive_waits_for_one() {
    for (mode, len) in MODES
        .into_iter()
        .flat_map(|mode| [(mode, 64), (mode, LONG_LEN)])
    {
        let mut machine = Machine::new();
        println!("{mode:?}, len {len}");
        let [mut sender, mut receiver] = machine.connect(mode, [0, 1]);
        let source = create_pattern_mr(&sender.app, len);
        let target = receiver.app.create_mr(len, ALL_ACCESS);
        sender.post(1, SendOp::Send, &[source.make_sge(0, len)]);
        machine.run_for(SECOND);
        assert_eq!(drain_results(&receiver), []);
        receiver.post_receive(2, &[target.make_sge(0, len)]);
        machine.run_for(SECOND);
        assert_eq!(drain_results(&receiver), [(2, Status::Success)], "{mode:?}");
        assert_eq!(drain_results(&sender), [(1, Status::Success)], "{mode:?}");
        assert!(target.memory.to_vec() == make_pattern(len));
    }
}

#[test]
fn acknowledged_send_fails_after_receive_timeout() {
    let mut machine = Machine::new();
    let [mut sender, _receiver] = machine.connect(Mode::Acknowledged, [0, 1]);
    sender.post(1, SendOp::Send, &[]);
    machine.run_for(29 * SECOND);
    assert_eq!(drain_results(&sender), []);
    machine.run_for(2 * SECOND);
    assert_eq!(drain_results(&sender), [(1, Status::RnrRetryExceeded)]);
    machine.assert_end_count(0);
}

#[test]
fn slots_are_reused_and_pair_is_freed_with_either_application() {
    let connection_count = RingSegment::SLOT_COUNT as usize + 1;
    for closed_index in 0..2 {
        let mut machine = Machine::new();
        for mode in MODES {
            let mut connections: Vec<_> = (0..connection_count)
                .map(|_| machine.connect(mode, [0, 1]))
                .collect();
            connections
                .iter_mut()
                .for_each(|qps| machine.verify_sends(qps, 64));
            machine.assert_end_count(2 * connection_count);
            for qp in connections.iter().map(|qps| &qps[closed_index]) {
                qp.app.call_ok(Request::DestroyQp(qp.id));
            }
            machine.run_for(MILLISECOND);
            machine.assert_end_count(0);
            let peers = machine.apps[0].list_peer_memory();
            assert_eq!(
                Vec::from_iter(peers.iter().map(|peer| peer.segments.len())),
                [2]
            );
        }
        machine.apps[closed_index].close_session();
        machine.run_for(MILLISECOND);
        assert!(machine.apps[1 - closed_index].list_peer_memory().is_empty());
    }
}
