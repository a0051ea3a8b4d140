//! The non-blocking lock that serializes calls on one of a driver's queues.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Release, SeqCst};

/// Acquisition and [`Self::is_locked`] are `SeqCst`, as `PortAccess::pause` requires.
#[derive(Default)]
pub(crate) struct QueueLock(AtomicBool);

/// Exclusive access to a queue.
pub(crate) struct QueueGuard<'a>(&'a QueueLock);

impl QueueLock {
    #[inline]
    pub fn try_lock(&self) -> Option<QueueGuard<'_>> {
        (!self.0.swap(true, SeqCst)).then(|| QueueGuard(self))
    }

    pub fn is_locked(&self) -> bool {
        self.0.load(SeqCst)
    }
}

impl Drop for QueueGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.0.store(false, Release);
    }
}
