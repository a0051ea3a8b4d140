//! The gateway's multicast groups, with their attached QPs and their membership reports.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use rnic_link::Transmitter;
use rnic_queues::QpId;

use crate::time::{NEVER, Nanos};

/// Reports are sent unsolicited, in place of answers to queries. The interval doubles from the
/// minimum to the maximum, which is less than a quarter of a switch's default membership timeout.
const MIN_REPORT_INTERVAL: Nanos = 1_000_000_000;
const MAX_REPORT_INTERVAL: Nanos = 60_000_000_000;

struct Group {
    qps: BTreeSet<QpId>,
    next_report_time: Nanos,
    report_interval: Nanos,
}

#[derive(Default)]
pub(super) struct GroupTable {
    groups: BTreeMap<IpAddr, Group>,
    /// The groups, by `next_report_time`.
    timers: BTreeSet<(Nanos, IpAddr)>,
}

impl GroupTable {
    pub fn attach(&mut self, now: Nanos, address: IpAddr, qp: QpId) {
        let group = self.groups.entry(address).or_insert_with(|| {
            self.timers.insert((now, address));
            Group {
                qps: BTreeSet::new(),
                next_report_time: now,
                report_interval: MIN_REPORT_INTERVAL,
            }
        });
        group.qps.insert(qp);
    }

    pub fn detach(&mut self, address: IpAddr, qp: QpId) {
        if let Some(group) = self.groups.get_mut(&address)
            && group.qps.remove(&qp)
            && group.qps.is_empty()
        {
            self.timers.remove(&(group.next_report_time, address));
            self.groups.remove(&address);
        }
    }

    /// Returns the QPs of a group that has any.
    pub fn get_qps(&self, address: IpAddr) -> Option<&BTreeSet<QpId>> {
        self.groups.get(&address).map(|group| &group.qps)
    }

    /// The time of the next report.
    #[inline]
    pub fn deadline(&self) -> Nanos {
        self.timers.first().map_or(NEVER, |&(time, _)| time)
    }

    /// Sends at most one report. Returns true if one was due.
    #[inline]
    pub fn send_due_report(&mut self, now: Nanos, tx: &mut Transmitter) -> bool {
        let is_due = now >= self.deadline();
        if is_due
            && let Some((_, address)) = self.timers.pop_first()
            && let Some(group) = self.groups.get_mut(&address)
        {
            tx.send_membership_report(address);
            group.next_report_time = now + group.report_interval;
            group.report_interval = MAX_REPORT_INTERVAL.min(2 * group.report_interval);
            self.timers.insert((group.next_report_time, address));
        }
        is_due
    }
}
