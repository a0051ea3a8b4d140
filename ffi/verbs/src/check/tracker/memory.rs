//! The rules for MRs that outstanding work requests use.

use std::ops::Range;
use std::rc::Rc;

use rnic_api::raw::QpType;

use super::{ReceiveQueueId, Tracker};
use crate::call_site::CallSite;
use crate::check::report::{Bug, report_bug};
use crate::check::request::{Entry, Region};
use crate::mappings;
use crate::process::Process;

impl Tracker {
    /// Adds an MR. It replaces one that has been registered again.
    pub fn add_region(&mut self, region: Region) {
        self.regions.insert(region.lkey, Rc::new(region));
    }

    /// Call before the MR `lkey` is deregistered.
    pub fn remove_region(&mut self, lkey: u32) {
        if let Some(region) = self.regions.remove(&lkey) {
            let (bug, addresses) = (Bug::MrDeregistered, &region.addresses);
            self.check_unused(&region, addresses, bug, CallSite::capture);
        }
    }

    /// Checks the ranges that have been unmapped since the last call. No request has been added or
    /// removed since then.
    #[inline]
    pub fn process_unmaps(&mut self, process: &Process) {
        while let Some(unmap) = mappings::take_unmap(process) {
            if let Some(region) = self.regions.get(&unmap.lkey) {
                self.check_unused(region, &unmap.addresses, Bug::MrUnmapped, || unmap.site);
            }
        }
    }

    /// Reports `bug` for the first request that the RNIC may still execute on these `addresses`.
    fn check_unused(
        &self,
        region: &Rc<Region>,
        addresses: &Range<usize>,
        bug: Bug,
        get_site: impl FnOnce() -> CallSite,
    ) {
        if Rc::strong_count(region) == 1 {
            return;
        }
        let is_affected = |entry: &&Entry| {
            entry.buffer.as_ref().is_some_and(|buffer| {
                Rc::ptr_eq(&buffer.region, region)
                    && buffer.addresses.start < addresses.end
                    && addresses.start < buffer.addresses.end
            })
        };
        let sends = self.qps.iter().filter_map(|(id, qp)| {
            let entry = qp.sends.range(qp.delivered_count..).rfind(is_affected)?;
            (!qp.has_remote_access_since(entry) && qp.is_active())
                .then(|| (format!("QP {id}"), entry))
        });
        let receives = self.receive_queues.iter().filter_map(|(&id, queue)| {
            // UCX frees the buffers of a UD QP just before the QP, once no peer sends any more.
            if let ReceiveQueueId::Qp(id) = id
                && self.qps.get(&id)?.raw().qp_type() == QpType::Ud
            {
                return None;
            }
            let entry = queue.entries.iter().find(is_affected)?;
            (self.is_receive_queue_active(id)).then(|| (id.to_string(), entry))
        });
        if let Some((queue, entry)) = sends.chain(receives).next() {
            let (site, lkey) = (get_site(), region.lkey);
            let action = match bug {
                Bug::MrUnmapped => "unmapped or freed",
                _ => "deregistered",
            };
            let details =
                format_args!("{queue}: {entry}\n    MR with lkey {lkey:#x} {action} by {site}");
            report_bug(bug, site, details);
        }
    }
}
