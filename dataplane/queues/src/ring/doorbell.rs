//! Doorbells, through which an application reports to a shard which SQs have new WQEs.
//!
//! A doorbell is a three-level bitmap in which each bit summarizes one word of the next level, so
//! an idle shard polls one word per application regardless of the number of QPs.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::{fmt, iter};

use serde::{Deserialize, Serialize};

use super::{CACHE_LINE_WORDS, LayoutError};
use crate::heap::{Heap, QueueAllocation};
use crate::shared_words::Words;
use crate::sync::fence;
use crate::{QueueAllocationError, SharedMemory, Wake};

/// The number of slots in a doorbell, which limits the QPs of one application.
pub const DOORBELL_SLOTS: u32 = 64 * 64 * 64;

const ROOT: usize = 0;
const SLEEPING: usize = 1;
const BRANCHES: usize = CACHE_LINE_WORDS;
const LEAVES: usize = BRANCHES + 64;
const WORDS: usize = LEAVES + 64 * 64;

/// The location of a doorbell in the heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DoorbellLayout {
    /// The byte offset of the doorbell in the heap.
    pub offset: u64,
}

/// The shard side of one application's doorbell.
#[derive(Clone, Debug)]
pub struct Doorbell {
    words: Words,
    layout: DoorbellLayout,
    /// `None` if this process does not own the heap.
    _allocation: Option<Arc<QueueAllocation>>,
}

impl Doorbell {
    /// The size of a doorbell in bytes.
    pub const LEN: usize = WORDS * 8;

    pub(crate) fn new(heap: &Arc<Heap>) -> Result<Self, QueueAllocationError> {
        let (allocation, words) = heap.allocate(WORDS)?;
        Ok(Self {
            words,
            layout: DoorbellLayout {
                offset: allocation.offset(),
            },
            _allocation: Some(Arc::new(allocation)),
        })
    }

    /// Opens the doorbell that `layout` describes, for an application's own shard.
    pub fn open(heap: &Arc<SharedMemory>, layout: DoorbellLayout) -> Result<Self, LayoutError> {
        Ok(Self {
            words: Words::new(heap, layout.offset, WORDS)?,
            layout,
            _allocation: None,
        })
    }

    /// The layout from which the application opens its [`DoorbellWriter`].
    pub fn layout(&self) -> DoorbellLayout {
        self.layout
    }

    /// Whether any slot has been rung since the last [`drain`](Self::drain).
    #[inline]
    pub fn is_rung(&self) -> bool {
        self.words[ROOT].load(Relaxed) != 0
    }

    /// Clears the doorbell and calls `on_slot` for each slot that was rung. The slot index is
    /// untrusted: it may belong to no QP.
    #[inline(always)]
    pub fn drain(&self, mut on_slot: impl FnMut(u32)) {
        if !self.is_rung() {
            return;
        }
        for branch in self.take_set_bits(ROOT, 0) {
            for leaf in self.take_set_bits(BRANCHES, branch) {
                self.take_set_bits(LEAVES, leaf)
                    .for_each(|slot| on_slot(slot as u32));
            }
        }
    }

    /// Clears the word at `position` in `level`, and yields the next level's position for each set
    /// bit.
    #[inline]
    fn take_set_bits(&self, level: usize, position: usize) -> impl Iterator<Item = usize> {
        let mut bits = self.words[level + position].swap(0, Acquire);
        iter::from_fn(
            #[inline(always)]
            move || {
                let bit = bits.trailing_zeros() as usize;
                bits &= bits.checked_sub(1)?;
                Some(position * 64 + bit)
            },
        )
    }

    /// Requests a wakeup when the doorbell is next rung. Returns false if it has been rung already.
    pub fn prepare_to_sleep(&self) -> bool {
        self.words[SLEEPING].store(1, Relaxed);
        // Pairs with the fence in `DoorbellWriter::ring`: either the application sees `SLEEPING`,
        // or this thread sees its bit.
        fence(SeqCst);
        !self.is_rung()
    }

    /// Cancels the request of [`prepare_to_sleep`](Self::prepare_to_sleep). Call it whatever that
    /// returned.
    pub fn cancel_sleep(&self) {
        self.words[SLEEPING].store(0, Relaxed);
    }
}

/// The application side of the doorbells of all shards.
pub struct DoorbellWriter(Box<[(Words, Arc<dyn Wake>)]>);

impl DoorbellWriter {
    /// Opens one doorbell per shard, in shard order. A shard's [`Wake`] is called only while it
    /// sleeps.
    pub fn new(
        heap: &Arc<SharedMemory>,
        shards: impl IntoIterator<Item = (DoorbellLayout, Arc<dyn Wake>)>,
    ) -> Result<Self, LayoutError> {
        let open = |(layout, wake): (DoorbellLayout, _)| {
            Ok((Words::new(heap, layout.offset, WORDS)?, wake))
        };
        shards
            .into_iter()
            .map(open)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// Rings `slot` of the doorbell of `shard`, and wakes that shard if it sleeps.
    pub fn ring(&self, shard: usize, slot: u32) {
        let Some((words, wake)) = self.0.get(shard) else {
            return;
        };
        let mut position = slot as usize;
        for level in [LEAVES, BRANCHES, ROOT] {
            words[level + position / 64].fetch_or(1 << (position % 64), Release);
            position /= 64;
        }
        // Pairs with the fence in `Doorbell::prepare_to_sleep`.
        fence(SeqCst);
        if words[SLEEPING].load(Relaxed) != 0 && words[SLEEPING].swap(0, Relaxed) != 0 {
            wake.wake();
        }
    }
}

impl fmt::Debug for DoorbellWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DoorbellWriter for {} shards", self.0.len())
    }
}
