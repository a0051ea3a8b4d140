//! Keepalive probes, and detection of a dead or stalled peer.

use crate::clock::{NEVER, Nanos, to_nanos};
use crate::params::TcpParams;
use crate::status::TcpError;

/// The peer timeout needs this many unanswered probes, because elapsed time alone may mean that
/// this process was suspended.
const MIN_UNANSWERED_PROBES: u8 = 4;

pub(crate) struct Keepalive {
    /// The arrival time of the last acceptable segment.
    last_received: Nanos,
    /// The time at which the last probe was scheduled.
    last_probe_sent: Nanos,
    unanswered_probe_count: u8,
    /// The time since which data has been outstanding without `snd_una` advancing, or `NEVER`.
    stalled_since: Nanos,
}

impl Keepalive {
    pub fn new(now: Nanos) -> Self {
        Self {
            last_received: now,
            last_probe_sent: 0,
            unanswered_probe_count: 0,
            stalled_since: NEVER,
        }
    }

    #[inline]
    pub fn on_segment(&mut self, now: Nanos) {
        (self.last_received, self.unanswered_probe_count) = (now, 0);
    }

    #[inline]
    pub fn on_progress(&mut self) {
        self.stalled_since = NEVER;
    }

    #[inline]
    pub fn start_stall_timer(&mut self, now: Nanos) {
        self.stalled_since = self.stalled_since.min(now);
    }

    pub fn on_probe(&mut self, now: Nanos) {
        self.last_probe_sent = now;
        self.unanswered_probe_count = self.unanswered_probe_count.saturating_add(1);
    }

    /// The time at which the next keepalive probe is due.
    #[inline]
    pub fn deadline(&self, params: &TcpParams) -> Nanos {
        if self.unanswered_probe_count == 0 {
            self.last_received + to_nanos(params.keepalive)
        } else {
            self.last_probe_sent + to_nanos(params.peer_timeout) / 16
        }
    }

    pub fn check_timeouts(&self, now: Nanos, params: &TcpParams) -> Result<(), TcpError> {
        if self.unanswered_probe_count >= MIN_UNANSWERED_PROBES
            && now - self.last_received >= to_nanos(params.peer_timeout)
        {
            Err(TcpError::PeerTimeout)
        } else if now.saturating_sub(self.stalled_since) >= to_nanos(params.stall_timeout)
            && self.last_received.saturating_sub(self.stalled_since)
                >= to_nanos(params.stall_timeout) / 2
        {
            Err(TcpError::PeerStalled)
        } else {
            Ok(())
        }
    }
}
