//! The lock that makes the atomic operations of local and remote peers atomic against each other.
//!
//! A shard in the dataplane process updates a word with a read and a write of `/proc/PID/mem`. The
//! application's own shard must not update that word in between.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::AccessError;
use crate::SharedBlock;
use crate::sync::AtomicU64;

/// A stopped or faulty application may never release the lock.
const TIMEOUT: Duration = Duration::from_secs(1);

const FREE: u64 = 0;
const HELD: u64 = 1;
/// Held for longer than [`TIMEOUT`], so that further attempts fail without waiting.
const OVERDUE: u64 = 2;

/// A spin lock in an application's heap.
#[derive(Clone, Debug)]
pub struct AtomicLock(SharedBlock);

pub(super) struct AtomicLockGuard<'a>(&'a AtomicU64);

impl AtomicLock {
    /// Uses the first word of `block`.
    pub fn new(block: SharedBlock) -> Self {
        Self(block)
    }

    #[inline]
    pub(super) fn lock(&self) -> Result<AtomicLockGuard<'_>, AccessError> {
        let (word, mut deadline) = (&self.0.words[0], None);
        while let Err(state) = word.compare_exchange(FREE, HELD, Acquire, Relaxed) {
            let now = Instant::now();
            if state != HELD || now > *deadline.get_or_insert(now + TIMEOUT) {
                let _ = word.compare_exchange(HELD, OVERDUE, Relaxed, Relaxed);
                return Err(AccessError::AtomicLockTimeout);
            }
            std::thread::yield_now();
        }
        Ok(AtomicLockGuard(word))
    }
}

impl Drop for AtomicLockGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(FREE, Release);
    }
}
