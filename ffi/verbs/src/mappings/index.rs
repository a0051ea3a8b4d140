//! The process's MRs by address.
//!
//! Hooks use the index from inside `malloc`, with an arena locked, so nothing allocates or frees while
//! the index is locked. Hence the intrusive tree, and the standard mutex, which is only a futex.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use intrusive_collections::{Bound, KeyAdapter, RBTree, RBTreeAtomicLink, intrusive_adapter};
use rnic_api::raw::{DeniedAccess, PageState, RegionGuard};

use crate::call_site::CallSite;
use crate::process::{Process, ProcessLocal};

pub static MR_INDEX: ProcessLocal<RegionIndex> = ProcessLocal::new();

thread_local! {
    /// Set during [`RegionHandle::read_memory`], which a signal handler that calls `exit` may interrupt.
    static IS_READING: Cell<bool> = const { Cell::new(false) };
}

struct Node {
    link: RBTreeAtomicLink,
    addresses: Range<usize>,
    guard: RegionGuard,
    /// The MR's lkey, if `--check` needs to know when it is unmapped.
    checked_lkey: Option<u32>,
    /// Whether a page may be unreadable. This and `is_freed` change only under the tree's lock.
    is_unreadable: AtomicBool,
    /// Whether a sanitizer's allocator has freed some of the memory, and no access has been reported.
    is_freed: AtomicBool,
}

/// A call that has unmapped or freed a part of an MR.
#[derive(Clone)]
pub struct Unmap {
    pub lkey: u32,
    pub addresses: Range<usize>,
    pub site: CallSite,
}

/// The number of unmaps that are recorded between two verbs calls.
const MAX_UNMAPS: usize = 256;

intrusive_adapter!(NodeAdapter = Arc<Node>: Node { link => RBTreeAtomicLink });

/// The key is the size class, so that MRs are shorter than 2 to its power, and then the address.
impl KeyAdapter<'_> for NodeAdapter {
    type Key = (u32, usize);

    fn get_key(&self, node: &Node) -> Self::Key {
        (node.addresses.len().bit_width(), node.addresses.start)
    }
}

pub struct RegionIndex {
    tree: Mutex<RBTree<NodeAdapter>>,
    /// It never grows beyond its capacity. Its lock may be taken under the tree's.
    unmaps: Mutex<Vec<Unmap>>,
    has_unmaps: AtomicBool,
    /// A child that has not run the fork handlers shares the guards, but not the address space.
    pid: u32,
}

impl Default for RegionIndex {
    fn default() -> Self {
        Self {
            tree: Mutex::default(),
            unmaps: Mutex::new(Vec::with_capacity(MAX_UNMAPS)),
            has_unmaps: AtomicBool::new(false),
            pid: std::process::id(),
        }
    }
}

impl RegionIndex {
    /// Adds the MR that covers `addresses`, until the result is dropped.
    pub fn insert(
        &'static self,
        addresses: Range<usize>,
        guard: RegionGuard,
        checked_lkey: Option<u32>,
    ) -> IndexedRegion {
        let link = RBTreeAtomicLink::new();
        let node = Arc::new(Node {
            link,
            addresses,
            guard,
            checked_lkey,
            is_unreadable: AtomicBool::new(false),
            is_freed: AtomicBool::new(false),
        });
        self.lock_tree().insert(node.clone());
        IndexedRegion(RegionHandle { index: self, node })
    }

    fn lock_tree(&self) -> MutexGuard<'_, RBTree<NodeAdapter>> {
        self.tree.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Restricts a part of an MR. The tree is locked.
    fn restrict_node(&self, node: &Node, addresses: Range<usize>, state: PageState) {
        node.guard.restrict_pages(addresses.clone(), state);
        node.is_unreadable
            .fetch_or(state > PageState::ReadOnly, Relaxed);
        if let Some(lkey) = node.checked_lkey.filter(|_| state == PageState::Unmapped) {
            let mut unmaps = self.unmaps.lock().unwrap_or_else(PoisonError::into_inner);
            if unmaps.len() < MAX_UNMAPS {
                let site = CallSite::capture();
                unmaps.push(Unmap {
                    lkey,
                    addresses,
                    site,
                });
                self.has_unmaps.store(true, Release);
            }
        }
    }

    /// Whether this is the index of the calling process. In a forked child it may be locked forever.
    fn is_current(&self) -> bool {
        get_current_index().is_some_and(|index| std::ptr::eq(index, self))
    }
}

/// Returns `None` until the calling process registers an MR.
fn get_current_index() -> Option<&'static RegionIndex> {
    MR_INDEX.try_get(Process::get_if_open()?)
}

/// Calls `visit` with each MR that overlaps `addresses`, and its part of them.
fn visit_overlapping(
    addresses: &Range<usize>,
    mut visit: impl FnMut(&RegionIndex, &Node, Range<usize>),
) {
    let Some(index) = get_current_index().filter(|_| !IS_READING.get()) else {
        return;
    };
    let (tree, adapter) = (index.lock_tree(), NodeAdapter::new());
    let mut next = tree.front().get();
    while let Some((class, _)) = next.map(|node| adapter.get_key(node)) {
        let lowest_start = addresses
            .start
            .saturating_sub(1_usize.unbounded_shl(class).wrapping_sub(1));
        let candidates = tree.range(
            Bound::Included(&(class, lowest_start)),
            Bound::Excluded(&(class, addresses.end)),
        );
        for node in candidates {
            let overlap =
                node.addresses.start.max(addresses.start)..node.addresses.end.min(addresses.end);
            if !overlap.is_empty() && index.pid == std::process::id() {
                visit(index, node, overlap);
            }
        }
        next = tree.lower_bound(Bound::Included(&(class + 1, 0))).get();
    }
}

/// Whether any MR overlaps `addresses`.
pub fn is_registered(addresses: &Range<usize>) -> bool {
    let mut is_found = false;
    visit_overlapping(addresses, |_, _, _| is_found = true);
    is_found
}

/// Restricts all MRs within `addresses` to `state`, and waits for the accesses in progress.
pub fn restrict_pages(addresses: &Range<usize>, state: PageState) {
    visit_overlapping(addresses, |index, node, overlap| {
        index.restrict_node(node, overlap, state)
    });
}

/// Revokes the MRs within a freed `block`. Returns whether there were any.
///
/// An MR that extends beyond the block shares its pages with other blocks, unless `has_own_pages`.
pub fn revoke_freed_block(block: &Range<usize>, has_own_pages: bool) -> bool {
    let mut is_found = false;
    visit_overlapping(block, |index, node, overlap| {
        if has_own_pages || overlap == node.addresses {
            node.is_freed.store(true, Relaxed);
            index.restrict_node(node, overlap, PageState::Unmapped);
            is_found = true;
        }
    });
    is_found
}

/// Returns an access that the RNIC has refused in a freed block, once for each MR. The error is whether
/// any MR of a freed block may still get one.
pub fn take_access_to_freed_block() -> Result<DeniedAccess, bool> {
    let tree = get_current_index().ok_or(false)?.lock_tree();
    let mut has_freed_block = false;
    for node in tree.iter().filter(|node| node.is_freed.load(Relaxed)) {
        if let Some(access) = node.guard.get_denied_access() {
            node.is_freed.store(false, Relaxed);
            return Ok(access);
        }
        has_freed_block = true;
    }
    Err(has_freed_block)
}

/// Removes one of the recorded unmaps of `process`.
#[inline]
pub fn take_unmap(process: &Process) -> Option<Unmap> {
    let index = (MR_INDEX.try_get(process)).filter(|index| index.has_unmaps.load(Acquire))?;
    let mut unmaps = index.unmaps.lock().unwrap_or_else(PoisonError::into_inner);
    index.has_unmaps.store(unmaps.len() > 1, Relaxed);
    unmaps.pop()
}

/// Relaxes all MRs within `addresses` to `state`.
pub fn relax_pages(addresses: &Range<usize>, state: PageState) {
    visit_overlapping(addresses, |_, node, overlap| {
        node.guard.relax_pages(overlap, state)
    });
}

/// A reference to an MR's entry, which may outlive the MR.
#[derive(Clone)]
pub struct RegionHandle {
    index: &'static RegionIndex,
    node: Arc<Node>,
}

impl RegionHandle {
    /// Calls `read` if all of the MR's memory is readable, and keeps it so until `read` returns. `read`
    /// must not allocate or free.
    #[inline]
    pub fn read_memory<T>(&self, read: impl FnOnce() -> T) -> Option<T> {
        IS_READING.set(true);
        let tree = self.index.lock_tree();
        let result = (!self.node.is_unreadable.load(Relaxed)).then(read);
        drop(tree);
        IS_READING.set(false);
        result
    }
}

/// An MR's entry in the index. Close it, deregister the MR, and then drop it, so that a concurrent
/// `munmap` still waits for the last access.
pub struct IndexedRegion(RegionHandle);

impl IndexedRegion {
    pub fn handle(&self) -> RegionHandle {
        self.0.clone()
    }

    /// Whether every page is still the memory that was registered.
    pub fn is_mapped(&self) -> bool {
        self.0.node.guard.is_mapped()
    }

    /// Refuses all later accesses to the MR.
    pub fn close(&self) {
        let RegionHandle { index, node } = &self.0;
        if index.is_current() {
            let _tree = index.lock_tree();
            node.is_unreadable.store(true, Relaxed);
            node.guard.close();
        }
    }
}

impl Drop for IndexedRegion {
    fn drop(&mut self) {
        let RegionHandle { index, node } = &self.0;
        if index.is_current() {
            let mut tree = index.lock_tree();
            // SAFETY: `insert` linked the node into this tree, and only this unlinks it. `node` keeps
            // it allocated until the lock is released.
            unsafe { tree.cursor_mut_from_ptr(Arc::as_ptr(node)) }.remove();
        }
    }
}
