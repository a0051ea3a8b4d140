//! Inline progress: the application's own calls run a shard.
//!
//! A post transmits before it returns. A poll that finds nothing receives. The progress thread does
//! the rest: it serves the shard, unless the application is busy-polling. The posts of an application
//! that is streaming are transmitted in batches (`batcher`).

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use rnic_protocol::InlineProgress;
use rnic_queues::{AppId, Wake};
use rnic_shard::{Network, Shard};

use crate::ShardSlot;
use crate::batcher::{PostAction, PostBatcher, increment};

/// An application is busy-polling after this many polls, with no one-sided operation for the progress
/// thread and no preparation to block in between. It must then make as many in each `MONITOR_INTERVAL`.
const BUSY_POLL_COUNT: u64 = 16;
const MONITOR_INTERVAL: Duration = Duration::from_millis(1);
/// While posts are deferred, the progress thread runs the shard at this interval.
const BATCH_TIMEOUT: Duration = Duration::from_micros(100);
/// How long a thread polls an idle shard before it sleeps.
const SPIN_DURATION: Duration = Duration::from_micros(50);
/// A thread that is about to block yields its core at this interval.
const YIELD_INTERVAL: Duration = Duration::from_micros(5);
/// If a yield takes this long and the application does not poll meanwhile, the core is contended. A
/// wakeup then preempts sooner than a yield returns, so the progress thread suspends its spinning.
const CONTENDED_YIELD_TIME: Duration = Duration::from_micros(500);
const SPIN_SUSPENSION: Duration = Duration::from_millis(20);

/// The owner of a shard that an [`InlineDriver`] runs.
pub trait ShardHost: Send + Sync + 'static {
    /// The shard's network.
    type Network: Network;

    /// While a thread runs the shard continuously, only one in this many polls reads the clock. Above
    /// 1, posts do not read it either.
    const POLLS_PER_CLOCK_READ: u64;

    /// The shard.
    fn slot(&self) -> &ShardSlot<Self::Network>;

    /// The shard's clock.
    fn now(&self) -> Duration;

    /// Called with the shard still locked, after it has done work.
    fn publish_counters(&self, _shard: &Shard<Self::Network>) {}

    /// Called after the shard has been unlocked. Returns whether there were events.
    fn handle_events(&self, now: Duration) -> bool;

    /// Sleeps until the shard, which has been idle for `idle_time`, has work. It may return early.
    fn sleep(&self, now: Duration, idle_time: Duration);
}

/// Returns the number of inbound operations that produce no CQE. A Write with Immediate produces one.
fn count_one_sided_operations<N: Network>(shard: &Shard<N>) -> i64 {
    let received = &shard.counters().received;
    (received.writes + received.reads + received.atomics) as i64 - received.immediates as i64
}

/// Runs a shard from the application's threads and from a progress thread.
pub struct InlineDriver<H> {
    host: Arc<H>,
    /// It need not be exact, so it takes no atomic read-modify-write.
    poll_count: AtomicU64,
    /// The value of `poll_count` from which `BUSY_POLL_COUNT` is counted.
    poll_count_base: AtomicU64,
    /// Whether the progress thread leaves the shard to the application.
    is_monitoring: AtomicBool,
    /// Whether the application's next wait is expected to call `poll_until`.
    waits_inline: AtomicBool,
    batcher: PostBatcher,
}

impl<H: ShardHost> InlineDriver<H> {
    /// The caller must start a thread that calls [`Self::run_progress_thread`].
    pub fn new(host: Arc<H>) -> Arc<Self> {
        let has_sockets = host.slot().with(|shard| shard.has_socket_network());
        Arc::new(Self {
            host,
            poll_count: AtomicU64::new(0),
            poll_count_base: AtomicU64::new(0),
            is_monitoring: AtomicBool::new(false),
            waits_inline: AtomicBool::new(false),
            batcher: PostBatcher::new(has_sockets == Some(true)),
        })
    }

    #[inline(always)]
    fn poll_locked(&self, shard: &mut Shard<H::Network>, now: Duration) -> bool {
        let is_busy = shard.poll(now);
        if is_busy {
            self.host.publish_counters(shard);
        }
        is_busy
    }

    /// Also returns whether the iteration executed a peer's one-sided operation.
    #[inline(always)]
    fn poll_and_check_one_sided(
        &self,
        shard: &mut Shard<H::Network>,
        now: Duration,
    ) -> (bool, bool) {
        let previous_count = count_one_sided_operations(shard);
        let is_busy = self.poll_locked(shard, now);
        (
            is_busy,
            is_busy && count_one_sided_operations(shard) > previous_count,
        )
    }

    /// Returns the time, or else zero, with which the shard keeps its previous time.
    #[inline(always)]
    fn get_time(&self, is_due: bool) -> Duration {
        match is_due || self.host.slot().is_asleep() {
            true => self.host.now(),
            false => Duration::ZERO,
        }
    }

    fn restart_poll_count(&self) {
        (self.poll_count_base).store(self.poll_count.load(Relaxed), SeqCst);
    }

    fn is_busy_polling(&self) -> bool {
        let base = self.poll_count_base.load(SeqCst);
        self.poll_count.load(Relaxed).saturating_sub(base) >= BUSY_POLL_COUNT
    }

    /// The main loop of the progress thread. Returns once the shutdown has been requested.
    pub fn run_progress_thread(&self) {
        rnic_os::request_short_time_slice();
        let (host, slot) = (&*self.host, self.host.slot());
        let (mut last_work_time, mut spin_resume_time) = (host.now(), Duration::ZERO);
        while !slot.shutdown().is_requested() {
            if self.is_busy_polling() || self.batcher.is_streaming(host.now()) {
                self.monitor_application();
            }
            let (now, poll_count) = (host.now(), self.poll_count.load(Relaxed));
            let (is_busy, has_urgent_output) = slot
                .try_with(|shard| {
                    let (is_busy, has_served_peer) = self.poll_and_check_one_sided(shard, now);
                    // The application may wait for such operations without polling.
                    if has_served_peer {
                        self.poll_count_base.fetch_max(poll_count, Relaxed);
                    }
                    (is_busy, shard.has_urgent_output())
                })
                .unwrap_or_default();
            let is_busy = is_busy | host.handle_events(now);
            if is_busy {
                last_work_time = now;
            }
            let may_spin = now >= spin_resume_time && now - last_work_time < SPIN_DURATION;
            if may_spin && !has_urgent_output {
                // This also lets the application reply, so that its message carries the ACK.
                let start = host.now();
                std::thread::yield_now();
                let end = host.now();
                if end - start > CONTENDED_YIELD_TIME && self.poll_count.load(Relaxed) == poll_count
                {
                    spin_resume_time = end + SPIN_SUSPENSION;
                }
            } else if !is_busy && !self.is_busy_polling() {
                host.sleep(now, now - last_work_time);
            }
        }
    }

    /// Returns when the application has stopped busy-polling and streaming, or a peer has found it unresponsive.
    fn monitor_application(&self) {
        self.is_monitoring.store(true, SeqCst);
        while !self.serve_batches() && self.is_busy_polling() {
            self.restart_poll_count();
            if self.host.slot().pause(MONITOR_INTERVAL) {
                break;
            }
        }
        if self.is_monitoring.swap(false, SeqCst) {
            self.waits_inline.store(false, Relaxed);
        }
        self.restart_poll_count();
    }

    /// Lets posts be deferred while the application is streaming. Returns true after a wakeup.
    fn serve_batches(&self) -> bool {
        let (host, slot) = (&*self.host, self.host.slot());
        let mut is_woken = false;
        let mut is_enabled = self.batcher.is_streaming(host.now());
        self.batcher.set_enabled(is_enabled);
        while is_enabled {
            is_woken = slot.pause(BATCH_TIMEOUT);
            let now = host.now();
            is_enabled = !is_woken && self.batcher.is_streaming(now);
            self.batcher.set_enabled(is_enabled);
            slot.try_with(|shard| self.poll_locked(shard, now));
            host.handle_events(now);
        }
        is_woken
    }

    /// Counts one of the application's polls, and returns the total.
    #[inline(always)]
    fn count_poll(&self) -> u64 {
        increment(&self.poll_count)
    }

    fn yield_to_progress_thread(&self) {
        self.batcher.end_streaming();
        self.restart_poll_count();
        if self.is_monitoring.load(SeqCst) && self.is_monitoring.swap(false, SeqCst) {
            self.host.slot().wakeup_fd().wake();
        }
    }
}

/// A panic in one of these calls stops the shard, as one in the progress thread does.
impl<H: ShardHost> InlineProgress for InlineDriver<H> {
    fn poll(&self) -> bool {
        let result = self.host.slot().shutdown().catch_panic(|| {
            let (slot, poll_count) = (self.host.slot(), self.count_poll());
            let now = self.get_time(poll_count.is_multiple_of(H::POLLS_PER_CLOCK_READ));
            if slot.is_asleep() && self.is_busy_polling() {
                slot.wake_sleeper();
            }
            let has_served_peer =
                slot.try_with(|shard| self.poll_and_check_one_sided(shard, now).1);
            self.host.handle_events(now);
            has_served_peer
        });
        result == Some(Some(true))
    }

    fn skip_poll(&self) {
        self.count_poll();
    }

    fn transmit(&self, app: AppId, doorbell_slot: u32) -> bool {
        let action = (self.batcher).count_post(self.poll_count.load(Relaxed), || self.host.now());
        match action {
            PostAction::Defer => return false,
            PostAction::StartStreaming => self.host.slot().wakeup_fd().wake(),
            PostAction::Transmit | PostAction::Flush => {}
        }
        let is_connected = self.host.slot().shutdown().catch_panic(|| {
            let now = self.get_time(H::POLLS_PER_CLOCK_READ == 1);
            let is_connected = self.host.slot().with(|shard| {
                if action == PostAction::Flush {
                    shard.poll(now);
                }
                let is_connected = shard.transmit_qp(now, app, doorbell_slot);
                self.host.publish_counters(shard);
                is_connected
            });
            self.host.handle_events(now);
            is_connected == Some(true)
        }) == Some(true);
        if !is_connected {
            // Posts for another shard do not count as streaming.
            self.batcher.end_burst();
        }
        is_connected
    }

    fn prepare_to_block(&self) {
        if !self.waits_inline.load(Relaxed) {
            self.yield_to_progress_thread();
        }
    }

    fn poll_until(&self, is_done: &mut dyn FnMut() -> bool) -> bool {
        let result = self.host.slot().shutdown().catch_panic(|| {
            let (slot, start) = (self.host.slot(), self.host.now());
            let (mut now, mut yield_time) = (start, start + YIELD_INTERVAL);
            self.waits_inline.store(true, Relaxed);
            let has_succeeded = loop {
                self.count_poll();
                // Peers need not wake the progress thread while this one polls.
                slot.try_with_wakeups_canceled(|shard| self.poll_locked(shard, now));
                self.host.handle_events(now);
                if is_done() {
                    break true;
                }
                now = self.host.now();
                if now - start > SPIN_DURATION {
                    break false;
                } else if now >= yield_time {
                    std::thread::yield_now();
                    yield_time = now + YIELD_INTERVAL;
                }
            };
            // This requests those wakeups again. So does a thread that holds the lock.
            slot.try_with(|shard| self.host.publish_counters(shard));
            self.host.handle_events(now);
            if !has_succeeded {
                self.yield_to_progress_thread();
            }
            has_succeeded
        });
        result == Some(true)
    }
}
