//! The state of a simulated thread: awake or asleep.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rnic_queues::Wake;
use rnic_shard::{Network, Shard};

#[derive(Default)]
pub(crate) struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(&self) {
        self.0.store(true, Relaxed);
    }
}

impl WakeFlag {
    pub fn new_awake() -> Arc<Self> {
        Arc::new(Self(true.into()))
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub fn take(&self) -> bool {
        self.0.swap(false, Relaxed)
    }

    /// Polls this thread's `shard` once, if the thread is awake or a timer has expired.
    pub fn poll_shard(&self, shard: &mut Shard<impl Network>, now: Duration) {
        let is_due = self.take() || shard.deadline().is_some_and(|deadline| deadline <= now);
        if is_due && (shard.poll(now) || !shard.prepare_to_sleep()) {
            self.wake();
        }
    }
}
