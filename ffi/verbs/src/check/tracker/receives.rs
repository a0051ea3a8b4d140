//! The rules for receives.

use std::ops::Range;

use rnic_api::raw::{CqId, Opcode, QpId, QpType, Sge, SrqId};

use super::{ReceiveQueue, ReceiveQueueId, Tracker, create_entries, mark_filled};
use crate::call_site::CallSite;
use crate::check::receive_map::PostedRange;
use crate::check::report::{Bug, report_bug};
use crate::sys::*;

/// Programs that ignore a datagram's GRH let it overwrite other bytes.
const GRH_LEN: usize = 40;

impl Tracker {
    pub fn add_xrc_srq(&mut self, id: SrqId, cq: CqId) {
        let queue = self.receive_queues.entry(ReceiveQueueId::Srq(id));
        queue.or_default().xrc_cq = Some(cq);
    }

    /// Returns the number of receives that it had.
    pub fn remove_receive_queue(&mut self, id: ReceiveQueueId) -> usize {
        let entries = self.receive_queues.remove(&id).unwrap_or_default().entries;
        (entries.iter()).for_each(|entry| self.receive_map.remove(entry));
        entries.iter().filter(|entry| entry.is_last).count()
    }

    /// Records a receive that has been posted.
    #[inline]
    pub fn add_receive(&mut self, id: ReceiveQueueId, site: CallSite, wr_id: u64, sges: &[Sge]) {
        let mut qp = match id {
            ReceiveQueueId::Qp(id) => self.qps.get_mut(&id),
            ReceiveQueueId::Srq(_) => None,
        };
        let queue = self.receive_queues.entry(id).or_default();
        let is_ud = (qp.as_ref()).map_or(queue.has_ud_qp, |qp| qp.raw().qp_type() == QpType::Ud);
        let (mut skipped_len, mut conflict) = (usize::from(is_ud) * GRH_LEN, None);
        let follows_same_id = (queue.entries.back()).is_some_and(|last| last.wr_id == wr_id);
        let earlier_count = queue.entries.len();
        for mut entry in create_entries(&self.regions, (wr_id, Opcode::Receive, site), sges) {
            let mut addresses = (entry.buffer.as_ref()).map_or(0..0, |it| it.addresses.clone());
            let header_len = skipped_len.min(addresses.len());
            (addresses.start, skipped_len) =
                (addresses.start + header_len, skipped_len - header_len);
            if !addresses.is_empty() {
                let on_overlap = |posted: &PostedRange<_>| {
                    if !queue.is_deliberate_overlap(earlier_count, (wr_id, &addresses), posted) {
                        let is_same = posted.addresses == addresses;
                        conflict = Some((queue.entries.len(), is_same, posted.clone()));
                    }
                };
                (self.receive_map).insert(id, &mut entry, addresses.clone(), on_overlap);
            }
            if let Some(qp) = qp.as_mut().filter(|_| entry.is_last) {
                qp.check_cq(&mut self.cqs, &entry);
            }
            queue.entries.push_back(entry);
        }
        queue.shares_wr_ids |= follows_same_id && conflict.is_none();
        if let Some((index, is_same, posted)) = conflict {
            self.report_overlap(id, index, is_same, &posted);
        }
    }

    #[cold]
    fn report_overlap(
        &self,
        id: ReceiveQueueId,
        index: usize,
        is_same: bool,
        posted: &PostedRange<ReceiveQueueId>,
    ) {
        // The flush completions of a failed QP need not be polled before its buffers are reused.
        if posted.queue != id && !self.is_receive_queue_active(posted.queue) {
            return;
        }
        let (
            entry,
            PostedRange {
                wr_id,
                queue,
                site,
                addresses,
                ..
            },
        ) = (&self.receive_queues[&id].entries[index], posted);
        let details = format_args!(
            "{id}: {entry}\n    still outstanding on {queue}: receive with wr_id {wr_id} \
             ({wr_id:#x}), {} bytes at {:#x}\n    posted by {site}",
            addresses.len(),
            addresses.start,
        );
        match is_same {
            true => report_bug(Bug::ReceivePostedTwice, entry.site, details),
            false => report_bug(Bug::ReceivesOverlap, entry.site, details),
        }
    }

    /// Whether a message may still consume a receive of the queue `id`.
    pub(super) fn is_receive_queue_active(&self, id: ReceiveQueueId) -> bool {
        match id {
            ReceiveQueueId::Qp(id) => self.qps.get(&id).is_some_and(|qp| qp.is_active()),
            ReceiveQueueId::Srq(id) => self.qps.values().any(|qp| {
                (qp.info.srq == Some(id) || qp.raw().qp_type() == QpType::XrcRecv) && qp.is_active()
            }),
        }
    }

    #[inline]
    pub(super) fn complete_receive(&mut self, cq: CqId, completion: &ibv_wc) {
        let id = QpId(completion.qp_num);
        let is_success = completion.status == IBV_WC_SUCCESS;
        let qp = (self.qps.get_mut(&id)).filter(|qp| qp.raw().qp_type() != QpType::XrcRecv);
        let queue = match qp {
            Some(qp) => {
                match is_success {
                    true => qp.mark_delivered(qp.sends.len(), &self.receive_map),
                    false => qp.delivered_count = qp.sends.len(),
                }
                let queue_id = (qp.info.srq).map_or(ReceiveQueueId::Qp(id), ReceiveQueueId::Srq);
                if qp.info.srq.is_none() {
                    self.release_cqes(cq, 1);
                }
                self.receive_queues.get_mut(&queue_id)
            }
            None => (self.receive_queues.values_mut())
                .find(|it| it.xrc_cq == Some(cq) && it.find_receive(completion.wr_id).is_some()),
        };
        let Some((index, queue)) =
            queue.and_then(|queue| Some((queue.find_receive(completion.wr_id)?, queue)))
        else {
            return;
        };
        // A Write with Immediate stores nothing in the receive's buffer.
        let is_filled = is_success && completion.opcode == IBV_WC_RECV;
        let mut remaining_len = usize::from(is_filled) * completion.byte_len as usize;
        while let Some(entry) = queue.entries.remove(index) {
            mark_filled(&entry, &mut remaining_len);
            self.receive_map.remove(&entry);
            if entry.is_last {
                break;
            }
        }
    }
}

impl ReceiveQueue {
    /// Returns the index of the first entry of the oldest receive with `wr_id`.
    #[inline]
    fn find_receive(&self, wr_id: u64) -> Option<usize> {
        self.entries.iter().position(|entry| entry.wr_id == wr_id)
    }

    /// Whether a new receive, which follows `earlier_count` entries, may overlap `posted`.
    ///
    /// Programs that discard their messages, or have only one in flight, post one buffer many times.
    /// They use one `wr_id` for it, and have no use for different ones.
    #[inline]
    fn is_deliberate_overlap(
        &self,
        earlier_count: usize,
        (wr_id, addresses): (u64, &Range<usize>),
        posted: &PostedRange<ReceiveQueueId>,
    ) -> bool {
        (posted.wr_id, posted.addresses.start) == (wr_id, addresses.start)
            && (self.shares_wr_ids
                || (self.entries.range(..earlier_count)).all(|it| it.wr_id == wr_id))
    }
}
