//! Application 1 is faulty. The connection between applications 0 and 2 must not notice.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rnic_protocol::{Cursor, Inspect, ShardEvent};
use rnic_queues::RingSegment;
use rnic_shard::{CloseReason, ConnId, QpDisposition};
use rnic_sim::PeerMemory;

use super::*;

/// The offset of the first slot's buffers in a segment. The headers precede them.
const BUFFERS_OFFSET: usize =
    RingSegment::LEN - 2 * RingSegment::SLOT_COUNT as usize * RingEnd::CAPACITY;
/// Covers both headers of the first slot.
const HEADERS_LEN: usize = 1024;

/// Overwrites words that the first connection of a pair uses.
fn corrupt_memory(random: &mut SmallRng, peer: &PeerMemory, area: u64) {
    let buffer_offset = BUFFERS_OFFSET + random.random_range(0..2) * RingEnd::CAPACITY;
    let (memory, start, len) = match area {
        0 => (&peer.segments[0], 0, HEADERS_LEN),
        1 => (
            &peer.segments[0],
            buffer_offset,
            1 << random.random_range(6..15),
        ),
        _ => (&peer.doorbells, 0, peer.doorbells.len()),
    };
    let probability = *[0.01, 0.1, 1.0].choose(random).unwrap();
    let mut bytes = vec![0; len];
    memory.read(start, &mut bytes);
    for word in bytes.as_chunks_mut().0 {
        let old = u64::from_ne_bytes(*word);
        if random.random_bool(probability) {
            let values = [
                0,
                u64::MAX,
                random.random(),
                old ^ 1 << random.random_range(0..64),
                old.wrapping_add_signed(random.random_range(-100..100)),
            ];
            *word = values.choose(random).unwrap().to_ne_bytes();
        }
    }
    memory.write(start, &bytes);
}

/// Kills application 1, and asserts that only the connection of `other_qps` remains, and works.
fn verify_recovery(machine: &mut Machine, other_qps: &mut [TestQp; 2]) {
    machine.apps[1].close_session();
    machine.run_for(60 * SECOND);
    machine.verify_sends(other_qps, 20_000);
    machine.assert_end_count(2);
    assert_eq!(machine.apps[0].list_peer_memory().len(), 1);
}

#[test]
fn garbage_in_shared_memory_affects_only_its_connection() {
    let mut close_labels = BTreeSet::new();
    for seed in 0..180 {
        println!("seed {seed}");
        let (mut random, mut machine) = (SmallRng::seed_from_u64(seed), Machine::new());
        let mode = *MODES.choose(&mut random).unwrap();
        let mut other_qps = machine.connect(mode, [0, 2]);
        let mut qps = machine.connect(mode, [0, 1]);
        let regions = qps.each_ref().map(|qp| create_pattern_mr(&qp.app, 40_000));
        let peer = machine.apps[1].list_peer_memory().remove(0);
        let mut posted_count = 0;
        for (qp, region) in qps.iter_mut().zip(&regions) {
            (0..32).for_each(|_| qp.post_receive(1, &[region.make_sge(0, 40_000)]));
        }
        for _ in 0..4 {
            for own in [0, 1, 0, 1] {
                let remote = regions[1 - own].make_remote(0);
                let ops = [SendOp::Send, SendOp::Write(remote), SendOp::Read(remote)];
                let (op, len) = (ops.choose(&mut random), [0, 64, 40_000].choose(&mut random));
                let region = &regions[own];
                qps[own].post(0, *op.unwrap(), &[region.make_sge(0, *len.unwrap())]);
                posted_count += usize::from(own == 0);
            }
            corrupt_memory(&mut random, &peer, seed % 3);
            machine.verify_sends(&mut other_qps, 20_000);
        }
        machine.run_for(60 * SECOND);
        close_labels.extend(
            machine
                .owner
                .get_statistics()
                .shards
                .remove(0)
                .endings
                .into_keys(),
        );
        verify_recovery(&mut machine, &mut other_qps);
        let results = drain_results(&qps[0]);
        assert_eq!(results.iter().filter(|it| it.0 == 0).count(), posted_count);
    }
    assert!(
        close_labels.contains(CloseReason::CorruptRing.label()) && close_labels.len() > 2,
        "{close_labels:?}"
    );
}

fn list_connection_ids(owner: &App) -> Vec<ConnId> {
    // The local connections are listed after those of the only shard.
    let request = Inspect::Connections(Cursor { shard: 1, from: 0 });
    let page = reply!(owner.call(Request::Inspect(request)), Connections(page));
    page.connections.iter().map(|report| report.conn).collect()
}

/// Returns an event from `history`, or a close, for one of `conns`.
fn forge_event(random: &mut SmallRng, history: &[Vec<u8>], conns: &[ConnId]) -> ShardEvent {
    let (forged, reason) = (*conns.choose(random).unwrap(), CloseReason::NoSharedMemory);
    match random.random_range(0..6) {
        0 => ShardEvent::RingReleased(forged),
        1 => ShardEvent::PeerDisconnected {
            conn: forged,
            reason,
        },
        2 => ShardEvent::Closed {
            conn: forged,
            remote: make_address(9),
            reason: [reason, CloseReason::WrongShard(7)][random.random_range(0..2)].clone(),
            qp: *[
                QpDisposition::NotRetained,
                QpDisposition::PeerLost,
                QpDisposition::Failed,
            ]
            .choose(random)
            .unwrap(),
        },
        choice => {
            let mut event = postcard::from_bytes(history.choose(random).unwrap()).unwrap();
            if let (3, ShardEvent::Request { conn, .. } | ShardEvent::Established { conn, .. }) =
                (choice, &mut event)
            {
                *conn = forged;
            }
            event
        }
    }
}

#[test]
fn forged_and_repeated_events_affect_only_their_application() {
    for seed in 0..100 {
        println!("seed {seed}");
        let (mut random, mut machine) = (SmallRng::seed_from_u64(seed), Machine::new());
        let mut other_qps = machine.connect(*MODES.choose(&mut random).unwrap(), [0, 2]);
        let conns = Rc::new(RefCell::new(list_connection_ids(&machine.owner)));
        assert_eq!(conns.borrow().len(), 2);
        let (known_conns, foreign_qp) = (conns.clone(), other_qps[0].id);
        let (mut filter_random, mut history) = (random.clone(), Vec::new());
        machine.apps[1].set_event_filter(move |event| {
            let random = &mut filter_random;
            history.push(postcard::to_vec(&event).unwrap());
            let mut events: Vec<_> = (0..random.random_range(0..4))
                .map(|_| forge_event(random, &history, &known_conns.borrow()))
                .collect();
            events.insert(random.random_range(0..=events.len()), event);
            let failure = rnic_qp::QpEvent::Failed(rnic_qp::QpFailure::Fatal);
            events.extend([
                ShardEvent::Qp(foreign_qp, failure),
                ShardEvent::Doorbell(foreign_qp),
            ]);
            events
        });
        for _ in 0..6 {
            let indices = *[[0, 1], [1, 0], [1, 1]].choose(&mut random).unwrap();
            let [active, mut passive] = indices.map(|index| machine.apps[index].create_qp());
            if random.random() {
                active.start_connect(get_address(indices[1]), Params::default());
            } else {
                start_out_of_band(&active, &passive);
                start_out_of_band(&passive, &active);
            }
            for _ in 0..8 {
                conns.replace(list_connection_ids(&machine.owner));
                machine.run_for(Duration::ZERO);
                passive.try_accept(&Params::default());
            }
            if random.random() {
                active.app.call_ok(Request::DestroyQp(active.id));
            }
            machine.verify_sends(&mut other_qps, 64);
        }
        verify_recovery(&mut machine, &mut other_qps);
        for qp in &other_qps {
            assert_eq!(qp.query_status().state, QpState::ReadyToSend);
            assert_eq!(qp.take_disconnected_event(), None);
        }
    }
}
