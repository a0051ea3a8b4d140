//! The RQ of one QP, or an SRQ.
//!
//! A receive WQE holds the stamp with the SGE count, then `wr_id`, then the SGEs.

pub(crate) mod slots;

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use serde::{Deserialize, Serialize};

use self::slots::ReceiveSlots;
use super::producer::Producer;
use super::{
    LayoutError, PostError, Ring, RingError, ShardSharing, WqeDefect, load_sges, store_sges,
};
use crate::heap::{Heap, QueueAllocation};
use crate::sync::AtomicU64;
use crate::{MAX_SGES, QueueAllocationError, Sge, SharedMemory};

const WR_ID: usize = 1;
const SGES: usize = 2;
/// The control word that holds `srq_limit`.
const SRQ_LIMIT: usize = 0;

/// Bounds the retries when the consumer index changes concurrently. Normally another shard has
/// claimed a WQE, but an application could keep changing the index to stall this shard. At the
/// limit the queue is reported as empty, and the caller retries later.
const CLAIM_ATTEMPTS: usize = 256;

/// The location and capacity of an RQ or SRQ in the heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ReceiveLayout {
    /// The byte offset of the ring in the heap.
    pub offset: u64,
    /// The capacity in WQEs.
    pub depth: u32,
    /// The maximum number of SGEs in a WQE.
    pub max_sges: u32,
}

impl ReceiveLayout {
    fn open_ring(&self, heap: &Arc<SharedMemory>) -> Result<Ring, LayoutError> {
        Ring::open(heap, self.offset, self.depth, get_stride(self.max_sges))
    }
}

fn get_stride(max_sges: u32) -> usize {
    SGES + 2 * max_sges as usize
}

/// The number of SGEs that a [`ReceiveWqe`] holds without an allocation.
const INLINE_SGE_COUNT: usize = 4;

/// A private copy of a receive WQE.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReceiveWqe {
    /// The application's identifier, returned in the completion.
    pub wr_id: u64,
    /// The total length of the SGEs, saturating at `u32::MAX`.
    pub len: u32,
    sge_count: u32,
    inline_sges: [Sge; INLINE_SGE_COUNT],
    /// Replaces `inline_sges` if there are more SGEs than it holds.
    allocated_sges: Option<Box<[Sge; MAX_SGES]>>,
}

impl ReceiveWqe {
    /// Copies a WQE. `sge_count` is untrusted, and may exceed what `slot` holds.
    #[inline(always)]
    fn load(slot: &[AtomicU64], sge_count: u32) -> Self {
        let mut wqe = Self {
            wr_id: slot[WR_ID].load(Relaxed),
            sge_count,
            ..Self::default()
        };
        let mut copy_sges = |copies: &mut [Sge]| {
            for (copy, sge) in
                (copies.iter_mut().zip(load_sges(&slot[SGES..]))).take(sge_count as usize)
            {
                *copy = sge;
                wqe.len = wqe.len.saturating_add(sge.len);
            }
        };
        if sge_count as usize <= INLINE_SGE_COUNT {
            copy_sges(&mut wqe.inline_sges);
        } else {
            std::hint::cold_path();
            copy_sges(&mut **wqe.allocated_sges.get_or_insert_default());
        }
        wqe
    }

    /// The scatter list.
    #[inline]
    pub fn sges(&self) -> impl Iterator<Item = Sge> + Clone {
        let sges: &[Sge] = match &self.allocated_sges {
            None => &self.inline_sges,
            Some(sges) => &**sges,
        };
        sges[..sges.len().min(self.sge_count as usize)]
            .iter()
            .copied()
    }
}

/// The shard side of an RQ or SRQ. Clones refer to the same queue.
#[derive(Clone, Debug)]
pub struct RqConsumer {
    ring: Ring,
    max_sges: u32,
    sharing: ShardSharing,
    offset: u64,
    /// `None` in the application, which does not own the heap.
    _allocation: Option<Arc<QueueAllocation>>,
}

impl RqConsumer {
    pub(crate) fn new(
        heap: &Arc<Heap>,
        depth: u32,
        max_sges: u32,
        sharing: ShardSharing,
    ) -> Result<Self, QueueAllocationError> {
        let (allocation, ring) = Ring::create(heap, depth, get_stride(max_sges))?;
        Ok(Self {
            ring,
            max_sges,
            sharing,
            offset: allocation.offset(),
            _allocation: Some(Arc::new(allocation)),
        })
    }

    /// Opens the queue that `layout` describes, for the application's own shard.
    pub fn from_layout(
        heap: &Arc<SharedMemory>,
        layout: ReceiveLayout,
        sharing: ShardSharing,
    ) -> Result<Self, LayoutError> {
        Ok(Self {
            ring: layout.open_ring(heap)?,
            max_sges: layout.max_sges,
            sharing,
            offset: layout.offset,
            _allocation: None,
        })
    }

    /// The layout from which the application opens its [`RqProducer`].
    pub fn layout(&self) -> ReceiveLayout {
        ReceiveLayout {
            offset: self.offset,
            depth: self.depth(),
            max_sges: self.max_sges,
        }
    }

    /// The capacity in WQEs.
    #[inline]
    pub fn depth(&self) -> u32 {
        self.ring.depth()
    }

    /// Removes and returns the oldest WQE. A malformed WQE is removed too.
    #[inline(always)]
    pub fn claim(&self) -> Result<Option<ReceiveWqe>, RingError> {
        let consumer = self.ring.consumer_index();
        for _ in 0..CLAIM_ATTEMPTS {
            let consumer_index = consumer.load(Acquire);
            let index = consumer_index as u32;
            let Some((slot, sge_count)) = self.ring.get_published(index) else {
                // Another shard may have claimed the WQE, and the application reused its slot.
                if self.sharing == ShardSharing::ManyShards
                    && consumer.load(Acquire) != consumer_index
                {
                    continue;
                }
                break;
            };
            let wqe = ReceiveWqe::load(slot, sge_count);
            let next = index.wrapping_add(1);
            match self.sharing {
                ShardSharing::OneShard => self.ring.store_consumer_index(next),
                ShardSharing::ManyShards => {
                    if consumer
                        .compare_exchange(consumer_index, next.into(), AcqRel, Relaxed)
                        .is_err()
                    {
                        continue;
                    }
                }
            }
            return if sge_count <= self.max_sges {
                Ok(Some(wqe))
            } else {
                Err(RingError {
                    wr_id: wqe.wr_id,
                    defect: WqeDefect::TooManyReceiveSges {
                        sge_count,
                        limit: self.max_sges,
                    },
                })
            };
        }
        Ok(None)
    }

    /// Whether at least `wqe_count` WQEs are posted and unclaimed.
    #[inline]
    pub fn has_at_least(&self, wqe_count: u32) -> bool {
        if wqe_count == 0 || wqe_count > self.depth() {
            return wqe_count == 0;
        }
        let mut oldest = self.ring.load_consumer_index();
        for _ in 0..CLAIM_ATTEMPTS {
            if self
                .ring
                .get_published(oldest.wrapping_add(wqe_count - 1))
                .is_some()
            {
                return true;
            }
            if std::mem::replace(&mut oldest, self.ring.load_consumer_index()) == oldest {
                break;
            }
        }
        false
    }

    /// The number of WQEs that are posted and unclaimed.
    pub fn count_unclaimed(&self) -> u32 {
        self.ring.count_unconsumed()
    }

    /// The wrapping count of claimed WQEs.
    pub(crate) fn get_claim_count(&self) -> u32 {
        self.ring.load_consumer_index()
    }

    /// Arms the SRQ limit event with `limit`, or disarms it if `limit` is 0.
    pub fn set_srq_limit(&self, limit: u32) {
        (self.ring.get_control_word(SRQ_LIMIT)).store(limit.into(), Relaxed);
    }

    /// The SRQ limit, or 0 if the event is not armed.
    #[inline]
    pub fn srq_limit(&self) -> u32 {
        self.ring.get_control_word(SRQ_LIMIT).load(Relaxed) as u32
    }

    /// If fewer WQEs remain than the SRQ limit, disarms the event and returns true.
    #[inline]
    pub fn take_srq_limit_event(&self) -> bool {
        let limit = self.srq_limit();
        !self.has_at_least(limit)
            && (self.ring.get_control_word(SRQ_LIMIT))
                .compare_exchange(limit.into(), 0, Relaxed, Relaxed)
                .is_ok()
    }

    /// Discards every WQE without generating CQEs. No shard may be using the queue.
    pub fn discard(&self) {
        self.ring.discard();
    }
}

/// The application side of an RQ or SRQ.
#[derive(Debug)]
pub struct RqProducer {
    producer: Producer,
    max_sges: u32,
}

impl RqProducer {
    /// Opens the queue that `layout` describes.
    pub fn new(heap: &Arc<SharedMemory>, layout: ReceiveLayout) -> Result<Self, LayoutError> {
        Ok(Self {
            producer: Producer::new(layout.open_ring(heap)?),
            max_sges: layout.max_sges,
        })
    }

    /// Switches to explicit slot release: a slot stays in use until the returned handle releases
    /// it.
    pub fn hold_slots(&mut self) -> ReceiveSlots {
        ReceiveSlots(self.producer.hold_slots())
    }

    /// Posts a receive WQE.
    #[inline]
    pub fn post(&mut self, wr_id: u64, sges: &[Sge]) -> Result<(), PostError> {
        if sges.len() > self.max_sges as usize {
            return Err(PostError::TooManySges);
        }
        self.producer.push(|slot| {
            slot[WR_ID].store(wr_id, Relaxed);
            store_sges(&slot[SGES..], sges);
            sges.len() as u32
        })
    }

    /// Returns the number of WQEs that can be posted now.
    #[inline]
    pub fn count_free_slots(&mut self) -> u32 {
        self.producer.count_free_slots()
    }
}
