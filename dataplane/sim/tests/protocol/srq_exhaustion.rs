//! Two streams, X and Y, share an SRQ of 16 WQEs. Whatever X does, Y's Sends complete and no WQE
//! leaks.

use rnic_queues::{RqProducer, SrqId};

use crate::support::*;

struct Scenario {
    x: Stream,
    y: Stream,
    id: SrqId,
    srq: RqProducer,
}

impl Scenario {
    fn new(fixture: Fixture, wqe_count: u64, limit: impl FnOnce(&mut QpInitAttributes)) -> Self {
        let (id, srq) = fixture.app.create_srq(16);
        let x = fixture
            .app
            .create_qp_with(&fixture.app.create_cq(64), |new| {
                new.srq = Some(id);
                limit(new);
            });
        let y = fixture
            .app
            .create_qp_with(&fixture.app.create_cq(64), |new| new.srq = Some(id));
        let [x, y] = [x, y].map(|qp| fixture.open_stream_on(qp, &Params::default()));
        let mut scenario = Self { x, y, id, srq };
        scenario.post_receives(wqe_count);
        scenario
    }

    fn post_receives(&mut self, wqe_count: u64) {
        (0..wqe_count).for_each(|id| {
            self.srq
                .post(
                    id,
                    &[self.x.fixture.memory.make_sge(id as usize * 100, 100)],
                )
                .unwrap()
        });
    }

    /// Asserts that the SRQ has exactly `remaining` WQEs, by sending one more than that on Y.
    fn assert_remaining_wqes(&mut self, first_msn: u32, remaining: u32) {
        self.y.send(
            &(0..=remaining)
                .map(|n| encode_send(first_msn.wrapping_add(n), b"y"))
                .collect::<Vec<_>>(),
        );
        let results = self.y.poll_results();
        assert!(
            results.len() == remaining as usize && results.iter().all(|it| it.1 == Status::Success),
            "{results:?}"
        );
    }
}

fn encode_sends(count: u32, last: bool) -> Vec<Vec<u8>> {
    (1..=count)
        .map(|msn| encode_send_segment(msn, 0, last, b"x"))
        .collect()
}

#[test] // DDP-12
fn invalid_msn_claims_no_srq_wqe() {
    for (first, step) in [(1, 1000), (1, u32::MAX), (u32::MAX, 1000), (0, u32::MAX)] {
        let mut scenario = Scenario::new(
            Fixture::with_config(|config| config.rdma.first_msn = Some(first)),
            16,
            |_| {},
        );
        scenario
            .x
            .send(&[encode_send(first.wrapping_add(step), b"x")]);
        assert_eq!(
            (
                scenario.x.expect_terminate_code(),
                scenario.x.poll_results()
            ),
            ([0x12, 0x03], vec![])
        );
        scenario.assert_remaining_wqes(first, 16);
    }
}

#[test] // SEC-7
fn exceeding_hard_limit_terminates() {
    for last in [true, false] {
        let mut scenario = Scenario::new(Fixture::new(), 16, |new| new.shared_hard_limit = Some(4));
        scenario.x.send(&encode_sends(5, last));
        assert_eq!(
            (
                scenario.x.expect_terminate_code(),
                scenario.x.poll_results().len()
            ),
            ([0x12, 0x02], 4)
        );
        scenario.assert_remaining_wqes(1, 12);
    }
}

#[test] // SEC-7
fn returned_wqes_do_not_count_against_hard_limit() {
    let mut scenario = Scenario::new(Fixture::new(), 16, |new| new.shared_hard_limit = Some(4));
    scenario.x.send(&encode_sends(4, true));
    scenario.x.qp.return_receives(1);
    scenario.x.send(&[encode_send(5, b"x")]);
    assert_eq!(
        (scenario.x.poll_results().len(), scenario.x.is_alive()),
        (5, true)
    );
}

#[test] // SEC-7, VERB-9
fn soft_limit_and_srq_limit_each_raise_one_event() {
    let mut scenario = Scenario::new(Fixture::new(), 16, |new| {
        (new.shared_soft_limit, new.shared_hard_limit) = (Some(4), Some(8))
    });
    let app = scenario.x.fixture.app.clone();
    app.call_ok(Request::SetSrqLimit(scenario.id, 12));
    scenario.x.send(&encode_sends(7, true));
    assert_eq!(
        app.take_event_count(&AsyncEvent::Qp(scenario.x.qp.id, QpEvent::ReceiveLimit)),
        1
    );
    assert_eq!(
        (
            app.take_event_count(&AsyncEvent::SrqLimit(scenario.id)),
            scenario.x.poll_results().len()
        ),
        (1, 7)
    );
    app.call_ok(Request::SetSrqLimit(scenario.id, 2));
    scenario.assert_remaining_wqes(1, 9);
    assert_eq!(app.take_event_count(&AsyncEvent::SrqLimit(scenario.id)), 1);
}

#[test] // VERB-8
fn reset_or_stalled_stream_flushes_only_claimed_wqes() {
    for is_reset in [true, false] {
        let mut scenario = Scenario::new(Fixture::new(), 16, |_| {});
        scenario.x.send(&encode_sends(2, false));
        is_reset.then(|| scenario.x.socket.tcp().abort());
        scenario.x.fixture.run_for(11 * SECOND);
        assert_eq!(
            scenario.x.poll_results(),
            [(0, Status::Flushed, 0), (1, Status::Flushed, 0)]
        );
        scenario.assert_remaining_wqes(1, 14);
    }
}

#[test]
fn slow_sender_cannot_hold_srq_wqe_past_timeout() {
    let mut scenario = Scenario::new(Fixture::new(), 16, |_| {});
    for offset in 0..4 {
        scenario
            .x
            .send(&[encode_send_segment(1, offset, false, b"x")]);
        scenario.x.fixture.run_for(3 * SECOND);
    }
    assert_eq!(scenario.x.poll_results(), [(0, Status::Flushed, 0)]);
}

#[test]
fn incomplete_messages_cannot_drain_srq_by_default() {
    let mut scenario = Scenario::new(Fixture::new(), 16, |_| {});
    scenario.x.send(&encode_sends(16, false));
    assert_eq!(
        (
            scenario.x.expect_terminate_code(),
            scenario.x.poll_results().len()
        ),
        ([0x12, 0x02], 4)
    );
    scenario.assert_remaining_wqes(1, 12);
}

#[test]
fn send_to_empty_srq_blocks_only_its_stream() {
    let mut scenario = Scenario::new(Fixture::new(), 0, |_| {});
    let memory = scenario.x.fixture.memory.clone();
    scenario.x.send(&[
        encode_send(1, b"x"),
        encode_write(memory.make_remote(5000), b"x"),
    ]);
    scenario
        .y
        .send(&[encode_write(memory.make_remote(5001), b"y")]);
    scenario.x.fixture.run_for(20 * SECOND);
    assert_eq!(memory.read_bytes(5000, 2), b"\0y");

    scenario.post_receives(2);
    scenario.x.fixture.run_for(SECOND / 50);
    assert_eq!(
        (scenario.x.poll_results().len(), memory.read_bytes(5000, 2)),
        (1, b"xy".into())
    );
    scenario.assert_remaining_wqes(1, 1);

    // Y's second Send now waits for a receive WQE, which is never posted.
    scenario.x.fixture.run_for(31 * SECOND);
    assert_eq!(
        scenario
            .y
            .qp
            .take_disconnected_event()
            .flatten()
            .map(|message| message.contains("receive")),
        Some(true)
    );
    assert!(scenario.x.is_alive());
}
