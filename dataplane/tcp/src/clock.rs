//! Time units.

use std::time::Duration;

/// Nanoseconds since the shard's epoch.
pub type Nanos = u64;

/// The deadline of a timer that is not running.
pub const NEVER: Nanos = Nanos::MAX;

pub(crate) const MICROSECOND: Nanos = 1_000;
pub(crate) const MILLISECOND: Nanos = 1_000_000;
pub(crate) const SECOND: Nanos = 1_000_000_000;

/// Converts a time or duration to nanoseconds.
#[inline]
pub fn to_nanos(time: Duration) -> Nanos {
    time.as_nanos() as Nanos
}
