//! Pacing: a token bucket that spreads cwnd over the RTT, so that a burst does not overflow the
//! bottleneck's queue (RFC 9002 §7.7 describes the same design).

use crate::clock::{MICROSECOND, MILLISECOND, NEVER, Nanos};
use crate::congestion::{Congestion, INITIAL_WINDOW_SEGMENTS};
use crate::rtt::RttEstimator;

/// On a shorter path, timers are too coarse to divide the RTT, and ACKs pace the sender.
const MIN_PACED_RTT: Nanos = 200 * MICROSECOND;
/// A burst is the data of a quarter of the RTT, or of this time if that is shorter.
const MAX_BURST_TIME: Nanos = MILLISECOND;
/// The pacing rate, relative to one cwnd per RTT.
const SLOW_START_GAIN: f64 = 2.0;
const CONGESTION_AVOIDANCE_GAIN: f64 = 1.25;

pub(crate) struct Pacer {
    /// The bytes that could be sent at `refill_time`.
    tokens: f64,
    refill_time: Nanos,
    deadline: Nanos,
}

impl Pacer {
    pub fn new() -> Self {
        Self {
            tokens: f64::INFINITY,
            refill_time: 0,
            deadline: NEVER,
        }
    }

    /// The time at which a sender that ran out of tokens continues.
    #[inline]
    pub fn deadline(&self) -> Nanos {
        self.deadline
    }

    pub fn handle_timeout(&mut self, now: Nanos) {
        if now >= self.deadline {
            self.deadline = NEVER;
        }
    }

    /// Returns how many of `available` bytes may be sent at `now`. Starts the timer if pacing
    /// allows less than one segment of `mss` bytes.
    #[inline]
    pub fn limit(
        &mut self,
        now: Nanos,
        available: i64,
        (congestion, rtt): (&Congestion, &RttEstimator),
        mss: usize,
    ) -> i64 {
        match rtt.min() >= MIN_PACED_RTT && congestion.is_enabled() && available >= mss as i64 {
            true => available.min(self.refill(now, congestion, rtt.srtt(), mss as f64)),
            false => available,
        }
    }

    #[inline(never)]
    fn refill(&mut self, now: Nanos, congestion: &Congestion, srtt: Nanos, mss: f64) -> i64 {
        let gain = match congestion.is_in_slow_start() {
            true => SLOW_START_GAIN,
            false => CONGESTION_AVOIDANCE_GAIN,
        };
        let rate = gain * congestion.cwnd() as f64 / srtt as f64;
        let burst_time = MAX_BURST_TIME.min(srtt / 4);
        let burst_len = (rate * burst_time as f64).max(INITIAL_WINDOW_SEGMENTS as f64 * mss);
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.refill_time, now));
        self.tokens = burst_len.min(self.tokens + rate * elapsed as f64);
        if self.tokens < mss {
            // Waiting for only a part of the burst leaves slack for a late timer.
            self.deadline = now + 1 + ((burst_len / 4.0 - self.tokens) / rate) as Nanos;
        }
        self.tokens as i64
    }

    #[inline]
    pub fn on_send(&mut self, len: i64) {
        self.tokens -= len as f64;
    }
}
