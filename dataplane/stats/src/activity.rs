//! The counters of one instrumented application, which `rnic exec` reads even after its death.

use std::sync::Arc;

use rnic_queues::{BlockLayout, LayoutError, SharedBlock, SharedMemory, Status};

use crate::Counters;

/// A kind of object that a verbs program must destroy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant is the name of a verbs object")]
pub enum ObjectKind {
    Qp,
    Srq,
    Cq,
    CompletionChannel,
    Mr,
    Mw,
    Ah,
    Pd,
    CmId,
}

impl ObjectKind {
    /// The name of each kind, in the order of their values.
    pub const LABELS: [&str; 9] = [
        "QP",
        "SRQ",
        "CQ",
        "completion channel",
        "MR",
        "MW",
        "AH",
        "PD",
        "CM id",
    ];
}

const STATUS_COUNT: usize = Status::General as usize + 1;
const CAUSE_WORD_COUNT: usize = 48;

// The index of each field's first word. The message counters start at 0.
const OBJECTS: usize = Counters::WORD_COUNT;
const FAILED_COMPLETIONS: usize = OBJECTS + ObjectKind::LABELS.len();
const FINDINGS: usize = FAILED_COMPLETIONS + STATUS_COUNT;
const FAILED_CONNECTIONS: usize = FINDINGS + 1;
const FIRST_CAUSE: usize = FAILED_CONNECTIONS + 1;

/// The counters in the application's heap. Shards, the control plane and the application add to them.
#[derive(Clone, Debug)]
pub struct Activity(SharedBlock);

/// A snapshot of one [`Activity`], or the sum of several.
#[derive(Clone, Debug, Default)]
pub struct ActivityReport {
    /// The messages of the application's QPs.
    pub counters: Counters,
    /// The number of live objects, by [`ObjectKind`].
    pub object_counts: [u64; ObjectKind::LABELS.len()],
    /// The number of polled completions with an error, by the value of their status.
    pub failed_completion_counts: [u64; STATUS_COUNT],
    /// The number of bugs that `rnic exec --check` has reported.
    pub finding_count: u64,
    /// The number of connections that have failed.
    pub failed_connection_count: u64,
    /// The error message of the first of them.
    pub first_failure_cause: String,
}

impl Activity {
    /// The size of its block.
    pub const WORD_COUNT: usize = FIRST_CAUSE + CAUSE_WORD_COUNT;

    /// Wraps a block of [`Self::WORD_COUNT`] words.
    pub fn new(block: SharedBlock) -> Self {
        Self(block)
    }

    /// Opens the block that `layout` describes. `layout` is untrusted.
    pub fn open(heap: &Arc<SharedMemory>, layout: BlockLayout) -> Result<Self, LayoutError> {
        let block = SharedBlock::open(heap, layout)?;
        ((block.word_count() == Self::WORD_COUNT).then_some(Self(block))).ok_or(LayoutError)
    }

    /// Its block.
    pub fn block(&self) -> &SharedBlock {
        &self.0
    }

    /// Adds the difference between two values of a shard's counters.
    pub fn add_difference(&self, before: Counters, after: Counters) {
        let pairs = before.to_words().into_iter().zip(after.to_words());
        for (index, (before, after)) in pairs.enumerate() {
            if before != after {
                self.0.add_to_word(index, after.wrapping_sub(before));
            }
        }
    }

    /// Changes the number of live objects of `kind` by `change`.
    pub fn count_objects(&self, kind: ObjectKind, change: i64) {
        (self.0).add_to_word(OBJECTS + kind as usize, change.cast_unsigned());
    }

    /// Counts a completion with the `ibv_wc_status` value `status`.
    pub fn count_failed_completion(&self, status: usize) {
        (self.0).add_to_word(FAILED_COMPLETIONS + status.min(STATUS_COUNT - 1), 1);
    }

    /// Counts a report of `rnic exec --check`.
    pub fn count_finding(&self) {
        self.0.add_to_word(FINDINGS, 1);
    }

    /// Counts a connection failure, and keeps a prefix of the first one's `cause`.
    pub fn count_failed_connection(&self, cause: &str) {
        if self.0.add_to_word(FAILED_CONNECTIONS, 1) == 0 {
            for (index, chunk) in (cause.as_bytes().chunks(8).take(CAUSE_WORD_COUNT)).enumerate() {
                let mut bytes = [0; 8];
                bytes[..chunk.len()].copy_from_slice(chunk);
                (self.0).add_to_word(FIRST_CAUSE + index, u64::from_le_bytes(bytes));
            }
        }
    }
}

impl ActivityReport {
    /// Adds the current values of `activity`, which are untrusted.
    pub fn add(&mut self, activity: &Activity) {
        let words: [u64; Activity::WORD_COUNT] = activity.0.load();
        (self.counters).add_words(std::array::from_fn(|index| words[index]));
        // A forked child that destroys its parent's objects has negative counts.
        let add_counts = |totals: &mut [u64], start: usize| {
            for (total, word) in totals.iter_mut().zip(&words[start..]) {
                *total = total.saturating_add_signed(word.cast_signed().max(0));
            }
        };
        add_counts(&mut self.object_counts, OBJECTS);
        add_counts(&mut self.failed_completion_counts, FAILED_COMPLETIONS);
        add_counts(std::slice::from_mut(&mut self.finding_count), FINDINGS);
        let failure_count = std::slice::from_mut(&mut self.failed_connection_count);
        add_counts(failure_count, FAILED_CONNECTIONS);
        if self.first_failure_cause.is_empty() {
            let bytes = words[FIRST_CAUSE..].iter().flat_map(|it| it.to_le_bytes());
            let bytes: Vec<_> = bytes.take_while(|&byte| byte != 0).collect();
            self.first_failure_cause = String::from_utf8_lossy(&bytes).into_owned();
        }
    }

    /// Yields each status that has occurred, with its count.
    pub fn iter_failed_completions(&self) -> impl Iterator<Item = (Status, u64)> {
        ((0..).zip(self.failed_completion_counts))
            .filter_map(|(value, count)| Some((Status::from_byte(value)?, count)))
            .filter(|&(_, count)| count > 0)
    }
}
