//! RTT estimation (RFC 6298), and the timeouts that follow from it.

use crate::clock::{MICROSECOND, MILLISECOND, Nanos};

/// Added to the probe timeout to cover the delayed ACK of an rnic peer.
const PROBE_MARGIN: Nanos = 150 * MICROSECOND;
/// The lower limit of the RTO, which expires only if probes get no reply.
const MIN_RTO: Nanos = 100 * MILLISECOND;

/// All values are 0 until the first sample.
#[derive(Default)]
pub(crate) struct RttEstimator {
    srtt: Nanos,
    rttvar: Nanos,
    min: Nanos,
    latest: Nanos,
}

impl RttEstimator {
    #[inline]
    pub fn srtt(&self) -> Nanos {
        self.srtt
    }

    #[inline]
    pub fn min(&self) -> Nanos {
        self.min
    }

    #[inline]
    pub fn latest(&self) -> Nanos {
        self.latest
    }

    #[inline]
    pub fn probe_timeout(&self) -> Nanos {
        2 * self.srtt + 4 * self.rttvar + PROBE_MARGIN
    }

    #[inline]
    pub fn rto(&self) -> Nanos {
        (2 * self.probe_timeout()).max(MIN_RTO)
    }

    #[inline]
    pub fn add_sample(&mut self, rtt: Nanos) {
        self.latest = rtt;
        if self.srtt == 0 {
            (self.srtt, self.rttvar, self.min) = (rtt.max(1), rtt / 2, rtt);
        } else {
            self.rttvar = (3 * self.rttvar + self.srtt.abs_diff(rtt)) / 4;
            self.srtt = (7 * self.srtt + rtt).div_ceil(8);
            self.min = self.min.min(rtt);
        }
    }
}
