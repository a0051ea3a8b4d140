//! Pacing and latency recording. Times are in nanoseconds since the start of the phase.

use std::time::Duration;

use hdrhistogram::Histogram;

/// One hour. Longer latencies are clamped to it.
const MAX_LATENCY_NS: u64 = 3_600_000_000_000;

/// The duration, operation count and rate of a phase.
#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub time: Option<Duration>,
    pub count: Option<u64>,
    /// Operations per second, or `None` for a closed loop.
    pub rate: Option<f64>,
}

pub struct Meter {
    end: u64,
    count: u64,
    /// With a rate, operation `n` is due at `n * interval`.
    interval: Option<f64>,
    /// The number of operations that may have started by `now`.
    allowed_count: u64,
    started_count: u64,
    now: u64,
    last_confirmation: u64,
    pub latency: Histogram<u64>,
}

impl Meter {
    pub fn new(limits: Limits) -> Self {
        Self {
            end: limits.time.map_or(u64::MAX, |time| time.as_nanos() as u64),
            count: limits.count.unwrap_or(u64::MAX),
            interval: limits.rate.map(|rate| 1e9 / rate),
            allowed_count: 0,
            started_count: 0,
            now: 0,
            last_confirmation: 0,
            latency: Histogram::new_with_max(MAX_LATENCY_NS, 3)
                .expect("the histogram bounds are valid"),
        }
    }

    #[inline]
    pub fn set_time(&mut self, now: u64) {
        self.now = now;
        self.allowed_count = match self.interval {
            _ if now >= self.end => self.started_count,
            Some(interval) => self.count.min((now as f64 / interval) as u64 + 1),
            None => self.count,
        };
    }

    pub fn is_paced(&self) -> bool {
        self.interval.is_some()
    }

    /// Ends the phase at the current time, so that no more operations start.
    pub fn stop(&mut self) {
        self.end = self.end.min(self.now);
    }

    /// Returns the number of operations that may start now.
    #[inline]
    pub fn due_count(&self) -> u64 {
        self.allowed_count - self.started_count
    }

    /// Starts an operation and returns its start time. With a rate, that is its scheduled time, so
    /// a stall adds to the latency of every delayed operation (no coordinated omission).
    pub fn start(&mut self) -> u64 {
        let number = self.started_count;
        self.started_count += 1;
        self.interval
            .map_or(self.now, |interval| (number as f64 * interval) as u64)
    }

    /// Starts `count` operations, and calls `on_run(start_time, count)` for each run of operations
    /// with the same start time.
    #[inline]
    pub fn start_many(&mut self, count: u64, mut on_run: impl FnMut(u64, u64)) {
        if self.is_paced() {
            return (0..count).for_each(|_| on_run(self.start(), 1));
        }
        self.started_count += count;
        on_run(self.now, count);
    }

    /// Records the latency of `count` operations that started at `start` and are now confirmed.
    #[inline]
    pub fn confirm(&mut self, start: u64, count: u64) {
        self.latency
            .saturating_record_n(self.now.saturating_sub(start), count);
        self.last_confirmation = self.now;
    }

    #[inline]
    pub fn in_flight(&self) -> u64 {
        self.started_count - self.latency.len()
    }

    #[inline]
    pub fn has_stopped(&self) -> bool {
        self.now >= self.end || self.started_count == self.count
    }

    /// Returns the completed fraction of the phase, from 0 to 1.
    pub fn progress(&self) -> f64 {
        let by_time = self.now as f64 / self.end.max(1) as f64;
        by_time
            .max(self.started_count as f64 / self.count as f64)
            .min(1.0)
    }

    /// Returns the time from the start of the phase to its end or to the last confirmation,
    /// whichever is later.
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.last_confirmation.max(self.now.min(self.end)))
    }

    /// Returns the number of operations that the rate scheduled but that never started.
    pub fn unsent_count(&self) -> u64 {
        let due_count = |interval: f64| (self.now.min(self.end) as f64 / interval) as u64;
        self.interval
            .map_or(0, due_count)
            .min(self.count)
            .saturating_sub(self.started_count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stall_adds_to_latency_of_every_delayed_operation() {
        let mut meter = Meter::new(Limits {
            time: Some(Duration::from_nanos(2000)),
            rate: Some(1e7),
            count: None,
        });
        meter.set_time(950);
        assert_eq!(meter.due_count(), 10);
        while meter.due_count() > 0 {
            let start = meter.start();
            meter.confirm(start, 1);
        }
        assert_eq!((meter.latency.min(), meter.latency.max()), (50, 950));
        meter.set_time(5000);
        assert_eq!((meter.due_count(), meter.unsent_count()), (0, 10));
        assert!(meter.has_stopped());
    }

    #[test]
    fn only_confirmed_operations_are_recorded() {
        let mut meter = Meter::new(Limits {
            count: Some(2),
            ..Limits::default()
        });
        meter.set_time(10);
        let starts = [meter.start(), meter.start()];
        assert!(meter.has_stopped());
        meter.set_time(40);
        meter.confirm(starts[0], 1);
        assert_eq!(
            (meter.latency.len(), meter.in_flight(), meter.due_count()),
            (1, 1, 0)
        );
        assert_eq!(meter.latency.max(), 30);
    }
}
