//! Admission control for new requests: a source address cookie and a rate limit.

use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::time::Duration;

use siphasher::sip::SipHasher24;

/// A cookie is valid for the rest of the period in which it was issued, and for the next period.
const COOKIE_PERIOD_SECS: u64 = 60;
/// The rate limit: one request per `REQUEST_INTERVAL`, in bursts of up to `MAX_BURST`.
const REQUEST_INTERVAL: Duration = Duration::from_millis(50);
const MAX_BURST: u32 = 40;

pub struct AdmissionControl {
    key: [u8; 16],
    /// The theoretical arrival time of the next request, as in the generic cell rate algorithm.
    next_request_time: Duration,
}

impl AdmissionControl {
    pub fn new(key: [u8; 16]) -> Self {
        Self {
            key,
            next_request_time: Duration::ZERO,
        }
    }

    /// Returns the 48-bit cookie of `source`. It is stateless, so a spoofed source costs no memory.
    pub fn compute_cookie(&self, source: IpAddr, now: Duration) -> u64 {
        let mut hasher = SipHasher24::new_with_key(&self.key);
        (source, now.as_secs() / COOKIE_PERIOD_SECS).hash(&mut hasher);
        hasher.finish() >> 16
    }

    pub fn is_valid_cookie(&self, cookie: u64, source: IpAddr, now: Duration) -> bool {
        let times = [
            now,
            now.saturating_sub(Duration::from_secs(COOKIE_PERIOD_SECS)),
        ];
        times
            .iter()
            .any(|&time| self.compute_cookie(source, time) == cookie)
    }

    pub fn try_admit(&mut self, now: Duration) -> bool {
        let is_admitted = self.next_request_time < now + REQUEST_INTERVAL * MAX_BURST;
        if is_admitted {
            self.next_request_time = self.next_request_time.max(now) + REQUEST_INTERVAL;
        }
        is_admitted
    }
}
