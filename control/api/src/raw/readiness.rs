//! Whether a channel has events, as seen by polling threads, `poll(2)` and blocked threads.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};

use rnic_queues::Wake;

use super::descriptor::EventDescriptor;

/// Modified only under the event dispatcher's lock.
pub(super) struct Readiness {
    is_ready: AtomicBool,
    descriptor: OnceLock<EventDescriptor>,
    waker: Option<Arc<dyn Wake>>,
}

impl Readiness {
    pub fn new(waker: Option<Arc<dyn Wake>>) -> Self {
        Self {
            is_ready: AtomicBool::new(false),
            descriptor: OnceLock::new(),
            waker,
        }
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Acquire)
    }

    #[inline]
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.descriptor.get().map(AsFd::as_fd)
    }

    /// Installs `descriptor`, unless there is one already.
    pub fn set_descriptor(&self, descriptor: EventDescriptor) -> BorrowedFd<'_> {
        let descriptor = self.descriptor.get_or_init(|| descriptor);
        if self.is_ready() {
            let _ = descriptor.set_readable();
        }
        descriptor.as_fd()
    }

    /// Signals one new event.
    pub fn signal_event(&self) {
        self.is_ready.store(true, Release);
        // Descriptor calls fail only if the application has closed the descriptor.
        let _ = self.descriptor.get().map(EventDescriptor::set_readable);
        self.wake_waiter();
    }

    /// Applies the queue's state, after events were removed or the RNIC has stopped.
    pub fn update(&self, has_events: bool, is_stopped: bool) {
        // Without a waker, only the descriptor can report that the RNIC has stopped.
        let is_ready = has_events || (is_stopped && self.waker.is_none());
        if is_ready != self.is_ready() {
            self.is_ready.store(is_ready, Release);
            let _ = self.descriptor.get().map(match is_ready {
                true => EventDescriptor::set_readable,
                false => EventDescriptor::clear_readable,
            });
        }
        if has_events || is_stopped {
            self.wake_waiter();
        }
    }

    fn wake_waiter(&self) {
        if let Some(waker) = &self.waker {
            waker.wake();
        }
    }
}
