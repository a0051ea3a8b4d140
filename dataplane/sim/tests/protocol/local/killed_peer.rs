//! A peer that is killed between two poll iterations.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;

const SEND_COUNT: usize = 8;

/// Posts Sends from application 0 to application 1, schedules both at random, and kills one.
/// Returns the numbers of successful Sends and receives.
fn run_with_kill(seed: u64, mode: Mode, killed_index: usize) -> [usize; 2] {
    let (mut random, mut machine) = (SmallRng::seed_from_u64(seed), Machine::new());
    let mut qps = machine.connect(mode, [0, 1]);
    let len = *[8, 3000, 70_000, LONG_LEN].choose(&mut random).unwrap();
    let source = create_pattern_mr(&qps[0].app, len + SEND_COUNT);
    let target = qps[1].app.create_mr(SEND_COUNT * len, ALL_ACCESS);
    for index in 0..SEND_COUNT {
        qps[1].post_receive(index as u64, &[target.make_sge(index * len, len)]);
    }
    let mut posted_count = 0;
    for _ in 0..random.random_range(1..2 * SEND_COUNT) {
        if posted_count < SEND_COUNT && random.random_bool(0.7) {
            qps[0].post(
                posted_count as u64,
                SendOp::Send,
                &[source.make_sge(posted_count, len)],
            );
            posted_count += 1;
        }
        qps.iter()
            .for_each(|qp| qp.app.set_stopped(random.random()));
        machine.run_for(Duration::ZERO);
        qps.iter().for_each(|qp| qp.app.set_stopped(false));
    }
    let mut results = qps.each_ref().map(drain_results);
    qps[killed_index].app.close_session();
    machine.run_for(10 * MILLISECOND + get_retry_duration(mode));
    let survivor = &qps[1 - killed_index];
    results[1 - killed_index].extend(drain_results(survivor));
    machine.assert_end_count(0);
    assert!(survivor.app.list_peer_memory().is_empty());
    if mode != Mode::OutOfBand {
        assert!(survivor.take_disconnected_event().is_some());
    }
    // An out-of-band QP without send WQEs does not notice that its peer is gone.
    match (killed_index, mode) {
        (0, Mode::OutOfBand) => {}
        (0, _) => assert_eq!(results[1].len(), SEND_COUNT, "seed {seed}"),
        _ => assert_eq!(results[0].len(), posted_count, "seed {seed}"),
    }
    let counts = results.map(|results| {
        assert!(results.iter().map(|it| it.0).eq(0..results.len() as u64));
        assert!(results.is_sorted_by_key(|it| it.1 != Status::Success));
        results.iter().filter(|it| it.1 == Status::Success).count()
    });
    for index in 0..counts[1] {
        assert!(target.read_bytes(index * len, len) == source.read_bytes(index, len));
    }
    counts
}

/// How long send WQEs stay posted after the loss of the peer.
fn get_retry_duration(mode: Mode) -> Duration {
    match mode {
        Mode::OutOfBand => 500 * MILLISECOND,
        _ => Duration::ZERO,
    }
}

#[test]
fn completed_sends_of_killed_sender_are_delivered() {
    for mode in MODES {
        let mut completed_total = 0;
        for seed in 0..40 {
            let [completed_count, delivered_count] = run_with_kill(seed, mode, 0);
            assert!(delivered_count >= completed_count, "{mode:?}, seed {seed}");
            completed_total += completed_count;
        }
        assert!(completed_total > 0);
    }
}

#[test]
fn sends_that_killed_receiver_accepted_succeed() {
    for mode in MODES {
        let mut accepted_total = 0;
        for seed in 0..40 {
            let [completed_count, accepted_count] = run_with_kill(seed, mode, 1);
            match mode {
                Mode::RdmaCm => assert!(completed_count >= accepted_count, "seed {seed}"),
                _ => assert_eq!(completed_count, accepted_count, "{mode:?}, seed {seed}"),
            }
            accepted_total += accepted_count;
        }
        assert!(accepted_total > 0);
    }
}

#[test]
fn unacknowledged_write_to_killed_peer_fails() {
    for mode in MODES {
        let mut machine = Machine::new();
        let [mut writer, target] = machine.connect(mode, [0, 1]);
        let [source, sink] = [0, 1].map(|index| machine.apps[index].create_mr(64, ALL_ACCESS));
        target.app.set_stopped(true);
        writer.post(
            1,
            SendOp::Write(sink.make_remote(0)),
            &[source.make_sge(0, 64)],
        );
        machine.run_for(MILLISECOND);
        assert_eq!(drain_results(&writer), []);
        target.app.close_session();
        machine.run_for(MILLISECOND + get_retry_duration(mode));
        let results = drain_results(&writer);
        assert!(
            matches!(results[..], [(1, status)] if status != Status::Success),
            "{mode:?}: {results:?}"
        );
    }
}

#[test]
fn kill_at_any_step_of_setup_is_reported_and_frees_everything() {
    for (step_count, killed_index) in (0..12).flat_map(|count| [(count, 0), (count, 1)]) {
        let mut machine = Machine::new();
        let [active, mut passive] = [0, 1].map(|index| machine.apps[index].create_qp());
        let [mut first, mut second] = [0, 1].map(|index| machine.apps[index].create_qp());
        active.start_connect(get_address(1), Params::default());
        start_out_of_band(&first, &second);
        start_out_of_band(&second, &first);
        for _ in 0..step_count {
            machine.run_for(Duration::ZERO);
            passive.try_accept(&Params::default());
        }
        machine.apps[killed_index].close_session();
        let survivor = if killed_index == 0 {
            &mut second
        } else {
            &mut first
        };
        survivor.post(1, SendOp::Send, &[]);
        machine.run_for(30 * SECOND);
        let results = drain_results(survivor);
        assert!(
            matches!(results[..], [(1, status)] if status != Status::Success),
            "step_count {step_count}: {results:?}"
        );
        if killed_index == 1 {
            assert!(
                take_failure(&active.app).is_some() || active.take_disconnected_event().is_some()
            );
        }
        machine.assert_end_count(0);
        assert!(survivor.app.list_peer_memory().is_empty());
    }
}
