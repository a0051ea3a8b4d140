//! The SRQ and its buffer pool.
//!
//! A consumed receive WQE is replaced immediately, with a spare buffer. A peer that does not
//! receive its echoes therefore holds pool buffers, but never depletes the SRQ for other peers.

use anyhow::Result;
use parking_lot::Mutex;
use rnic_api::raw::{Pd, Sge, Srq, SrqConfig};

use super::budget::{MemoryBudget, Reservation};
use crate::buffer::{Buffer, UnregisteredBuffer};
use crate::handshake::DEFAULT_RECEIVE_BYTES;

/// The number of buffers added when the pool has no spare.
const POOL_GROWTH_COUNT: usize = 16;

pub struct SrqPool {
    pub queue: Srq,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    /// All buffers, indexed by the `wr_id` of their receive WQEs.
    buffers: Vec<Sge>,
    spare: Vec<u64>,
    memory: Vec<(Buffer, Option<Reservation>)>,
}

impl Pool {
    fn grow(&mut self, pd: &Pd, count: usize, reservation: Option<Reservation>) -> Result<()> {
        let (memory, _) =
            UnregisteredBuffer::allocate_heap(count * DEFAULT_RECEIVE_BYTES)?.register_local(pd)?;
        for index in 0..count {
            self.spare.push(self.buffers.len() as u64);
            self.buffers
                .push(memory.sge(index * DEFAULT_RECEIVE_BYTES, DEFAULT_RECEIVE_BYTES));
        }
        self.memory.push((memory, reservation));
        Ok(())
    }

    fn post(&self, queue: &Srq, index: u64) -> Result<()> {
        // SAFETY: only the RNIC accesses these buffers, and they are deregistered before they are
        // freed.
        Ok(unsafe { queue.post_receive(index, &[self.buffers[index as usize]]) }?)
    }
}

impl SrqPool {
    pub fn new(pd: &Pd, depth: u32) -> Result<Self> {
        let queue = pd.create_srq(&SrqConfig {
            depth,
            sges: 1,
            events: None,
        })?;
        let mut pool = Pool::default();
        pool.grow(pd, depth as usize, None)?;
        while let Some(index) = pool.spare.pop() {
            pool.post(&queue, index)?;
        }
        let pool = Mutex::new(pool);
        Ok(Self { queue, pool })
    }

    /// Reposts the buffer of a completed receive WQE.
    pub fn repost_buffer(&self, index: u64) -> Result<()> {
        self.pool.lock().post(&self.queue, index)
    }

    /// Holds the buffer of a completed receive WQE until [`Self::release_buffers`], and posts a
    /// spare in its place.
    pub fn acquire_buffer(&self, index: u64, pd: &Pd, budget: &MemoryBudget) -> Result<Sge> {
        let mut pool = self.pool.lock();
        let grow_result = match pool.spare.is_empty() {
            true => (budget.reserve(POOL_GROWTH_COUNT * DEFAULT_RECEIVE_BYTES))
                .and_then(|reservation| pool.grow(pd, POOL_GROWTH_COUNT, Some(reservation))),
            false => Ok(()),
        };
        // If the pool cannot grow, the message is dropped and its buffer is reposted.
        let next = pool.spare.pop().unwrap_or(index);
        pool.post(&self.queue, next)?;
        grow_result.map(|()| pool.buffers[index as usize])
    }

    /// Returns buffers to the pool. No outstanding work request may reference them.
    pub fn release_buffers(&self, indices: impl IntoIterator<Item = u64>) {
        self.pool.lock().spare.extend(indices);
    }
}
