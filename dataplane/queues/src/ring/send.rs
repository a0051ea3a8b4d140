//! The SQ. A WQE stays in its slot until it completes, so a shard stores only indices.

mod destination;
mod diagnostics;
pub(crate) mod slots;
pub(crate) mod status;
pub(crate) mod wqe;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use serde::{Deserialize, Serialize};

use self::slots::SendSlots;
use self::wqe::SendWqe;
use super::producer::Producer;
use super::{LayoutError, PostError, Ring, RingError};
use crate::heap::{Heap, QueueAllocation};
use crate::sync::fence;
use crate::{
    DOORBELL_SLOTS, Destination, DoorbellWriter, MAX_INLINE, Payload, QpType, QueueAllocationError,
    SendFlags, SendWork, Sge, SharedMemory, SrqId, UdDestination,
};

/// The control word that holds the index plus 1 of the shard whose doorbell to ring, or 0 for none.
const DOORBELL_SHARD: usize = 0;
/// The control word that sums the counts passed to [`SqProducer::return_receives`].
const RECEIVES_RETURNED: usize = 1;
/// The control word that counts calls of [`SqHandle::count_shared_claim`].
const SHARED_CLAIMS: usize = 2;
/// The control word that [`SqHandle::request_payload_copies`] sets.
const COPIES_REQUESTED: usize = 3;
/// The control word that holds the send queue error state: see [`status`].
const ERROR_STATE: usize = 4;
/// The control word that [`SqHandle::store_peer_qp`] sets.
const PEER_QP: usize = 5;
/// The control word that [`SqProducer::load_remote_access_epoch`] returns.
const REMOTE_ACCESS_EPOCH: usize = 6;

/// The location and capacity of an SQ in the heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SendLayout {
    /// The byte offset of the ring in the heap.
    pub offset: u64,
    /// The capacity in WQEs.
    pub depth: u32,
    /// The maximum number of SGEs in a WQE.
    pub max_sges: u32,
    /// The maximum length of inline data in bytes.
    pub max_inline: u32,
}

impl SendLayout {
    fn open_ring(&self, heap: &Arc<SharedMemory>) -> Result<Ring, LayoutError> {
        let stride = wqe::get_stride(self.max_sges, self.max_inline);
        Ring::open(heap, self.offset, self.depth, stride)
    }
}

/// A shard-side reference to an SQ, which keeps its memory allocated.
#[derive(Clone, Debug)]
pub struct SqHandle {
    ring: Ring,
    layout: SendLayout,
    /// `None` in the application, which does not own the heap.
    _allocation: Option<Arc<QueueAllocation>>,
}

impl SqHandle {
    pub(crate) fn new(
        heap: &Arc<Heap>,
        qp_type: QpType,
        depth: u32,
        max_sges: u32,
        max_inline: u32,
    ) -> Result<Self, QueueAllocationError> {
        let trailer_len = match qp_type {
            QpType::Ud => destination::UD_TRAILER_LEN,
            _ => 0,
        };
        let stride = wqe::get_stride(max_sges, max_inline + trailer_len);
        let (allocation, ring) = Ring::create(heap, depth, stride)?;
        let max_inline =
            (wqe::get_inline_capacity(stride) as u32 - trailer_len).min(MAX_INLINE as u32);
        let layout = SendLayout {
            offset: allocation.offset(),
            depth,
            max_sges,
            max_inline,
        };
        Ok(Self {
            ring,
            layout,
            _allocation: Some(Arc::new(allocation)),
        })
    }

    /// Opens the SQ that `layout` describes, for the application's own shard.
    pub fn from_layout(heap: &Arc<SharedMemory>, layout: SendLayout) -> Result<Self, LayoutError> {
        Ok(Self {
            ring: layout.open_ring(heap)?,
            layout,
            _allocation: None,
        })
    }

    /// The layout from which the application opens its [`SqProducer`].
    pub fn layout(&self) -> SendLayout {
        self.layout
    }

    /// Creates a consumer that starts at the oldest WQE that has not been retired.
    pub fn open(&self) -> SqConsumer {
        SqConsumer {
            oldest: self.ring.load_consumer_index(),
            handle: self.clone(),
        }
    }

    /// Retires every WQE without generating CQEs. No [`SqConsumer`] may be in use.
    pub fn discard(&self) {
        self.ring.discard();
        self.clear_marks();
        self.reset_status();
        (self.ring.get_control_word(COPIES_REQUESTED)).store(0, Relaxed);
    }

    /// Makes [`SqProducer::post_with_copy`] copy small payloads into later WQEs, because the shard needs a
    /// system call to read them.
    #[inline]
    pub fn request_payload_copies(&self) {
        let is_requested = self.ring.get_control_word(COPIES_REQUESTED);
        // A store would take the cache line from the application.
        if is_requested.load(Relaxed) == 0 {
            is_requested.store(1, Relaxed);
        }
    }

    /// Makes the application ring the doorbell of `shard` after it posts.
    ///
    /// A concurrent post may not ring it, so check the SQ again after this call.
    #[inline]
    pub fn enable_doorbell(&self, shard: u16) {
        self.ring
            .get_control_word(DOORBELL_SHARD)
            .store(u64::from(shard) + 1, Relaxed);
        // Pairs with the fence in `SqProducer::ring_doorbell`: either the application sees
        // `DOORBELL_SHARD`, or this thread sees its WQE.
        fence(SeqCst);
    }

    /// Suppresses the doorbell, while a shard polls the SQ or no shard owns it.
    #[inline]
    pub fn disable_doorbell(&self) {
        self.ring.get_control_word(DOORBELL_SHARD).store(0, Relaxed);
    }

    /// The wrapping sum of the counts passed to [`SqProducer::return_receives`].
    #[inline]
    pub fn receives_returned(&self) -> u32 {
        self.ring.get_control_word(RECEIVES_RETURNED).load(Acquire) as u32
    }

    /// Records that the QP has claimed a WQE of its SRQ, so that the application can release the
    /// slot even if the QP is reset before that WQE completes.
    #[inline]
    pub fn count_shared_claim(&self) {
        let count = self.ring.get_control_word(SHARED_CLAIMS);
        count.store(count.load(Relaxed).wrapping_add(1), Release);
    }

    /// Whether any posted WQE has not been retired.
    #[inline]
    pub fn has_unretired(&self) -> bool {
        self.ring
            .get_published(self.ring.load_consumer_index())
            .is_some()
    }
}

/// The shard side of an SQ. WQE indices are free-running and wrap at 2^32.
#[derive(Debug)]
pub struct SqConsumer {
    handle: SqHandle,
    oldest: u32,
}

impl SqConsumer {
    /// The capacity in WQEs.
    #[inline]
    pub fn depth(&self) -> u32 {
        self.handle.layout.depth
    }

    /// The index of the next WQE to retire.
    #[inline]
    pub fn oldest(&self) -> u32 {
        self.oldest
    }

    /// The handle that this consumer was opened from.
    #[inline]
    pub fn handle(&self) -> &SqHandle {
        &self.handle
    }

    /// Whether the WQE at `index` has been posted and not retired.
    #[inline]
    pub fn is_posted(&self, index: u32) -> bool {
        self.is_in_window(index) && self.handle.ring.get_published(index).is_some()
    }

    /// Whether the WQE at `index` has been posted without [`SendFlags::SIGNALED`].
    #[inline]
    pub fn is_unsignaled(&self, index: u32) -> bool {
        let get_published = self.handle.ring.get_published(index);
        get_published.is_some_and(|(_, header_bits)| {
            !wqe::decode_flags(header_bits).contains(SendFlags::SIGNALED)
        })
    }

    /// Loads and validates the WQE at `index`, if it has been posted and not retired.
    ///
    /// Two loads of one WQE can differ if the application overwrites the slot.
    #[inline(always)]
    pub fn get(&self, index: u32) -> Result<Option<SendWqe<'_>>, RingError> {
        match self.handle.ring.get_published(index) {
            Some((slot, header_bits)) if self.is_in_window(index) => {
                SendWqe::load(slot, header_bits, &self.handle.layout).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Loads the destination of the WQE at `index`, which [`get`](Self::get) has returned, of a UD QP.
    /// Only the low 32 bits of that WQE's immediate data are valid.
    #[inline(always)]
    pub fn load_ud_destination(&self, index: u32) -> UdDestination {
        destination::load_ud(self.handle.ring.get_slot(index))
    }

    /// Loads the remote SRQ number of the WQE at `index`, which [`get`](Self::get) has returned, of
    /// an XRC QP.
    #[inline]
    pub fn load_remote_srq(&self, index: u32) -> SrqId {
        destination::load_remote_srq(self.handle.ring.get_slot(index))
    }

    /// Frees the oldest WQE's slot. Call it before pushing the CQE, so that an application that
    /// polls the CQE finds a free slot.
    #[inline]
    pub fn retire(&mut self) {
        self.oldest = self.oldest.wrapping_add(1);
        self.handle.ring.store_consumer_index(self.oldest);
    }

    #[inline]
    fn is_in_window(&self, index: u32) -> bool {
        index.wrapping_sub(self.oldest) < self.depth()
    }
}

/// The application side of an SQ.
#[derive(Debug)]
pub struct SqProducer {
    producer: Producer,
    layout: SendLayout,
    doorbell: u32,
    /// The index of the latest fenced WQE, unless it is known to have been retired.
    fenced_index: Option<u32>,
}

impl SqProducer {
    /// Opens the SQ that `layout` describes. `doorbell` is the QP's doorbell slot index.
    pub fn new(
        heap: &Arc<SharedMemory>,
        layout: SendLayout,
        doorbell: u32,
    ) -> Result<Self, LayoutError> {
        if doorbell >= DOORBELL_SLOTS {
            return Err(LayoutError);
        }
        Ok(Self {
            producer: Producer::new(layout.open_ring(heap)?),
            layout,
            doorbell,
            fenced_index: None,
        })
    }

    /// Switches to explicit slot release: a slot stays in use until the returned handle releases
    /// it.
    pub fn hold_slots(&mut self) -> SendSlots {
        SendSlots {
            held: self.producer.hold_slots(),
            layout: self.layout,
        }
    }

    /// Posts a WQE, which a polling shard sees immediately. Ring the doorbell after a batch of
    /// posts.
    #[inline(always)]
    pub fn post(&mut self, work: &SendWork, payload: Payload<'_>) -> Result<(), PostError> {
        self.post_with_copy(work, payload, |_, _| false)
    }

    /// Like [`post`](Self::post). If the shard has requested it and the slot has the space, the WQE also
    /// gets a copy of its payload: `gather` fills the buffer from the SGEs, or returns false.
    #[inline(always)]
    pub fn post_with_copy(
        &mut self,
        work: &SendWork,
        payload: Payload<'_>,
        gather: impl FnOnce(&[Sge], &mut [u8]) -> bool,
    ) -> Result<(), PostError> {
        self.post_to(work, payload, None, gather)
    }

    /// Like [`post_with_copy`](Self::post_with_copy), with the `destination` that the QP's type requires.
    #[inline(always)]
    pub fn post_to(
        &mut self,
        work: &SendWork,
        payload: Payload<'_>,
        destination: Option<&Destination>,
        gather: impl FnOnce(&[Sge], &mut [u8]) -> bool,
    ) -> Result<(), PostError> {
        let count = wqe::check_payload(&work.op, payload, &self.layout)?;
        if let Some(destination) = destination {
            destination::check(&work.op, destination)?;
        }
        if (work.flags).intersects(SendFlags::FENCE | SendFlags::LOCAL_FENCE) {
            self.fenced_index = Some(self.producer.next);
        }
        let sges_to_copy = match payload {
            Payload::Sges(sges) if work.op.may_be_inline() && self.should_copy() => Some(sges),
            _ => None,
        };
        self.producer.push(
            #[inline(always)]
            |slot| {
                let header_bits = wqe::store(slot, work, payload, count);
                let mut copy_space = slot;
                if let Some(destination) = destination {
                    destination::store(slot, destination);
                    copy_space = &slot[..slot.len() - 1];
                }
                header_bits
                    | sges_to_copy.map_or(0, |sges| wqe::store_copy(copy_space, sges, gather))
            },
        )
    }

    #[inline(always)]
    fn should_copy(&mut self) -> bool {
        let Producer { ring, next, .. } = &self.producer;
        if ring.get_control_word(COPIES_REQUESTED).load(Relaxed) == 0 {
            return false;
        }
        // Behind a fence, the payload may be the result of a Read that has not completed.
        self.fenced_index.take_if(|index| {
            next.wrapping_sub(ring.load_consumer_index()) < next.wrapping_sub(*index)
        });
        self.fenced_index.is_none()
    }

    /// Makes the checks of [`post`](Self::post), except for a full SQ, without posting.
    #[inline]
    pub fn check(&self, work: &SendWork, payload: Payload<'_>) -> Result<(), PostError> {
        wqe::check_payload(&work.op, payload, &self.layout).map(drop)
    }

    /// Rings the doorbell of the SQ's shard, if that shard has enabled it.
    #[inline]
    pub fn ring_doorbell(&self, doorbells: &DoorbellWriter) {
        // Pairs with the fence in `SqHandle::enable_doorbell`.
        fence(SeqCst);
        if let Some(shard) = self
            .producer
            .ring
            .get_control_word(DOORBELL_SHARD)
            .load(Relaxed)
            .checked_sub(1)
        {
            doorbells.ring(shard as usize, self.doorbell);
        }
    }

    /// The QP's slot index in the doorbells.
    #[inline]
    pub fn doorbell_slot(&self) -> u32 {
        self.doorbell
    }

    /// Returns the number of WQEs that can be posted now.
    #[inline]
    pub fn count_free_slots(&mut self) -> u32 {
        self.producer.count_free_slots()
    }

    /// Reports that the application has polled `wqe_count` SRQ WQEs that this QP claimed, so that
    /// they no longer count against its [`SharedLimits`](crate::SharedLimits).
    #[inline]
    pub fn return_receives(&self, wqe_count: u32) {
        let returned = self.producer.ring.get_control_word(RECEIVES_RETURNED);
        returned.fetch_add(wqe_count.into(), Release);
    }
}
