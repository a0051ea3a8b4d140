//! The MRs and MWs of a program that has a local shard.
//!
//! Only that shard needs them until the program makes a connection through the dataplane. Until then,
//! registration makes no control call. The first such connection *exports* all of them, and from then
//! on each change is also sent to the dataplane.

use std::collections::BTreeMap;
use std::sync::Arc;

use rnic_protocol::{
    Error, Limits, LocalShardInfo, MemoryRegistry, MrAttributes, Reply, Request, Result,
    STAG_BATCH_SIZE, SessionInfo,
};
use rnic_queues::{
    Bind, GuardLayout, Memory, PdId, QpId, QueueAllocator, SharedBlock, SharedMemory, Stag,
    StagEntry, WindowKind,
};

use super::host::LocalHost;
use crate::control_socket::{ControlSocket, MrLocation};

/// What the dataplane needs to create an MR or MW.
enum Export {
    Mr {
        region: MrAttributes,
        location: MrLocation,
        guard: Option<GuardLayout>,
        entry: Arc<StagEntry>,
    },
    /// With the last bind of a type 1 MW.
    Mw(PdId, WindowKind, Option<(QpId, Bind)>),
}

pub(super) struct LocalMemory {
    host: Arc<LocalHost>,
    socket: Arc<ControlSocket>,
    registry: MemoryRegistry,
    quotas: Limits,
    usage: SharedBlock,
    guards: QueueAllocator,
    /// The number of the RNIC's shards, and the local one.
    shard_count: usize,
    /// Reserved STags that have not been used, and those that are no longer used.
    new_stags: Vec<Stag>,
    old_stags: Vec<Stag>,
    /// By STag index. `None` once the memory has been exported.
    pending_exports: Option<BTreeMap<u32, (Stag, Export)>>,
}

impl LocalMemory {
    pub fn new(
        host: &Arc<LocalHost>,
        socket: &Arc<ControlSocket>,
        (session, info): (&SessionInfo, &LocalShardInfo),
        heap: &Arc<SharedMemory>,
        guard_heap: &Arc<SharedMemory>,
    ) -> Result<Self> {
        Ok(Self {
            host: host.clone(),
            socket: socket.clone(),
            registry: MemoryRegistry::default(),
            quotas: info.quotas,
            usage: SharedBlock::open(heap, info.memory_usage)?,
            guards: QueueAllocator::from_memory(guard_heap.clone()),
            shard_count: session.device.shards + 1,
            new_stags: Vec::new(),
            old_stags: Vec::new(),
            pending_exports: Some(BTreeMap::new()),
        })
    }

    /// Returns a reserved STag. It stays in `new_stags` until [`Self::commit`].
    fn peek_stag(&mut self) -> Result<Stag> {
        if self.new_stags.is_empty() {
            let request = Request::ReserveStags(self.take_old_stags());
            if let Reply::Stags(stags) = self.socket.call(request)? {
                self.new_stags = stags;
            }
        }
        self.new_stags.last().copied().ok_or_else(Error::unfitting)
    }

    /// Takes as many as fit in one request. That exceeds a batch, so they do not accumulate.
    fn take_old_stags(&mut self) -> Vec<Stag> {
        let start = self.old_stags.len().saturating_sub(4 * STAG_BATCH_SIZE);
        self.old_stags.split_off(start)
    }

    /// Installs a new or reregistered entry, which is in the registry.
    fn commit(&mut self, entry: &Arc<StagEntry>, export: Export) {
        let stag = entry.stag();
        self.new_stags.pop_if(|new| *new == stag);
        if let Some(exports) = &mut self.pending_exports {
            exports.insert(stag.index(), (stag, export));
        }
        self.usage.store(self.registry.get_usage());
        self.host.update_memory(|table| table.insert(entry.clone()));
    }

    pub fn register_mr(
        &mut self,
        region: MrAttributes,
        mut memory: Memory,
        location: MrLocation,
    ) -> Result<Reply> {
        let get_qp_pd = |qp| self.host.get_qp_pd(qp);
        (self.registry).check_new_mr(&region, memory.len() as u64, &self.quotas, get_qp_pd)?;
        let stag = region.replaces.map_or_else(|| self.peek_stag(), Ok)?;
        let guard = (region.is_guarded)
            .then(|| self.guards.add_guard(&mut memory, stag, self.shard_count))
            .transpose()?;
        let region = MrAttributes {
            is_guarded: false,
            reserved_stag: Some(stag),
            ..region
        };
        if self.pending_exports.is_none() {
            self.socket.register_mr(region, &location, guard)?;
        }
        if region.replaces.is_some() {
            self.registry.remove(stag)?;
        }
        let entry = self.registry.insert_mr(stag, &region, memory);
        let export = Export::Mr {
            region: MrAttributes {
                replaces: None,
                ..region
            },
            location,
            guard,
            entry: entry.clone(),
        };
        self.commit(&entry, export);
        Ok(guard.map_or(Reply::Stag(stag), |guard| Reply::GuardedMr(stag, guard)))
    }

    pub fn create_mw(&mut self, pd: PdId, kind: WindowKind) -> Result<Reply> {
        self.registry.check_new_mw(&self.quotas)?;
        let stag = self.peek_stag()?;
        if self.pending_exports.is_none() {
            self.socket.call(Request::ExportMw(pd, kind, stag))?;
        }
        let entry = self.registry.insert_mw(stag, pd, kind);
        self.commit(&entry, Export::Mw(pd, kind, None));
        Ok(Reply::Stag(stag))
    }

    /// Deregisters an MR or deallocates an MW.
    pub fn deregister(&mut self, stag: Stag) -> Result<Reply> {
        let entry = self.registry.remove(stag)?;
        entry.unbind();
        self.usage.store(self.registry.get_usage());
        self.host
            .update_memory(|table| drop(table.remove(stag.index())));
        match &mut self.pending_exports {
            Some(exports) => drop(exports.remove(&stag.index())),
            // This fails if the RNIC has stopped, or if the export left the MR out.
            None => drop(self.socket.call(Request::Deregister(stag))),
        }
        self.old_stags.push(stag);
        Ok(Reply::Done)
    }

    pub fn has_bound_mws(&self, stag: Stag) -> Result<Reply> {
        match self.registry.has_bound_mws(stag)? {
            false if self.pending_exports.is_none() => self.socket.call(Request::HasBoundMws(stag)),
            has_bound_mws => Ok(Reply::Flag(has_bound_mws)),
        }
    }

    pub fn unbind_from_qp(&self, qp: QpId) {
        self.registry.unbind_from_qp(qp);
    }

    /// Unbinds the type 2 MWs of `qp`, and invalidates in both processes its MRs that either has
    /// invalidated, because the QP's next connection may be in the other process.
    pub fn handle_qp_reset(&self, qp: QpId) {
        self.registry.unbind_mws_from_qp(qp);
        if self.pending_exports.is_some() {
            return;
        }
        for entry in self.registry.iter_mrs_of_qp(qp) {
            let request = Request::MergeInvalidation(entry.stag(), entry.is_invalidated());
            // This fails if the RNIC has stopped, or if the export left the MR out.
            if let Ok(Reply::Flag(true)) = self.socket.call(request) {
                entry.unbind_from(qp);
            }
        }
    }

    /// A type 1 MW serves every QP of its PD, but only one shard executes its bind. If the dataplane
    /// has the MW too, this executes the bind in both processes as it is posted.
    pub fn mirror_bind(&mut self, pd: PdId, qp: QpId, bind: &Bind) {
        match &mut self.pending_exports {
            _ if !self.registry.is_domain_window(bind.window) => {}
            Some(exports) => {
                if let Some((_, Export::Mw(.., last_bind))) = exports.get_mut(&bind.window.index())
                {
                    *last_bind = Some((qp, *bind));
                }
            }
            None => {
                self.registry.bind_domain_window(bind, pd, qp);
                let _ = self.socket.call(Request::BindMw(pd, qp, *bind));
            }
        }
    }

    /// Exports all MRs and MWs to the dataplane. On failure it has none.
    pub fn export(&mut self) -> Result<()> {
        let Some(exports) = &self.pending_exports else {
            return Ok(());
        };
        let mut exported_stags = Vec::new();
        let result = self.send_exports(exports, &mut exported_stags);
        match result {
            Ok(()) => self.pending_exports = None,
            Err(_) => (exported_stags.into_iter())
                .for_each(|stag| drop(self.socket.call(Request::Deregister(stag)))),
        }
        result
    }

    fn send_exports(
        &self,
        exports: &BTreeMap<u32, (Stag, Export)>,
        exported_stags: &mut Vec<Stag>,
    ) -> Result<()> {
        for &(stag, ref export) in exports.values() {
            match *export {
                Export::Mr { ref entry, .. } if entry.is_invalidated() => continue,
                Export::Mr {
                    region,
                    ref location,
                    guard,
                    ..
                } => self.socket.register_mr(region, location, guard)?,
                Export::Mw(pd, kind, _) => self.socket.call(Request::ExportMw(pd, kind, stag))?,
            };
            exported_stags.push(stag);
        }
        for (_, export) in exports.values() {
            if let &Export::Mw(pd, _, Some((qp, bind))) = export {
                self.socket.call(Request::BindMw(pd, qp, bind))?;
            }
        }
        self.socket.call(Request::MarkMemoryExported).map(drop)
    }
}
