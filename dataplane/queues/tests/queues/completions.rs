//! CQs.

use std::sync::Arc;

use super::*;

fn create_cq(allocator: &QueueAllocator, depth: u32) -> (CqProducer, CqConsumer, Arc<WakeCounter>) {
    let wake_counter = Arc::new(WakeCounter::default());
    let cq_producer = allocator
        .create_cq(
            CqId(1),
            depth,
            ShardSharing::ManyShards,
            Some(wake_counter.clone()),
        )
        .unwrap();
    let cq_consumer = CqConsumer::new(allocator.memory(), cq_producer.layout()).unwrap();
    (cq_producer, cq_consumer, wake_counter)
}

fn make_completion(wr_id: u64) -> Completion {
    Completion::new(
        wr_id,
        QpId(0xff_ffff),
        Opcode::Receive,
        Status::Success,
        u32::MAX,
    )
}

#[test]
fn cqe_round_trip_preserves_every_field() {
    let (cq_producer, mut cq_consumer, _) = create_cq(&create_allocator(), 1);
    for completion in [
        Completion {
            extra: Extra::Immediate(!1),
            opcode: Opcode::ReceiveImmediate,
            ..make_completion(!0)
        },
        Completion {
            extra: Extra::Invalidated(Stag(!2)),
            solicited: true,
            ..make_completion(2)
        },
        Completion {
            status: Status::RnrRetryExceeded,
            ..make_completion(3)
        },
        Completion {
            extra: Extra::Datagram {
                source_qp: QpId(0xff_fffe),
                immediate: None,
            },
            ..make_completion(4)
        },
        Completion {
            extra: Extra::Datagram {
                source_qp: QpId(1),
                immediate: Some(!5),
            },
            ..make_completion(5)
        },
    ] {
        cq_producer.push(&completion).unwrap();
        assert_eq!(
            (cq_consumer.pop(), cq_consumer.pop()),
            (Some(completion), None)
        );
    }
}

#[test]
fn overrun_is_reported_to_both_sides_and_keeps_queued_cqes() {
    let (cq_producer, mut cq_consumer, _) = create_cq(&create_allocator(), 2);
    (0..2).for_each(|id| cq_producer.push(&make_completion(id)).unwrap());
    assert!(!cq_consumer.has_overflowed());
    assert_eq!(
        cq_producer.push(&make_completion(2)),
        Err(Overflow { first: true })
    );
    assert!(cq_consumer.has_overflowed());
    assert_eq!(
        [cq_consumer.pop(), cq_consumer.pop(), cq_consumer.pop()],
        [Some(make_completion(0)), Some(make_completion(1)), None]
    );
    assert_eq!(
        cq_producer.push(&make_completion(3)),
        Err(Overflow { first: false })
    );
}

#[test]
fn notification_is_one_shot_and_honors_solicited_only() {
    let (cq_producer, cq_consumer, wake_counter) = create_cq(&create_allocator(), 16);
    let push_and_count_wakeups = |completion| {
        cq_producer.push(&completion).unwrap();
        wake_counter.take()
    };
    assert_eq!(push_and_count_wakeups(make_completion(0)), 0);
    cq_consumer.arm(Arm::Next);
    cq_consumer.arm(Arm::Solicited);
    assert_eq!(
        [
            push_and_count_wakeups(make_completion(1)),
            push_and_count_wakeups(make_completion(2))
        ],
        [1, 0]
    );
    for urgent in [
        Completion {
            solicited: true,
            ..make_completion(3)
        },
        Completion {
            status: Status::Flushed,
            ..make_completion(4)
        },
    ] {
        cq_consumer.arm(Arm::Solicited);
        assert_eq!(
            [
                push_and_count_wakeups(make_completion(5)),
                push_and_count_wakeups(urgent)
            ],
            [0, 1]
        );
    }
}

#[test]
fn resize_preserves_cqes_and_order() {
    let allocator = create_allocator();
    let (cq_producer, mut cq_consumer, _) = create_cq(&allocator, 2);
    let mut pushed = 0;
    for depth in [2, 4, 3, 16] {
        cq_consumer
            .resize(allocator.resize_cq(&cq_producer, depth).unwrap())
            .unwrap();
        assert!(cq_consumer.depth() >= depth);
        while pushed < cq_consumer.depth() {
            cq_producer.push(&make_completion(pushed.into())).unwrap();
            pushed += 1;
        }
        assert_eq!(cq_consumer.len(), pushed);
    }
    assert!(std::iter::from_fn(|| cq_consumer.pop()).eq((0..16).map(make_completion)));
    assert!(cq_consumer.is_empty());
}

#[test]
fn concurrent_producers_and_resizes_lose_no_cqes() {
    const CQES_PER_SHARD: u64 = 20_000;
    let allocator = create_allocator();
    let (cq_producer, mut cq_consumer, _) = create_cq(&allocator, 1 << 16);
    std::thread::scope(|scope| {
        for shard in 0..3 {
            let cq_producer = cq_producer.clone();
            scope.spawn(move || {
                (0..CQES_PER_SHARD).for_each(|n| {
                    cq_producer
                        .push(&make_completion(shard * CQES_PER_SHARD + n))
                        .unwrap()
                })
            });
        }
        let mut next = [0, CQES_PER_SHARD, 2 * CQES_PER_SHARD];
        for taken in 0..3 * CQES_PER_SHARD {
            if taken.is_multiple_of(CQES_PER_SHARD) {
                cq_consumer
                    .resize(
                        allocator
                            .resize_cq(&cq_producer, cq_consumer.depth() + 1)
                            .unwrap(),
                    )
                    .unwrap();
            }
            while cq_consumer.is_empty() {
                std::thread::yield_now();
            }
            let completion = cq_consumer.pop().unwrap();
            let expected = &mut next[(completion.wr_id / CQES_PER_SHARD) as usize];
            assert_eq!(completion, make_completion(*expected));
            *expected += 1;
        }
    });
}
