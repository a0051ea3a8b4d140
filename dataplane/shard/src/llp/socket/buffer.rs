//! A queue of contiguous bytes, which has storage only while it is in use.

use std::ops::Range;
use std::sync::Mutex;

use rnic_iwarp::MAX_FPDU;

/// The most bytes that one system call transfers.
const CAPACITY: usize = 256 << 10;
const _: () = assert!(CAPACITY >= 2 * MAX_FPDU);
const MAX_SPARE_COUNT: usize = 16;

/// The unused storage of a shard's buffers.
#[derive(Default)]
pub(super) struct BufferPool(Mutex<Vec<Box<[u8]>>>);

#[derive(Default)]
pub(super) struct Buffer {
    storage: Box<[u8]>,
    filled: Range<usize>,
}

impl Buffer {
    pub fn as_slice(&self) -> &[u8] {
        &self.storage[self.filled.clone()]
    }

    pub fn len(&self) -> usize {
        self.filled.len()
    }

    pub fn is_empty(&self) -> bool {
        self.filled.is_empty()
    }

    /// Returns the free space after the queued bytes.
    pub fn reserve(&mut self, pool: &BufferPool) -> &mut [u8] {
        if self.storage.is_empty() {
            let spare = pool.0.lock().ok().and_then(|mut spares| spares.pop());
            self.storage = spare.unwrap_or_else(|| vec![0; CAPACITY].into());
        }
        if self.filled.start >= self.filled.len() {
            self.storage.copy_within(self.filled.clone(), 0);
            self.filled = 0..self.filled.len();
        }
        &mut self.storage[self.filled.end..]
    }

    /// Appends the first `len` bytes of the result of [`Self::reserve`].
    pub fn commit(&mut self, len: usize) {
        self.filled.end += len;
    }

    pub fn consume(&mut self, len: usize) {
        self.filled.start += len;
    }

    /// Returns the storage to `pool` if no byte is queued.
    pub fn release_if_empty(&mut self, pool: &BufferPool) {
        if self.is_empty() && !self.storage.is_empty() {
            let storage = std::mem::take(self).storage;
            if let Ok(mut spares) = pool.0.lock()
                && spares.len() < MAX_SPARE_COUNT
            {
                spares.push(storage);
            }
        }
    }
}
