//! The send queues of a shard's entries, as a [`PolledSet`](crate::polled_set::PolledSet) sees them.

use rnic_queues::QpSpec;

use crate::llp::Llp;
use crate::polled_set::PolledRings;
use crate::scheduler::{EntryIndex, Scheduler};
use crate::transport::Transport;

pub(super) struct SendQueues<'a, L> {
    pub scheduler: &'a mut Scheduler<Transport<L>>,
    pub shard_index: u16,
}

impl<L: Llp> SendQueues<'_, L> {
    #[inline]
    fn get_qp(&self, index: EntryIndex) -> Option<&QpSpec> {
        self.scheduler.get(index)?.get_active_qp()
    }
}

impl<L: Llp> PolledRings for SendQueues<'_, L> {
    #[inline]
    fn disable_doorbell(&mut self, index: EntryIndex) -> bool {
        // Polling would miss a WQE that follows one which fault injection holds back.
        let qp = self
            .get_qp(index)
            .filter(|qp| (qp.instrumentation.as_ref()).is_none_or(|it| !it.faults.is_enabled()));
        qp.map(|qp| qp.send.disable_doorbell()).is_some()
    }

    fn enable_doorbell(&mut self, index: EntryIndex) {
        if let Some(qp) = self.get_qp(index) {
            qp.send.enable_doorbell(self.shard_index);
        }
    }

    #[inline(always)]
    fn poll_entry(&mut self, index: EntryIndex) -> bool {
        let has_new_work = matches!(self.scheduler.get(index), Some(entry) if entry.has_new_work());
        if has_new_work {
            self.scheduler.schedule(index);
        }
        has_new_work
    }
}
