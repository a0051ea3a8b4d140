//! The object table: applications and their verbs objects. It knows nothing of connections.

mod app;
mod local_shard;
mod qp;
mod queues;
mod xrc_files;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rand::RngExt;
use rnic_protocol::{
    AsyncEvent, Error, MemoryRegistry, MrAttributes, QpEvent, QpInitAttributes, QpState, Reply,
    Result, STAG_BATCH_SIZE, XrcSrqAttributes,
};
use rnic_qp::QpFailure;
use rnic_queues::{AppId, Memory, PdId, QpId, QpType, SrqId, Stag, StagEntry, WindowKind};
use rnic_shard::{Command, ConnectionCommand};

use crate::call::CallStatus;
use crate::ids::IdAllocator;
use crate::shards::{ShardId, Shards};
pub(crate) use app::App;
pub(crate) use local_shard::LocalShardState;
pub(crate) use qp::Qp;
use rnic_protocol::checks::{check_quota, make_not_found_error, require};
use xrc_files::FileId;

// Limits for all applications together. Each is half of the 24-bit ID space.
const MAX_QPS: u32 = 1 << 23;
const MAX_STAGS: u32 = 1 << 23;
const MAX_SRQS: u32 = 1 << 23;

#[derive(Default)]
pub(crate) struct ObjectTable {
    apps: BTreeMap<AppId, App>,
    last_app_id: u32,
    qps: BTreeMap<QpId, Qp>,
    /// The STag indices of all applications' MRs and MWs.
    stag_indices: BTreeSet<u32>,
    /// The STag indices that applications have reserved for their local shards.
    reserved_indices: BTreeSet<u32>,
}

impl ObjectTable {
    pub fn insert_app(&mut self, app: App) -> AppId {
        self.last_app_id = self.last_app_id.wrapping_add(1);
        let id = AppId(self.last_app_id);
        self.apps.insert(id, app);
        id
    }

    /// Removes an application. The caller must remove the QPs and revoke the STags that it returns.
    pub fn remove_app(&mut self, id: AppId) -> Option<(Vec<QpId>, MemoryRegistry)> {
        let app = self.apps.remove(&id)?;
        for index in app
            .local_shard()
            .iter()
            .flat_map(|shard| &shard.reserved_indices)
        {
            self.reserved_indices.remove(index);
        }
        Some(app.close())
    }

    pub fn get_app(&mut self, id: AppId) -> Result<&mut App> {
        self.apps.get_mut(&id).ok_or_else(Error::stopped)
    }

    pub fn iter_apps(&self) -> impl Iterator<Item = (AppId, &App)> {
        self.apps.iter().map(|(&id, app)| (id, app))
    }

    /// Delivers `event`, unless the application's session has been closed.
    pub fn notify(&self, id: AppId, event: AsyncEvent) {
        if let Some(app) = self.apps.get(&id) {
            app.notify(event);
        }
    }

    pub fn create_pd(&mut self, ids: &mut IdAllocator, app: AppId) -> Result<PdId> {
        // PD numbers are unique across applications: that isolates their memory from each other.
        let is_used = |id| self.apps.values().any(|app| app.has_pd(PdId(id)));
        let pd = PdId(ids.allocate_id(is_used));
        self.get_app(app)?.insert_pd(pd)?;
        Ok(pd)
    }

    /// Records that `file` identifies the XRC `domain`, if one is given. Returns whether another
    /// application has a domain for that file.
    pub fn open_xrc_file(
        &mut self,
        app: AppId,
        file: FileId,
        domain: Option<PdId>,
    ) -> Result<bool> {
        if let Some(domain) = domain {
            self.get_app(app)?.insert_xrc_file(domain, file)?;
        }
        Ok((self.iter_apps()).any(|(id, other)| id != app && other.has_xrc_file(file)))
    }

    /// Peers name an XRC SRQ by its ID, which is therefore a random 24-bit number. It is unique across
    /// applications, so that a request for another application's SRQ cannot reach one of this one's.
    pub fn create_xrc_srq(
        &mut self,
        ids: &mut IdAllocator,
        shard_count: usize,
        app: AppId,
        attributes: &XrcSrqAttributes,
    ) -> Result<Reply> {
        let srq_count = self.apps.values().map(App::count_srqs).sum();
        check_quota("shared receive queues on this RNIC", srq_count, MAX_SRQS)?;
        let is_used = |id| self.apps.values().any(|app| app.has_srq(SrqId(id)));
        let id = SrqId(ids.allocate_random_id(is_used));
        (self.get_app(app)?).insert_xrc_srq(id, shard_count, attributes)
    }

    pub fn register_mr(
        &mut self,
        ids: &mut IdAllocator,
        shards: &mut Shards,
        app: AppId,
        region: MrAttributes,
        memory: Memory,
    ) -> Result<CallStatus> {
        let owner = self.apps.get(&app).ok_or_else(Error::stopped)?;
        let get_qp_pd = |id| {
            let qp = self.qps.get(&id).filter(|qp| qp.spec().app == app);
            Ok(qp.ok_or_else(|| make_not_found_error("QP", id))?.spec().pd)
        };
        (owner.memory()).check_new_mr(&region, memory.len() as u64, &owner.limits(), get_qp_pd)?;
        let stag = match region.replaces {
            Some(stag) => stag,
            None => self.select_stag(ids, app, region.reserved_stag)?,
        };
        let (entry, guard) =
            (self.get_app(app)?).insert_mr(stag, region, memory, shards.count())?;
        let reply = guard.map_or(Reply::Stag(stag), |guard| Reply::GuardedMr(stag, guard));
        Ok(self.install_stag(shards, &entry, reply))
    }

    pub fn create_mw(
        &mut self,
        ids: &mut IdAllocator,
        shards: &mut Shards,
        app: AppId,
        pd: PdId,
        kind: WindowKind,
        reserved_stag: Option<Stag>,
    ) -> Result<CallStatus> {
        let stag = self.select_stag(ids, app, reserved_stag)?;
        let entry = self.get_app(app)?.insert_mw(stag, pd, kind)?;
        Ok(self.install_stag(shards, &entry, Reply::Stag(stag)))
    }

    /// Deregisters an MR or deallocates an MW.
    pub fn deregister(
        &mut self,
        shards: &mut Shards,
        app: AppId,
        stag: Stag,
    ) -> Result<CallStatus> {
        let entry = self.get_app(app)?.remove_stag(stag)?;
        self.revoke_stag(shards, &entry);
        Ok(CallStatus::reply_after_all_shards(shards, Reply::Done))
    }

    /// Executes [`Request::ReserveStags`](rnic_protocol::Request::ReserveStags).
    pub fn reserve_stags(
        &mut self,
        ids: &mut IdAllocator,
        app: AppId,
        unused_stags: &[Stag],
    ) -> Result<Vec<Stag>> {
        let owner = self.apps.get_mut(&app).ok_or_else(Error::stopped)?;
        let limits = owner.limits();
        let reserved = &mut owner.get_local_shard()?.reserved_indices;
        for index in unused_stags.iter().map(|stag| stag.index()) {
            if reserved.remove(&index) {
                self.reserved_indices.remove(&index);
            }
        }
        let limit = limits.regions + limits.windows + 8 * STAG_BATCH_SIZE as u32;
        check_quota("reserved STags", reserved.len(), limit)?;
        let reserve_stag = |_| {
            let stag = self.allocate_stag(ids)?;
            self.reserved_indices.insert(stag.index());
            (self.get_app(app)?.get_local_shard()?.reserved_indices).insert(stag.index());
            Ok(stag)
        };
        (0..STAG_BATCH_SIZE).map(reserve_stag).collect()
    }

    /// Checks and returns `reserved_stag`, or else allocates an STag.
    fn select_stag(
        &mut self,
        ids: &mut IdAllocator,
        app: AppId,
        reserved_stag: Option<Stag>,
    ) -> Result<Stag> {
        let Some(stag) = reserved_stag else {
            return self.allocate_stag(ids);
        };
        let is_used = self.stag_indices.contains(&stag.index());
        let reserved = &self.get_app(app)?.get_local_shard()?.reserved_indices;
        require(
            !is_used && reserved.contains(&stag.index()),
            format_args!("STag {stag} is in use, or is not reserved for this application"),
        )?;
        Ok(stag)
    }

    /// RFC 5042 §6.1.1: an STag must be unpredictable to a peer.
    fn allocate_stag(&self, ids: &mut IdAllocator) -> Result<Stag> {
        check_quota(
            "MRs and MWs on this RNIC",
            self.stag_indices.len() + self.reserved_indices.len(),
            MAX_STAGS,
        )?;
        let index = ids.allocate_random_id(|index| {
            self.stag_indices.contains(&index) || self.reserved_indices.contains(&index)
        });
        Ok(Stag::new(index, ids.rng().random()))
    }

    fn install_stag(
        &mut self,
        shards: &mut Shards,
        entry: &Arc<StagEntry>,
        reply: Reply,
    ) -> CallStatus {
        self.stag_indices.insert(entry.stag().index());
        shards.broadcast(|| Command::InstallStag(entry.clone()));
        CallStatus::reply_after_all_shards(shards, reply)
    }

    pub fn revoke_stag(&mut self, shards: &mut Shards, entry: &StagEntry) {
        let index = entry.stag().index();
        entry.unbind();
        self.stag_indices.remove(&index);
        shards.broadcast(|| Command::RevokeStag(index));
    }

    /// After the reply, no shard accesses the SRQ or its buffers.
    pub fn destroy_srq(
        &mut self,
        shards: &mut Shards,
        app: AppId,
        id: SrqId,
    ) -> Result<CallStatus> {
        let qps = self.get_app(app)?.destroy_srq(id)?;
        if qps.is_empty() {
            return Ok(CallStatus::DONE);
        }
        for qp in qps.iter().filter_map(|qp| self.qps.get(qp)) {
            // The application has already done this for its local shard.
            if let (QpType::XrcRecv, Some(ShardId::Dataplane(shard))) =
                (qp.spec().qp_type, qp.shard())
            {
                shards.send(
                    shard,
                    Command::Connection(ConnectionCommand::DeselectSrq(qp.spec().id, id)),
                );
            }
        }
        Ok(CallStatus::reply_after_all_shards(shards, Reply::Done))
    }

    pub fn create_qp(
        &mut self,
        ids: &mut IdAllocator,
        app: AppId,
        attributes: &QpInitAttributes,
    ) -> Result<Reply> {
        let id = QpId(ids.allocate_random_id(|id| self.qps.contains_key(&QpId(id))));
        self.insert_qp(app, id, attributes)
    }

    /// Creates a QP with the unused number `id`.
    pub fn insert_qp(
        &mut self,
        app: AppId,
        id: QpId,
        attributes: &QpInitAttributes,
    ) -> Result<Reply> {
        let state = attributes.initial;
        require(
            matches!(state, QpState::Reset | QpState::Init),
            format_args!("the initial QP state is {state:?}, expected Reset or Init"),
        )?;
        check_quota("queue pairs on this RNIC", self.qps.len(), MAX_QPS)?;
        let qp = Qp::new(self.get_app(app)?.allocate_qp(app, id, attributes)?, state);
        let layout = qp.get_layout();
        self.qps.insert(id, qp);
        Ok(Reply::Qp(layout))
    }

    /// Removes a QP that the connection manager has released.
    pub fn remove_qp(&mut self, id: QpId) {
        self.qps.remove(&id);
    }

    /// Looks up a QP number that an application has supplied.
    pub fn get_owned_qp(&mut self, app: AppId, id: QpId) -> Result<&mut Qp> {
        let qp = self.qps.get_mut(&id).filter(|qp| qp.spec().app == app);
        qp.ok_or_else(|| make_not_found_error("QP", id))
    }

    pub fn get_qp(&mut self, id: QpId) -> Option<&mut Qp> {
        self.qps.get_mut(&id)
    }

    /// Yields the QPs from the number `first` on.
    pub fn iter_qps(&self, first: QpId) -> impl Iterator<Item = &Qp> {
        self.qps.range(first..).map(|(_, qp)| qp)
    }

    /// Records that a QP is in the error state, and notifies its application once.
    pub fn mark_qp_failed(&mut self, id: QpId) {
        if let Some(qp) = self.qps.get_mut(&id)
            && qp.replace_state(QpState::Error) != QpState::Error
        {
            let app = qp.spec().app;
            self.notify(app, AsyncEvent::QpFailed(id));
        }
    }

    /// Forwards a shard's asynchronous event to the QP's application.
    pub fn handle_qp_event(&mut self, id: QpId, event: rnic_qp::QpEvent) {
        use rnic_qp::QpEvent as ShardEvent;
        // The event is stale if the QP has been reset since.
        let Some(qp) = self.qps.get_mut(&id).filter(|qp| qp.shard().is_some()) else {
            return;
        };
        let app = qp.spec().app;
        match event {
            ShardEvent::SendQueueError(error) => qp.set_error(Some(error.to_string())),
            ShardEvent::Failed(_) => self.mark_qp_failed(id),
            _ => {}
        }
        let event = match event {
            ShardEvent::Failed(QpFailure::Reported) | ShardEvent::SendQueueError(_) => return,
            ShardEvent::Failed(QpFailure::Access) => AsyncEvent::Qp(id, QpEvent::AccessError),
            ShardEvent::Failed(QpFailure::Request) => AsyncEvent::Qp(id, QpEvent::RequestError),
            ShardEvent::Failed(QpFailure::Fatal) => AsyncEvent::Qp(id, QpEvent::Fatal),
            ShardEvent::LastWqeReached => AsyncEvent::Qp(id, QpEvent::LastReceive),
            ShardEvent::SrqSoftLimitReached => AsyncEvent::Qp(id, QpEvent::ReceiveLimit),
            ShardEvent::SrqLimitReached(srq) => AsyncEvent::SrqLimit(srq),
            ShardEvent::CqOverflow(cq) => AsyncEvent::CqOverflow(cq),
            ShardEvent::LongReceiveWait => AsyncEvent::LongReceiveWait(id),
        };
        self.notify(app, event);
    }
}
