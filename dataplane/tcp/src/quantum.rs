//! The scheduling quantum: the number of bytes that a connection may write in one poll iteration.
//!
//! A large quantum has the lowest overhead. A small one lets the peer process the start of a
//! message while the rest is written, and keeps bulk traffic from delaying other connections.

use crate::clock::Nanos;
use crate::status::TransmitStatus;

const MIN_QUANTUM: i64 = 4 << 10;
const MAX_DOUBLING_COUNT: u8 = 3;
/// The quantum stays at its minimum for this long after two different connections have written.
const CONTENTION_TIMEOUT: Nanos = 500_000;
/// The maximum batch without TSO. A batch is still in the L1 cache when it is copied into frames.
const MAX_BATCH_LEN: i64 = 12 << 10;

/// Tracks whether several connections of a shard are sending.
#[derive(Default)]
pub(crate) struct ShardContention {
    /// The ID of the connection that wrote last.
    last_writer: u32,
    contended_until: Nanos,
}

/// The limits on one call to `transmit`, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct WriteLimits {
    /// The amount to write into the send buffer before sending it.
    pub batch_len: i64,
    /// The total amount to write.
    pub quantum_len: i64,
}

/// One connection's quantum. It doubles while the connection has more data and no competitor.
#[derive(Default)]
pub(crate) struct Quantum {
    doubling_count: u8,
}

impl Quantum {
    /// Returns the current limits. With TSO, both are at least `tso_extra_len`, to fill a packet.
    #[inline]
    pub fn get_limits(
        &self,
        contention: &ShardContention,
        now: Nanos,
        tso_extra_len: i64,
    ) -> WriteLimits {
        let is_contended = now < contention.contended_until;
        let quantum_len = MIN_QUANTUM << if is_contended { 0 } else { self.doubling_count };
        let batch_len = tso_extra_len.max(MAX_BATCH_LEN.min(quantum_len));
        WriteLimits {
            batch_len,
            quantum_len: quantum_len.max(batch_len),
        }
    }

    /// Records that the connection `writer_id` wrote data and stopped with `status`.
    #[inline]
    pub fn on_write(
        &mut self,
        contention: &mut ShardContention,
        now: Nanos,
        writer_id: u32,
        status: TransmitStatus,
    ) {
        if std::mem::replace(&mut contention.last_writer, writer_id) != writer_id {
            contention.contended_until = now + CONTENTION_TIMEOUT;
        }
        self.doubling_count = match status {
            TransmitStatus::Idle => 0,
            _ => MAX_DOUBLING_COUNT.min(self.doubling_count + 1),
        };
    }
}
