//! The effective send MSS: path MTU discovery (RFC 1191) and black hole detection (RFC 4821).

use crate::clock::{NEVER, Nanos, SECOND};

/// The lower limit of the MSS, as in Linux. It bounds the cost that a peer's MSS option can impose.
const MIN_MSS: usize = 36;
/// A segment that is retransmitted this often, while probes are answered, is assumed to exceed the
/// path MTU.
const BLACK_HOLE_RETRANSMIT_COUNT: u8 = 8;
/// The MTUs to try after a black hole is detected.
const FALLBACK_MTUS: [usize; 3] = [1500, 1280, 576];
/// The time until the negotiated MSS is tried again after a suspected black hole. It doubles with
/// each attempt.
const INITIAL_REPROBE_INTERVAL: Nanos = 10 * SECOND;
/// Its upper limit, which also applies after an ICMP report (RFC 1191 §6.3).
const MAX_REPROBE_INTERVAL: Nanos = 600 * SECOND;

/// Returns the largest valid MSS up to `limit`. It is a multiple of 4, like the length of an FPDU.
fn round_mss(limit: usize) -> usize {
    limit.max(MIN_MSS) & !3
}

pub(crate) struct PathMtu {
    /// The maximum payload of a segment, after options.
    mss: usize,
    negotiated_mss: usize,
    /// The length of a data segment's IP and TCP headers.
    header_len: usize,
    /// The number of retransmissions of the segment at `retransmitted_position`.
    retransmit_count: u8,
    retransmitted_position: i64,
    reprobe_interval: Nanos,
    reprobe_deadline: Nanos,
}

impl PathMtu {
    pub fn new(max_mss: usize, header_len: usize) -> Self {
        Self {
            mss: round_mss(max_mss),
            negotiated_mss: round_mss(max_mss),
            header_len,
            retransmit_count: 0,
            retransmitted_position: -1,
            reprobe_interval: INITIAL_REPROBE_INTERVAL,
            reprobe_deadline: NEVER,
        }
    }

    #[inline]
    pub fn mss(&self) -> usize {
        self.mss
    }

    /// The time at which to call [`Self::restore_mss`].
    #[inline]
    pub fn deadline(&self) -> Nanos {
        self.reprobe_deadline
    }

    /// Returns to the negotiated MSS. If the path still drops it, the MSS is reduced again.
    pub fn restore_mss(&mut self) {
        (self.mss, self.reprobe_deadline) = (self.negotiated_mss, NEVER);
        self.reprobe_interval = MAX_REPROBE_INTERVAL.min(2 * self.reprobe_interval);
    }

    /// Handles an ICMP report of `mtu`. Returns true if the MSS decreased.
    pub fn on_packet_too_big(&mut self, now: Nanos, mtu: usize) -> bool {
        self.reduce_mss(mtu, now + MAX_REPROBE_INTERVAL)
    }

    /// Counts the retransmission of a segment of `len` bytes at `snd_una`, to a peer that answers.
    /// Returns true if the MSS decreased.
    pub fn on_retransmit(&mut self, now: Nanos, snd_una: i64, len: usize) -> bool {
        if std::mem::replace(&mut self.retransmitted_position, snd_una) != snd_una {
            self.retransmit_count = 0;
        }
        self.retransmit_count = self.retransmit_count.saturating_add(1);
        let fallback = FALLBACK_MTUS
            .iter()
            .find(|&&mtu| mtu < len + self.header_len);
        self.retransmit_count >= BLACK_HOLE_RETRANSMIT_COUNT
            && fallback.is_some_and(|&mtu| self.reduce_mss(mtu, now + self.reprobe_interval))
    }

    fn reduce_mss(&mut self, mtu: usize, reprobe_deadline: Nanos) -> bool {
        let mss = round_mss(mtu.saturating_sub(self.header_len));
        let is_smaller = mss < self.mss;
        if is_smaller {
            (self.mss, self.retransmit_count, self.reprobe_deadline) = (mss, 0, reprobe_deadline);
        }
        is_smaller
    }
}
