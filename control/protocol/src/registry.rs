//! The MRs and MWs of one application, with the rules and quotas for registering them.
//!
//! The control plane has one registry for each application. An application with a local shard has
//! its own too.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rnic_queues::{Access, AccessContext, Bind, Memory, PdId, QpId, Stag, StagEntry, WindowKind};

use crate::checks::{check_quota, make_not_found_error, require};
use crate::{Error, ErrorKind, Limits, MrAttributes, Result};

struct Mr {
    entry: Arc<StagEntry>,
    len: u64,
    /// The only QP that may use this MR, if it is restricted to one.
    qp: Option<QpId>,
}

/// MRs and MWs, by STag index.
#[derive(Default)]
pub struct MemoryRegistry {
    mrs: BTreeMap<u32, Mr>,
    mws: BTreeMap<u32, Arc<StagEntry>>,
    registered_bytes: u64,
    /// The MRs that are restricted to one QP.
    mrs_by_qp: BTreeSet<(QpId, u32)>,
}

impl MemoryRegistry {
    /// Returns the number of MRs, their total size in bytes, and the number of MWs.
    pub fn get_usage(&self) -> [u64; 3] {
        let (mr_count, mw_count) = (self.mrs.len() as u64, self.mws.len() as u64);
        [mr_count, self.registered_bytes, mw_count]
    }

    /// Checks that an MR of `len` bytes can be added. `get_qp_pd` looks up one of the application's QPs.
    pub fn check_new_mr(
        &self,
        region: &MrAttributes,
        len: u64,
        limits: &Limits,
        get_qp_pd: impl FnOnce(QpId) -> Result<PdId>,
    ) -> Result<()> {
        let &MrAttributes {
            pd, iova, access, ..
        } = region;
        let is_remotely_writable = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        require(
            !is_remotely_writable || access.contains(Access::LOCAL_WRITE),
            "the access flags REMOTE_WRITE and REMOTE_ATOMIC require LOCAL_WRITE",
        )?;
        require(
            iova.checked_add(len).is_some(),
            format_args!("iova {iova:#x} plus length {len} overflows 64 bits"),
        )?;
        if let Some(qp) = region.stream {
            let qp_pd = get_qp_pd(qp)?;
            require(
                qp_pd == pd,
                format_args!("QP {qp} is in PD {qp_pd}, but the MR is in PD {pd}"),
            )?;
        }
        let mut other_bytes = self.registered_bytes;
        match region.replaces {
            Some(stag) => {
                require(
                    !self.has_bound_mws(stag)?,
                    format_args!("cannot reregister MR {stag}: an MW is bound to it"),
                )?;
                other_bytes -= self.mrs[&stag.index()].len;
            }
            None => check_quota("memory regions", self.mrs.len(), limits.regions)?,
        }
        if other_bytes.saturating_add(len) > limits.region_size {
            let message = format_args!(
                "cannot register {len} bytes: the application has registered {other_bytes} of its limit of {} bytes",
                limits.region_size
            );
            return Err(Error::new(ErrorKind::Quota, message));
        }
        Ok(())
    }

    /// Adds an MR that has passed [`Self::check_new_mr`]. The index of `stag` must be free.
    pub fn insert_mr(
        &mut self,
        stag: Stag,
        region: &MrAttributes,
        memory: Memory,
    ) -> Arc<StagEntry> {
        let (index, len, qp) = (stag.index(), memory.len() as u64, region.stream);
        let entry = StagEntry::new_mr(stag, region.pd, memory, region.iova, region.access, qp);
        self.registered_bytes += len;
        self.mrs_by_qp.extend(qp.map(|qp| (qp, index)));
        let mr = Mr {
            entry: entry.clone(),
            len,
            qp,
        };
        self.mrs.insert(index, mr);
        entry
    }

    /// Checks that an MW can be added.
    pub fn check_new_mw(&self, limits: &Limits) -> Result<()> {
        check_quota("memory windows", self.mws.len(), limits.windows)
    }

    /// Adds an unbound MW. The index of `stag` must be free.
    pub fn insert_mw(&mut self, stag: Stag, pd: PdId, kind: WindowKind) -> Arc<StagEntry> {
        let entry = StagEntry::new_mw(stag, pd, kind);
        self.mws.insert(stag.index(), entry.clone());
        entry
    }

    /// Removes an MR or MW.
    pub fn remove(&mut self, stag: Stag) -> Result<Arc<StagEntry>> {
        let index = stag.index();
        let Some(mr) = self.mrs.remove(&index) else {
            return (self.mws.remove(&index)).ok_or_else(|| make_not_found_error("MR or MW", stag));
        };
        self.registered_bytes -= mr.len;
        if let Some(qp) = mr.qp {
            self.mrs_by_qp.remove(&(qp, index));
        }
        Ok(mr.entry)
    }

    fn get_mr(&self, stag: Stag) -> Result<&Mr> {
        (self.mrs.get(&stag.index())).ok_or_else(|| make_not_found_error("MR", stag))
    }

    /// Whether any MW is bound to the MR `stag`.
    pub fn has_bound_mws(&self, stag: Stag) -> Result<bool> {
        Ok(self.get_mr(stag)?.entry.count_bound_windows() > 0)
    }

    /// Invalidates the MR `stag` if `is_invalidated`. Returns whether it has been invalidated.
    pub fn merge_invalidation(&self, stag: Stag, is_invalidated: bool) -> Result<bool> {
        let Mr { entry, qp, .. } = self.get_mr(stag)?;
        if let (true, &Some(qp)) = (is_invalidated, qp) {
            entry.unbind_from(qp);
        }
        Ok(entry.is_invalidated())
    }

    /// Yields the MRs that are restricted to `qp`.
    pub fn iter_mrs_of_qp(&self, qp: QpId) -> impl Iterator<Item = &Arc<StagEntry>> {
        (self.mrs_by_qp.range((qp, 0)..=(qp, u32::MAX)))
            .filter_map(|(_, index)| Some(&self.mrs.get(index)?.entry))
    }

    /// Whether `stag` has the index of a type 1 MW.
    pub fn is_domain_window(&self, stag: Stag) -> bool {
        (self.mws.get(&stag.index())).is_some_and(|entry| entry.is_domain_window())
    }

    /// Executes a bind of a type 1 MW that has been posted to `qp`, in the PD `pd`. An invalid bind
    /// changes nothing; the QP's shard reports it.
    pub fn bind_domain_window(&self, bind: &Bind, pd: PdId, qp: QpId) {
        if self.is_domain_window(bind.window) {
            let region = self.mrs.get(&bind.region.index()).map(|mr| &mr.entry);
            let _ = self.mws[&bind.window.index()].bind(bind, region, AccessContext { pd, qp });
        }
    }

    /// Revokes all access that is restricted to `qp`, so that its number can be reused.
    pub fn unbind_from_qp(&self, qp: QpId) {
        self.iter_mrs_of_qp(qp)
            .for_each(|entry| entry.unbind_from(qp));
        self.unbind_mws_from_qp(qp);
    }

    /// Unbinds the type 2 MWs that were bound through `qp`.
    pub fn unbind_mws_from_qp(&self, qp: QpId) {
        self.mws.values().for_each(|entry| entry.unbind_from(qp));
    }

    /// Yields the MWs first, since they may be bound to the MRs.
    pub fn into_entries(self) -> impl Iterator<Item = Arc<StagEntry>> {
        (self.mws.into_values()).chain(self.mrs.into_values().map(|mr| mr.entry))
    }
}
