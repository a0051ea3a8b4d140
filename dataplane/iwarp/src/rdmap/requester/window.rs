//! Defers the completion of messages until the LLP guarantees their delivery.
//!
//! The peer's TCP accepts bytes within its window whether or not its application posts a receive WQE.
//! Bytes beyond it would be lost if the local side closed or exited, so they must not complete yet.

use std::collections::VecDeque;

/// The stream offsets up to which messages may complete.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WindowEdges {
    /// The right edge of the peer's receive window.
    pub any: u64,
    /// The edge for signaled Writes, which is not beyond `any`.
    pub signaled_writes: u64,
}

impl WindowEdges {
    #[inline]
    fn contains(self, end_offset: u64, is_signaled_write: bool) -> bool {
        end_offset <= self.signaled_writes || !is_signaled_write && end_offset <= self.any
    }
}

#[derive(Debug)]
struct DeferredWqe {
    index: u32,
    is_signaled_write: bool,
    end_offset: u64,
}

#[derive(Debug)]
pub(super) struct SendWindow {
    edges: WindowEdges,
    /// The WQEs that were sent beyond their edge, oldest first.
    deferred: VecDeque<DeferredWqe>,
}

impl SendWindow {
    pub fn new() -> Self {
        Self {
            edges: WindowEdges {
                any: u64::MAX,
                signaled_writes: u64::MAX,
            },
            deferred: VecDeque::new(),
        }
    }

    /// Defers the WQE at `index` if its message ends beyond its edge. Returns whether it did.
    #[inline(always)]
    pub fn try_defer(
        &mut self,
        index: u32,
        end_offset: u64,
        is_signaled_write: impl FnOnce() -> bool,
    ) -> bool {
        if end_offset <= self.edges.signaled_writes {
            return false;
        }
        let is_signaled_write = is_signaled_write();
        let is_deferred = !self.edges.contains(end_offset, is_signaled_write);
        if is_deferred {
            self.deferred.push_back(DeferredWqe {
                index,
                is_signaled_write,
                end_offset,
            });
        }
        is_deferred
    }

    /// The index of the oldest WQE that may not complete yet.
    #[inline]
    pub fn get_oldest_deferred(&self) -> Option<u32> {
        self.deferred.front().map(|wqe| wqe.index)
    }

    /// Moves the edges, and removes the WQEs that are now within them. Returns whether there were any.
    #[inline]
    pub fn set_edges(&mut self, edges: WindowEdges) -> bool {
        self.edges = edges;
        let is_within =
            |wqe: &mut DeferredWqe| edges.contains(wqe.end_offset, wqe.is_signaled_write);
        let mut has_released = false;
        while self.deferred.pop_front_if(is_within).is_some() {
            has_released = true;
        }
        has_released
    }
}
