//! The rules for send work requests.

use std::time::{Duration, Instant};

use rnic_api::raw::{CqId, QpId, SendFlags, SendWork, Sge};

use super::{ReceiveQueueId, TrackedQp, Tracker, create_entries, mark_filled};
use crate::call_site::CallSite;
use crate::check::receive_map::ReceiveMap;
use crate::check::report::{Bug, is_enabled, report_bug};
use crate::check::request::Entry;
use crate::sys::*;

/// How long a shard may take to finish the input that it is processing.
const INPUT_TIMEOUT: Duration = Duration::from_secs(1);

impl Tracker {
    /// Records a request that has been posted. `epoch` is the QP's remote access epoch before that.
    #[inline]
    pub fn add_send(
        &mut self,
        id: QpId,
        epoch: u64,
        site: CallSite,
        work: &SendWork,
        sges: &[Sge],
    ) {
        let Some(qp) = self.qps.get_mut(&id) else {
            return;
        };
        let is_signaled = qp.info.signal_all || work.flags.contains(SendFlags::SIGNALED);
        // The source of a fenced request may be the destination of an earlier Read.
        let is_checked = is_enabled() && !work.flags.contains(SendFlags::FENCE);
        for mut entry in create_entries(&self.regions, (work.wr_id, work.op.opcode(), site), sges) {
            (entry.is_signaled, entry.epoch) = (is_signaled, epoch & !1);
            entry.checksum = (entry.buffer.as_ref())
                .filter(|_| is_checked && !entry.is_destination())
                .filter(|buffer| !self.receive_map.overlaps(&buffer.addresses))
                .and_then(|buffer| buffer.compute_checksum());
            if entry.is_last {
                qp.check_cq(&mut self.cqs, &entry);
                qp.check_signaling(&entry);
            }
            qp.sends.push_back(entry);
        }
    }

    /// Removes the request of `completion`, and the unsignaled ones before it.
    #[inline]
    pub(super) fn complete_sends(&mut self, cq: CqId, completion: &ibv_wc) {
        let Some(qp) = self.qps.get_mut(&QpId(completion.qp_num)) else {
            return;
        };
        let is_success = completion.status == IBV_WC_SUCCESS;
        let Some(index) = qp.sends.iter().position(|entry| {
            entry.is_last && entry.wr_id == completion.wr_id && (entry.is_signaled || !is_success)
        }) else {
            return;
        };
        match is_success {
            true => qp.mark_delivered(index + 1, &self.receive_map),
            // The QP has failed, and accesses no buffer any more.
            false => qp.delivered_count = qp.sends.len(),
        }
        qp.delivered_count -= index + 1;
        let mut cqe_count = 0;
        for entry in qp.sends.drain(..=index) {
            cqe_count += u32::from(entry.is_last && entry.is_signaled);
            if is_success && entry.is_destination() {
                mark_filled(&entry, &mut { usize::MAX });
            }
        }
        qp.unsignaled_count = qp.unsignaled_count.min(qp.sends.len() as u32);
        self.release_cqes(cq, cqe_count);
    }
}

impl TrackedQp {
    #[inline]
    fn check_signaling(&mut self, entry: &Entry) {
        self.unsignaled_count = match entry.is_signaled {
            true => 0,
            false => self.unsignaled_count + 1,
        };
        let count = self.unsignaled_count;
        if count >= self.info.max_send_wr && count >= self.raw().capacity().sends {
            let details = format_args!(
                "QP {}: {entry}\n    none of its {count} requests is signaled, so no completion \
                 will ever free a slot",
                self.raw().id()
            );
            report_bug(Bug::OnlyUnsignaledSends, entry.site, details);
        }
    }

    /// Compares the source buffers of the first `count` entries with their checksums, once.
    #[inline]
    pub(super) fn mark_delivered(&mut self, count: usize, receives: &ReceiveMap<ReceiveQueueId>) {
        for entry in self.sends.range(self.delivered_count.min(count)..count) {
            if let (Some(expected), Some(buffer)) = (entry.checksum, &entry.buffer)
                && (buffer.compute_checksum()).is_some_and(|checksum| checksum != expected)
                && !receives.overlaps(&buffer.addresses)
                && !self.has_remote_access_since(entry)
            {
                let details = format_args!("QP {}: {entry}", self.raw().id());
                report_bug(Bug::SendBufferChanged, entry.site, details);
            }
        }
        self.delivered_count = self.delivered_count.max(count);
    }

    /// Whether the peer has written to this process since `entry` was posted. That may be its reply.
    #[cold]
    pub(super) fn has_remote_access_since(&self, entry: &Entry) -> bool {
        let deadline = Instant::now() + INPUT_TIMEOUT;
        loop {
            let epoch = self.raw().load_remote_access_epoch();
            if epoch != entry.epoch + 1 || Instant::now() >= deadline {
                return epoch != entry.epoch;
            }
            std::thread::yield_now();
        }
    }
}
