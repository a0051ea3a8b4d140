//! `[metrics]`: statistics for Prometheus.

use std::net::SocketAddr;

use serde::Deserialize;

use crate::value;

/// The `[metrics]` section.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MetricsConfig {
    /// The address of the HTTP listener. It must be assigned to a kernel interface.
    #[serde(deserialize_with = "value::deserialize_text")]
    pub listen: SocketAddr,
}
