//! The counters of one shard.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::DatagramDrop;

/// One shard's cumulative counters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ShardReport {
    /// The shard's index.
    pub index: u16,
    /// The current number of connections, in any state.
    pub connections: u64,
    /// The number of poll iterations.
    pub polls: u64,
    /// The number of poll iterations that found work.
    pub busy_polls: u64,
    /// Frame and byte counts, by path.
    pub link: BTreeMap<String, u64>,
    /// Dropped frames and segments, by cause.
    pub drops: BTreeMap<String, u64>,
    /// TCP retransmissions, by cause.
    pub retransmissions: BTreeMap<String, u64>,
    /// Closed connections, by close reason.
    pub endings: BTreeMap<String, u64>,
    /// RDMA message counters.
    pub engine: Counters,
}

/// The RDMA message counters of a shard's QPs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Messages passed to the LLP.
    pub sent: Traffic,
    /// Messages received from the LLP.
    pub received: Traffic,
    /// Inbound Sends that had to wait for a receive WQE.
    pub receive_waits: u64,
    /// DDP segments placed out of order.
    pub placed_early: u64,
    /// Sends that were retried after an RNR NAK.
    pub rnr_retries: u64,
    /// Dropped datagrams, by [`DatagramDrop`]. A report has them in [`ShardReport::drops`].
    #[serde(skip)]
    pub datagram_drops: [u64; DatagramDrop::LABELS.len()],
    /// The messages that UC QPs have dropped. A report has them in [`ShardReport::drops`].
    #[serde(skip)]
    pub uc_drops: u64,
}

/// The message counters of one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// Sends of all types.
    pub sends: u64,
    /// The Sends of UD QPs, which `sends` includes.
    #[serde(default)]
    pub datagrams: u64,
    /// RDMA Writes.
    pub writes: u64,
    /// RDMA Read Requests.
    pub reads: u64,
    /// Atomic Requests.
    pub atomics: u64,
    /// Immediate Data messages.
    pub immediates: u64,
    /// FPDUs of all types.
    pub fpdus: u64,
    /// The payload bytes of Sends, Writes and Read Responses.
    pub payload_bytes: u64,
}

impl Traffic {
    /// The label and count of each message type.
    pub fn by_kind(&self) -> [(&'static str, u64); 5] {
        [
            ("send", self.sends),
            ("write", self.writes),
            ("read", self.reads),
            ("atomic", self.atomics),
            ("immediate", self.immediates),
        ]
    }

    /// The total number of messages.
    pub fn messages(&self) -> u64 {
        self.by_kind()
            .iter()
            .fold(0, |sum, kind| sum.saturating_add(kind.1))
    }
}

impl Counters {
    /// The number of counters.
    pub const WORD_COUNT: usize = 28;

    #[inline(always)]
    fn list_fields(&mut self) -> [&mut u64; Self::WORD_COUNT] {
        let (sent, received) = (&mut self.sent, &mut self.received);
        let [a, b, c, d, e, f, g, h] = &mut self.datagram_drops;
        [
            &mut sent.sends,
            &mut sent.writes,
            &mut sent.reads,
            &mut sent.atomics,
            &mut sent.immediates,
            &mut sent.fpdus,
            &mut sent.payload_bytes,
            &mut received.sends,
            &mut received.writes,
            &mut received.reads,
            &mut received.atomics,
            &mut received.immediates,
            &mut received.fpdus,
            &mut received.payload_bytes,
            &mut self.receive_waits,
            &mut self.placed_early,
            &mut self.rnr_retries,
            &mut self.uc_drops,
            &mut sent.datagrams,
            &mut received.datagrams,
            a,
            b,
            c,
            d,
            e,
            f,
            g,
            h,
        ]
    }

    /// Returns the counters in the order of [`Self::add_words`].
    #[inline(always)]
    pub fn to_words(mut self) -> [u64; Self::WORD_COUNT] {
        self.list_fields().map(|field| *field)
    }

    /// Adds the result of [`Self::to_words`], with wraparound.
    pub fn add_words(&mut self, words: [u64; Self::WORD_COUNT]) {
        for (field, word) in self.list_fields().into_iter().zip(words) {
            *field = field.wrapping_add(word);
        }
    }
}

impl ShardReport {
    /// Adds the drops that `engine` has counted to `drops`.
    pub fn add_engine_drops(&mut self, engine: &Counters) {
        *self.drops.entry("uc_dropped".into()).or_default() += engine.uc_drops;
        for (label, count) in DatagramDrop::LABELS.into_iter().zip(engine.datagram_drops) {
            *self.drops.entry(label.into()).or_default() += count;
        }
    }
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.add_words(other.to_words());
    }
}
