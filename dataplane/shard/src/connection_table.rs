//! The scheduler entry of each connection, and the order in which pending connections are evicted.

use std::collections::{BTreeMap, HashMap};

use crate::ConnId;
use crate::scheduler::EntryIndex;

/// The maximum number of incoming connections on one shard that have not completed setup. A new
/// one evicts the oldest.
pub const MAX_PENDING: usize = 4096;

#[derive(Default)]
pub struct ConnectionTable {
    entries: HashMap<ConnId, EntryIndex>,
    /// The incoming connections that have not completed setup. The oldest has the lowest ID.
    pending: BTreeMap<ConnId, EntryIndex>,
    incoming_count: u64,
}

impl ConnectionTable {
    /// The number of connections, in any state.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn find(&self, id: ConnId) -> Option<EntryIndex> {
        self.entries.get(&id).copied()
    }

    pub fn allocate_incoming_id(&mut self, shard_index: u16) -> ConnId {
        self.incoming_count += 1;
        ConnId::incoming(shard_index, self.incoming_count)
    }

    /// Adds a connection. An incoming one is pending until [`Self::mark_established`].
    pub fn insert(&mut self, id: ConnId, index: EntryIndex) {
        self.entries.insert(id, index);
        if id.incoming_shard().is_some() {
            self.pending.insert(id, index);
        }
    }

    pub fn remove(&mut self, id: ConnId) {
        self.entries.remove(&id);
        self.pending.remove(&id);
    }

    pub fn mark_established(&mut self, id: ConnId) {
        self.pending.remove(&id);
    }

    pub fn pending_count(&self) -> usize {
        self.pending.len()
    }

    pub fn is_pending_full(&self) -> bool {
        self.pending.len() >= MAX_PENDING
    }

    /// Removes the oldest connection from the pending set, and returns its entry.
    pub fn pop_oldest_pending(&mut self) -> Option<EntryIndex> {
        self.pending.pop_first().map(|(_, index)| index)
    }
}
