//! Loom models of the rings, which explore the interleavings and stale loads that the memory model
//! allows.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use loom::thread;

use crate::*;

#[derive(Default)]
struct WakeCounter(AtomicU32);

impl Wake for WakeCounter {
    fn wake(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl WakeCounter {
    fn count(&self) -> u32 {
        self.0.load(Relaxed)
    }
}

fn check_model(test: impl Fn(QueueAllocator) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.max_branches = 10_000;
    builder.check(move || test(QueueAllocator::new(1 << 16).unwrap()));
}

/// Calls `attempt` until it returns a value, yielding to the other threads in between.
fn wait_until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => thread::yield_now(),
        }
    }
}

fn make_work(wr_id: u64) -> SendWork {
    let op = SendOp::Write(Remote {
        stag: Stag(7),
        offset: wr_id,
    });
    SendWork {
        wr_id,
        op,
        flags: SendFlags::empty(),
    }
}

fn make_sge(wr_id: u64) -> Sge {
    Sge {
        addr: wr_id,
        len: wr_id as u32,
        lkey: Stag(9),
    }
}

fn make_completion(wr_id: u64) -> Completion {
    Completion::new(wr_id, QpId(wr_id as u32), Opcode::Send, Status::Success, 1)
}

fn create_cq(
    allocator: &QueueAllocator,
    depth: u32,
    wake_counter: Option<&Arc<WakeCounter>>,
) -> (CqProducer, CqConsumer) {
    let wake = wake_counter.map(|wake_counter| Arc::clone(wake_counter) as Arc<dyn Wake>);
    let cq_producer = allocator
        .create_cq(CqId(1), depth, ShardSharing::ManyShards, wake)
        .unwrap();
    let cq_consumer = CqConsumer::new(allocator.memory(), cq_producer.layout()).unwrap();
    (cq_producer, cq_consumer)
}

fn spawn_push(cq_producer: &CqProducer, completion: Completion) -> thread::JoinHandle<()> {
    let cq_producer = cq_producer.clone();
    thread::spawn(move || cq_producer.push(&completion).unwrap())
}

#[test]
fn completion_implies_free_slot_and_wqes_are_not_torn() {
    check_model(|allocator| {
        let ring = allocator.create_sq(1, 1, 0).unwrap();
        let mut producer = SqProducer::new(allocator.memory(), ring.layout(), 0).unwrap();
        let (cq_producer, mut cq_consumer) = create_cq(&allocator, 1, None);
        let mut queue = ring.open();
        let shard = thread::spawn(move || {
            for id in 1..=2 {
                wait_until(|| queue.is_posted(queue.oldest()).then_some(()));
                let wqe = queue.get(queue.oldest()).unwrap().unwrap();
                assert_eq!(wqe.work, make_work(id));
                assert!(wqe.sges().eq([make_sge(id)]));
                queue.retire();
                cq_producer.push(&make_completion(id)).unwrap();
            }
            (queue, cq_producer)
        });
        for id in 1..=2 {
            producer
                .post(&make_work(id), Payload::Sges(&[make_sge(id)]))
                .unwrap();
            assert_eq!(wait_until(|| cq_consumer.pop()), make_completion(id));
        }
        shard.join().unwrap();
    });
}

#[test]
fn post_is_seen_or_wakes_sleeping_shard() {
    check_model(|allocator| {
        let ring = allocator.create_sq(1, 1, 0).unwrap();
        let doorbell = allocator.create_doorbell().unwrap();
        let wake_counter = Arc::new(WakeCounter::default());
        let doorbells = DoorbellWriter::new(
            allocator.memory(),
            [(doorbell.layout(), wake_counter.clone() as _)],
        )
        .unwrap();
        let mut producer = SqProducer::new(allocator.memory(), ring.layout(), 5).unwrap();
        let application = thread::spawn(move || {
            producer.post(&make_work(1), Payload::Sges(&[])).unwrap();
            producer.ring_doorbell(&doorbells);
        });
        ring.enable_doorbell(0);
        let asleep = !ring.has_unretired() && doorbell.prepare_to_sleep();
        application.join().unwrap();
        assert!(!asleep || wake_counter.count() == 1);
    });
}

#[test]
fn doorbell_rung_during_drain_is_not_lost() {
    check_model(|allocator| {
        let doorbell = allocator.create_doorbell().unwrap();
        let wake = Arc::new(WakeCounter::default());
        let doorbells =
            DoorbellWriter::new(allocator.memory(), [(doorbell.layout(), wake as _)]).unwrap();
        doorbells.ring(0, 1);
        let application = thread::spawn(move || doorbells.ring(0, 2));
        let mut rung = Vec::new();
        doorbell.drain(|slot| rung.push(slot));
        application.join().unwrap();
        doorbell.drain(|slot| rung.push(slot));
        assert_eq!(rung, [1, 2]);
    });
}

#[test]
fn two_shards_never_claim_same_receive_wqe() {
    check_model(|allocator| {
        let queue = allocator.create_rq(2, 1, ShardSharing::ManyShards).unwrap();
        let mut producer = RqProducer::new(allocator.memory(), queue.layout()).unwrap();
        for id in 1..=2 {
            producer.post(id, &[make_sge(id)]).unwrap();
        }
        let shards = [queue.clone(), queue.clone()].map(|queue| {
            thread::spawn(move || {
                let work = queue
                    .claim()
                    .unwrap()
                    .expect("one WQE was posted for each shard");
                assert!(work.sges().eq([make_sge(work.wr_id)]));
                work.wr_id
            })
        });
        let _may_be_full = producer.post(3, &[make_sge(3)]);
        let mut claimed = shards.map(|shard| shard.join().unwrap());
        claimed.sort();
        assert_eq!(claimed, [1, 2]);
    });
}

#[test]
fn cqes_from_two_shards_survive_resize() {
    check_model(|allocator| {
        let (cq_producer, mut cq_consumer) = create_cq(&allocator, 2, None);
        let shards = [1, 2].map(|id| spawn_push(&cq_producer, make_completion(id)));
        let early = cq_consumer.pop();
        cq_consumer
            .resize(allocator.resize_cq(&cq_producer, 4).unwrap())
            .unwrap();
        let middle = cq_consumer.pop();
        shards.into_iter().for_each(|shard| shard.join().unwrap());
        let mut seen: Vec<_> = [
            early,
            middle,
            cq_consumer.pop(),
            cq_consumer.pop(),
            cq_consumer.pop(),
        ]
        .into_iter()
        .flatten()
        .collect();
        seen.sort_by_key(|completion| completion.wr_id);
        assert_eq!(seen, [make_completion(1), make_completion(2)]);
    });
}

#[test]
fn armed_consumer_polls_cqe_or_is_notified() {
    check_model(|allocator| {
        let wake_counter = Arc::new(WakeCounter::default());
        let (cq_producer, mut cq_consumer) = create_cq(&allocator, 2, Some(&wake_counter));
        let shard = spawn_push(&cq_producer, make_completion(1));
        cq_consumer.arm(Arm::Next);
        let seen = cq_consumer.pop().is_some();
        shard.join().unwrap();
        assert!(seen || wake_counter.count() == 1);
    });
}

#[test]
fn solicited_cqe_behind_unpublished_slot_notifies() {
    check_model(|allocator| {
        let wake_counter = Arc::new(WakeCounter::default());
        let (cq_producer, mut cq_consumer) = create_cq(&allocator, 2, Some(&wake_counter));
        let solicited = Completion {
            solicited: true,
            ..make_completion(2)
        };
        let shards =
            [make_completion(1), solicited].map(|completion| spawn_push(&cq_producer, completion));
        cq_consumer.arm(Arm::Solicited);
        let seen = [cq_consumer.pop(), cq_consumer.pop()].contains(&Some(solicited));
        shards.into_iter().for_each(|shard| shard.join().unwrap());
        assert!(seen || wake_counter.count() == 1);
    });
}
