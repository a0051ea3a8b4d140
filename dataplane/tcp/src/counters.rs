//! Drop and retransmission counters.

/// The cumulative TCP counters of one shard.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    pub(crate) out_of_window: u64,
    pub(crate) bad_acknowledgement: u64,
    pub(crate) old_timestamp: u64,
    pub(crate) duplicate: u64,
    pub(crate) fast_retransmissions: u64,
    pub(crate) timeouts: u64,
    pub(crate) handshake_retransmissions: u64,
    pub(crate) probes: u64,
}

impl Counters {
    /// The label and count of each cause of dropped segments.
    pub fn drops(&self) -> [(&'static str, u64); 4] {
        [
            ("tcp_out_of_window", self.out_of_window),
            ("tcp_bad_acknowledgement", self.bad_acknowledgement),
            ("tcp_old_timestamp", self.old_timestamp),
            ("tcp_duplicate", self.duplicate),
        ]
    }

    /// The label and count of each cause of retransmission. A probe carries no new data.
    pub fn retransmissions(&self) -> [(&'static str, u64); 4] {
        [
            ("fast", self.fast_retransmissions),
            ("timeout", self.timeouts),
            ("handshake", self.handshake_retransmissions),
            ("probe", self.probes),
        ]
    }
}
