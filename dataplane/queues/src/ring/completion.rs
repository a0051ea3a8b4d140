//! The CQ: a ring with any number of producers (shards) and one consumer (the application).
//!
//! A CQE is four words: the stamp with the opcode, status and flags; `wr_id`; `byte_len` and the QP
//! number; and the immediate data, the invalidated STag or the send WQE's index. For a datagram, the last word
//! has 32 bits of immediate data and the source QP number.
//!
//! A resize appends a larger ring, which continues the same index sequence. Producers always use
//! the newest ring, and the consumer switches when it finds its next CQE in a later ring. The first
//! ring's header is used for all of them.
//!
//! The producers' index is in the heap too, because the application's own shard is a producer.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::{fmt, iter};

use serde::{Deserialize, Serialize};

use super::{LayoutError, Ring, ShardSharing, pack_halves, publish};
use crate::heap::{Heap, QueueAllocation};
use crate::shared_words::Words;
use crate::sync::{AtomicU64, OnceLock, fence};
use crate::{
    Completion, CqId, Extra, Opcode, QpId, QueueAllocationError, SharedMemory, Stag, Status, Wake,
};

const STRIDE: usize = 4;
/// Bounds the retries when the tail changes concurrently. Normally another shard has reserved a slot,
/// but an application could keep changing the tail to stall this shard. At the limit the CQ overflows.
const RESERVE_ATTEMPTS: usize = 1 << 16;

// Indices of the control words.
const ARMED: usize = 0;
const OVERFLOWED: usize = 1;

// Tags for the contents of a CQE's last word.
const IMMEDIATE: u8 = 1;
const INVALIDATED: u8 = 2;
const SEND_INDEX: u8 = 3;
const DATAGRAM: u8 = 4;
const DATAGRAM_IMMEDIATE: u8 = 5;

/// A completion, with what the application needs to release work queue slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cqe {
    /// The completion.
    pub completion: Completion,
    /// The index of its WQE in the send queue, or `None` for a receive.
    pub send_index: Option<u32>,
}

/// The location and size of a CQ's ring in the heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CompletionLayout {
    /// The byte offset of the ring in the heap.
    pub offset: u64,
    /// The capacity in CQEs.
    pub depth: u32,
    /// The byte offset of the producers' index in the heap.
    pub tail_offset: u64,
}

/// The completions that an armed CQ raises a notification for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arm {
    /// The next solicited or unsuccessful completion.
    Solicited = 1,
    /// The next completion of any kind.
    Next = 2,
}

/// A CQ overrun: a CQE was dropped because the CQ was full. All later CQEs are dropped too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("CQ overrun: a CQE was dropped because the CQ is full")]
pub struct Overflow {
    /// Whether this is the first CQE that was dropped.
    pub first: bool,
}

/// The shard side of a CQ. Clones refer to the same CQ.
#[derive(Clone)]
pub struct CqProducer(Arc<CqState>);

struct CqState {
    id: CqId,
    sharing: ShardSharing,
    wake: Option<Arc<dyn Wake>>,
    first: Segment,
    /// One word: the index of the next slot to reserve.
    tail: Words,
    /// A cached copy of the consumer index.
    consumed: AtomicU64,
    _tail_allocation: Option<QueueAllocation>,
}

struct Segment {
    ring: Ring,
    layout: CompletionLayout,
    /// `None` in the application, which does not own the heap.
    _allocation: Option<QueueAllocation>,
    larger: OnceLock<Box<Segment>>,
}

impl Segment {
    fn new(heap: &Arc<Heap>, depth: u32, tail_offset: u64) -> Result<Self, QueueAllocationError> {
        let (allocation, ring) = Ring::create(heap, depth, STRIDE)?;
        Ok(Self {
            ring,
            layout: CompletionLayout {
                offset: allocation.offset(),
                depth,
                tail_offset,
            },
            _allocation: Some(allocation),
            larger: OnceLock::new(),
        })
    }

    fn open(heap: &Arc<SharedMemory>, layout: CompletionLayout) -> Result<Self, LayoutError> {
        Ok(Self {
            ring: Ring::open(heap, layout.offset, layout.depth, STRIDE)?,
            layout,
            _allocation: None,
            larger: OnceLock::new(),
        })
    }

    #[inline]
    fn find_newest(&self) -> &Self {
        let mut segment = self;
        while let Some(larger) = segment.larger.get() {
            segment = larger;
        }
        segment
    }
}

impl CqProducer {
    pub(crate) fn new(
        heap: &Arc<Heap>,
        id: CqId,
        depth: u32,
        sharing: ShardSharing,
        wake: Option<Arc<dyn Wake>>,
    ) -> Result<Self, QueueAllocationError> {
        let (tail_allocation, tail) = heap.allocate(1)?;
        Ok(Self(Arc::new(CqState {
            id,
            sharing,
            wake,
            first: Segment::new(heap, depth, tail_allocation.offset())?,
            tail,
            consumed: AtomicU64::new(0),
            _tail_allocation: Some(tail_allocation),
        })))
    }

    /// Opens a new CQ for the application's own shard. The CQ must be [`ShardSharing::ManyShards`].
    pub fn open(
        heap: &Arc<SharedMemory>,
        id: CqId,
        layout: CompletionLayout,
        wake: Option<Arc<dyn Wake>>,
    ) -> Result<Self, LayoutError> {
        Ok(Self(Arc::new(CqState {
            id,
            sharing: ShardSharing::ManyShards,
            wake,
            first: Segment::open(heap, layout)?,
            tail: Words::new(heap, layout.tail_offset, 1)?,
            consumed: AtomicU64::new(0),
            _tail_allocation: None,
        })))
    }

    /// Switches a producer from [`open`](Self::open) to the ring that a resize returned. It must add
    /// no CQE from the start of the resize until this call.
    pub fn resize(
        &self,
        heap: &Arc<SharedMemory>,
        layout: CompletionLayout,
    ) -> Result<(), LayoutError> {
        let newest = self.0.first.find_newest();
        if layout.depth > newest.ring.depth() {
            let _ = newest.larger.set(Box::new(Segment::open(heap, layout)?));
        }
        Ok(())
    }

    pub(crate) fn grow(
        &self,
        heap: &Arc<Heap>,
        depth: u32,
    ) -> Result<CompletionLayout, QueueAllocationError> {
        loop {
            let newest = self.0.first.find_newest();
            if newest.ring.depth() >= depth {
                return Ok(self.layout());
            }
            // `set` fails if a concurrent resize won; the next iteration checks that ring's depth.
            let segment = Segment::new(heap, depth, newest.layout.tail_offset)?;
            let _ = newest.larger.set(Box::new(segment));
        }
    }

    /// The CQ's identifier.
    #[inline]
    pub fn id(&self) -> CqId {
        self.0.id
    }

    /// The layout of the newest ring. The application opens its [`CqConsumer`] with the initial
    /// one.
    pub fn layout(&self) -> CompletionLayout {
        self.0.first.find_newest().layout
    }

    /// Returns the number of CQEs that the application has not polled. It can falsify the result.
    pub fn count_unpolled(&self) -> u32 {
        let consumed = self.0.first.ring.load_consumer_index();
        (self.0.tail[0].load(Acquire) as u32).wrapping_sub(consumed)
    }

    /// Adds a CQE, and notifies the application if the CQ is armed.
    #[inline(always)]
    pub fn push(&self, completion: &Completion) -> Result<(), Overflow> {
        let last_word = match completion.extra {
            Extra::None => (0, 0),
            Extra::Immediate(value) => (IMMEDIATE, value),
            Extra::Invalidated(stag) => (INVALIDATED, stag.0.into()),
            Extra::Datagram {
                source_qp,
                immediate,
            } => (
                immediate.map_or(DATAGRAM, |_| DATAGRAM_IMMEDIATE),
                pack_halves(immediate.unwrap_or(0), source_qp.0),
            ),
        };
        self.push_cqe(completion, last_word)
    }

    /// Like [`push`](Self::push), for the send WQE at `send_index`. `completion.extra` is ignored.
    #[inline(always)]
    pub fn push_send(&self, completion: &Completion, send_index: u32) -> Result<(), Overflow> {
        self.push_cqe(completion, (SEND_INDEX, send_index.into()))
    }

    #[inline(always)]
    fn push_cqe(&self, completion: &Completion, last_word: (u8, u64)) -> Result<(), Overflow> {
        let state = &*self.0;
        let Some((ring, index)) = state.reserve() else {
            return Err(state.record_overflow());
        };
        let slot = ring.get_slot(index);
        publish(slot, index, store_cqe(slot, completion, last_word));
        if state.wake.is_some() {
            state.notify(|| {
                // A later solicited CQE may have raised its notification while this slot was
                // unpublished, in which case the consumer could not poll it.
                let has_later_cqe = state.tail[0].load(Relaxed) as u32 != index.wrapping_add(1);
                completion.solicited || completion.status != Status::Success || has_later_cqe
            });
        }
        Ok(())
    }
}

impl CqState {
    #[inline]
    fn reserve(&self) -> Option<(&Ring, u32)> {
        let shared_tail = &self.tail[0];
        if self.first.ring.get_control_word(OVERFLOWED).load(Relaxed) != 0 {
            return None;
        }
        for _ in 0..RESERVE_ATTEMPTS {
            // Load the tail before choosing the ring, so that a later index never uses an older
            // ring.
            let tail = shared_tail.load(Acquire);
            let ring = &self.first.find_newest().ring;
            let fits = |consumed: u32| (tail as u32).wrapping_sub(consumed) < ring.depth();
            if !fits(self.consumed.load(Acquire) as u32) {
                let consumed = self.first.ring.load_consumer_index();
                self.consumed.store(consumed.into(), Release);
                if !fits(consumed) {
                    if shared_tail.load(Acquire) == tail {
                        break;
                    }
                    continue;
                }
            }
            let next = tail.wrapping_add(1);
            match self.sharing {
                ShardSharing::OneShard => shared_tail.store(next, Release),
                ShardSharing::ManyShards => {
                    if shared_tail
                        .compare_exchange(tail, next, AcqRel, Relaxed)
                        .is_err()
                    {
                        continue;
                    }
                }
            }
            return Some((ring, tail as u32));
        }
        None
    }

    #[cold]
    fn record_overflow(&self) -> Overflow {
        let overflowed = self.first.ring.get_control_word(OVERFLOWED);
        let first = overflowed.swap(1, Release) == 0;
        if first {
            self.notify(|| true);
        }
        Overflow { first }
    }

    #[inline]
    fn notify(&self, is_solicited: impl FnOnce() -> bool) {
        // Pairs with the fence in `CqConsumer::arm`: either this thread sees the CQ armed, or the
        // consumer sees the CQE.
        fence(SeqCst);
        let header = &self.first.ring;
        let armed = header.get_control_word(ARMED).load(Acquire);
        if armed == 0 || armed == Arm::Solicited as u64 && !is_solicited() {
            return;
        }
        if header.get_control_word(ARMED).swap(0, Relaxed) != 0
            && let Some(wake) = &self.wake
        {
            wake.wake();
        }
    }
}

impl fmt::Debug for CqProducer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CqProducer")
            .field(&self.id())
            .field(&self.layout())
            .finish()
    }
}

#[inline]
fn store_cqe(slot: &[AtomicU64], completion: &Completion, (kind, extra): (u8, u64)) -> u32 {
    slot[3].store(extra, Relaxed);
    slot[2].store(pack_halves(completion.byte_len, completion.qp.0), Relaxed);
    slot[1].store(completion.wr_id, Relaxed);
    u32::from_le_bytes([
        completion.opcode as u8,
        completion.status as u8,
        completion.solicited.into(),
        kind,
    ])
}

#[inline]
fn load_cqe(slot: &[AtomicU64], header_bits: u32) -> Cqe {
    let [opcode, status, solicited, kind] = header_bits.to_le_bytes();
    let extra = slot[3].load(Relaxed);
    let len_and_qp = slot[2].load(Relaxed);
    let completion = Completion {
        wr_id: slot[1].load(Relaxed),
        qp: QpId((len_and_qp >> 32) as u32),
        status: Status::from_byte(status).unwrap_or(Status::General),
        opcode: Opcode::from_byte(opcode).unwrap_or(Opcode::Send),
        byte_len: len_and_qp as u32,
        solicited: solicited != 0,
        extra: match kind {
            IMMEDIATE => Extra::Immediate(extra),
            INVALIDATED => Extra::Invalidated(Stag(extra as u32)),
            DATAGRAM | DATAGRAM_IMMEDIATE => Extra::Datagram {
                source_qp: QpId((extra >> 32) as u32),
                immediate: (kind == DATAGRAM_IMMEDIATE).then_some(extra as u32),
            },
            _ => Extra::None,
        },
    };
    Cqe {
        completion,
        send_index: (kind == SEND_INDEX).then_some(extra as u32),
    }
}

/// The application side of a CQ.
#[derive(Debug)]
pub struct CqConsumer {
    heap: Arc<SharedMemory>,
    header: Ring,
    current: Ring,
    /// Rings added by resizes that the consumer has not switched to, oldest first.
    larger: Vec<Ring>,
    next: u32,
}

impl CqConsumer {
    /// Opens the CQ that `layout` describes.
    pub fn new(heap: &Arc<SharedMemory>, layout: CompletionLayout) -> Result<Self, LayoutError> {
        let ring = Ring::open(heap, layout.offset, layout.depth, STRIDE)?;
        Ok(Self {
            heap: Arc::clone(heap),
            next: ring.load_consumer_index(),
            header: ring.clone(),
            current: ring,
            larger: Vec::new(),
        })
    }

    /// Removes and returns the oldest completion.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Completion> {
        self.pop_cqe().map(|cqe| cqe.completion)
    }

    /// Removes and returns the oldest CQE.
    #[inline(always)]
    pub fn pop_cqe(&mut self) -> Option<Cqe> {
        let cqe = match self.current.get_published(self.next) {
            Some((slot, header_bits)) => load_cqe(slot, header_bits),
            None if self.larger.is_empty() => return None,
            None => self.switch_to_larger_ring()?,
        };
        self.skip_slot();
        Some(cqe)
    }

    /// Consumes the oldest slot, published or not: a shard may have died after reserving it.
    #[inline(always)]
    pub fn skip_slot(&mut self) {
        self.next = self.next.wrapping_add(1);
        self.header.store_consumer_index(self.next);
    }

    /// Whether any of the `slot_count` slots after the oldest one is published.
    ///
    /// Shards publish reserved slots in any order, and each shard has at most one unpublished slot.
    pub fn has_later_entry(&self, slot_count: u32) -> bool {
        (1..=slot_count).any(|offset| self.is_published(self.next.wrapping_add(offset)))
    }

    #[cold]
    fn switch_to_larger_ring(&mut self) -> Option<Cqe> {
        let (position, cqe) = self
            .larger
            .iter()
            .enumerate()
            .find_map(|(position, ring)| {
                ring.get_published(self.next)
                    .map(|(slot, header_bits)| (position, load_cqe(slot, header_bits)))
            })?;
        self.current = self.larger.drain(..=position).next_back()?;
        Some(cqe)
    }

    /// Whether [`pop`](Self::pop) would return `None`.
    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.is_published(self.next)
    }

    /// Counts the CQEs that can be polled. Takes time linear in the result.
    pub fn len(&self) -> u32 {
        (0..self.depth())
            .take_while(|&n| self.is_published(self.next.wrapping_add(n)))
            .count() as u32
    }

    #[inline]
    fn is_published(&self, index: u32) -> bool {
        iter::once(&self.current)
            .chain(&self.larger)
            .any(|ring| ring.get_published(index).is_some())
    }

    /// The capacity in CQEs.
    pub fn depth(&self) -> u32 {
        self.larger.last().unwrap_or(&self.current).depth()
    }

    /// Whether a CQ overrun has occurred.
    #[inline]
    pub fn has_overflowed(&self) -> bool {
        self.header.get_control_word(OVERFLOWED).load(Acquire) != 0
    }

    /// Adds the ring that a resize returned. Call it with every such layout, in order.
    pub fn resize(&mut self, layout: CompletionLayout) -> Result<(), LayoutError> {
        if layout.depth > self.depth() {
            self.larger
                .push(Ring::open(&self.heap, layout.offset, layout.depth, STRIDE)?);
        }
        Ok(())
    }

    /// Arms the CQ: requests one notification for a CQE that is added after this call.
    ///
    /// Returns false if the CQ was already armed, in which case both requests share one
    /// notification.
    #[inline]
    pub fn arm(&self, arm: Arm) -> bool {
        let previous = self
            .header
            .get_control_word(ARMED)
            .fetch_max(arm as u64, Release);
        // Pairs with the fence in `CqState::notify`.
        fence(SeqCst);
        previous == 0
    }
}
