//! The per-shard state that a transport borrows for one call.

use std::time::Duration;

use rnic_queues::{MemoryTable, QpId};

use crate::{Counters, QpEvent};

/// The shard's resources for one call into a QP or its transport.
pub struct EngineContext<'a> {
    /// The MRs and MWs.
    pub memory: &'a MemoryTable,
    /// The current time, from any fixed epoch.
    pub now: Duration,
    /// A temporary buffer.
    pub scratch: &'a mut Scratch,
    /// Asynchronous events, which the caller drains.
    pub events: &'a mut Vec<(QpId, QpEvent)>,
    /// The shard's statistics.
    pub counters: &'a mut Counters,
}

/// A buffer for one packet or frame, shared by all QPs of a shard. No call relies on its contents.
pub struct Scratch(pub Vec<u8>);

impl Scratch {
    /// 64 KiB of payload and its headers, so that the data path never grows the buffer.
    pub const CAPACITY: usize = 65 << 10;
}

impl Default for Scratch {
    fn default() -> Self {
        Self(Vec::with_capacity(Self::CAPACITY))
    }
}
