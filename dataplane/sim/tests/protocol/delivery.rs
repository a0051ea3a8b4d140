//! A Send that completed successfully is delivered, however late its receive WQE is posted.

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum SenderAction {
    Stays,
    Disconnects,
    Aborts,
    DestroysQp,
    Exits,
    /// The sender's RNIC stops responding, so TCP times out.
    LosesPower,
    /// A new RNIC at the sender's address answers keepalives with an RST.
    Reboots,
}

impl SenderAction {
    const ALL: [Self; 7] = [
        Self::Stays,
        Self::Disconnects,
        Self::Aborts,
        Self::DestroysQp,
        Self::Exits,
        Self::LosesPower,
        Self::Reboots,
    ];

    fn apply(self, network: &mut Network, sender: &TestQp) {
        let app = &sender.app;
        match self {
            Self::Stays => {}
            Self::Disconnects => app.call_ok(Request::Disconnect(sender.endpoint)),
            Self::Aborts => app.call_ok(Request::Abort(sender.endpoint)),
            Self::DestroysQp => app.call_ok(Request::DestroyQp(sender.id)),
            Self::Exits => app.close_session(),
            Self::LosesPower => network.set_filter(|_, _| false),
            Self::Reboots => drop(network.restart(0, rnic_sim::create_config(1, 1))),
        }
    }
}

fn count_successes(qp: &TestQp) -> usize {
    let completions = qp.cq.drain();
    let is_success = |it: &&Completion| it.status == Status::Success;
    completions.iter().filter(is_success).count()
}

/// Posts one receive WQE at a time, and checks the payload of `count` Sends of `len` bytes.
fn receive_sends(
    pair: &mut Pair,
    receiver: &mut TestQp,
    count: usize,
    len: usize,
    action: SenderAction,
) {
    for index in 0..count as u64 {
        pair.memory[1].memory.write(0, &vec![0; len]);
        receiver.post_receive(index, &[pair.memory[1].make_sge(0, len)]);
        let completion = (pair.network).run_until(SECOND, || receiver.cq.drain().pop());
        assert_eq!(
            completion.map(|it| (it.wr_id, it.status)),
            Some((index, Status::Success)),
            "{action:?}, {count} Sends of {len} bytes"
        );
        assert_eq!(pair.memory[1].read_bytes(0, len), make_pattern(len));
    }
}

#[test]
fn completed_sends_outlive_the_sender_and_every_timeout() {
    // The second load exceeds the receive window and the send buffer together.
    for (posted_count, len) in [(3, 100), (20, 40_000)] {
        for action in SenderAction::ALL {
            let mut pair = Pair::new();
            let [mut sender, mut receiver] = pair.connect_qps();
            pair.memory[0].memory.write(0, &make_pattern(len));
            for index in 0..posted_count {
                sender.post(index, SendOp::Send, &[pair.memory[0].make_sge(0, len)]);
            }
            pair.network.run_for(SECOND / 10);
            let completed_count = count_successes(&sender);
            assert!(completed_count >= 3);
            action.apply(&mut pair.network, &sender);
            pair.network.run_for(70 * SECOND);
            let is_alive = action == SenderAction::Stays;
            assert_eq!(
                receiver.take_disconnected_event().is_none(),
                is_alive,
                "{action:?}"
            );

            if is_alive {
                receive_sends(&mut pair, &mut receiver, posted_count as usize, len, action);
                assert_eq!(
                    completed_count + count_successes(&sender),
                    posted_count as usize
                );
            } else {
                receive_sends(&mut pair, &mut receiver, completed_count, len, action);
            }
        }
    }
}

#[test]
fn abort_retransmits_completed_sends_before_the_rst() {
    let mut pair = Pair::new();
    let [mut sender, mut receiver] = pair.connect_qps();
    pair.network.run_for(SECOND / 10);
    pair.network.set_filter(|_, _| false);
    pair.memory[0].memory.write(0, &make_pattern(100));
    sender.post(1, SendOp::Send, &[pair.memory[0].make_sge(0, 100)]);
    assert_eq!(pair.poll_results(&sender), [(1, Status::Success)]);
    sender.app.call_ok(Request::Abort(sender.endpoint));
    pair.network.run_for(SECOND / 10);
    pair.network.set_filter(|_, _| true);
    pair.network.run_for(3 * SECOND);
    assert!(
        receiver
            .take_disconnected_event()
            .flatten()
            .unwrap()
            .contains("reset")
    );
    receive_sends(&mut pair, &mut receiver, 1, 100, SenderAction::Aborts);
}

#[test]
fn disconnected_receiver_flushes_sends_and_closes_after_last_delivery() {
    let mut pair = Pair::new();
    let [mut sender, mut receiver] = pair.connect_qps();
    sender.post(1, SendOp::Send, &[]);
    sender.app.call_ok(Request::Disconnect(sender.endpoint));
    pair.network.run_for(2 * SECOND);
    assert_eq!(receiver.take_disconnected_event(), Some(None));

    receiver.post(2, SendOp::Send, &[]);
    assert_eq!(pair.poll_results(&receiver), [(2, Status::Flushed)]);
    receiver.post_receive(3, &[]);
    receiver.post_receive(4, &[]);
    assert_eq!(
        pair.poll_results(&receiver),
        [(3, Status::Success), (4, Status::Flushed)]
    );
    assert_eq!(receiver.query_status().state, QpState::Error);
    assert_eq!(receiver.take_disconnected_event(), None);
    assert_eq!(pair.apps.each_ref().map(App::count_connections), [0, 0]);
}

#[test]
fn receiver_releases_undelivered_sends_by_disconnecting() {
    let mut pair = Pair::new();
    let [mut sender, receiver] = pair.connect_qps();
    sender.post(1, SendOp::Send, &[]);
    sender.app.call_ok(Request::Disconnect(sender.endpoint));
    pair.network.run_for(30 * SECOND);
    assert_eq!(receiver.app.count_connections(), 1);
    receiver.app.call_ok(Request::Disconnect(receiver.endpoint));
    pair.network.run_for(SECOND / 10);
    assert_eq!(receiver.query_status().state, QpState::Error);
    assert_eq!(receiver.app.count_connections(), 0);
}

#[test]
fn foreign_peers_send_outlasts_receive_wait_after_its_fin_or_rst() {
    for is_reset in [false, true] {
        for delay in [25, 300] {
            let fixture = Fixture::new();
            let params = Params {
                infinite_rnr_retry: true,
                ..Params::default()
            };
            let mut stream = fixture.open_stream_on(fixture.app.create_qp(), &params);
            stream.send(&[encode_untagged(SEND, true, 0, 1, 0, &[])]);
            match is_reset {
                true => stream.socket.tcp().abort(),
                false => stream.socket.tcp().close(),
            }
            fixture.run_for(delay * SECOND);
            stream.post_receives(1);
            stream.qp.ring_doorbell();
            fixture.run_for(SECOND / 10);
            assert_eq!(stream.poll_results(), [(0, Status::Success, 0)]);
        }
    }
}
