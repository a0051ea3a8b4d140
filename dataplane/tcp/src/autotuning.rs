//! Buffer autotuning: the size that a send or receive buffer may grow to on the connection's path.
//!
//! The size doubles when that many bytes pass in less than two RTTs, so it settles between two and
//! four times the bandwidth-delay product.

use crate::clock::{MILLISECOND, Nanos};
use crate::params::BufferSize;

/// Below this RTT only the path's minimum RTT counts. Such queueing delay comes from a receiver
/// that is limited by its CPU, and a larger buffer would only add latency and cache misses. Above
/// it, the flow may share a queue with others, and needs the buffer to hold its share.
const MIN_QUEUEING_RTT: Nanos = MILLISECOND;

pub(crate) struct Autotuner {
    size: usize,
    max_size: usize,
    /// The stream position at which the current measurement ends.
    measurement_end: i64,
    measurement_start_time: Nanos,
    /// The RTT at the end of the previous measurement. One delayed ACK must not double the size.
    previous_rtt: Nanos,
}

impl Autotuner {
    pub fn new(limits: BufferSize) -> Self {
        Self {
            size: limits.initial,
            max_size: limits.max,
            measurement_end: match limits.initial < limits.max {
                true => limits.initial as i64,
                false => i64::MAX,
            },
            measurement_start_time: 0,
            previous_rtt: 0,
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether [`Self::finish_measurement`] is due, once the stream is consumed up to `position`.
    #[inline]
    pub fn is_measurement_due(&self, position: i64) -> bool {
        position >= self.measurement_end
    }

    /// Adjusts the size, and starts the next measurement. `allow_size` approves a larger size.
    #[cold]
    pub fn finish_measurement(
        &mut self,
        now: Nanos,
        position: i64,
        (min_rtt, current_rtt): (Nanos, Nanos),
        allow_size: impl FnOnce(usize) -> bool,
    ) {
        let rtt = match current_rtt.min(std::mem::replace(&mut self.previous_rtt, current_rtt)) {
            rtt @ MIN_QUEUEING_RTT.. => rtt.max(min_rtt),
            _ => min_rtt,
        };
        let doubled_size = 2 * self.size;
        if now.saturating_sub(self.measurement_start_time) < 2 * rtt
            && doubled_size <= self.max_size
            && allow_size(doubled_size)
        {
            self.size = doubled_size;
        }
        (self.measurement_start_time, self.measurement_end) = (now, position + self.size as i64);
    }
}
