//! RACK (RFC 8985 §6): data is lost if data sent after it has been delivered, and the reordering
//! window has passed.

use crate::clock::{MICROSECOND, NEVER, Nanos};
use crate::retransmit_queue::{Descriptor, RetransmitQueue, Status};
use crate::rtt::RttEstimator;

/// Covers the duration of a poll iteration, which is comparable to the RTT of a short path.
const REORDER_MARGIN: Nanos = 2 * MICROSECOND;

/// The data that one ACK newly covers, cumulatively or selectively.
pub(crate) struct Delivery {
    pub len: i64,
    /// The transmit time and the end of the most recently sent data that is known to have arrived.
    newest: (Nanos, i64),
    highest_end: i64,
    /// The lowest end of data that was sent only once.
    lowest_original_end: i64,
    /// Whether some data was retransmitted or marked lost.
    is_ambiguous: bool,
}

impl Delivery {
    #[inline]
    pub fn new() -> Self {
        Self {
            len: 0,
            newest: (0, 0),
            highest_end: 0,
            lowest_original_end: i64::MAX,
            is_ambiguous: false,
        }
    }

    #[inline]
    pub fn add(&mut self, now: Nanos, descriptor: &Descriptor, rtt: &RttEstimator) {
        let (sent_at, end) = (descriptor.sent_at, descriptor.burst.end);
        self.len += descriptor.burst.len();
        self.highest_end = self.highest_end.max(end);
        self.is_ambiguous |= descriptor.is_retransmitted || descriptor.status == Status::Lost;
        if !descriptor.is_retransmitted {
            self.lowest_original_end = self.lowest_original_end.min(end);
        } else if now < sent_at + rtt.min().max(rtt.latest() / 2) {
            // The ACK is too early to answer the retransmission.
            return;
        }
        self.newest = self.newest.max((sent_at, end));
    }

    /// Returns the RTT that the ACK measures, if Karn's algorithm allows a sample.
    #[inline]
    pub fn get_rtt_sample(&self, now: Nanos) -> Option<Nanos> {
        (self.len > 0 && !self.is_ambiguous).then(|| now.saturating_sub(self.newest.0))
    }
}

/// The result of [`Rack::detect_loss`].
pub(crate) struct Detection {
    /// The latest transmit time of the data that was marked lost.
    pub newest_loss: Option<Nanos>,
    /// The time at which the reordering window of further data ends.
    pub deadline: Nanos,
}

#[derive(Default)]
pub(crate) struct Rack {
    /// RACK.xmit_ts and RACK.end_seq.
    newest_delivered: (Nanos, i64),
    rtt: Nanos,
    fack: i64,
    has_seen_reordering: bool,
    /// The reordering delay that spurious retransmissions have shown.
    learned_window: Nanos,
}

impl Rack {
    #[inline]
    pub fn on_delivery(&mut self, now: Nanos, delivery: &Delivery) {
        self.has_seen_reordering |= delivery.lowest_original_end < self.fack;
        self.fack = self.fack.max(delivery.highest_end);
        self.update_newest(now, delivery.newest);
    }

    /// Records the delivery of a probe without new data, which was sent at `sent_at`.
    pub fn on_probe_reply(&mut self, now: Nanos, sent_at: Nanos) {
        self.update_newest(now, (sent_at, 0));
    }

    #[inline]
    fn update_newest(&mut self, now: Nanos, delivered: (Nanos, i64)) {
        if delivered > self.newest_delivered {
            (self.newest_delivered, self.rtt) = (delivered, now.saturating_sub(delivered.0));
        }
    }

    pub fn on_spurious_retransmission(&mut self, rtt: &RttEstimator) {
        self.has_seen_reordering = true;
        let window = (2 * self.learned_window).max(rtt.srtt() / 2);
        self.learned_window = window.min(rtt.probe_timeout() / 2);
    }

    pub fn on_recovery_start(&mut self) {
        self.learned_window -= self.learned_window / 16;
    }

    /// Marks lost descriptors. If `is_loss_likely`, it allows for reordering only on a path that
    /// has shown some.
    pub fn detect_loss(
        &self,
        now: Nanos,
        queue: &mut RetransmitQueue,
        rtt: &RttEstimator,
        is_loss_likely: bool,
    ) -> Detection {
        let reorder_window = match is_loss_likely && !self.has_seen_reordering {
            true => 0,
            false => self.learned_window.max(rtt.min() / 4) + REORDER_MARGIN,
        };
        let (mut newest_loss, mut deadline) = (None, NEVER);
        let mut index = 0;
        while let Some(&descriptor) = queue.get(index) {
            if descriptor.status == Status::InFlight {
                let precedes_delivered =
                    (descriptor.sent_at, descriptor.burst.end) < self.newest_delivered;
                let expiry = descriptor.sent_at + self.rtt + reorder_window;
                if precedes_delivered && expiry <= now {
                    queue.set_status(index, Status::Lost);
                    newest_loss = newest_loss.max(Some(descriptor.sent_at));
                } else {
                    deadline = deadline.min(if precedes_delivered { expiry } else { NEVER });
                    if !descriptor.is_retransmitted {
                        // All data that follows was sent later.
                        break;
                    }
                }
            }
            index += 1;
        }
        Detection {
            newest_loss,
            deadline,
        }
    }
}
