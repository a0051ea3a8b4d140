//! HyStart++ (RFC 9406): ends the initial slow start when the RTT rises, before a queue overflows.

use crate::ack::Ack;
use crate::clock::{MILLISECOND, NEVER, Nanos};

const MIN_RTT_THRESH: Nanos = 4 * MILLISECOND;
const MAX_RTT_THRESH: Nanos = 16 * MILLISECOND;
const MIN_RTT_DIVISOR: Nanos = 8;
const N_RTT_SAMPLE: u32 = 8;
const CSS_GROWTH_DIVISOR: i64 = 4;
const CSS_ROUNDS: u8 = 5;

pub(super) struct Hystart {
    round_end: i64,
    last_round_min_rtt: Nanos,
    round_min_rtt: Nanos,
    sample_count: u32,
    /// In conservative slow start (CSS): its baseline RTT, and the rounds that it has lasted.
    css: Option<(Nanos, u8)>,
}

impl Hystart {
    pub fn new() -> Self {
        Self {
            round_end: 0,
            last_round_min_rtt: NEVER,
            round_min_rtt: NEVER,
            sample_count: 0,
            css: None,
        }
    }

    /// Returns the divisor of the slow start increase, or `None` if slow start has ended.
    pub fn on_ack(&mut self, ack: &Ack, rtt_sample: Option<Nanos>) -> Option<i64> {
        if ack.acked.end > self.round_end {
            self.last_round_min_rtt = std::mem::replace(&mut self.round_min_rtt, NEVER);
            (self.round_end, self.sample_count) = (ack.snd_nxt, 0);
            self.css = (self.css).map(|(baseline, round_count)| (baseline, round_count + 1));
        }
        if let Some(rtt) = rtt_sample {
            self.round_min_rtt = self.round_min_rtt.min(rtt);
            self.sample_count += 1;
        }
        let (rtt, last_rtt) = (self.round_min_rtt, self.last_round_min_rtt);
        let threshold = (last_rtt / MIN_RTT_DIVISOR).clamp(MIN_RTT_THRESH, MAX_RTT_THRESH);
        match self.css {
            Some((_, CSS_ROUNDS..)) => return None,
            _ if self.sample_count < N_RTT_SAMPLE => {}
            Some((baseline, _)) if rtt < baseline => self.css = None,
            None if rtt >= last_rtt.saturating_add(threshold) => self.css = Some((rtt, 0)),
            _ => {}
        }
        Some(self.css.map_or(1, |_| CSS_GROWTH_DIVISOR))
    }
}
