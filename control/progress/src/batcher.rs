//! Decides which posts are transmitted together.
//!
//! A transmission has a fixed cost: a lock, and a cache miss or a system call. An application that
//! posts faster than it polls pays that cost once for a batch. A *burst* is the posts between two polls
//! that find no completion.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

/// The first posts of a burst are never deferred, so a ping-pong never is.
const IMMEDIATE_POST_COUNT: u64 = 4;
const BATCH_SIZE: u64 = 32;
/// An application is streaming while it makes this many later posts in each `SAMPLE_TIMEOUT`.
const SAMPLE_SIZE: u64 = 4 * BATCH_SIZE;
const SAMPLE_TIMEOUT: Duration = Duration::from_millis(1);
/// Replaces it on a shard with sockets, where a post that is not deferred takes up to 30 µs.
const SOCKET_SAMPLE_TIMEOUT: Duration = Duration::from_millis(4);
/// Replace `IMMEDIATE_POST_COUNT` and `BATCH_SIZE` while such a shard batches.
const SOCKET_IMMEDIATE_POST_COUNT: u64 = 1;
const SOCKET_BATCH_SIZE: u64 = 128;

/// What a post does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PostAction {
    /// Transmits its own WQEs.
    Transmit,
    /// Only rings the doorbell.
    Defer,
    /// Also transmits the WQEs of the deferred posts.
    Flush,
    /// Like `Transmit`, and wakes the progress thread so that it enables batching.
    StartStreaming,
}

/// Its counts need not be exact, so they take no atomic read-modify-write.
#[derive(Default)]
pub struct PostBatcher {
    has_sockets: bool,
    /// The application's poll count during the current burst.
    burst_poll_count: AtomicU64,
    burst_len: AtomicU64,
    /// The total number of posts that followed the first `IMMEDIATE_POST_COUNT` of their bursts.
    later_post_count: AtomicU64,
    /// The time in nanoseconds by which the current sample must be complete.
    sample_deadline: AtomicU64,
    is_last_sample_fast: AtomicBool,
    is_enabled: AtomicBool,
}

impl PostBatcher {
    pub fn new(has_sockets: bool) -> Self {
        Self {
            has_sockets,
            ..Self::default()
        }
    }

    /// Counts a post that follows the application's poll number `poll_count`.
    #[inline(always)]
    pub fn count_post(&self, poll_count: u64, get_time: impl FnOnce() -> Duration) -> PostAction {
        if self.burst_poll_count.load(Relaxed) != poll_count {
            self.burst_poll_count.store(poll_count, Relaxed);
            self.end_burst();
        }
        let burst_len = increment(&self.burst_len);
        if burst_len <= IMMEDIATE_POST_COUNT
            && (burst_len <= SOCKET_IMMEDIATE_POST_COUNT
                || !self.has_sockets
                || !self.is_enabled.load(Relaxed))
        {
            return PostAction::Transmit;
        }
        let count = increment(&self.later_post_count);
        let is_streaming = count.is_multiple_of(SAMPLE_SIZE) && self.end_sample(get_time());
        match self.is_enabled.load(Relaxed) {
            true if count.is_multiple_of(BATCH_SIZE)
                && (!self.has_sockets || count.is_multiple_of(SOCKET_BATCH_SIZE)) =>
            {
                PostAction::Flush
            }
            true => PostAction::Defer,
            false if is_streaming => PostAction::StartStreaming,
            false => PostAction::Transmit,
        }
    }

    /// Returns whether the sample was complete before its deadline.
    fn end_sample(&self, now: Duration) -> bool {
        let is_fast = now < Duration::from_nanos(self.sample_deadline.load(Relaxed));
        self.is_last_sample_fast.store(is_fast, Relaxed);
        let timeout = match self.has_sockets {
            true => SOCKET_SAMPLE_TIMEOUT,
            false => SAMPLE_TIMEOUT,
        };
        (self.sample_deadline).store((now + timeout).as_nanos() as u64, Relaxed);
        is_fast
    }

    /// Makes the next post the first of a burst.
    #[inline(always)]
    pub fn end_burst(&self) {
        self.burst_len.store(0, Relaxed);
    }

    /// Whether the application is streaming at `now`.
    pub fn is_streaming(&self, now: Duration) -> bool {
        self.is_last_sample_fast.load(Relaxed)
            && now < Duration::from_nanos(self.sample_deadline.load(Relaxed))
    }

    /// Records that the application has stopped streaming, because it may block.
    pub fn end_streaming(&self) {
        self.is_last_sample_fast.store(false, Relaxed);
    }

    /// Posts are deferred only while this is set. The caller must then run the shard periodically, and
    /// once after it has cleared it.
    pub fn set_enabled(&self, is_enabled: bool) {
        self.is_enabled.store(is_enabled, Relaxed);
    }
}

#[inline(always)]
pub fn increment(counter: &AtomicU64) -> u64 {
    let count = counter.load(Relaxed) + 1;
    counter.store(count, Relaxed);
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Posts `burst_count` bursts of `burst_len`, one post in each `interval`.
    fn post_bursts(
        batcher: &PostBatcher,
        (burst_count, burst_len): (u32, u32),
        interval: Duration,
    ) -> Vec<PostAction> {
        let post = |index| batcher.count_post(u64::from(index / burst_len), || interval * index);
        (0..burst_count * burst_len).map(post).collect()
    }

    #[test]
    fn short_or_slow_bursts_are_transmitted_at_once() {
        for (bursts, interval_micros) in [((1000, 4), 0), ((1, 1000), 8)] {
            let batcher = PostBatcher::default();
            let actions = post_bursts(&batcher, bursts, Duration::from_micros(interval_micros));
            assert!(actions.iter().all(|&action| action == PostAction::Transmit));
        }
    }

    #[test]
    fn streaming_lasts_until_posts_stop_or_the_application_blocks() {
        let batcher = PostBatcher::default();
        let actions = post_bursts(&batcher, (1, 260), Duration::from_micros(1));
        assert_eq!(actions[259], PostAction::StartStreaming);
        assert!(!actions.contains(&PostAction::Defer));
        assert!(batcher.is_streaming(Duration::from_micros(1258)));
        assert!(!batcher.is_streaming(Duration::from_micros(1259)));
        batcher.end_streaming();
        assert!(!batcher.is_streaming(Duration::from_micros(260)));
    }

    #[test]
    fn posts_that_each_take_a_system_call_start_streaming() {
        let actions = post_bursts(&PostBatcher::new(true), (1, 260), Duration::from_micros(30));
        assert_eq!(actions[259], PostAction::StartStreaming);
    }

    #[test]
    fn socket_batch_follows_the_first_post_of_each_burst() {
        let batcher = PostBatcher::new(true);
        batcher.set_enabled(true);
        let burst = [
            &[PostAction::Transmit][..],
            &[PostAction::Defer; 127],
            &[PostAction::Flush],
        ];
        let actions = post_bursts(&batcher, (2, 129), Duration::ZERO);
        assert_eq!(actions, burst.concat().repeat(2));
    }

    #[test]
    fn batch_follows_the_first_posts_of_each_burst() {
        let batcher = PostBatcher::default();
        batcher.set_enabled(true);
        let burst = [
            &[PostAction::Transmit; 4][..],
            &[PostAction::Defer; 31],
            &[PostAction::Flush],
        ];
        let actions = post_bursts(&batcher, (2, 36), Duration::ZERO);
        assert_eq!(actions, burst.concat().repeat(2));
    }
}
