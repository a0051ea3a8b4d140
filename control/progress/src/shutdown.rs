//! The request to stop an RNIC's threads, which a panic in any of them also makes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rnic_queues::Wake;

use crate::wakeup::WakeupFd;

/// Whether the threads of an RNIC or a local shard must stop.
pub struct Shutdown {
    is_requested: AtomicBool,
    wakeup_fds: Vec<Arc<WakeupFd>>,
}

impl Shutdown {
    /// `wakeup_fds` wake the shard threads.
    pub fn new(wakeup_fds: Vec<Arc<WakeupFd>>) -> Self {
        Self {
            is_requested: AtomicBool::new(false),
            wakeup_fds,
        }
    }

    /// Whether it has been requested.
    #[inline]
    pub fn is_requested(&self) -> bool {
        self.is_requested.load(Relaxed)
    }

    /// Makes the shard threads exit, and the first to exit stop the RNIC. Takes no lock.
    #[cold]
    pub fn request(&self) {
        self.is_requested.store(true, Relaxed);
        self.wakeup_fds
            .iter()
            .for_each(|wakeup_fd| wakeup_fd.wake());
    }

    /// Runs `work`. If it panics, requests the shutdown and returns `None`; the panic hook has
    /// printed the message. The caller must not use the state that `work` was modifying again.
    #[inline(always)]
    pub fn catch_panic<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        match catch_unwind(AssertUnwindSafe(work)) {
            Ok(value) => Some(value),
            Err(_) => {
                self.request();
                None
            }
        }
    }
}
