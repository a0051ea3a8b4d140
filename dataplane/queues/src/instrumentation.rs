//! What an application can request for its own QPs in a test: injected faults, and counters.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::SharedBlock;

/// The faults to inject into the send work requests of each QP. The default has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QpFaults {
    /// The time for which each work request waits before it starts.
    pub delay: Duration,
    /// The probability that a transmission of a work request is lost.
    pub loss: f64,
    /// The number of work requests after which the next one fails.
    pub error_after: Option<u64>,
    /// The number of work requests after whose completion the connection is closed.
    pub disconnect_after: Option<u64>,
    /// The seed that selects the lost transmissions.
    pub seed: u64,
}

impl QpFaults {
    /// The maximum of `delay`.
    pub const MAX_DELAY: Duration = Duration::from_secs(10);

    /// Whether any fault is selected.
    pub fn is_enabled(&self) -> bool {
        !self.delay.is_zero()
            || self.loss > 0.0
            || self.error_after.or(self.disconnect_after).is_some()
    }
}

/// The instrumentation that all QPs of one application share.
#[derive(Debug)]
pub struct Instrumentation {
    /// The application's counters, in the layout of `rnic_stats::Activity`.
    pub activity: SharedBlock,
    /// The faults to inject.
    pub faults: QpFaults,
}
