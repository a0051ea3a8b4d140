//! Backoff for a thread of an attached program that polls an empty CQ.
//!
//! Its peer or the dataplane may be runnable on the same core. So it yields periodically, and more
//! often while those yields run other threads. `sched_yield` helps only within one scheduling
//! group, so a thread that gets less than 75% of its core sleeps between bursts of polls until its
//! next completion, or until one of its polls serves a peer.

use std::cell::Cell;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

/// The number of consecutive empty polls before a yield, on a core that no other thread needs.
const POLLS_PER_YIELD: u8 = u8::MAX;
/// The same on a shared core. This many polls per yield still counts as busy-polling, so the progress
/// thread does not compete for the core too.
const POLLS_PER_SHARED_YIELD: u8 = 16;
/// A yield that takes longer than this has run another thread.
const MAX_EMPTY_YIELD_TIME: Duration = Duration::from_micros(3);
/// The measurement takes system calls, so a shorter wait than this starts none.
const MEASUREMENT_DELAY: Duration = Duration::from_micros(200);
/// The interval over which the thread's CPU share is measured.
const MEASUREMENT_INTERVAL: Duration = Duration::from_millis(10);
const SLEEP_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000,
};

#[derive(Clone, Copy)]
enum State {
    /// The first yield since the last completion was at this time.
    Waiting(Instant),
    /// The start of the measurement, and the thread's CPU time at that moment.
    Measuring(Instant, Duration),
    Oversubscribed,
}

struct Backoff {
    empty_poll_count: Cell<u8>,
    polls_per_yield: Cell<u8>,
    /// `None` until the first yield after a completion.
    state: Cell<Option<State>>,
}

thread_local! {
    static BACKOFF: Backoff = const {
        Backoff {
            empty_poll_count: Cell::new(0),
            polls_per_yield: Cell::new(POLLS_PER_YIELD),
            state: Cell::new(None),
        }
    };
}

/// Returns whether the thread has yielded or slept.
#[inline]
pub(super) fn back_off_after_poll(found_any: bool) -> bool {
    BACKOFF.with(|backoff| {
        let count = backoff.empty_poll_count.get();
        let is_due = !found_any && count >= backoff.polls_per_yield.get();
        (backoff.empty_poll_count).set(if found_any || is_due { 0 } else { count + 1 });
        if found_any {
            backoff.state.set(None);
        } else if is_due {
            backoff.yield_cpu();
        }
        is_due
    })
}

/// Restarts the backoff, because a poll has done work that produces no completion.
#[inline]
pub(super) fn record_work() {
    BACKOFF.with(|backoff| {
        backoff.empty_poll_count.set(0);
        backoff.state.set(None);
    });
}

impl Backoff {
    #[cold]
    fn yield_cpu(&self) {
        let get_cpu_time =
            || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let now = Instant::now();
        self.state.set(Some(match self.state.get() {
            None => State::Waiting(now),
            Some(State::Oversubscribed) => {
                self.polls_per_yield.set(POLLS_PER_YIELD);
                // Unlike `std::thread::sleep`, this is no cancellation point.
                return drop(rustix::thread::nanosleep(&SLEEP_INTERVAL));
            }
            Some(state @ State::Waiting(start)) if now - start < MEASUREMENT_DELAY => state,
            Some(state @ State::Measuring(start, _)) if now - start < MEASUREMENT_INTERVAL => state,
            Some(State::Measuring(start, start_cpu_time))
                if get_cpu_time() < start_cpu_time + (now - start) * 3 / 4 =>
            {
                State::Oversubscribed
            }
            Some(State::Waiting(_) | State::Measuring(..)) => State::Measuring(now, get_cpu_time()),
        }));
        std::thread::yield_now();
        let has_run_other_thread = now.elapsed() > MAX_EMPTY_YIELD_TIME;
        (self.polls_per_yield).set(if has_run_other_thread {
            POLLS_PER_SHARED_YIELD
        } else {
            POLLS_PER_YIELD
        });
    }
}
