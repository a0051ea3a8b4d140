//! `[rdma]`: limits of the RDMA layer.

use std::time::Duration;

use serde::Deserialize;

use crate::Error;
use crate::value::{self, check_range, check_timeout};

/// The `[rdma]` section.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RdmaConfig {
    /// How long an inbound Send waits for a receive WQE. Zero terminates the stream immediately.
    /// The default, [`Duration::MAX`], selects a timeout by the kind of peer.
    #[serde(deserialize_with = "value::deserialize_duration")]
    pub receive_wait: Duration,
    /// The timeout for a partially received message that makes no progress.
    #[serde(deserialize_with = "value::deserialize_duration")]
    pub message_timeout: Duration,
    /// The maximum IRD: inbound Reads and atomics outstanding on a connection.
    pub max_ird: u16,
    /// The maximum ORD: outbound Reads and atomics outstanding on a connection.
    pub max_ord: u16,
    /// The initial MSN of each DDP queue, for wraparound tests. It cannot be set in a file.
    #[serde(skip)]
    pub first_msn: Option<u32>,
}

impl Default for RdmaConfig {
    fn default() -> Self {
        Self {
            receive_wait: Duration::MAX,
            message_timeout: Duration::from_secs(10),
            max_ird: 128,
            max_ord: 128,
            first_msn: None,
        }
    }
}

impl RdmaConfig {
    /// `receive_wait`, unless it has its default.
    pub fn get_configured_receive_wait(&self) -> Option<Duration> {
        Some(self.receive_wait).filter(|&wait| wait != Duration::MAX)
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        if (self.get_configured_receive_wait()).is_some_and(|wait| !wait.is_zero()) {
            check_timeout("rdma.receive_wait", self.receive_wait)?;
        }
        check_timeout("rdma.message_timeout", self.message_timeout)?;
        // RFC 6581 §9.1: each has 14 bits, and all ones is reserved.
        check_range("rdma.max_ird", self.max_ird, 1..=0x3FFE)?;
        check_range("rdma.max_ord", self.max_ord, 1..=0x3FFE)
    }
}
