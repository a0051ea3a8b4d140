//! Work queues, completion queues and doorbells in shared memory, and checked access to registered
//! memory.
//!
//! The control plane creates one [`QueueAllocator`] for each application and allocates queues from
//! it. Every queue has an application side and a shard side, whose types are the same whether the
//! application is in this process or another:
//!
//! | Queue | Application | Shard |
//! |---|---|---|
//! | SQ | [`SqProducer`] | [`SqHandle`], [`SqConsumer`] |
//! | RQ, SRQ | [`RqProducer`] | [`RqConsumer`] |
//! | CQ | [`CqConsumer`] | [`CqProducer`] |
//! | doorbell | [`DoorbellWriter`] | [`Doorbell`] |
//!
//! A [`RingEnd`] is one end of a byte stream between two applications on one machine.
//!
//! The shard side treats everything that it reads from shared memory as untrusted input. It
//! accesses the application's buffers only through its [`MemoryTable`], which checks every access.

mod access;
mod allocator;
mod byte_ring;
mod completion;
mod destination;
mod heap;
mod ids;
mod instrumentation;
mod memory;
mod qp_type;
mod ring;
mod shared_block;
mod shared_memory;
mod shared_words;
mod spec;
mod sync;
mod wake;
mod work;
mod xrc;

pub use access::{Access, AccessContext, AccessError, Invalidator};
pub use allocator::QueueAllocator;
pub use byte_ring::{RingEnd, RingFault, RingSegment, Side, Wakeup, load_field};
pub use completion::{Completion, Extra, Opcode, Status};
pub use destination::{AddressVector, Destination, UdDestination};
pub use heap::QueueAllocationError;
pub use ids::{AppId, CqId, PdId, QpId, SrqId, Stag};
pub use instrumentation::{Instrumentation, QpFaults};
pub use memory::{
    AtomicLock, CopyBuffers, DeferredBytes, DeniedAccess, GuardControl, GuardLayout, Memory,
    MemoryTable, PageState, PartialWord, ProcessMemory, ReadAhead, ScatterState, SegmentEnd, Span,
    StagEntry, WindowKind,
};
pub use qp_type::QpType;
pub use ring::completion::{Arm, CompletionLayout, CqConsumer, CqProducer, Cqe, Overflow};
pub use ring::doorbell::{DOORBELL_SLOTS, Doorbell, DoorbellLayout, DoorbellWriter};
pub use ring::receive::slots::ReceiveSlots;
pub use ring::receive::{ReceiveLayout, ReceiveWqe, RqConsumer, RqProducer};
pub use ring::send::slots::{HeldSend, SendSlots};
pub use ring::send::status::PeerQp;
pub use ring::send::wqe::SendWqe;
pub use ring::send::{SendLayout, SqConsumer, SqHandle, SqProducer};
pub use ring::{PostError, RingError, ShardSharing};
pub use shared_block::{BlockLayout, SharedBlock};
pub use shared_memory::SharedMemory;
pub use shared_words::LayoutError;
pub use spec::{QpSpec, SharedLimits};
pub use wake::{Wake, WakeupSocket, create_wakeup_pair};
pub use work::{Bind, Payload, Remote, SendFlags, SendOp, SendWork, Sge};
pub use xrc::{XrcSrq, XrcSrqTable};

/// The maximum number of SGEs in a work request.
pub const MAX_SGES: usize = 32;
/// The maximum length of inline data in a send WQE, in bytes.
pub const MAX_INLINE: usize = 1024;
/// The maximum depth of an SQ, RQ or SRQ.
pub const MAX_DEPTH: u32 = 1 << 16;
/// The maximum depth of a CQ.
pub const MAX_COMPLETIONS: u32 = 1 << 22;

/// Prefetches every cache line of `value`, so that the cache misses overlap.
#[inline]
pub fn prefetch<T>(value: &T) {
    prefetch_bytes(std::ptr::from_ref(value).cast(), size_of::<T>());
}

/// Prefetches `len` bytes at `start` for reading. The address need not be valid.
#[inline(always)]
pub fn prefetch_bytes(start: *const u8, len: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    for line in 0..len.div_ceil(64) {
        let line = start.wrapping_add(line * 64).cast();
        // SAFETY: SSE is part of x86-64, and a prefetch of any address cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line) };
    }
}
