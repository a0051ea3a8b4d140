//! A peer that is stopped, as at a breakpoint, keeps its connections.

use super::*;

const STOP_DURATION: Duration = Duration::from_secs(600);

impl Machine {
    /// Runs for `STOP_DURATION` while application `index` is stopped, and then resumes it.
    fn run_with_stopped_app(&mut self, index: usize) {
        self.apps[index].set_stopped(true);
        self.run_for(STOP_DURATION);
        self.apps[index].set_stopped(false);
    }
}

#[test]
fn idle_connection_survives() {
    for (mode, stopped_index) in MODES.into_iter().flat_map(|mode| [(mode, 0), (mode, 1)]) {
        let mut machine = Machine::new();
        let mut qps = machine.connect(mode, [0, 1]);
        machine.verify_sends(&mut qps, LONG_LEN);
        machine.run_with_stopped_app(stopped_index);
        machine.verify_sends(&mut qps, LONG_LEN);
    }
}

#[test]
fn outstanding_work_completes_after_responder_or_requester_resumes() {
    let cases = [(64, 0), (64, 1), (LONG_LEN, 0), (LONG_LEN, 1)];
    for (mode, (len, stopped_index)) in MODES
        .into_iter()
        .flat_map(|mode| cases.map(|it| (mode, it)))
    {
        let mut machine = Machine::new();
        let [mut requester, mut responder] = machine.connect(mode, [0, 1]);
        let source = create_pattern_mr(&requester.app, len);
        let [read_sink, write_sink, send_sink] =
            [0, 1, 1].map(|index| machine.apps[index].create_mr(len, ALL_ACCESS));
        let remote = write_sink.make_remote(0);
        responder.post_receive(0, &[send_sink.make_sge(0, len)]);
        requester.post(1, SendOp::Write(remote), &[source.make_sge(0, len)]);
        requester.post(2, SendOp::Read(remote), &[read_sink.make_sge(0, len)]);
        requester.post(3, SendOp::Send, &[source.make_sge(0, len)]);
        machine.run_with_stopped_app(stopped_index);
        assert_eq!(drain_results(&requester), []);
        machine.run_for(10 * MILLISECOND);
        assert_eq!(
            drain_results(&requester),
            [1, 2, 3].map(|id| (id, Status::Success)),
            "{mode:?}"
        );
        assert_eq!(drain_results(&responder), [(0, Status::Success)]);
        for sink in [read_sink, write_sink, send_sink] {
            assert!(sink.memory.to_vec() == make_pattern(len));
        }
    }
}

#[test]
fn sender_stopped_within_message_keeps_its_srq_wqe() {
    for mode in MODES {
        let mut machine = Machine::new();
        let [sender, receiver, _] = machine.apps.clone();
        let (srq_id, mut srq) = receiver.create_srq(2);
        let srq_qp = receiver.create_qp_with(&receiver.create_cq(8), |new| new.srq = Some(srq_id));
        let mut qps = [sender.create_qp(), srq_qp];
        machine.connect_qps(mode, &mut qps, 1);
        let source = create_pattern_mr(&sender, LONG_LEN);
        let target = receiver.create_mr(LONG_LEN, ALL_ACCESS);
        srq.post(1, &[target.make_sge(0, LONG_LEN)]).unwrap();
        qps[0].post(2, SendOp::Send, &[source.make_sge(0, LONG_LEN)]);
        machine.run_with_stopped_app(0);
        assert_eq!(target.read_bytes(0, 100), make_pattern(100));
        assert_eq!(drain_results(&qps[1]), []);
        machine.run_for(MILLISECOND);
        assert_eq!(drain_results(&qps[1]), [(1, Status::Success)], "{mode:?}");
        assert_eq!(drain_results(&qps[0]), [(2, Status::Success)], "{mode:?}");
        assert!(target.memory.to_vec() == make_pattern(LONG_LEN));
    }
}

#[test]
fn receiver_stopped_during_rnr_wait_gets_send_after_it_resumes() {
    // With acknowledgments, the first RNR NAK is sent after 5 ms. The second case stops just after it.
    for (mode, is_between_attempts) in MODES
        .into_iter()
        .flat_map(|mode| [(mode, false), (mode, true)])
    {
        let mut machine = Machine::new();
        let [mut sender, mut receiver] = machine.connect(mode, [0, 1]);
        sender.post(1, SendOp::Send, &[]);
        machine.run_for(MILLISECOND);
        if is_between_attempts {
            sender.app.set_stopped(true);
            machine.run_for(20 * MILLISECOND);
            sender.app.set_stopped(false);
        }
        machine.run_with_stopped_app(1);
        // The shard's thread resumes before the application's does.
        machine.run_for(MILLISECOND);
        receiver.post_receive(2, &[]);
        machine.run_for(SECOND);
        assert_eq!(drain_results(&sender), [(1, Status::Success)], "{mode:?}");
        assert_eq!(drain_results(&receiver), [(2, Status::Success)], "{mode:?}");
    }
}

#[test]
fn out_of_band_setup_survives_stop_at_any_step() {
    for (step_count, stopped_index, sender_index) in
        (0..12).flat_map(|count| [(count, 0, 0), (count, 0, 1), (count, 1, 0), (count, 1, 1)])
    {
        let mut machine = Machine::new();
        let mut qps = [0, 1].map(|index| machine.apps[index].create_qp());
        qps[1 - sender_index].post_receive(1, &[]);
        start_out_of_band(&qps[0], &qps[1]);
        start_out_of_band(&qps[1], &qps[0]);
        qps[sender_index].post(2, SendOp::Send, &[]);
        machine.run_for(step_count * Duration::from_nanos(500));
        machine.run_with_stopped_app(stopped_index);
        machine.run_for(15 * SECOND);
        let results = [1 - sender_index, sender_index].map(|index| drain_results(&qps[index]));
        assert_eq!(
            results,
            [[(1, Status::Success)], [(2, Status::Success)]],
            "step_count {step_count}, stopped_index {stopped_index}: {:?}",
            qps[sender_index].query_status()
        );
        machine.assert_end_count(2);
    }
}

#[test]
fn out_of_band_qp_waits_for_peer_that_stopped_in_rts() {
    let mut machine = Machine::new();
    let mut qps = [0, 1].map(|index| machine.apps[index].create_qp());
    qps[1].post_receive(1, &[]);
    start_out_of_band(&qps[1], &qps[0]);
    qps[1].app.set_stopped(true);
    start_out_of_band(&qps[0], &qps[1]);
    qps[0].post(2, SendOp::Send, &[]);
    machine.run_with_stopped_app(1);
    machine.run_for(MILLISECOND);
    assert_eq!(
        qps.each_ref().map(drain_results),
        [[(2, Status::Success)], [(1, Status::Success)]]
    );
}

#[test]
fn connect_to_stopped_listener_times_out_and_is_freed_when_it_resumes() {
    let mut machine = Machine::new();
    let qp = machine.apps[0].create_qp();
    qp.start_connect(get_address(1), Params::default());
    machine.run_with_stopped_app(1);
    assert_eq!(take_failure(&qp.app), Some(Failure::TimedOut));
    machine.run_for(MILLISECOND);
    machine.assert_end_count(0);
}

#[test]
fn completed_send_is_delivered_after_sender_disconnects_from_stopped_peer() {
    let mut machine = Machine::new();
    let [mut sender, mut receiver] = machine.connect(Mode::RdmaCm, [0, 1]);
    receiver.post_receive(1, &[]);
    receiver.app.set_stopped(true);
    sender.post(2, SendOp::Send, &[]);
    sender.app.call_ok(Request::Disconnect(sender.endpoint));
    machine.run_with_stopped_app(1);
    assert_eq!(drain_results(&sender), [(2, Status::Success)]);
    machine.run_for(MILLISECOND);
    assert_eq!(drain_results(&receiver), [(1, Status::Success)]);
    assert_eq!(receiver.take_disconnected_event(), Some(None));
    machine.assert_end_count(0);
}
