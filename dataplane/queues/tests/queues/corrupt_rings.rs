//! The shard side of rings that the application has corrupted.

use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

/// Overwrites random words of a ring, often with values that look like the published entry `index`.
fn corrupt_ring(
    rng: &mut StdRng,
    allocator: &QueueAllocator,
    offset: u64,
    word_count: usize,
    index: u32,
) {
    let ring = Memory::shared(
        Arc::clone(allocator.memory()),
        offset as usize,
        word_count * 8,
    )
    .unwrap();
    for _ in 0..word_count / 2 {
        let stamp = u64::from(index | 1 << 31);
        let word = match rng.random_range(0..6) {
            0 => rng.random(),
            1 => u64::from(index),
            2 => BASE + rng.random_range(0..80),
            3 => u64::from(REGION.0) << 32 | rng.random_range(0..80),
            4 => stamp | rng.random_range(0..12) << 32,
            _ => stamp | (rng.random::<u64>() & 0x0083_8f0f) << 32,
        };
        ring.write(rng.random_range(0..word_count) * 8, &word.to_ne_bytes());
    }
}

#[test]
fn corrupt_rings_yield_errors_or_checked_wqes_without_panic() {
    let rng = &mut StdRng::seed_from_u64(1);
    let allocator = create_allocator();
    let memory = Memory::zeroed(192);
    let mut table = MemoryTable::new();
    table.insert(StagEntry::new_mr(
        REGION,
        CONTEXT.pd,
        memory.clone(),
        BASE,
        Access::empty(),
        None,
    ));
    let mut sends = allocator.create_sq(2, 2, 0).unwrap().open();
    let receives = allocator.create_rq(2, 2, ShardSharing::ManyShards).unwrap();
    let doorbell = allocator.create_doorbell().unwrap();
    let (mut accepted, mut rejected, mut claimed) = (0, 0, 0);
    for round in 0..20_000 {
        corrupt_ring(
            rng,
            &allocator,
            sends.handle().layout().offset,
            48,
            sends.oldest(),
        );
        match sends.get(sends.oldest()) {
            Ok(Some(wqe)) => {
                assert!(wqe.sges().count() <= 2);
                let _ = wqe.read(
                    &table,
                    rng.random_range(0..8),
                    &mut [0; 200][..rng.random_range(0..200)],
                    CONTEXT,
                );
                accepted += 1;
            }
            Ok(None) => {}
            Err(_) => rejected += 1,
        }
        sends.retire();

        corrupt_ring(rng, &allocator, receives.layout().offset, 28, round / 100);
        receives.has_at_least(rng.random_range(0..4));
        if let Ok(Some(work)) = receives.claim() {
            assert!(table.scatter(work.sges(), 0, &[1; 16], CONTEXT).is_err());
            claimed += 1;
        }
    }
    assert!(
        accepted > 0 && rejected > 0 && claimed > 0,
        "{accepted} {rejected} {claimed}"
    );
    assert_eq!(memory.to_vec(), [0; 192]);

    for _ in 0..100 {
        corrupt_ring(rng, &allocator, doorbell.layout().offset, 4096, 0);
        doorbell.drain(|slot| assert!(slot < DOORBELL_SLOTS));
        let cq_producer = allocator
            .create_cq(
                CqId(1),
                4,
                ShardSharing::ManyShards,
                Some(Arc::new(WakeCounter::default())),
            )
            .unwrap();
        for index in 0..20 {
            corrupt_ring(rng, &allocator, cq_producer.layout().offset, 32, index);
            let _ = cq_producer.push(&Completion::new(
                1,
                CONTEXT.qp,
                Opcode::Send,
                Status::Success,
                0,
            ));
        }
    }
}

/// Publishes the first WQE of the ring at `ring_offset`, with `wr_id` 0x17 and `header_bits`.
fn publish_raw_wqe(allocator: &QueueAllocator, ring_offset: u64, header_bits: u32) {
    const RING_HEADER_LEN: usize = 128;
    let offset = ring_offset as usize + RING_HEADER_LEN;
    let slot = Memory::shared(Arc::clone(allocator.memory()), offset, 16).unwrap();
    slot.write(8, &0x17_u64.to_ne_bytes());
    slot.write(0, &(u64::from(header_bits) << 32 | 1 << 31).to_ne_bytes());
}

#[test]
fn malformed_wqe_error_names_wr_id_value_and_limit() {
    let allocator = create_allocator();
    let rq = allocator.create_rq(1, 4, ShardSharing::OneShard).unwrap();
    publish_raw_wqe(&allocator, rq.layout().offset, 40);
    assert_eq!(
        rq.claim().unwrap_err().to_string(),
        "malformed WQE: wr_id 0x17 has num_sge 40, max_recv_sge is 4"
    );

    // From the high bits: SGE count or inline length (16), flags (8), opcode (8).
    for (header_bits, expected) in [
        (0x0000_0063, "the unknown opcode 99"),
        (0x0003_0001, "num_sge 3, max_send_sge is 2"),
        (
            0x0059_8001,
            "89 bytes of inline data, max_inline_data is 88",
        ),
        (
            0x0001_8007,
            "inline data, which is valid only for Sends and RDMA Writes",
        ),
    ] {
        let sq = allocator.create_sq(1, 2, 0).unwrap();
        publish_raw_wqe(&allocator, sq.layout().offset, header_bits);
        assert_eq!(
            sq.open().get(0).unwrap_err().to_string(),
            format!("malformed WQE: wr_id 0x17 has {expected}")
        );
    }
}
