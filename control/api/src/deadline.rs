//! The deadline of a blocking call.

use std::time::{Duration, Instant};

use crate::Result;
use crate::raw::{Channel, Event};

/// `None` is infinite.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    /// A `timeout` of `None`, or one that overflows the clock, is infinite.
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub fn has_expired(self) -> bool {
        self.0.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Returns the next event of `channel`, or `None` at the deadline.
    pub fn wait_for_event(self, channel: &Channel) -> Result<Option<Event>> {
        channel.next((self.0).map(|deadline| deadline.saturating_duration_since(Instant::now())))
    }
}
