//! The retransmission timer of a SYN or SYN-ACK.

use crate::clock::{MILLISECOND, NEVER, Nanos};

/// The RTO before the first RTT sample.
const INITIAL_RTO: Nanos = 250 * MILLISECOND;
const MAX_BACKOFF: u32 = 8;

pub(crate) struct SynTimer {
    send_count: u32,
    sent_at: Nanos,
    /// `NEVER` while a SYN is due.
    deadline: Nanos,
}

impl SynTimer {
    pub fn new() -> Self {
        Self {
            send_count: 0,
            sent_at: 0,
            deadline: NEVER,
        }
    }

    pub fn deadline(&self) -> Nanos {
        self.deadline
    }

    pub fn is_syn_due(&self) -> bool {
        self.deadline == NEVER
    }

    pub fn has_sent(&self) -> bool {
        self.send_count > 0
    }

    pub fn request_syn(&mut self) {
        self.deadline = NEVER;
    }

    pub fn on_syn_sent(&mut self, now: Nanos) {
        self.deadline = now + (INITIAL_RTO << self.send_count.min(MAX_BACKOFF));
        (self.send_count, self.sent_at) = (self.send_count.saturating_add(1), now);
    }

    /// Returns the RTT of a SYN that is acknowledged at `now`, unless it was retransmitted.
    pub fn get_rtt_sample(&self, now: Nanos) -> Option<Nanos> {
        (self.send_count == 1).then(|| now.saturating_sub(self.sent_at))
    }
}
