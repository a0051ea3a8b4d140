//! `[faults]`: fault injection on received frames.

use std::time::Duration;

use serde::Deserialize;

use crate::Error;
use crate::value::{self, check_range};

/// The `[faults]` section. Probabilities range from 0 to 1.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FaultsConfig {
    /// The seed of the random number generator that selects frames.
    pub seed: u64,
    /// The probability that a frame is dropped.
    pub drop: f64,
    /// The probability that a frame is delivered after later frames.
    pub reorder: f64,
    /// The probability that a frame is duplicated.
    pub duplicate: f64,
    /// The probability that one bit of a frame is flipped.
    pub corrupt: f64,
    /// The delay added to every frame.
    #[serde(deserialize_with = "value::deserialize_duration")]
    pub delay: Duration,
}

impl FaultsConfig {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_range("faults.drop", self.drop, 0.0..=1.0)?;
        check_range("faults.reorder", self.reorder, 0.0..=1.0)?;
        check_range("faults.duplicate", self.duplicate, 0.0..=1.0)?;
        check_range("faults.corrupt", self.corrupt, 0.0..=1.0)?;
        check_range(
            "faults.delay",
            self.delay,
            Duration::ZERO..=Duration::from_secs(10),
        )
    }
}
