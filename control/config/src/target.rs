//! `[target]`: the built-in server for `rnic load`.

use serde::Deserialize;

use crate::Error;
use crate::value::{self, check_range};

/// The `[target]` section.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TargetConfig {
    /// The first TCP port to listen on.
    pub port: u16,
    /// The number of consecutive ports to listen on.
    pub ports: u16,
    /// The maximum bytes that peers can request in addition to the standard buffers.
    #[serde(deserialize_with = "value::deserialize_size")]
    pub memory: usize,
    /// The depth of an SRQ for all connections. If `None`, each has its own receive queue.
    pub shared_receives: Option<u32>,
    /// The maximum number of SRQ entries that one connection can hold.
    pub per_stream_limit: Option<u32>,
}

impl Default for TargetConfig {
    fn default() -> Self {
        Self {
            port: 7471,
            ports: 1,
            memory: 4 << 30,
            shared_receives: None,
            per_stream_limit: None,
        }
    }
}

impl TargetConfig {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_range("target.port", self.port, 1..=u16::MAX)?;
        check_range(
            "target.ports",
            self.ports,
            1..=(u16::MAX - self.port + 1).min(64),
        )?;
        if let Some(receives) = self.shared_receives {
            check_range("target.shared_receives", receives, 1..=65536)?;
        }
        match (self.per_stream_limit, self.shared_receives) {
            (None, _) => Ok(()),
            (Some(limit), Some(_)) => check_range("target.per_stream_limit", limit, 1..=65536),
            (Some(_), None) => Err(Error::at(
                "target.per_stream_limit",
                "limits a share of target.shared_receives, which is not set",
            )),
        }
    }
}
