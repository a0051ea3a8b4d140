//! SQs, RQs, doorbells and wakeups.

use std::sync::Arc;

use super::*;

const SEND: SendWork = SendWork {
    wr_id: 1,
    op: SendOp::Send,
    flags: SendFlags::SIGNALED,
};

fn create_sq(
    allocator: &QueueAllocator,
    depth: u32,
    sges: u32,
    inline: u32,
) -> (SqProducer, SqConsumer) {
    let ring = allocator.create_sq(depth, sges, inline).unwrap();
    (
        SqProducer::new(allocator.memory(), ring.layout(), 0).unwrap(),
        ring.open(),
    )
}

fn make_sges(len: u32) -> Vec<Sge> {
    (1..=len)
        .map(|n| Sge {
            addr: u64::MAX - u64::from(n),
            len: n,
            lkey: Stag(!n),
        })
        .collect()
}

#[test]
fn send_wqe_round_trip_preserves_every_opcode_and_sge() {
    let target = Remote {
        stag: Stag(0xf000_0001),
        offset: u64::MAX - 2,
    };
    let bind = Bind {
        window: Stag(!1),
        region: Stag(!2),
        addr: !3,
        len: !4,
        access: Access::REMOTE,
    };
    let ops = [
        SendOp::Send,
        SendOp::SendInvalidate(Stag(!5)),
        SendOp::SendImmediate(!6),
        SendOp::Write(target),
        SendOp::WriteImmediate(target, !7),
        SendOp::Immediate(!8),
        SendOp::Read(target),
        SendOp::ReadInvalidate(target),
        SendOp::FetchAdd {
            target,
            add: !9,
            mask: !10,
        },
        SendOp::CmpSwap {
            target,
            compare: !11,
            compare_mask: !12,
            swap: !13,
            swap_mask: !14,
        },
        SendOp::Bind(bind),
        SendOp::LocalInvalidate(Stag(!15)),
        SendOp::AtomicWrite(target, !16),
    ];
    for sges in 1..=MAX_SGES as u32 {
        let (mut producer, mut queue) = create_sq(&create_allocator(), 2, sges, 0);
        for (wr_id, op) in (0..).zip(ops) {
            let work = SendWork {
                wr_id,
                op,
                flags: SendFlags::from_bits_truncate(wr_id as u8),
            };
            producer
                .post(&work, Payload::Sges(&make_sges(sges)))
                .unwrap();
            let wqe = queue.get(queue.oldest()).unwrap().unwrap();
            assert_eq!((wqe.work, wqe.len), (work, sges * (sges + 1) / 2));
            assert!(wqe.sges().eq(make_sges(sges)));
            queue.retire();
        }
    }
}

#[test]
fn max_inline_data_does_not_overwrite_next_slot() {
    for requested in [0, 88, 89, 236, MAX_INLINE as u32] {
        let (mut producer, queue) = create_sq(&create_allocator(), 2, 1, requested);
        let granted = queue.handle().layout().max_inline;
        assert!(granted >= requested);
        let bytes: Vec<u8> = (0..=granted).map(|n| (n % 251) as u8).collect();
        assert_eq!(
            producer.post(&SEND, Payload::Inline(&bytes)),
            Err(PostError::InlineTooLong)
        );
        producer.post(&SEND, Payload::Inline(&bytes[1..])).unwrap();
        producer
            .post(
                &SEND,
                Payload::InlinePieces(&[&bytes[1..4], &[], &bytes[4..]]),
            )
            .unwrap();
        for index in 0..2 {
            let wqe = queue.get(index).unwrap().unwrap();
            let mut out = vec![0; granted as usize - 5];
            wqe.read(&MemoryTable::new(), 5, &mut out, CONTEXT).unwrap();
            assert_eq!(out, bytes[6..]);
            assert_eq!(
                wqe.read(&MemoryTable::new(), 6, &mut out, CONTEXT),
                Err(AccessError::ListTooShort)
            );
        }
    }
}

#[test]
fn invalid_post_is_rejected_and_uses_no_slot() {
    let (mut producer, mut queue) = create_sq(&create_allocator(), 1, 2, 0);
    let read = SendWork {
        op: SendOp::Read(Remote::default()),
        ..SEND
    };
    let huge = Sge {
        len: 1 << 31,
        ..Sge::default()
    };
    assert_eq!(
        producer.post(&SEND, Payload::Sges(&make_sges(3))),
        Err(PostError::TooManySges)
    );
    assert_eq!(
        producer.post(&SEND, Payload::Sges(&[huge; 2])),
        Err(PostError::TooLong)
    );
    assert_eq!(
        producer.post(&read, Payload::Inline(b"x")),
        Err(PostError::InlineNotAllowed)
    );
    assert!(!queue.is_posted(0));
    producer.post(&SEND, Payload::Sges(&[])).unwrap();
    assert_eq!(
        producer.post(&SEND, Payload::Sges(&[])),
        Err(PostError::Full)
    );
    queue.retire();
    assert!(!queue.is_posted(0));
    assert_eq!(producer.count_free_slots(), 1);
}

#[test]
fn sq_indices_wrap_around() {
    for start in [u32::MAX - 5, (1 << 31) - 5] {
        let allocator = create_allocator();
        let ring = allocator.create_sq(4, 1, 0).unwrap();
        let header = Memory::shared(
            Arc::clone(allocator.memory()),
            ring.layout().offset as usize,
            8,
        )
        .unwrap();
        header.write(0, &u64::from(start).to_ne_bytes());
        let mut producer = SqProducer::new(allocator.memory(), ring.layout(), 0).unwrap();
        let mut queue = ring.open();
        assert_eq!(queue.oldest(), start);
        for wr_id in 0..20 {
            assert!(!queue.is_posted(queue.oldest()));
            producer
                .post(&SendWork { wr_id, ..SEND }, Payload::Sges(&[]))
                .unwrap();
            assert_eq!(
                queue.get(queue.oldest()).unwrap().unwrap().work.wr_id,
                wr_id
            );
            queue.retire();
        }
    }
}

#[test]
fn discarded_sq_is_empty_and_reusable() {
    let (mut producer, queue) = create_sq(&create_allocator(), 4, 1, 0);
    (0..3).for_each(|_| producer.post(&SEND, Payload::Sges(&[])).unwrap());
    queue.handle().discard();
    assert!(!queue.handle().has_unretired());
    assert_eq!(producer.count_free_slots(), 4);
    producer
        .post(&SendWork { wr_id: 9, ..SEND }, Payload::Sges(&[]))
        .unwrap();
    let queue = queue.handle().open();
    assert_eq!(queue.get(queue.oldest()).unwrap().unwrap().work.wr_id, 9);
}

#[test]
fn srq_limit_event_is_raised_once_below_limit() {
    let allocator = create_allocator();
    let queue = allocator.create_rq(4, 2, ShardSharing::ManyShards).unwrap();
    let mut producer = RqProducer::new(allocator.memory(), queue.layout()).unwrap();
    assert_eq!(producer.post(0, &make_sges(3)), Err(PostError::TooManySges));
    (0..4).for_each(|wr_id| producer.post(wr_id, &make_sges(2)).unwrap());
    assert_eq!(producer.post(4, &[]), Err(PostError::Full));
    assert!(queue.has_at_least(4) && !queue.has_at_least(5));
    queue.set_srq_limit(2);
    let events = [0, 1, 2, 3].map(|wr_id| {
        let work = queue.claim().unwrap().unwrap();
        assert_eq!((work.wr_id, work.len), (wr_id, 3));
        assert!(work.sges().eq(make_sges(2)));
        queue.take_srq_limit_event()
    });
    assert_eq!(events, [false, false, true, false]);
    assert_eq!(queue.claim(), Ok(None));
}

#[test]
fn doorbell_targets_enabling_shard_and_wakes_it_only_when_sleeping() {
    let allocator = create_allocator();
    let doorbells = [(); 2].map(|()| allocator.create_doorbell().unwrap());
    let wake_counter = Arc::new(WakeCounter::default());
    let doorbell_writer = DoorbellWriter::new(
        allocator.memory(),
        doorbells
            .iter()
            .map(|bell| (bell.layout(), wake_counter.clone() as _)),
    )
    .unwrap();
    let ring = allocator.create_sq(1, 1, 0).unwrap();
    let ring_slot = |slot| {
        SqProducer::new(allocator.memory(), ring.layout(), slot)
            .unwrap()
            .ring_doorbell(&doorbell_writer)
    };

    ring_slot(3);
    assert!(!doorbells[0].is_rung() && !doorbells[1].is_rung());
    ring.enable_doorbell(1);
    let slots = [0, 63, 64, 4095, 4096, DOORBELL_SLOTS - 1];
    slots.into_iter().for_each(ring_slot);
    assert!(!doorbells[0].is_rung() && !doorbells[1].prepare_to_sleep());
    let mut rung = Vec::new();
    doorbells[1].drain(|slot| rung.push(slot));
    assert_eq!((rung, wake_counter.take()), (slots.to_vec(), 0));

    assert!(doorbells[1].prepare_to_sleep());
    slots.into_iter().for_each(ring_slot);
    assert_eq!(wake_counter.take(), 1);
}

#[test]
fn wakeup_never_blocks_and_receiver_detects_closed_sender() {
    let (sender, receiver) = create_wakeup_pair().unwrap();
    (0..5000).for_each(|_| sender.wake());
    assert!((0..10).all(|_| receiver.clear()));
    drop(sender);
    assert!(!receiver.clear());
}

/// Posts a WQE of `len` bytes, and returns the copy of its payload that the shard finds.
fn post_and_read_copy(
    (producer, consumer): &mut (SqProducer, SqConsumer),
    index: u32,
    work: SendWork,
    len: u32,
) -> Option<Vec<u8>> {
    let sges = [Sge {
        len,
        ..Sge::default()
    }];
    let gather = |_: &[Sge], output: &mut [u8]| {
        output.fill(0xab);
        true
    };
    (producer.post_with_copy(&work, Payload::Sges(&sges), gather)).unwrap();
    let (wqe, mut copy) = (consumer.get(index).unwrap().unwrap(), vec![0; len as usize]);
    assert!(wqe.sges().eq(sges));
    wqe.has_copy().then(|| {
        wqe.read_from_slot(0, &mut copy).unwrap();
        copy
    })
}

#[test]
fn payload_is_copied_on_request_if_it_fits() {
    let allocator = create_allocator();
    let mut queue = create_sq(&allocator, 8, 1, 0);
    let read = SendWork {
        op: SendOp::Read(Remote::default()),
        ..SEND
    };
    assert_eq!(post_and_read_copy(&mut queue, 0, SEND, 72), None);
    queue.1.handle().request_payload_copies();
    assert_eq!(
        post_and_read_copy(&mut queue, 1, SEND, 72),
        Some(vec![0xab; 72])
    );
    assert_eq!(post_and_read_copy(&mut queue, 2, SEND, 73), None);
    assert_eq!(post_and_read_copy(&mut queue, 3, read, 8), None);
}

#[test]
fn payload_is_not_copied_until_fenced_wqe_is_retired() {
    for flags in [SendFlags::FENCE, SendFlags::LOCAL_FENCE] {
        let allocator = create_allocator();
        let mut queue = create_sq(&allocator, 8, 1, 0);
        queue.1.handle().request_payload_copies();
        assert!(post_and_read_copy(&mut queue, 0, SEND, 8).is_some());
        assert!(post_and_read_copy(&mut queue, 1, SendWork { flags, ..SEND }, 8).is_none());
        queue.1.retire();
        assert!(post_and_read_copy(&mut queue, 2, SEND, 8).is_none());
        queue.1.retire();
        assert!(post_and_read_copy(&mut queue, 3, SEND, 8).is_some());
    }
}

#[test]
fn ud_destination_is_preserved_beside_the_longest_inline_payload() {
    let allocator = create_allocator();
    for (max_inline, address) in [(0, "192.0.2.1"), (88, "2001:db8::1"), (1024, "ff0e::1")] {
        let ring = allocator
            .create_sq_of_type(QpType::Ud, 1, 1, max_inline)
            .unwrap();
        assert!(ring.layout().max_inline >= max_inline);
        let mut producer = SqProducer::new(allocator.memory(), ring.layout(), 0).unwrap();
        let expected = UdDestination {
            path: AddressVector {
                address: address.parse().unwrap(),
                source_index: 9,
                traffic_class: 0x81,
                hop_limit: 0xc3,
                flow_label: 0x8_1235,
            },
            qp: QpId(0x80_0003),
            qkey: 0x8000_0005,
        };
        let payload = vec![0xee; ring.layout().max_inline as usize];
        let work = SendWork {
            op: SendOp::SendImmediate(7),
            ..SEND
        };
        let destination = Some(&Destination::Ud(expected));
        producer
            .post_to(&work, Payload::Inline(&payload), destination, |_, _| false)
            .unwrap();

        let consumer = ring.open();
        let (wqe, mut actual) = (consumer.get(0).unwrap().unwrap(), vec![0; payload.len()]);
        wqe.read_from_slot(0, &mut actual).unwrap();
        assert_eq!(
            (actual, consumer.load_ud_destination(0)),
            (payload, expected)
        );
        assert!(matches!(wqe.work.op, SendOp::SendImmediate(value) if value as u32 == 7));
    }
}

#[test]
fn remote_srq_number_is_preserved_beside_the_rkey() {
    let (mut producer, consumer) = create_sq(&create_allocator(), 1, 1, 0);
    let op = SendOp::Read(Remote {
        stag: Stag(!1),
        offset: !2,
    });
    let (work, destination) = (SendWork { op, ..SEND }, Destination::RemoteSrq(SrqId(!3)));
    producer
        .post_to(&work, Payload::Sges(&[]), Some(&destination), |_, _| false)
        .unwrap();
    assert_eq!(consumer.get(0).unwrap().unwrap().work, work);
    assert_eq!(consumer.load_remote_srq(0), SrqId(!3));
}
