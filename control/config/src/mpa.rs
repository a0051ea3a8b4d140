//! `[mpa]`: framing and connection setup (RFC 5044, RFC 6581).

use std::time::Duration;

use serde::Deserialize;

use crate::Error;
use crate::value::{self, check_range, check_timeout};

/// The `[mpa]` section.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MpaConfig {
    /// Whether to request CRCs. They are used if either end requests them.
    pub crc: bool,
    /// Whether to request markers from the peer.
    pub markers: bool,
    /// The MPA revision of outgoing Requests: 1 or 2.
    pub revision: u8,
    /// Whether revision 2 Requests offer peer-to-peer mode, in which either side may send first.
    pub peer_to_peer: bool,
    /// Whether a responder may send before it has received an FPDU, which RFC 5044 §7.1.2 forbids.
    pub speak_first: bool,
    /// Whether FPDUs in out-of-order TCP segments are placed on arrival.
    pub early_placement: bool,
    /// The timeout for the Request and Reply exchange, including the application's accept.
    #[serde(deserialize_with = "value::deserialize_duration")]
    pub setup_timeout: Duration,
}

impl Default for MpaConfig {
    fn default() -> Self {
        Self {
            crc: true,
            markers: false,
            revision: 2,
            peer_to_peer: true,
            speak_first: false,
            early_placement: false,
            setup_timeout: Duration::from_secs(10),
        }
    }
}

impl MpaConfig {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_range("mpa.revision", self.revision, 1..=2)?;
        if self.early_placement && !(self.markers && self.crc) {
            return Err(Error::at(
                "mpa.early_placement",
                "requires mpa.markers and mpa.crc to be true",
            ));
        }
        check_timeout("mpa.setup_timeout", self.setup_timeout)
    }
}
