//! The parameters of a shard's TCP stack. The caller validates them.

use std::time::Duration;

/// A congestion control algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CongestionControl {
    /// RFC 9438.
    Cubic,
    /// RFC 5681.
    Reno,
    /// RFC 8257. Both ends must use it. It is Reno if the peer does not negotiate ECN.
    Dctcp,
    /// No cwnd: only the peer's receive window limits the sender.
    None,
}

/// The size of a connection's send or receive buffer, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferSize {
    pub(crate) initial: usize,
    pub(crate) max: usize,
}

impl BufferSize {
    /// A size that grows to fit the path, within [`TcpParams::buffer_budget`].
    pub const AUTO: Self = Self {
        initial: 256 << 10,
        max: 16 << 20,
    };

    /// A constant size, from 64 KiB to 16 MiB.
    pub const fn fixed(size: usize) -> Self {
        Self {
            initial: size,
            max: size,
        }
    }
}

/// The parameters that apply to every connection of a [`crate::Stack`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TcpParams {
    /// The limit of the unacknowledged bytes.
    pub send_buffer: BufferSize,
    /// The limit of the receive window.
    pub receive_buffer: BufferSize,
    /// The total bytes by which the stack's buffers may exceed their initial sizes.
    pub buffer_budget: usize,
    /// The congestion control algorithm.
    pub congestion_control: CongestionControl,
    /// The connection fails if probes are outstanding and no segment arrives for this long.
    pub peer_timeout: Duration,
    /// The idle time before the first keepalive probe.
    pub keepalive: Duration,
    /// The connection fails if the peer answers probes but acknowledges no data for this long.
    pub stall_timeout: Duration,
    /// For wraparound tests: the sequence number of each connection's first data byte (ISS + 1).
    /// `None` selects a random one.
    pub first_sequence: Option<u32>,
}
