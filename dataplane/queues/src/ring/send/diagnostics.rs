//! The state that a shard publishes in a QP's SQ header for debugging tools.
//!
//! The control plane reads it without waiting for the shard, whose program may be stopped. A mark
//! holds a queue index and expires when the queue passes it, so the data path never clears one.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{REMOTE_ACCESS_EPOCH, SqHandle, SqProducer};
use crate::RqConsumer;

// The header words of the marks, which follow the consumer index.
const RNR_NAK_MARK: usize = 1;
const RECEIVE_WAIT_MARK: usize = 2;

impl SqHandle {
    pub(super) fn clear_marks(&self) {
        for word in [RNR_NAK_MARK, RECEIVE_WAIT_MARK] {
            self.ring.words[word].store(0, Relaxed);
        }
    }

    fn store_mark(&self, word: usize, index: u32) {
        self.ring.words[word].store(u64::from(index) + 1, Relaxed);
    }

    fn load_mark(&self, word: usize) -> Option<u32> {
        let mark = self.ring.words[word].load(Relaxed);
        Some(mark.checked_sub(1)? as u32)
    }

    /// The number of WQEs that are posted and have not completed.
    pub fn count_unretired(&self) -> u32 {
        self.ring.count_unconsumed()
    }

    /// Records that the peer had no receive WQE for the WQE at `index`.
    pub fn mark_rnr_nak(&self, index: u32) {
        self.store_mark(RNR_NAK_MARK, index);
    }

    /// Whether the WQE of the last [`Self::mark_rnr_nak`] has not completed.
    pub fn has_rnr_nak(&self) -> bool {
        (self.load_mark(RNR_NAK_MARK)).is_some_and(|index| {
            index.wrapping_sub(self.ring.load_consumer_index()) < self.count_unretired()
        })
    }

    /// Records that an inbound message waits for the next WQE of `receives`.
    pub fn mark_receive_wait(&self, receives: &RqConsumer) {
        self.store_mark(RECEIVE_WAIT_MARK, receives.get_claim_count());
    }

    /// Whether no WQE has been posted to `receives` since [`Self::mark_receive_wait`].
    pub fn has_receive_wait(&self, receives: &RqConsumer) -> bool {
        self.load_mark(RECEIVE_WAIT_MARK) == Some(receives.get_claim_count())
            && !receives.has_at_least(1)
    }

    /// Call before the input of an instrumented QP is processed.
    pub fn begin_input(&self) {
        (self.ring.get_control_word(REMOTE_ACCESS_EPOCH)).fetch_or(1, SeqCst);
    }

    /// Call after that input. It `has_remote_access` if it had a one-sided operation of the peer.
    pub fn end_input(&self, has_remote_access: bool) {
        let word = self.ring.get_control_word(REMOTE_ACCESS_EPOCH);
        let epoch = word.load(Relaxed) & !1;
        word.store(epoch.wrapping_add(2 * u64::from(has_remote_access)), SeqCst);
    }
}

impl SqProducer {
    /// Returns a value that grows by 2 after input with one-sided operations, and is odd while any
    /// input is being processed. It changes only for an instrumented QP.
    pub fn load_remote_access_epoch(&self) -> u64 {
        (self.producer.ring.get_control_word(REMOTE_ACCESS_EPOCH)).load(SeqCst)
    }
}
