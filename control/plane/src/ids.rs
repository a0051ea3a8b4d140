//! Allocation of sequential and random object IDs.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub(crate) struct IdAllocator {
    rng: StdRng,
    last_serial: u64,
}

impl IdAllocator {
    pub fn new(seed: [u8; 32]) -> Self {
        Self {
            rng: StdRng::from_seed(seed),
            last_serial: 0,
        }
    }

    pub fn rng(&mut self) -> &mut StdRng {
        &mut self.rng
    }

    /// Returns a number that is never repeated.
    pub fn allocate_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// Returns a nonzero 32-bit ID. `is_used` identifies the live IDs after the counter wraps.
    pub fn allocate_id(&mut self, is_used: impl Fn(u32) -> bool) -> u32 {
        loop {
            let id = self.allocate_serial() as u32;
            if id != 0 && !is_used(id) {
                return id;
            }
        }
    }

    /// Returns an unpredictable 24-bit ID. `is_used` must be true for at most half of them.
    pub fn allocate_random_id(&mut self, is_used: impl Fn(u32) -> bool) -> u32 {
        loop {
            // InfiniBand reserves QP numbers 0 and 1 for management, and 0xFFFFFF for multicast.
            let id = self.rng.random_range(2..0xFF_FFFF);
            if !is_used(id) {
                return id;
            }
        }
    }
}
