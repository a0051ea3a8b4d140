//! One direction of a simulated network path, on a virtual clock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use smoltcp::wire::Ipv4Packet;

use super::port::Wire;

/// The path takes a frame from the port this long before it can start to serialize it.
const PREFETCH_TIME: Duration = Duration::from_micros(1);

/// The properties of a path. Probabilities range from 0 to 1.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// The one-way propagation delay.
    pub delay: Duration,
    /// The bottleneck rate.
    pub bits_per_second: u64,
    /// The capacity of the bottleneck queue in bytes. With `None` the path applies backpressure to
    /// the port instead.
    pub queue: Option<usize>,
    /// ECN-capable IPv4 packets are marked CE while more than this many bytes are queued.
    pub ecn_threshold: Option<usize>,
    /// Longer frames are dropped silently.
    pub max_frame_len: usize,
    /// The probability that a frame is dropped.
    pub drop: f64,
    /// The probability that a frame is duplicated.
    pub duplicate: f64,
    /// The probability that one bit of an IP frame is flipped.
    pub corrupt: f64,
    /// The probability that a frame gets a random extra delay.
    pub reorder: f64,
    /// The maximum extra delay of a reordered frame.
    pub max_reorder_delay: Duration,
}

impl Default for Conditions {
    /// A lossless 25 Gb/s link with a delay of 2 µs.
    fn default() -> Self {
        Self {
            delay: Duration::from_micros(2),
            bits_per_second: 25_000_000_000,
            queue: None,
            ecn_threshold: None,
            max_frame_len: usize::MAX,
            drop: 0.0,
            duplicate: 0.0,
            corrupt: 0.0,
            reorder: 0.0,
            max_reorder_delay: Duration::from_micros(20),
        }
    }
}

/// Sets CE in the IPv4 header of an untagged frame, if it is ECN-capable (RFC 3168 §5).
fn mark_congestion(frame: &mut [u8]) {
    if let Some([0x08, 0, packet @ ..]) = frame.get_mut(12..)
        && let Ok(mut ip) = Ipv4Packet::new_checked(packet)
        && ip.ecn() != 0
    {
        ip.set_ecn(0b11);
        ip.fill_checksum();
    }
}

/// A unidirectional path and the frames in flight on it.
pub struct Path {
    /// The path's properties, which may be changed at any time.
    pub conditions: Conditions,
    /// The number of frames sent into the path.
    pub frames: u64,
    /// The total length of the frames sent.
    pub bytes: u64,
    /// The number of frames dropped or corrupted.
    pub lost: u64,
    random: SmallRng,
    /// The time at which the bottleneck finishes serializing its queue.
    busy_until: Duration,
    in_flight: BinaryHeap<Reverse<(Duration, u64, Vec<u8>)>>,
}

impl Path {
    /// Creates a path whose faults are determined by `seed` and the frames sent.
    pub fn new(conditions: Conditions, seed: u64) -> Self {
        Self {
            conditions,
            frames: 0,
            bytes: 0,
            lost: 0,
            random: SmallRng::seed_from_u64(seed),
            busy_until: Duration::ZERO,
            in_flight: BinaryHeap::new(),
        }
    }

    fn get_serialization_time(&self, bytes: usize) -> Duration {
        Duration::from_nanos(bytes as u64 * 8_000_000_000 / self.conditions.bits_per_second)
    }

    /// Dequeues the next transmitted frame from `wire`, unless the path applies backpressure.
    pub fn take_from(&self, now: Duration, wire: &Wire) -> Option<Vec<u8>> {
        let is_ready = self.conditions.queue.is_some() || self.busy_until <= now + PREFETCH_TIME;
        is_ready.then(|| wire.take())?
    }

    /// Sends `frame` into the path.
    pub fn send(&mut self, now: Duration, mut frame: Vec<u8>) {
        let conditions = self.conditions;
        self.frames += 1;
        self.bytes += frame.len() as u64;
        let overflows = |queue| self.busy_until > now + self.get_serialization_time(queue);
        if frame.len() > conditions.max_frame_len || conditions.queue.is_some_and(overflows) {
            self.lost += 1;
            return;
        }
        if conditions.ecn_threshold.is_some_and(overflows) {
            mark_congestion(&mut frame);
        }
        self.busy_until = self.busy_until.max(now) + self.get_serialization_time(frame.len());
        if self.random.random_bool(conditions.drop) {
            self.lost += 1;
            return;
        }
        let is_ip = matches!(frame.get(12..15), Some([0x08, 0, _] | [0x86, 0xDD, _]));
        if is_ip && self.random.random_bool(conditions.corrupt) {
            let bit = self.random.random_range(14 * 8..frame.len() * 8);
            frame[bit / 8] ^= 1 << (bit % 8);
            self.lost += 1;
        }
        let mut due = self.busy_until + conditions.delay;
        if self.random.random_bool(conditions.duplicate) {
            self.in_flight
                .push(Reverse((due, self.frames, frame.clone())));
        }
        if self.random.random_bool(conditions.reorder) {
            due += conditions.max_reorder_delay.mul_f64(self.random.random());
        }
        self.in_flight.push(Reverse((due, self.frames, frame)));
    }

    /// Removes the next frame that has arrived by `now`.
    pub fn receive(&mut self, now: Duration) -> Option<Vec<u8>> {
        self.in_flight
            .peek()
            .filter(|Reverse((due, ..))| *due <= now)?;
        self.in_flight.pop().map(|Reverse((.., frame))| frame)
    }

    /// The time of the next arrival or of the end of backpressure, whichever is earlier.
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        let arrival = self.in_flight.peek().map(|Reverse((due, ..))| *due);
        let is_full = self.conditions.queue.is_none() && self.busy_until > now + PREFETCH_TIME;
        let ready_at = is_full.then(|| self.busy_until - PREFETCH_TIME);
        arrival.into_iter().chain(ready_at).min()
    }
}
