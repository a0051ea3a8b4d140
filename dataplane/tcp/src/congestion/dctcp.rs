//! DCTCP's estimate of the fraction of bytes that meet congestion (RFC 8257 §3.3).

use crate::ack::Ack;

/// The estimation gain, g.
const GAIN: f64 = 1.0 / 16.0;

pub(super) struct Dctcp {
    alpha: f64,
    window_end: i64,
    acked_len: i64,
    marked_len: i64,
}

impl Dctcp {
    pub fn new() -> Self {
        Self {
            alpha: 1.0,
            window_end: 0,
            acked_len: 0,
            marked_len: 0,
        }
    }

    pub fn on_ack(&mut self, ack: &Ack, delivered_len: i64) {
        self.acked_len += delivered_len;
        self.marked_len += if ack.has_ece { delivered_len } else { 0 };
        if ack.acked.end > self.window_end && self.acked_len > 0 {
            let marked_fraction = self.marked_len as f64 / self.acked_len as f64;
            self.alpha += GAIN * (marked_fraction - self.alpha);
            (self.window_end, self.acked_len, self.marked_len) = (ack.snd_nxt, 0, 0);
        }
    }

    pub fn get_decrease_factor(&self) -> f64 {
        1.0 - self.alpha / 2.0
    }
}
