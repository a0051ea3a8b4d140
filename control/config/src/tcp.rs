//! `[tcp]`: the buffers, congestion control and timeouts of each connection.

use std::time::Duration;

use serde::Deserialize;

use crate::Error;
use crate::value::{self, check_range, check_timeout};

/// The congestion control algorithm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CongestionControl {
    /// RFC 9438.
    #[default]
    Cubic,
    /// RFC 5681.
    Reno,
    /// RFC 8257, for a fabric that marks with ECN. Both ends must use it.
    Dctcp,
    /// Only the receiver's window limits the sender.
    None,
}

/// The `[tcp]` section.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TcpConfig {
    /// The maximum bytes that are unsent or unacknowledged. With 0 it grows to fit the path.
    #[serde(deserialize_with = "value::deserialize_size")]
    pub send_buffer: usize,
    /// The maximum receive window, in bytes. With 0 it grows to fit the path.
    #[serde(deserialize_with = "value::deserialize_size")]
    pub receive_buffer: usize,
    /// The total bytes by which the buffers of one shard may grow.
    #[serde(deserialize_with = "value::deserialize_size")]
    pub buffer_budget: usize,
    /// The congestion control algorithm.
    pub congestion_control: CongestionControl,
    /// The timeout for the three-way handshake.
    #[serde(deserialize_with = "value::deserialize_duration")]
    pub connect_timeout: Duration,
    /// The timeout for unacknowledged data or keep-alives.
    #[serde(deserialize_with = "value::deserialize_duration")]
    pub peer_timeout: Duration,
    /// The idle time after which a keep-alive is sent.
    #[serde(deserialize_with = "value::deserialize_duration")]
    pub keepalive: Duration,
    /// The timeout for a peer that acknowledges segments but consumes no data.
    #[serde(deserialize_with = "value::deserialize_duration")]
    pub stall_timeout: Duration,
    /// A fixed sequence number for each connection's first byte, for wraparound tests. It cannot be
    /// set in a file.
    #[serde(skip)]
    pub first_sequence: Option<u32>,
}

impl Default for TcpConfig {
    fn default() -> Self {
        Self {
            send_buffer: 0,
            receive_buffer: 0,
            buffer_budget: 1 << 30,
            congestion_control: CongestionControl::default(),
            connect_timeout: Duration::from_secs(10),
            peer_timeout: Duration::from_secs(15),
            keepalive: Duration::from_secs(5),
            stall_timeout: Duration::from_secs(60),
            first_sequence: None,
        }
    }
}

impl TcpConfig {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        for (key, bytes) in [
            ("tcp.send_buffer", self.send_buffer),
            ("tcp.receive_buffer", self.receive_buffer),
        ] {
            if bytes == 0 {
                continue;
            }
            check_range(key, bytes, 64 << 10..=16 << 20).map_err(|_| {
                Error::at(
                    key,
                    format!(
                        r#"expected "64KiB" to "16MiB", or 0 for autotuning, found {bytes} bytes"#
                    ),
                )
            })?;
        }
        check_range("tcp.buffer_budget", self.buffer_budget, 0..=1 << 40)?;
        check_timeout("tcp.connect_timeout", self.connect_timeout)?;
        check_timeout("tcp.peer_timeout", self.peer_timeout)?;
        check_timeout("tcp.keepalive", self.keepalive)?;
        check_timeout("tcp.stall_timeout", self.stall_timeout)
    }
}
