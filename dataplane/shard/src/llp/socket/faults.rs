//! Fault injection on a received byte stream. The bytes of one `recv` count as one frame.

use std::collections::VecDeque;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rnic_link::FaultParams;

use crate::time::{NEVER, Nanos, to_nanos};

pub(super) struct StreamFaults {
    corrupt_probability: f64,
    delay: Nanos,
    rng: StdRng,
    /// The release time and the length of each frame that is being delayed, oldest first.
    delayed_frames: VecDeque<(Nanos, usize)>,
    delayed_len: usize,
}

impl StreamFaults {
    /// `serial` distinguishes the connections that share `params`.
    pub fn new(params: &FaultParams, serial: u64) -> Self {
        Self {
            corrupt_probability: params.corrupt,
            delay: to_nanos(params.delay),
            rng: StdRng::seed_from_u64(params.seed.wrapping_add(serial)),
            delayed_frames: VecDeque::new(),
            delayed_len: 0,
        }
    }

    /// Delays a frame that is not empty. If `has_crc`, it may also flip one of its bits.
    pub fn apply(&mut self, frame: &mut [u8], has_crc: bool, now: Nanos) {
        if has_crc && self.rng.random_bool(self.corrupt_probability) {
            frame[self.rng.random_range(0..frame.len())] ^= 1 << self.rng.random_range(0..8);
        }
        (self.delayed_frames).push_back((now + self.delay, frame.len()));
        self.delayed_len += frame.len();
    }

    pub fn release_due_frames(&mut self, now: Nanos) {
        while let Some((_, len)) = self.delayed_frames.pop_front_if(|frame| frame.0 <= now) {
            self.delayed_len -= len;
        }
    }

    /// The number of bytes, at the end of those received, that must not be delivered yet.
    pub fn delayed_len(&self) -> usize {
        self.delayed_len
    }

    pub fn get_deadline(&self) -> Nanos {
        self.delayed_frames.front().map_or(NEVER, |frame| frame.0)
    }
}
