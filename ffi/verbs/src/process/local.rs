//! State that each module keeps per process, so that [`Process`] need not know its type.

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::Process;

/// A `static` with one value for each [`Process`]. A forked child gets a new value, and never
/// takes a lock that one of its parent's threads may have held. Values are never freed.
pub struct ProcessLocal<T> {
    /// A list with the newest process first.
    head: AtomicPtr<Node<T>>,
}

struct Node<T> {
    process: &'static Process,
    value: T,
    next: *const Node<T>,
}

impl<T: Default> ProcessLocal<T> {
    pub const fn new() -> Self {
        let head = AtomicPtr::new(ptr::null_mut());
        Self { head }
    }

    /// Returns the value of `process`, if it has one. This neither locks nor allocates.
    pub fn try_get(&self, process: &Process) -> Option<&T> {
        // SAFETY: each link is null or a node that `get` initialized, published and leaked.
        let follow_link = |link: *const Node<T>| unsafe { link.as_ref() };
        let first = follow_link(self.head.load(Ordering::Acquire));
        std::iter::successors(first, |node| follow_link(node.next))
            .find(|node| ptr::eq(node.process, process))
            .map(|node| &node.value)
    }

    /// Returns the value of `process`, which the first call creates.
    pub fn get(&self, process: &'static Process) -> &T {
        loop {
            // Loaded before the search, so that the exchange fails if another thread inserts a node.
            let next = self.head.load(Ordering::Acquire);
            if let Some(value) = self.try_get(process) {
                return value;
            }
            let value = T::default();
            let node = Box::into_raw(Box::new(Node {
                process,
                value,
                next,
            }));
            let result =
                (self.head).compare_exchange(next, node, Ordering::AcqRel, Ordering::Acquire);
            if result.is_err() {
                // SAFETY: `node` is from `Box::into_raw`, and was not published.
                drop(unsafe { Box::from_raw(node) });
            }
        }
    }
}
