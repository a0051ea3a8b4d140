//! The map from a flow to its scheduler entry.

use std::collections::HashMap;

use crate::flow::Flow;
use crate::scheduler::EntryIndex;

#[derive(Default)]
pub(super) struct FlowMap {
    /// The default hasher has a random key, so a peer cannot cause collisions.
    entries: HashMap<Flow, EntryIndex>,
    /// The result of the last lookup. Consecutive segments often belong to one flow.
    cached: Option<(Flow, EntryIndex)>,
}

impl FlowMap {
    #[inline(always)]
    pub fn find(&mut self, flow: &Flow) -> Option<EntryIndex> {
        if let Some((cached_flow, index)) = &self.cached
            && cached_flow == flow
        {
            return Some(*index);
        }
        let index = *self.entries.get(flow)?;
        self.cached = Some((*flow, index));
        Some(index)
    }

    /// Whether a new connection can use `flow`: it is no self-connect, and neither direction exists.
    pub fn is_available(&self, flow: Flow) -> bool {
        flow.local != flow.remote
            && !self.entries.contains_key(&flow)
            && !self.entries.contains_key(&flow.to_reversed())
    }

    pub fn insert(&mut self, flow: Flow, index: EntryIndex) {
        self.entries.insert(flow, index);
    }

    pub fn remove(&mut self, flow: &Flow) {
        self.entries.remove(flow);
        self.cached = None;
    }
}
