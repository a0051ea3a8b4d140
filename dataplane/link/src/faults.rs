//! Seeded fault injection on received frames.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::counters::{Counters, DropCause};
use crate::device::RxChecksum;
use crate::ethernet::{self, ParsedHeader};
use crate::exception_path;
use crate::params::FaultParams;
use crate::receive::Origin;

/// The maximum extra delay of a reordered frame.
const MAX_REORDER_DELAY: Duration = Duration::from_micros(200);
/// The limit on the bytes of delayed frames. Further frames are tail-dropped.
const MAX_DELAYED_BYTES: usize = 64 << 20;

/// A frame whose delivery is delayed. Ordered by `deadline`, then by `sequence`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct DelayedFrame {
    deadline: Duration,
    sequence: u64,
    pub origin: Origin,
    pub frame: Vec<u8>,
}

pub struct FaultInjector {
    params: FaultParams,
    random: SmallRng,
    delayed: BinaryHeap<Reverse<DelayedFrame>>,
    delayed_bytes: usize,
    last_sequence: u64,
    free_buffers: Vec<Vec<u8>>,
}

impl FaultInjector {
    pub fn new(params: &FaultParams, shard: usize) -> Self {
        Self {
            params: *params,
            random: SmallRng::seed_from_u64(params.seed ^ (shard as u64).rotate_right(8)),
            delayed: BinaryHeap::new(),
            delayed_bytes: 0,
            last_sequence: 0,
            free_buffers: Vec::new(),
        }
    }

    /// Injects faults into `frame`. Returns the origin with which to process it now, or `None` if
    /// it was dropped or delayed.
    pub fn apply(
        &mut self,
        now: Duration,
        frame: &mut [u8],
        mut origin: Origin,
        counters: &mut Counters,
    ) -> Option<Origin> {
        if self.sample(self.params.drop)
            || self.sample(self.params.corrupt) && !self.flip_bit(frame, &mut origin)
        {
            counters.count_drop(DropCause::Fault);
            return None;
        }
        let mut delay = self.params.delay;
        if self.sample(self.params.duplicate) {
            self.delay_frame(now + delay, frame, origin, counters);
        }
        if self.sample(self.params.reorder) {
            delay += self
                .random
                .random_range(MAX_REORDER_DELAY / 10..MAX_REORDER_DELAY);
        }
        if delay.is_zero() {
            return Some(origin);
        }
        self.delay_frame(now + delay, frame, origin, counters);
        None
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.delayed.peek().map(|Reverse(delayed)| delayed.deadline)
    }

    /// Removes the next frame that is due at `now`. Return it with [`Self::recycle`].
    pub fn pop_due(&mut self, now: Duration) -> Option<DelayedFrame> {
        self.deadline().filter(|&deadline| deadline <= now)?;
        let Reverse(delayed) = self.delayed.pop()?;
        self.delayed_bytes -= delayed.frame.capacity();
        Some(delayed)
    }

    pub fn recycle(&mut self, delayed: DelayedFrame) {
        self.free_buffers.push(delayed.frame);
    }

    fn sample(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.random.random::<f64>() < probability
    }

    /// Flips one bit of an IP packet. Returns false for any other frame, which the caller drops:
    /// only the FCS protects it, so a real link would discard it.
    fn flip_bit(&mut self, frame: &mut [u8], origin: &mut Origin) -> bool {
        let is_ip =
            |header: &ParsedHeader| matches!(header.ether_type, ethernet::IPV4 | ethernet::IPV6);
        let header = ParsedHeader::parse(frame).ok().filter(is_ip);
        let Some(header) = header.filter(|header| header.len < frame.len()) else {
            return false;
        };
        if let Origin::Port(checksum_status) = origin {
            exception_path::complete_partial_checksum(frame, *checksum_status);
            *checksum_status = RxChecksum::Unchecked;
        }
        let bit = self.random.random_range(header.len * 8..frame.len() * 8);
        frame[bit / 8] ^= 1 << (bit % 8);
        true
    }

    fn delay_frame(
        &mut self,
        deadline: Duration,
        frame: &[u8],
        origin: Origin,
        counters: &mut Counters,
    ) {
        if self.delayed_bytes + frame.len() > MAX_DELAYED_BYTES {
            return counters.count_drop(DropCause::Fault);
        }
        let mut copy = self.free_buffers.pop().unwrap_or_default();
        copy.clear();
        copy.extend_from_slice(frame);
        self.delayed_bytes += copy.capacity();
        self.last_sequence += 1;
        self.delayed.push(Reverse(DelayedFrame {
            deadline,
            sequence: self.last_sequence,
            origin,
            frame: copy,
        }));
    }
}
