//! CUBIC (RFC 9438). Windows are in segments, and times in seconds.

use crate::clock::{Nanos, SECOND};
use crate::rtt::RttEstimator;

const C: f64 = 0.4;
const BETA: f64 = 0.7;
/// The additive increase that matches Reno's average window (§4.3).
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

fn to_seconds(time: Nanos) -> f64 {
    time as f64 / SECOND as f64
}

/// One period of congestion avoidance.
#[derive(Clone, Copy)]
struct Epoch {
    /// t, without the periods in which the flow did not use its window (§5.8).
    elapsed: Nanos,
    last_ack_time: Nanos,
    k: f64,
    w_est: f64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Cubic {
    w_max: f64,
    cwnd_prior: f64,
    epoch: Option<Epoch>,
}

impl Cubic {
    /// Returns the increase of `cwnd` for an ACK of `acked` segments (§4.2 to §4.5).
    pub fn get_increase(&mut self, now: Nanos, cwnd: f64, acked: f64, rtt: &RttEstimator) -> f64 {
        let epoch = self.epoch.get_or_insert_with(|| {
            self.w_max = self.w_max.max(cwnd);
            Epoch {
                elapsed: 0,
                last_ack_time: now,
                k: ((self.w_max - cwnd) / C).cbrt(),
                w_est: cwnd,
            }
        });
        epoch.elapsed += now.saturating_sub(epoch.last_ack_time).min(2 * rtt.srtt());
        epoch.last_ack_time = now;
        let alpha = if epoch.w_est >= self.cwnd_prior {
            1.0
        } else {
            ALPHA
        };
        epoch.w_est += alpha * acked / cwnd;
        let offset = to_seconds(epoch.elapsed + rtt.srtt()) - epoch.k;
        let target = (C * offset * offset * offset + self.w_max).clamp(cwnd, 1.5 * cwnd);
        ((target - cwnd) * acked / cwnd).max(epoch.w_est - cwnd)
    }

    /// Records a congestion event at `cwnd`, and returns the factor by which to reduce it (§4.6).
    pub fn on_congestion(&mut self, cwnd: f64) -> f64 {
        // §4.7: fast convergence releases bandwidth to new flows.
        self.w_max = match cwnd < self.w_max {
            true => cwnd * (1.0 + BETA) / 2.0,
            false => cwnd,
        };
        (self.cwnd_prior, self.epoch) = (cwnd, None);
        BETA
    }

    pub fn end_epoch(&mut self) {
        self.epoch = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::MILLISECOND;

    #[test]
    fn window_follows_the_cubic_function_in_real_time() {
        let (mut cubic, mut rtt) = (Cubic::default(), RttEstimator::default());
        rtt.add_sample(100 * MILLISECOND);
        let mut cwnd = 1000.0 * cubic.on_congestion(1000.0);
        // K is the cube root of 300 / 0.4, which is 9.09 s.
        let mut expected = [(2, 858.0), (9, 1000.0), (15, 1083.0)]
            .into_iter()
            .peekable();
        for now in (0..=15 * SECOND).step_by(10 * MILLISECOND as usize) {
            cwnd += cubic.get_increase(now, cwnd, cwnd / 10.0, &rtt);
            if let Some((_, window)) = expected.next_if(|(seconds, _)| now == seconds * SECOND) {
                assert!((cwnd - window).abs() < 3.0, "{cwnd} at {now} ns");
            }
        }
        assert_eq!(expected.next(), None);
    }
}
