//! The state that all connections of a shard share.

mod time_wait_table;

use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rnic_link::Transmitter;
use smoltcp::iface::Interface;

use self::time_wait_table::TimeWaitTable;
pub use self::time_wait_table::receive_in_time_wait;
pub(crate) use self::time_wait_table::{Addresses, TimeWaitEntry};
use crate::buffers::Pool;
use crate::clock::Nanos;
use crate::counters::Counters;
use crate::params::{BufferSize, TcpParams};
use crate::quantum::ShardContention;
use crate::socket::create_interface;

/// The upper limit of [`crate::Reader::min_read_len`].
pub(crate) const MAX_READ_LEN: usize = 100 << 10;
/// The receive buffer must hold the largest [`crate::Reader::min_read_len`] plus one segment.
const MIN_RECEIVE_BUFFER: usize = 128 << 10;
/// One tick of the timestamp clock is 2^20 ns, about 1 ms (RFC 7323 §5.4).
const TIMESTAMP_SHIFT: u32 = 20;

/// The TCP stack of one shard.
pub struct Stack {
    params: TcpParams,
    pool: Arc<Pool>,
    random: StdRng,
    timestamp_offset: u32,
    pub(crate) interface: Interface,
    /// Holds a copy of buffered bytes that wrap around the end of a receive buffer.
    pub(crate) scratch: Box<[u8]>,
    pub(crate) time_wait: TimeWaitTable,
    pub(crate) contention: ShardContention,
    pub(crate) counters: Counters,
}

impl Stack {
    /// Creates a stack. `seed` must be secret, because it determines the initial sequence numbers.
    pub fn new(params: &TcpParams, seed: [u8; 32]) -> Self {
        let mut params = params.clone();
        if params.receive_buffer.max < MIN_RECEIVE_BUFFER {
            params.receive_buffer = BufferSize::fixed(MIN_RECEIVE_BUFFER);
        }
        let mut random = StdRng::from_seed(seed);
        Self {
            pool: Pool::new(params.buffer_budget),
            params,
            timestamp_offset: random.random(),
            random,
            interface: create_interface(),
            scratch: vec![0; MAX_READ_LEN].into(),
            time_wait: TimeWaitTable::default(),
            contention: ShardContention::default(),
            counters: Counters::default(),
        }
    }

    /// The drop and retransmission counters.
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    #[inline]
    pub(crate) fn params(&self) -> &TcpParams {
        &self.params
    }

    #[inline]
    pub(crate) fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    /// Returns ISS + 1 for a new connection.
    pub(crate) fn generate_first_sequence(&mut self) -> u32 {
        (self.params.first_sequence).unwrap_or_else(|| self.random.random())
    }

    /// Returns TSval.
    #[inline]
    pub(crate) fn get_timestamp(&self, now: Nanos) -> u32 {
        ((now >> TIMESTAMP_SHIFT) as u32).wrapping_add(self.timestamp_offset)
    }

    /// Returns the time since TSval was `timestamp`, to within one tick.
    pub(crate) fn get_time_since(&self, now: Nanos, timestamp: u32) -> Nanos {
        let tick_count = self.get_timestamp(now).wrapping_sub(timestamp) as i32;
        (tick_count.max(0) as Nanos) << TIMESTAMP_SHIFT
    }
}

/// The arguments common to most [`crate::Connection`] calls.
pub struct TcpContext<'a> {
    /// The shard's TCP stack.
    pub stack: &'a mut Stack,
    /// The shard's transmitter.
    pub tx: &'a mut Transmitter,
    /// The time of the current poll iteration.
    pub now: Nanos,
}
