//! The buffers of all posted receives, by address.

use std::collections::BTreeMap;
use std::ops::Range;

use super::request::Entry;
use crate::call_site::CallSite;

/// The receives that have posted exactly one range, with one `wr_id`.
#[derive(Clone)]
pub struct PostedRange<Queue> {
    pub addresses: Range<usize>,
    pub wr_id: u64,
    /// The queue and the call site of the first of them.
    pub queue: Queue,
    pub site: CallSite,
    count: usize,
}

/// Its ranges are disjoint: one that overlaps another is not inserted.
pub struct ReceiveMap<Queue>(BTreeMap<usize, PostedRange<Queue>>);

impl<Queue> Default for ReceiveMap<Queue> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<Queue> ReceiveMap<Queue> {
    #[inline]
    pub fn overlaps(&self, addresses: &Range<usize>) -> bool {
        !self.0.is_empty()
            && (self.0.range(..addresses.end).next_back())
                .is_some_and(|(_, posted)| posted.addresses.end > addresses.start)
    }

    /// Adds `addresses` for `entry`, and sets its `map_key`. Calls `on_overlap` with an earlier range
    /// that overlaps them.
    #[inline]
    pub fn insert(
        &mut self,
        queue: Queue,
        entry: &mut Entry,
        addresses: Range<usize>,
        on_overlap: impl FnOnce(&PostedRange<Queue>),
    ) {
        match self.0.range_mut(..addresses.end).next_back() {
            Some((_, posted)) if posted.addresses.end > addresses.start => {
                on_overlap(posted);
                if (&posted.addresses, posted.wr_id) == (&addresses, entry.wr_id) {
                    posted.count += 1;
                    entry.map_key = Some(addresses.start);
                }
            }
            _ => {
                entry.map_key = Some(addresses.start);
                let posted = PostedRange {
                    addresses,
                    wr_id: entry.wr_id,
                    queue,
                    site: entry.site,
                    count: 1,
                };
                self.0.insert(posted.addresses.start, posted);
            }
        }
    }

    #[inline]
    pub fn remove(&mut self, entry: &Entry) {
        use std::collections::btree_map::Entry::Occupied;
        if let Some(Occupied(mut posted)) = entry.map_key.map(|key| self.0.entry(key)) {
            posted.get_mut().count -= 1;
            if posted.get().count == 0 {
                posted.remove();
            }
        }
    }
}
