//! The owner of each QP on a shard, by QP number and by doorbell.

use std::collections::{BTreeSet, HashMap};

use rnic_qp::QueuePair;
use rnic_queues::{AppId, Doorbell, QpId, QpSpec};

use crate::scheduler::EntryIndex;
use crate::time::{NEVER, Nanos, to_nanos};

/// The consumer of a QP's rings.
#[derive(Clone, Copy)]
pub enum QpOwner {
    /// The transport in this scheduler entry.
    Transport(EntryIndex),
    /// The registry, which stores a disconnected QP so that new WQEs can be flushed.
    Registry(QpId),
}

struct QpRecord {
    owner: QpOwner,
    app: AppId,
    doorbell_index: u32,
    /// Present if the owner is [`QpOwner::Registry`].
    disconnected_qp: Option<Box<QueuePair>>,
}

struct AppDoorbell {
    app: AppId,
    doorbell: Doorbell,
    /// Indexed by doorbell index.
    owners: Vec<Option<QpOwner>>,
    /// The QPs whose next doorbell is also reported to the control plane, by doorbell index.
    watched_qps: Vec<Option<QpId>>,
}

#[derive(Default)]
pub struct QpRegistry {
    records: HashMap<QpId, QpRecord>,
    doorbells: Vec<AppDoorbell>,
    /// The watched QPs whose doorbells have been rung and not yet reported.
    triggered_watches: Vec<QpId>,
    /// The disconnected QPs to flush, by deadline. It is zero for those whose doorbells have been rung.
    scheduled_flushes: BTreeSet<(Nanos, QpId)>,
}

impl QpRegistry {
    pub fn add_doorbell(&mut self, app: AppId, doorbell: Doorbell) {
        self.doorbells.push(AppDoorbell {
            app,
            doorbell,
            owners: Vec::new(),
            watched_qps: Vec::new(),
        });
    }

    pub fn remove_doorbell(&mut self, app: AppId) {
        self.doorbells.retain(|entry| entry.app != app);
    }

    pub fn get_owner(&self, qp: QpId) -> Option<QpOwner> {
        self.records.get(&qp).map(|record| record.owner)
    }

    /// Returns the owner of the QP in doorbell slot `slot` of `app`.
    #[inline]
    pub fn find_by_doorbell(&self, app: AppId, slot: u32) -> Option<QpOwner> {
        let entry = self.doorbells.iter().find(|entry| entry.app == app)?;
        *entry.owners.get(slot as usize)?
    }

    /// Makes the transport in scheduler entry `index` the owner of `qp`.
    pub fn insert_scheduled(&mut self, qp: &QpSpec, index: EntryIndex) {
        self.insert_record(qp, QpOwner::Transport(index));
    }

    /// Stores a QP that has no transport.
    pub fn insert_disconnected(&mut self, qp: Box<QueuePair>) {
        let flush = (qp.retry_deadline()).map(|deadline| (to_nanos(deadline), qp.spec().id));
        self.scheduled_flushes.extend(flush);
        let record = self.insert_record(qp.spec(), QpOwner::Registry(qp.spec().id));
        record.disconnected_qp = Some(qp);
    }

    fn insert_record(&mut self, qp: &QpSpec, owner: QpOwner) -> &mut QpRecord {
        self.set_doorbell_owner(qp.app, qp.doorbell, Some(owner));
        let record = QpRecord {
            owner,
            app: qp.app,
            doorbell_index: qp.doorbell,
            disconnected_qp: None,
        };
        self.records.entry(qp.id).insert_entry(record).into_mut()
    }

    /// Unregisters a QP. Returns it if the registry stored it.
    pub fn remove(&mut self, qp: QpId) -> Option<Box<QueuePair>> {
        let record = self.records.remove(&qp)?;
        self.set_doorbell_owner(record.app, record.doorbell_index, None);
        record.disconnected_qp
    }

    #[inline]
    pub fn has_scheduled_flushes(&self) -> bool {
        !self.scheduled_flushes.is_empty()
    }

    pub fn get_flush_deadline(&self) -> Nanos {
        (self.scheduled_flushes.first()).map_or(NEVER, |&(deadline, _)| deadline)
    }

    /// Unregisters and returns a disconnected QP whose flush is due at `now`.
    pub fn pop_due_qp(&mut self, now: Nanos) -> Option<Box<QueuePair>> {
        while self.get_flush_deadline() <= now
            && let Some((_, id)) = self.scheduled_flushes.pop_first()
        {
            // It may have been reset and connected again.
            if let Some(QpOwner::Registry(_)) = self.get_owner(id) {
                return self.remove(id);
            }
        }
        None
    }

    fn set_doorbell_owner(&mut self, app: AppId, doorbell_index: u32, owner: Option<QpOwner>) {
        if let Some(entry) = self.doorbells.iter_mut().find(|entry| entry.app == app) {
            store_at(&mut entry.owners, doorbell_index, owner);
        }
    }

    /// Makes the next doorbell of `qp` add it to [`Self::drain_triggered_watches`].
    pub fn watch_doorbell(&mut self, qp: &QpSpec) {
        if let Some(entry) = self.doorbells.iter_mut().find(|entry| entry.app == qp.app) {
            store_at(&mut entry.watched_qps, qp.doorbell, Some(qp.id));
        }
    }

    #[inline]
    pub fn has_triggered_watches(&self) -> bool {
        !self.triggered_watches.is_empty()
    }

    pub fn drain_triggered_watches(&mut self) -> impl Iterator<Item = QpId> {
        self.triggered_watches.drain(..)
    }

    /// Handles the doorbells that have been rung: calls `on_doorbell` with the scheduler entry of each
    /// connected QP, and schedules a flush of the others.
    #[inline(always)]
    pub fn drain_doorbells(&mut self, mut on_doorbell: impl FnMut(EntryIndex)) {
        for entry in &mut self.doorbells {
            entry.doorbell.drain(|index| {
                let index = index as usize;
                if let Some(qp) = entry.watched_qps.get_mut(index).and_then(Option::take) {
                    self.triggered_watches.push(qp);
                }
                match entry.owners.get(index) {
                    Some(&Some(QpOwner::Transport(entry_index))) => on_doorbell(entry_index),
                    Some(&Some(QpOwner::Registry(qp))) => {
                        _ = self.scheduled_flushes.insert((0, qp))
                    }
                    _ => {}
                }
            });
        }
    }

    /// Requests a wakeup on the next doorbell. Returns false if one is already pending.
    pub fn prepare_to_sleep(&self) -> bool {
        (self.doorbells.iter()).all(|entry| entry.doorbell.prepare_to_sleep())
    }

    /// Cancels the request of [`Self::prepare_to_sleep`].
    #[inline]
    pub fn clear_sleeping(&self) {
        for entry in &self.doorbells {
            entry.doorbell.cancel_sleep();
        }
    }
}

/// Sets `slots[index]`, and grows `slots` if necessary.
pub(crate) fn store_at<T: Clone>(slots: &mut Vec<Option<T>>, index: u32, value: Option<T>) {
    let index = index as usize;
    slots.resize(slots.len().max(index + 1), None);
    slots[index] = value;
}
