//! Creation of an application's queues, within the device limits.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};

use crate::heap::{Heap, PAGE_SIZE};
use crate::{
    CompletionLayout, CqId, CqProducer, Doorbell, GuardLayout, MAX_COMPLETIONS, MAX_DEPTH,
    MAX_INLINE, MAX_SGES, Memory, QpType, QueueAllocationError, RqConsumer, ShardSharing,
    SharedBlock, SharedMemory, SqHandle, Stag, Wake,
};

/// Under `RLIMIT_AS`, a heap is limited to the remaining address space divided by this. The rest is
/// for the program's own memory and, in a dataplane process, for the heaps of later clients.
const ADDRESS_SPACE_DIVISOR: usize = 8;

/// Creates the queues of one application in its heap, a sparse shared mapping.
///
/// The free list is in private memory, so the application cannot corrupt it. A queue's memory is
/// freed when the last clone of its shard-side handle is dropped. Depths are rounded up to a power
/// of two.
#[derive(Debug)]
pub struct QueueAllocator(Arc<Heap>);

static MAX_MAPPED_LEN: AtomicUsize = AtomicUsize::new(usize::MAX);

impl QueueAllocator {
    /// Reserves `len` bytes of address space, or [`get_max_len`](Self::get_max_len) if that is
    /// less. Pages are allocated on first access.
    pub fn new(len: usize) -> io::Result<Self> {
        SharedMemory::create(len.min(Self::get_max_len())).map(Self::from_memory)
    }

    /// Allocates from `memory`, which must be zeroed and have no other allocator.
    pub fn from_memory(memory: Arc<SharedMemory>) -> Self {
        Self(Heap::new(memory))
    }

    /// The largest heap that this process should create under its `RLIMIT_FSIZE` and `RLIMIT_AS`.
    pub fn get_max_len() -> usize {
        Self::get_max_mapped_len().min(SharedMemory::get_max_len())
    }

    /// Limits the heaps that this process creates or requests from now on.
    pub fn limit_mapped_len(max_len: usize) {
        MAX_MAPPED_LEN.fetch_min(max_len, Relaxed);
    }

    /// The largest heap that this process should map under that limit and its `RLIMIT_AS`.
    pub fn get_max_mapped_len() -> usize {
        let max_len = MAX_MAPPED_LEN.load(Relaxed);
        let Some(limit) = getrlimit(Resource::As).current else {
            return max_len;
        };
        // The first field is the number of mapped pages. Without /proc, assume none.
        let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
        let page_count = statm.split(' ').next().and_then(|field| field.parse().ok());
        let remaining = (limit as usize).saturating_sub(page_count.unwrap_or(0) * PAGE_SIZE);
        (remaining / ADDRESS_SPACE_DIVISOR)
            .next_multiple_of(PAGE_SIZE)
            .min(max_len)
    }

    /// The shared mapping, in which the application opens its side of each queue.
    pub fn memory(&self) -> &Arc<SharedMemory> {
        self.0.memory()
    }

    /// The number of bytes currently allocated.
    pub fn get_used_bytes(&self) -> usize {
        self.0.get_used_bytes()
    }

    /// Creates the SQ of an RC QP.
    pub fn create_sq(
        &self,
        depth: u32,
        max_sges: u32,
        max_inline: u32,
    ) -> Result<SqHandle, QueueAllocationError> {
        self.create_sq_of_type(QpType::Rc, depth, max_sges, max_inline)
    }

    /// Creates the SQ of a QP of `qp_type`.
    pub fn create_sq_of_type(
        &self,
        qp_type: QpType,
        depth: u32,
        max_sges: u32,
        max_inline: u32,
    ) -> Result<SqHandle, QueueAllocationError> {
        check_limit("max_send_wr", depth, MAX_DEPTH)?;
        check_limit("max_send_sge", max_sges, MAX_SGES as u32)?;
        check_limit("max_inline_data", max_inline, MAX_INLINE as u32)?;
        SqHandle::new(
            &self.0,
            qp_type,
            depth.next_power_of_two(),
            max_sges.max(1),
            max_inline,
        )
    }

    /// Creates an RQ or an SRQ.
    pub fn create_rq(
        &self,
        depth: u32,
        max_sges: u32,
        sharing: ShardSharing,
    ) -> Result<RqConsumer, QueueAllocationError> {
        check_limit("max_recv_wr", depth, MAX_DEPTH)?;
        check_limit("max_recv_sge", max_sges, MAX_SGES as u32)?;
        RqConsumer::new(&self.0, depth.next_power_of_two(), max_sges.max(1), sharing)
    }

    /// Creates a CQ. `wake` is called when a CQE is added while the CQ is armed.
    pub fn create_cq(
        &self,
        id: CqId,
        depth: u32,
        sharing: ShardSharing,
        wake: Option<Arc<dyn Wake>>,
    ) -> Result<CqProducer, QueueAllocationError> {
        CqProducer::new(&self.0, id, check_cq_depth(depth)?, sharing, wake)
    }

    /// Grows `cq`, which may be in use, to at least `depth` CQEs. A CQ never shrinks.
    ///
    /// The application receives later CQEs only after it passes the returned layout to
    /// [`CqConsumer::resize`](crate::CqConsumer::resize).
    pub fn resize_cq(
        &self,
        cq: &CqProducer,
        depth: u32,
    ) -> Result<CompletionLayout, QueueAllocationError> {
        cq.grow(&self.0, check_cq_depth(depth)?)
    }

    /// Creates the application's doorbell for one shard.
    pub fn create_doorbell(&self) -> Result<Doorbell, QueueAllocationError> {
        Doorbell::new(&self.0)
    }

    /// Allocates `word_count` zeroed words.
    pub fn create_block(&self, word_count: usize) -> Result<SharedBlock, QueueAllocationError> {
        SharedBlock::new(&self.0, word_count)
    }

    /// Adds a mapping guard to `memory`, which backs the MR `stag`. Through the guard, the
    /// application can restrict the shards' access to pages.
    pub fn add_guard(
        &self,
        memory: &mut Memory,
        stag: Stag,
        shard_count: usize,
    ) -> Result<GuardLayout, QueueAllocationError> {
        memory.add_guard(&self.0, stag, shard_count)
    }
}

/// Rings that are freed afterwards keep their contents: an application that outlives its RNIC still
/// reads its last CQEs, and the WQEs to flush.
impl Drop for QueueAllocator {
    fn drop(&mut self) {
        self.0.close();
    }
}

fn check_cq_depth(depth: u32) -> Result<u32, QueueAllocationError> {
    check_limit("cqe", depth, MAX_COMPLETIONS)?;
    Ok(depth.next_power_of_two())
}

fn check_limit(
    parameter: &'static str,
    requested: u32,
    limit: u32,
) -> Result<(), QueueAllocationError> {
    if requested > limit {
        Err(QueueAllocationError::TooLarge {
            parameter,
            requested,
            limit,
        })
    } else {
        Ok(())
    }
}
