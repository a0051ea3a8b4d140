//! Message sequence numbers (RFC 5041 §4.3).

use serde::{Deserialize, Serialize};

use crate::error::StreamError;

/// A message sequence number. Each queue counts from 1, and wraps through 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Msn(pub u32);

impl Msn {
    /// The MSN of a queue's first message.
    pub const FIRST: Self = Self(1);

    /// The MSN `count` messages later.
    #[inline]
    #[must_use]
    pub fn plus(self, count: u32) -> Self {
        Self(self.0.wrapping_add(count))
    }

    /// The MSN `count` messages earlier.
    #[inline]
    #[must_use]
    pub fn minus(self, count: u32) -> Self {
        Self(self.0.wrapping_sub(count))
    }

    /// The wrapping distance from `earlier`. A stale MSN gives a very large value.
    #[inline]
    pub fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0)
    }

    #[inline]
    pub(crate) fn check_equals(self, expected: Self) -> Result<(), StreamError> {
        let (found, expected) = (self.0, expected.0);
        (found == expected)
            .then_some(())
            .ok_or(StreamError::Msn { expected, found })
    }
}
