//! Allocation, limits and memory usage of queues.

use super::*;

fn get_resident_bytes(allocator: &QueueAllocator) -> usize {
    rustix::fs::fstat(&**allocator.memory()).unwrap().st_blocks as usize * 512
}

#[test]
fn oversized_queue_is_rejected_with_parameter_name() {
    let allocator = create_allocator();
    let error = allocator.create_sq(1, 1, 1025).unwrap_err();
    assert_eq!(
        error.to_string(),
        "max_inline_data is 1025, but the limit is 1024"
    );
    assert!(allocator.create_sq(MAX_DEPTH + 1, 1, 0).is_err());
    assert!(
        allocator
            .create_rq(1, rnic_queues::MAX_SGES as u32 + 1, ShardSharing::OneShard)
            .is_err()
    );
    assert!(
        allocator
            .create_cq(CqId(1), u32::MAX, ShardSharing::OneShard, None)
            .is_err()
    );
    assert_eq!(
        QueueAllocator::new(4096).unwrap().create_sq(64, 1, 0).err(),
        Some(QueueAllocationError::Full)
    );
    let outside = SendLayout {
        offset: 1 << 32,
        depth: 1,
        max_sges: 1,
        max_inline: 0,
    };
    assert!(SqProducer::new(allocator.memory(), outside, 0).is_err());
}

#[test]
fn reallocated_ring_is_empty() {
    let allocator = create_allocator();
    for depth in [2, 4096] {
        let mut offsets = Vec::new();
        for _ in 0..2 {
            let queue = allocator
                .create_rq(depth, 1, ShardSharing::OneShard)
                .unwrap();
            assert_eq!(queue.claim(), Ok(None));
            let mut producer = RqProducer::new(allocator.memory(), queue.layout()).unwrap();
            (0..depth).for_each(|_| producer.post(1, &[]).unwrap());
            offsets.push(queue.layout().offset);
        }
        assert_eq!(offsets[0], offsets[1]);
    }
    assert_eq!(allocator.get_used_bytes(), 0);
    assert!(get_resident_bytes(&allocator) <= 3 * 4096);
}

#[test]
fn untouched_ring_pages_are_not_resident() {
    let allocator = create_allocator();
    let rings: Vec<_> = (0..1000)
        .map(|_| allocator.create_sq(1024, 1, 256).unwrap())
        .collect();
    rings.iter().for_each(|ring| ring.enable_doorbell(0));
    assert!(get_resident_bytes(&allocator) <= rings.len() * 4096);
}

#[test]
fn memory_of_small_rings_is_reused_for_a_large_ring_and_back() {
    let allocator = QueueAllocator::new(1 << 20).unwrap();
    let fill_heap = || std::iter::from_fn(|| allocator.create_sq(2, 1, 0).ok()).collect::<Vec<_>>();
    let ring_count = fill_heap().len();
    assert!(ring_count > 1000);
    let large_ring = allocator.create_sq(4096, 1, 0).unwrap();
    assert!(allocator.get_used_bytes() > 1 << 19);
    drop(large_ring);
    assert_eq!(fill_heap().len(), ring_count);
}

#[test]
fn random_allocations_never_overlap_and_coalesce_when_freed() {
    use rand::{RngExt, SeedableRng};
    let mut random = rand::rngs::StdRng::seed_from_u64(1);
    let allocator = QueueAllocator::new(1 << 20).unwrap();
    let create_queue = |depth| allocator.create_rq(depth, 1, ShardSharing::OneShard);
    let mut live = Vec::new();
    for _ in 0..2000 {
        let used_before = allocator.get_used_bytes();
        match create_queue(1 << random.random_range(0..12)) {
            Ok(queue) => {
                let start = queue.layout().offset as usize;
                let range = start..start + allocator.get_used_bytes() - used_before;
                let overlaps = |(other, _): &(std::ops::Range<usize>, _)| {
                    other.start < range.end && range.start < other.end
                };
                assert!(range.end <= 1 << 20 && !live.iter().any(overlaps));
                live.push((range, queue));
            }
            Err(error) => {
                assert_eq!(error, QueueAllocationError::Full);
                live.retain(|_| random.random());
            }
        }
    }
    drop(live);
    // Each block starts where the previous one ends only if one free range remains.
    let mut queues = Vec::new();
    for exponent in (0..15).rev() {
        let expected_offset = allocator.get_used_bytes() as u64;
        let queue = create_queue(1 << exponent);
        if let Ok(queue) = &queue {
            assert_eq!(queue.layout().offset, expected_offset);
        }
        queues.push(queue);
    }
    assert!(allocator.get_used_bytes() > (1 << 20) - 4096);
}
