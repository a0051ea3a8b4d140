//! Stream settings.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ddp::Msn;

/// Settings that are not negotiated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamConfig {
    /// How long a Send waits for a receive WQE. With `None`, that depends on the peer.
    pub receive_wait: Option<Duration>,
    /// How long a message in an SRQ's WQE, or a graceful close, may make no progress.
    pub message_timeout: Duration,
    /// Whether Writes beyond a gap in TCP are placed at once.
    pub early_placement: bool,
    /// Whether a responder stops waiting for the first FPDU, outside peer-to-peer mode.
    pub speak_first: bool,
    /// Whether the LLP reports the peer's death, so that a silent peer is only stopped. No timeout
    /// then applies to an ACK or to the rest of a message.
    pub waits_for_stopped_peer: bool,
    /// [`Msn::FIRST`], except in tests of MSN wraparound.
    pub first_msn: Msn,
}

impl Default for StreamConfig {
    fn default() -> Self {
        Self {
            receive_wait: None,
            message_timeout: Duration::from_secs(10),
            early_placement: false,
            speak_first: false,
            waits_for_stopped_peer: false,
            first_msn: Msn::FIRST,
        }
    }
}
