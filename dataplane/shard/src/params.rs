//! The parameters of a shard. The caller validates them.

use std::time::Duration;

use rnic_iwarp::StreamConfig;
use rnic_roce::PortParams;
use serde::{Deserialize, Serialize};

/// The parameters of a [`crate::Shard`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardParams {
    /// The maximum number of connections, in any state.
    pub max_connections: usize,
    /// The timeout for an active open of the LLP connection.
    pub connect_timeout: Duration,
    /// The timeout for MPA setup, up to the point at which the stream can carry work.
    pub setup_timeout: Duration,
    /// The timeout for the rest of a partially received FPDU.
    pub partial_fpdu_timeout: Duration,
    /// The parameters of each iWARP stream.
    pub stream: StreamConfig,
    /// The parameters of each UD QP.
    pub datagram: PortParams,
}
