//! The control plane's record of an application's local shard.

use std::collections::BTreeSet;

use rnic_protocol::{Limits, LocalShardInfo, Result};
use rnic_qp::Counters;
use rnic_queues::{Doorbell, QueueAllocator, SharedBlock};
use rnic_shard::ShardParams;
use rnic_shard::socket::SocketParams;

/// The application writes its own counters. This mask keeps their sums from overflowing.
const COUNTER_MASK: u64 = (1 << 56) - 1;

pub(crate) struct LocalShardState {
    /// Whether the RNIC has all of the application's MRs and MWs.
    pub is_exported: bool,
    /// The STag indices that only this application may use.
    pub reserved_indices: BTreeSet<u32>,
    counters: SharedBlock,
    memory_usage: SharedBlock,
    atomic_lock: SharedBlock,
    pub doorbell: Doorbell,
}

impl LocalShardState {
    pub fn new(heap: &QueueAllocator) -> Result<Self> {
        Ok(Self {
            is_exported: false,
            reserved_indices: BTreeSet::new(),
            counters: heap.create_block(Counters::WORD_COUNT)?,
            memory_usage: heap.create_block(3)?,
            atomic_lock: heap.create_block(1)?,
            doorbell: heap.create_doorbell()?,
        })
    }

    pub fn create_info(
        &self,
        params: ShardParams,
        sockets: Option<SocketParams>,
        quotas: Limits,
    ) -> LocalShardInfo {
        LocalShardInfo {
            params,
            sockets,
            quotas,
            counters: self.counters.layout(),
            memory_usage: self.memory_usage.layout(),
            atomic_lock: self.atomic_lock.layout(),
        }
    }

    pub fn add_counters_to(&self, total: &mut Counters) {
        total.add_words(self.counters.load().map(|count| count & COUNTER_MASK));
    }

    pub fn load_memory_usage(&self) -> [u64; 3] {
        self.memory_usage.load().map(|count| count & COUNTER_MASK)
    }
}
