//! The memory that two local shards share, and the allocation of its rings.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;

use rnic_protocol::LocalCommand;
use rnic_queues::{AppId, RingSegment, SharedMemory, Side, create_wakeup_pair};
use rnic_shard::{ConnId, PEER_MEMORY_LEN, PeerId, RingCommand, RingId};
use slab::Slab;

use crate::cm::context::CmContext;

const SIDES: [Side; 2] = [Side::First, Side::Second];

/// Two applications, or one that connects to itself. Arrays are indexed by side.
struct Pair {
    apps: [AppId; 2],
    segments: Vec<RingSegment>,
    /// The ends that have not been released. A slot is freed with its last end.
    slots: Slab<[Option<ConnId>; 2]>,
}

impl Pair {
    fn get_segment(&self, slot: u32) -> &RingSegment {
        &self.segments[(slot / RingSegment::SLOT_COUNT) as usize]
    }

    /// Sends each side a command, with its descriptors.
    fn send_to_both(
        &self,
        cx: &CmContext,
        pair: u64,
        descriptors: [Vec<OwnedFd>; 2],
        create_command: impl Fn(PeerId) -> LocalCommand,
    ) {
        for (side, descriptors) in SIDES.into_iter().zip(descriptors) {
            let command = create_command(PeerId { pair, side });
            (cx.shards).send_local(self.apps[side as usize], command, descriptors);
        }
    }
}

#[derive(Default)]
pub(super) struct PairTable {
    pairs: BTreeMap<u64, Pair>,
    /// The pair for new connections between two applications, in ascending order. Any other pair is
    /// removed with its last slot.
    current: BTreeMap<[AppId; 2], u64>,
}

impl PairTable {
    /// Allocates a ring for two ends, and returns its ID for each.
    pub fn allocate(
        &mut self,
        cx: &mut CmContext,
        ends: [(AppId, ConnId); 2],
    ) -> io::Result<[RingId; 2]> {
        let sides = match ends[0].0 <= ends[1].0 {
            true => SIDES,
            false => SIDES.map(Side::to_opposite),
        };
        let ends = sides.map(|side| ends[side as usize]);
        let id = self.get_or_create(cx, ends.map(|(app, _)| app))?;
        let pair = self.pairs.get_mut(&id).expect("a current pair exists");
        let segment_index = pair.slots.vacant_key() as u32 / RingSegment::SLOT_COUNT;
        if segment_index as usize == pair.segments.len() {
            let memfd = SharedMemory::create_memfd(RingSegment::LEN)?;
            let descriptors = [vec![memfd.try_clone()?], vec![memfd.try_clone()?]];
            pair.segments.push(RingSegment::map(memfd)?);
            pair.send_to_both(cx, id, descriptors, |peer| {
                LocalCommand::AddSegment(peer, segment_index)
            });
        }
        let slot = pair.slots.insert(ends.map(|(_, conn)| Some(conn))) as u32;
        Ok(sides.map(|side| RingId {
            peer: PeerId { pair: id, side },
            slot,
        }))
    }

    fn get_or_create(&mut self, cx: &mut CmContext, apps: [AppId; 2]) -> io::Result<u64> {
        if let Some(&id) = self.current.get(&apps) {
            return Ok(id);
        }
        let (memfd, sockets) = (
            SharedMemory::create_memfd(PEER_MEMORY_LEN)?,
            create_wakeup_pair()?,
        );
        let descriptors = [
            vec![memfd.try_clone()?, sockets.0.into()],
            vec![memfd, sockets.1.into()],
        ];
        let pair = Pair {
            apps,
            segments: Vec::new(),
            slots: Slab::new(),
        };
        let id = cx.ids.allocate_serial();
        pair.send_to_both(cx, id, descriptors, LocalCommand::AddPeer);
        self.pairs.insert(id, pair);
        self.current.insert(apps, id);
        Ok(id)
    }

    /// Records that one end no longer accesses `ring`. Notifies the other end, which need not trust the ring.
    pub fn release(&mut self, cx: &CmContext, ring: RingId) {
        let RingId {
            peer: PeerId { pair: id, side },
            slot,
        } = ring;
        let pair = self.pairs.get_mut(&id).expect("a pair outlives its slots");
        pair.slots[slot as usize][side as usize] = None;
        let other_side = side.to_opposite() as usize;
        match pair.slots[slot as usize][other_side] {
            Some(conn) => {
                let command = RingCommand::PeerGone(conn);
                cx.shards.send_ring_command(pair.apps[other_side], command);
            }
            None => {
                pair.get_segment(slot).clear_slot(slot);
                pair.slots.remove(slot as usize);
                self.remove_if_unused(cx, id);
            }
        }
    }

    /// Excludes a pair from new connections, because one side could not map its memory.
    pub fn retire(&mut self, id: u64) {
        self.current.retain(|_, current| *current != id);
    }

    pub fn remove_app(&mut self, cx: &CmContext, app: AppId) {
        let pairs = self.current.extract_if(.., |apps, _| apps.contains(&app));
        for id in Vec::from_iter(pairs.map(|(_, id)| id)) {
            self.remove_if_unused(cx, id);
        }
    }

    fn remove_if_unused(&mut self, cx: &CmContext, id: u64) {
        let pair = &self.pairs[&id];
        if pair.slots.is_empty() && self.current.get(&pair.apps) != Some(&id) {
            pair.send_to_both(cx, id, Default::default(), |peer| {
                LocalCommand::Ring(RingCommand::RemovePeer(peer))
            });
            self.pairs.remove(&id);
        }
    }

    /// Returns how many bytes an end has had acknowledged, and how many it has been sent.
    pub fn load_byte_counts(&self, ring: RingId) -> Option<(u64, u64)> {
        let segment = self.pairs.get(&ring.peer.pair)?.get_segment(ring.slot);
        Some(segment.load_byte_counts(ring.slot, ring.peer.side))
    }

    /// Whether unconsumed bytes fill most of the ring. A writer can block before all of it is full.
    pub fn is_backlogged(&self, ring: RingId) -> bool {
        self.pairs.get(&ring.peer.pair).is_some_and(|pair| {
            (pair.get_segment(ring.slot)).count_unconsumed_bytes(ring.slot, ring.peer.side)
                > rnic_queues::RingEnd::CAPACITY as u64 / 2
        })
    }
}
