//! The index that finds the shared allocation behind a registered address.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rnic_queues::SharedMemory;

/// An application's live allocations, by start address.
#[derive(Default)]
pub(super) struct Allocations(Mutex<BTreeMap<usize, Arc<SharedMemory>>>);

impl Allocations {
    pub fn insert(&self, mapping: Arc<SharedMemory>) {
        self.0.lock().insert(mapping.as_ptr().addr(), mapping);
    }

    pub fn remove(&self, mapping: &SharedMemory) {
        self.0.lock().remove(&mapping.as_ptr().addr());
    }

    /// Returns the allocation that contains the range, and the range's offset in it.
    pub fn find_containing(
        &self,
        address: usize,
        len: usize,
    ) -> Option<(Arc<SharedMemory>, usize)> {
        let allocations = self.0.lock();
        let (start, mapping) = allocations.range(..=address).next_back()?;
        let offset = address - start;
        (offset.checked_add(len)? <= mapping.len()).then(|| (mapping.clone(), offset))
    }
}
