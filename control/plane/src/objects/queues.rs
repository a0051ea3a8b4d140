//! The object table's entries for CQs and SRQs.

use std::sync::Arc;

use rnic_protocol::{AsyncEvent, EventSink};
use rnic_queues::{CqId, CqProducer, PdId, RqConsumer, Wake};

pub(super) struct Cq {
    pub producer: CqProducer,
    /// The number of send and receive queues that complete on this CQ.
    pub use_count: usize,
}

pub(super) struct Srq {
    pub consumer: RqConsumer,
    pub pd: PdId,
    /// The number of QPs that receive from this SRQ.
    pub use_count: usize,
}

/// Delivers [`AsyncEvent::Completion`] when a shard completes work on an armed CQ.
pub(super) struct CompletionNotifier(pub CqId, pub Arc<dyn EventSink>);

impl Wake for CompletionNotifier {
    fn wake(&self) {
        self.1.notify(AsyncEvent::Completion(self.0));
    }
}
