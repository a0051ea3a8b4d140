//! The byte ring, against a `VecDeque`.

use std::collections::VecDeque;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, RngExt, SeedableRng};
use rnic_queues::{RingEnd, RingSegment, SharedMemory, Side};

/// An end, with the records that it has written and its peer has not consumed.
struct ModeledEnd {
    ring: RingEnd,
    records: VecDeque<Vec<u8>>,
}

impl ModeledEnd {
    /// Reserves `len` bytes, overwrites all of them, and commits a prefix. Returns false if full.
    fn try_write(&mut self, random: &mut SmallRng, len: usize) -> bool {
        let Some(buffer) = self.ring.reserve(len).unwrap() else {
            assert!(
                !self.records.is_empty(),
                "an empty ring refused {len} bytes"
            );
            return false;
        };
        let mut record = vec![
            0;
            if random.random() {
                len
            } else {
                random.random_range(1..=len)
            }
        ];
        random.fill_bytes(&mut record);
        buffer.fill(0xEE);
        buffer[..record.len()].copy_from_slice(&record);
        self.ring.commit(record.len());
        self.records.push_back(record);
        true
    }

    /// Consumes all or part of the oldest of `records`, if the last refresh found it.
    fn read_record(&mut self, random: &mut SmallRng, records: &mut VecDeque<Vec<u8>>) {
        let unread_len = self.ring.unread_len();
        let bytes = self.ring.peek().unwrap();
        assert!(bytes.len() <= unread_len);
        if unread_len > 0 {
            let mut record = records.pop_front().unwrap();
            assert!(
                bytes.starts_with(&record),
                "a record is corrupt or not contiguous"
            );
            if random.random_bool(0.2) {
                records.push_front(record.split_off(random.random_range(0..record.len())));
            }
            self.ring.consume(record.len());
        }
    }

    /// Consumes a prefix of all unread bytes, which may continue in the next lap.
    fn read_copy(&mut self, random: &mut SmallRng, records: &mut VecDeque<Vec<u8>>) {
        let copy = self.ring.copy_unread().unwrap();
        assert_eq!(copy.len(), self.ring.unread_len());
        let mut len = 0;
        while len < copy.len() && random.random_bool(0.9) {
            let record = records.pop_front().unwrap();
            assert!(copy[len..].starts_with(&record));
            len += record.len();
        }
        self.ring.consume(len);
    }

    fn refresh(&mut self, records: &VecDeque<Vec<u8>>) {
        self.ring.refresh().unwrap();
        assert_eq!(self.ring.unread_len(), records.iter().map(Vec::len).sum());
    }
}

#[test]
fn random_operations_match_vec_deque() {
    let segment = RingSegment::map(SharedMemory::create_memfd(RingSegment::LEN).unwrap()).unwrap();
    let mut full_count = 0;
    for seed in 0..32 {
        println!("seed {seed}");
        let mut random = SmallRng::seed_from_u64(seed);
        // Each slot is used twice.
        let slot = seed as u32 / 2;
        let [own, peer] = &mut [Side::First, Side::Second].map(|side| ModeledEnd {
            ring: segment.open_end(slot, side),
            records: VecDeque::new(),
        });
        let (mut own, mut peer) = (own, peer);
        let max_len = *[100, 5000, 40_000, RingEnd::CAPACITY / 2]
            .choose(&mut random)
            .unwrap();
        for _ in 0..2000 {
            if random.random() {
                (own, peer) = (peer, own);
            }
            let len = random.random_range(1..=max_len);
            match random.random_range(0..20) {
                0..6 => full_count += u32::from(!own.try_write(&mut random, len)),
                6 => own.read_copy(&mut random, &mut peer.records),
                7..14 => own.read_record(&mut random, &mut peer.records),
                14..18 => own.refresh(&peer.records),
                18 => own.ring.free_pages().unwrap(),
                _ => {
                    own.ring.flush();
                    peer.refresh(&own.records);
                    assert_eq!(peer.ring.acked_len(), own.ring.received_len());
                }
            }
        }
        own.ring.close(false);
        peer.refresh(&own.records);
        assert!(peer.ring.is_peer_closed() && !peer.ring.is_peer_reset());
        while !own.records.is_empty() {
            peer.read_record(&mut random, &mut own.records);
        }
        assert_eq!(own.ring.refresh_consumed(), Ok(own.ring.written_len()));
        segment.clear_slot(slot);
    }
    assert!(full_count > 0);
}
