//! The retry attributes of an RC QP, and the durations that they encode.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A software peer can be descheduled, or wait for a receive WQE, for about this long.
const MIN_ACK_TIMEOUT: Duration = Duration::from_secs(2);

/// The value of `rnr_retry` that sets no limit.
const INFINITE_RNR_RETRY: u8 = 7;

/// The retry fields of `ibv_qp_attr`, in its encodings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RcRetryAttributes {
    /// How many times a Send is retransmitted after an RNR NAK. 7 is infinite.
    pub rnr_retry: u8,
    /// How long each of the peer's attempts waits for a local receive WQE.
    pub min_rnr_timer: u8,
    /// The local ACK timeout is 4.096 µs × 2^`timeout`. 0 is infinite.
    pub timeout: u8,
    /// How many times that timeout may expire before a WQE fails.
    pub retry_cnt: u8,
}

impl Default for RcRetryAttributes {
    fn default() -> Self {
        Self {
            rnr_retry: INFINITE_RNR_RETRY,
            min_rnr_timer: 12,
            timeout: 0,
            retry_cnt: 7,
        }
    }
}

impl RcRetryAttributes {
    /// Whether a Send that has been retransmitted `retry_count` times may be retransmitted again.
    pub fn allows_rnr_retry(self, retry_count: u8) -> bool {
        self.rnr_retry >= INFINITE_RNR_RETRY || retry_count < self.rnr_retry
    }

    /// The duration that `min_rnr_timer` encodes.
    pub fn rnr_timeout(self) -> Duration {
        // In units of 10 µs, the codes from 1 mean 1, 2, 3, 4, 6, 8, 12 and so on. 0 follows 31.
        let units: u64 = match self.min_rnr_timer % 32 {
            0 => 1 << 16,
            1 => 1,
            code => (2 + u64::from(code % 2)) << (code / 2 - 1),
        };
        Duration::from_micros(10 * units)
    }

    /// How long a WQE may stay unacknowledged, over all attempts. `None` is infinite.
    pub fn ack_timeout(self) -> Option<Duration> {
        let per_attempt = Duration::from_nanos(4096 << self.timeout.min(31));
        let total = per_attempt * (u32::from(self.retry_cnt) + 1);
        (self.timeout != 0).then(|| total.max(MIN_ACK_TIMEOUT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_timeout_matches_ibv_modify_qp_table() {
        for (min_rnr_timer, micros) in [(0, 655_360), (1, 10), (5, 60), (12, 640), (31, 491_520)] {
            let attributes = RcRetryAttributes {
                min_rnr_timer,
                ..Default::default()
            };
            assert_eq!(attributes.rnr_timeout(), Duration::from_micros(micros));
        }
    }
}
