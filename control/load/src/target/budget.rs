//! The limit on the memory that the target allocates for peers (`target.memory`).

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, anyhow};

/// The number of bytes still available.
pub struct MemoryBudget(Arc<AtomicUsize>);

/// Reserved bytes, which are returned to the budget on drop.
pub struct Reservation {
    bytes: usize,
    available: Arc<AtomicUsize>,
}

impl MemoryBudget {
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(bytes.into()))
    }

    pub fn reserve(&self, bytes: usize) -> Result<Reservation> {
        self.0
            .try_update(Relaxed, Relaxed, |available| available.checked_sub(bytes))
            .map_err(|available| {
                anyhow!("{bytes} bytes requested, but only {available} bytes of target.memory are available")
            })?;
        let available = self.0.clone();
        Ok(Reservation { bytes, available })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.available.fetch_add(self.bytes, Relaxed);
    }
}
