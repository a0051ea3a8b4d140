//! The assignment of receive WQEs to inbound messages, and the limits on a QP's use of its SRQ.

use rnic_queues::{ReceiveWqe, ScatterState, Status};

use crate::{EngineContext, QpError, QpEvent, QpMemory, QueuePair};

/// Takes WQEs from a QP's receive queue or SRQ.
#[derive(Debug)]
pub struct ReceiveAllocator {
    /// The WQEs taken from the SRQ. It wraps, like the count of those that the application has polled.
    srq_claim_count: u32,
    is_over_soft_limit: bool,
}

impl ReceiveAllocator {
    /// An allocator for `qp`, which holds no WQE yet.
    pub fn new(qp: &QueuePair) -> Self {
        Self {
            srq_claim_count: qp.spec().send.receives_returned(),
            is_over_soft_limit: false,
        }
    }

    /// Takes the next receive WQE. `None` means receiver not ready (RNR), and changes nothing.
    #[inline(always)]
    pub fn claim_wqe(
        &mut self,
        context: &mut EngineContext,
        qp: &QueuePair,
    ) -> Result<Option<ReceiveWqe>, QpError> {
        let spec = qp.spec();
        let Some(limits) = spec.shared else {
            return pop_wqe(context, qp);
        };
        let count_held = || {
            self.srq_claim_count
                .wrapping_sub(spec.send.receives_returned())
        };
        let is_reached = |limit: &u32| count_held() as i32 >= 0 && count_held() >= *limit;
        if let Some(limit) = limits.hard.filter(is_reached) {
            return Err(QpError::SrqHardLimit(limit));
        }
        let is_over_soft_limit = limits.soft.filter(is_reached).is_some();
        let Some(wqe) = pop_wqe(context, qp)? else {
            return Ok(None);
        };
        self.srq_claim_count = self.srq_claim_count.wrapping_add(1);
        spec.send.count_shared_claim();
        if is_over_soft_limit && !self.is_over_soft_limit {
            qp.raise_event(context, QpEvent::SrqSoftLimitReached);
        }
        self.is_over_soft_limit = is_over_soft_limit;
        if spec.receive.take_srq_limit_event() {
            qp.raise_event(context, QpEvent::SrqLimitReached(limits.srq));
        }
        Ok(Some(wqe))
    }
}

#[inline(always)]
fn pop_wqe(context: &mut EngineContext, qp: &QueuePair) -> Result<Option<ReceiveWqe>, QpError> {
    qp.spec().receive.claim().map_err(|malformed| {
        let wr_id = malformed.wr_id;
        qp.fail_receive(context, wr_id, Status::LocalQpOperation);
        QpError::MalformedReceiveWqe { wr_id }
    })
}

/// A receive WQE that has been assigned to a message.
#[derive(Debug)]
pub struct ReceiveBuffer {
    wqe: ReceiveWqe,
    scatter: ScatterState,
}

impl ReceiveBuffer {
    /// The empty buffer of `wqe`.
    #[inline(always)]
    pub fn new(wqe: ReceiveWqe) -> Self {
        Self {
            wqe,
            scatter: ScatterState::default(),
        }
    }

    /// The `wr_id` of its WQE.
    #[inline]
    pub fn wr_id(&self) -> u64 {
        self.wqe.wr_id
    }

    /// Checks that `len` bytes at `offset` fit, and returns the offset of their end.
    #[inline(always)]
    pub fn check_bounds(&self, offset: u32, len: usize) -> Result<u32, QpError> {
        let (wr_id, capacity) = (self.wqe.wr_id, self.wqe.len);
        let end = u64::from(offset) + len as u64;
        if offset > capacity {
            return Err(QpError::MessageOffset {
                wr_id,
                offset,
                capacity,
            });
        }
        if end > capacity.into() {
            return Err(QpError::MessageTooLong {
                wr_id,
                len: end,
                capacity,
            });
        }
        Ok(end as u32)
    }

    /// Stores `payload` at `offset`. The range must have passed [`Self::check_bounds`].
    #[inline(always)]
    pub fn store_segment(
        &mut self,
        memory: QpMemory,
        offset: u32,
        payload: &[u8],
        is_last: bool,
    ) -> Result<(), QpError> {
        memory
            .scatter_segment(&mut self.scatter, self.wqe.sges(), offset, payload, is_last)
            .map_err(|error| QpError::ReceiveSge {
                wr_id: self.wqe.wr_id,
                error,
            })
    }

    /// Stores the segments that [`Self::store_segment`] has buffered, if any.
    pub fn flush_buffer(&mut self, memory: QpMemory) -> Result<(), QpError> {
        if !self.scatter.needs_flush() {
            return Ok(());
        }
        let wr_id = self.wqe.wr_id;
        (memory.flush_scatter_buffer(&mut self.scatter, self.wqe.sges()))
            .map_err(|error| QpError::ReceiveSge { wr_id, error })
    }
}
