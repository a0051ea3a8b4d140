//! One application's objects, with their reference counts and quotas.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use rnic_protocol::Activity;
use rnic_protocol::{
    AppStatistics, AsyncEvent, ClientInfo, Error, EventSink, Limits, MemoryRegistry, MrAttributes,
    QpInitAttributes, QpState, Reply, Result, XrcSrqAttributes,
};
use rnic_queues::{
    Access, AppId, Bind, CqId, GuardLayout, Memory, PdId, QpId, QpSpec, QpType, QueueAllocator,
    ReceiveLayout, ShardSharing, SrqId, Stag, StagEntry, Wake, WindowKind, XrcSrqTable,
};
use rnic_queues::{Instrumentation, QpFaults};
use slab::Slab;

use super::local_shard::LocalShardState;
use super::queues::{CompletionNotifier, Cq, Srq};
use super::xrc_files::{FileId, XrcFiles};
use crate::ids::IdAllocator;
use rnic_protocol::checks::{check_quota, check_unused, make_not_found_error, require};

pub(crate) struct App {
    client: ClientInfo,
    event_sink: Arc<dyn EventSink>,
    heap: QueueAllocator,
    /// Whether new QPs reject what an iWARP adapter would reject.
    is_strict: bool,
    instrumentation: Option<Arc<Instrumentation>>,
    /// The number of objects in each PD.
    pds: BTreeMap<PdId, usize>,
    memory: MemoryRegistry,
    cqs: BTreeMap<CqId, Cq>,
    srqs: BTreeMap<SrqId, Srq>,
    xrc_srqs: XrcSrqTable,
    xrc_files: XrcFiles,
    /// Indexed by doorbell slot.
    qps: Slab<QpId>,
    local_shard: Option<LocalShardState>,
}

impl App {
    pub fn new(
        client: ClientInfo,
        event_sink: Arc<dyn EventSink>,
        heap: QueueAllocator,
        local_shard: Option<LocalShardState>,
    ) -> Self {
        Self {
            client,
            event_sink,
            heap,
            is_strict: false,
            instrumentation: None,
            pds: BTreeMap::new(),
            memory: MemoryRegistry::default(),
            cqs: BTreeMap::new(),
            srqs: BTreeMap::new(),
            xrc_srqs: XrcSrqTable::default(),
            xrc_files: XrcFiles::default(),
            qps: Slab::new(),
            local_shard,
        }
    }

    /// Frees the objects that no shard refers to by ID, and returns the others.
    pub(super) fn close(self) -> (Vec<QpId>, MemoryRegistry) {
        // The heap goes first, so that the rings are not zeroed under a process that still runs.
        drop(self.heap);
        (
            self.qps.into_iter().map(|(_, qp)| qp).collect(),
            self.memory,
        )
    }

    pub fn limits(&self) -> Limits {
        self.client.limits
    }

    /// Whether the application runs as the RNIC's user.
    pub fn is_owner(&self) -> bool {
        self.client.is_owner
    }

    pub fn local_shard(&self) -> Option<&LocalShardState> {
        self.local_shard.as_ref()
    }

    pub fn get_local_shard(&mut self) -> Result<&mut LocalShardState> {
        (self.local_shard.as_mut())
            .ok_or_else(|| Error::invalid("the application has no local shard"))
    }

    /// Whether the RNIC's own shards lack some of the application's MRs and MWs.
    pub fn needs_export(&self) -> bool {
        self.local_shard().is_some_and(|shard| !shard.is_exported)
    }

    /// The QPs of one CQ or SRQ can be on any shard.
    fn select_sharing(&self, shard_count: usize) -> ShardSharing {
        match (shard_count, &self.local_shard) {
            (1, None) => ShardSharing::OneShard,
            _ => ShardSharing::ManyShards,
        }
    }

    pub fn set_strict(&mut self, is_strict: bool) {
        self.is_strict = is_strict;
    }

    /// Instruments the QPs that are created from now on.
    pub fn instrument(&mut self, faults: QpFaults) -> Result<Reply> {
        let reason = "the application is already instrumented";
        require(self.instrumentation.is_none(), reason)?;
        let (QpFaults { delay, loss, .. }, max_delay) = (faults, QpFaults::MAX_DELAY);
        let reason = format_args!("the fault delay is {delay:?}, but the limit is {max_delay:?}");
        require(delay <= max_delay, reason)?;
        let reason = format_args!("the fault loss is {loss}, and must be from 0 to 1");
        require((0.0..=1.0).contains(&loss), reason)?;
        let activity = self.heap.create_block(Activity::WORD_COUNT)?;
        let layout = activity.layout();
        self.instrumentation = Some(Arc::new(Instrumentation { activity, faults }));
        Ok(Reply::Activity(layout))
    }

    pub fn notify(&self, event: AsyncEvent) {
        self.event_sink.notify(event);
    }

    pub(super) fn has_pd(&self, pd: PdId) -> bool {
        self.pds.contains_key(&pd)
    }

    pub(super) fn insert_pd(&mut self, pd: PdId) -> Result<()> {
        check_quota("protection domains", self.pds.len(), self.limits().pds)?;
        self.pds.insert(pd, 0);
        Ok(())
    }

    pub fn destroy_pd(&mut self, pd: PdId) -> Result<()> {
        check_unused("PD", pd, *self.get_pd_use_count(pd)?)?;
        self.pds.remove(&pd);
        self.xrc_files.remove(pd);
        Ok(())
    }

    pub(super) fn has_xrc_file(&self, file: FileId) -> bool {
        self.xrc_files.contains(file)
    }

    pub(super) fn insert_xrc_file(&mut self, domain: PdId, file: FileId) -> Result<()> {
        self.get_pd_use_count(domain)?;
        self.xrc_files.insert(domain, file)
    }

    fn get_pd_use_count(&mut self, pd: PdId) -> Result<&mut usize> {
        self.pds
            .get_mut(&pd)
            .ok_or_else(|| make_not_found_error("PD", pd))
    }

    pub(super) fn memory(&self) -> &MemoryRegistry {
        &self.memory
    }

    /// The MR must have passed [`MemoryRegistry::check_new_mr`].
    pub(super) fn insert_mr(
        &mut self,
        stag: Stag,
        region: MrAttributes,
        mut memory: Memory,
        shard_count: usize,
    ) -> Result<(Arc<StagEntry>, Option<GuardLayout>)> {
        let guard = (region.is_guarded)
            .then(|| self.heap.add_guard(&mut memory, stag, shard_count))
            .transpose()?;
        *self.get_pd_use_count(region.pd)? += 1;
        if region.replaces.is_some() {
            self.remove_stag(stag)?;
        }
        Ok((self.memory.insert_mr(stag, &region, memory), guard))
    }

    pub(super) fn insert_mw(
        &mut self,
        stag: Stag,
        pd: PdId,
        kind: WindowKind,
    ) -> Result<Arc<StagEntry>> {
        self.memory.check_new_mw(&self.client.limits)?;
        *self.get_pd_use_count(pd)? += 1;
        Ok(self.memory.insert_mw(stag, pd, kind))
    }

    pub fn bind_mw(&self, pd: PdId, qp: QpId, bind: &Bind) {
        self.memory.bind_domain_window(bind, pd, qp);
    }

    pub(super) fn remove_stag(&mut self, stag: Stag) -> Result<Arc<StagEntry>> {
        let entry = self.memory.remove(stag)?;
        *self.get_pd_use_count(entry.pd())? -= 1;
        Ok(entry)
    }

    pub fn has_bound_mws(&self, stag: Stag) -> Result<bool> {
        self.memory.has_bound_mws(stag)
    }

    pub fn unbind_mws_from_qp(&self, qp: QpId) {
        self.memory.unbind_mws_from_qp(qp);
    }

    pub fn merge_invalidation(&self, stag: Stag, is_invalidated: bool) -> Result<bool> {
        self.memory.merge_invalidation(stag, is_invalidated)
    }

    pub fn create_cq(
        &mut self,
        ids: &mut IdAllocator,
        shard_count: usize,
        depth: u32,
        can_notify: bool,
    ) -> Result<Reply> {
        let id = CqId(ids.allocate_id(|id| self.cqs.contains_key(&CqId(id))));
        check_quota("completion queues", self.cqs.len(), self.limits().cqs)?;
        let notifier = can_notify
            .then(|| Arc::new(CompletionNotifier(id, self.event_sink.clone())) as Arc<dyn Wake>);
        let producer =
            (self.heap).create_cq(id, depth, self.select_sharing(shard_count), notifier)?;
        let layout = producer.layout();
        self.cqs.insert(
            id,
            Cq {
                producer,
                use_count: 0,
            },
        );
        Ok(Reply::Cq(id, layout))
    }

    pub fn resize_cq(&mut self, id: CqId, depth: u32) -> Result<Reply> {
        let producer = self.get_cq(id)?.producer.clone();
        Ok(Reply::Cq(id, self.heap.resize_cq(&producer, depth)?))
    }

    pub fn destroy_cq(&mut self, id: CqId) -> Result<()> {
        check_unused("CQ", id, self.get_cq(id)?.use_count)?;
        self.cqs.remove(&id);
        Ok(())
    }

    fn get_cq(&mut self, id: CqId) -> Result<&mut Cq> {
        self.cqs
            .get_mut(&id)
            .ok_or_else(|| make_not_found_error("CQ", id))
    }

    pub fn create_srq(
        &mut self,
        ids: &mut IdAllocator,
        shard_count: usize,
        pd: PdId,
        depth: u32,
        max_sges: u32,
    ) -> Result<Reply> {
        let id = SrqId(ids.allocate_id(|id| self.srqs.contains_key(&SrqId(id))));
        Ok(Reply::Srq(
            id,
            self.insert_srq(id, shard_count, pd, depth, max_sges)?,
        ))
    }

    pub(super) fn has_srq(&self, id: SrqId) -> bool {
        self.srqs.contains_key(&id)
    }

    pub(super) fn count_srqs(&self) -> usize {
        self.srqs.len()
    }

    pub(super) fn insert_xrc_srq(
        &mut self,
        id: SrqId,
        shard_count: usize,
        attributes: &XrcSrqAttributes,
    ) -> Result<Reply> {
        let XrcSrqAttributes {
            pd,
            depth,
            sges,
            domain,
            cq,
            ..
        } = *attributes;
        self.get_pd_use_count(domain)?;
        let producer = self.get_cq(cq)?.producer.clone();
        let layout = self.insert_srq(id, shard_count, pd, depth, sges)?;
        *self.get_pd_use_count(domain)? += 1;
        self.get_cq(cq)?.use_count += 1;
        let consumer = self.get_srq(id)?.consumer.clone();
        (self.xrc_srqs).insert(id, attributes.to_xrc_srq(consumer, producer));
        Ok(Reply::Srq(id, layout))
    }

    fn insert_srq(
        &mut self,
        id: SrqId,
        shard_count: usize,
        pd: PdId,
        depth: u32,
        max_sges: u32,
    ) -> Result<ReceiveLayout> {
        check_quota("shared receive queues", self.srqs.len(), self.limits().srqs)?;
        let consumer = (self.heap).create_rq(depth, max_sges, self.select_sharing(shard_count))?;
        *self.get_pd_use_count(pd)? += 1;
        let layout = consumer.layout();
        self.srqs.insert(
            id,
            Srq {
                consumer,
                pd,
                use_count: 0,
            },
        );
        Ok(layout)
    }

    pub fn get_srq_limit(&mut self, id: SrqId) -> Result<u32> {
        Ok(self.get_srq(id)?.consumer.srq_limit())
    }

    pub fn set_srq_limit(&mut self, id: SrqId, limit: u32) -> Result<()> {
        let consumer = &self.get_srq(id)?.consumer;
        let depth = consumer.depth();
        require(
            limit <= depth,
            format_args!("srq_limit {limit} exceeds max_wr {depth} of SRQ {id}"),
        )?;
        consumer.set_srq_limit(limit);
        Ok(())
    }

    /// Returns the QPs that may have selected the SRQ.
    pub(super) fn destroy_srq(&mut self, id: SrqId) -> Result<Vec<QpId>> {
        let &mut Srq { pd, use_count, .. } = self.get_srq(id)?;
        check_unused("SRQ", id, use_count)?;
        *self.get_pd_use_count(pd)? -= 1;
        self.srqs.remove(&id);
        let Some(srq) = self.xrc_srqs.remove(id) else {
            return Ok(Vec::new());
        };
        *self.get_pd_use_count(srq.domain)? -= 1;
        self.get_cq(srq.cq.id())?.use_count -= 1;
        Ok(self.qps.iter().map(|(_, &qp)| qp).collect())
    }

    fn get_srq(&mut self, id: SrqId) -> Result<&mut Srq> {
        self.srqs
            .get_mut(&id)
            .ok_or_else(|| make_not_found_error("SRQ", id))
    }

    /// Allocates a QP's rings and doorbell slot, and takes references to its PD, CQs and SRQ.
    pub(super) fn allocate_qp(
        &mut self,
        app: AppId,
        id: QpId,
        attributes: &QpInitAttributes,
    ) -> Result<QpSpec> {
        let QpInitAttributes { pd, capacity, .. } = *attributes;
        check_quota("queue pairs", self.qps.len(), self.limits().qps)?;
        self.get_pd_use_count(pd)?;
        let receive = match attributes.srq {
            Some(srq_id) => {
                let is_xrc = matches!(attributes.qp_type, QpType::XrcSend | QpType::XrcRecv);
                require(
                    !is_xrc && !self.xrc_srqs.contains(srq_id),
                    format_args!(
                        "SRQ {srq_id}: an XRC SRQ is not attached to a QP, and an XRC QP has no SRQ"
                    ),
                )?;
                let srq = self.get_srq(srq_id)?;
                require(
                    srq.pd == pd,
                    format_args!("SRQ {srq_id} is in PD {}, but the QP is in PD {pd}", srq.pd),
                )?;
                srq.consumer.clone()
            }
            None => self.heap.create_rq(
                capacity.receives,
                capacity.receive_sges,
                ShardSharing::OneShard,
            )?,
        };
        let spec = QpSpec {
            id,
            qp_type: attributes.qp_type,
            app,
            pd,
            access: match attributes.initial {
                QpState::Init => Access::REMOTE,
                _ => Access::empty(),
            },
            signal_all: attributes.signal_all,
            strict: self.is_strict,
            instrumentation: self.instrumentation.clone(),
            send: (self.heap).create_sq_of_type(
                attributes.qp_type,
                capacity.sends,
                capacity.send_sges,
                capacity.inline,
            )?,
            receive,
            shared: attributes.get_shared_limits(),
            xrc_srqs: (attributes.qp_type == QpType::XrcRecv).then(|| self.xrc_srqs.clone()),
            send_cq: self.get_cq(attributes.send_cq)?.producer.clone(),
            receive_cq: self.get_cq(attributes.receive_cq)?.producer.clone(),
            doorbell: self.qps.insert(id) as u32,
        };
        self.update_use_counts(&spec, |count| *count += 1)?;
        Ok(spec)
    }

    /// Reverses [`Self::allocate_qp`].
    pub fn free_qp(&mut self, spec: &QpSpec) -> Result<()> {
        self.qps.remove(spec.doorbell as usize);
        self.update_use_counts(spec, |count| *count -= 1)?;
        self.memory.unbind_from_qp(spec.id);
        Ok(())
    }

    /// Applies `update` to the use count of a QP's PD, CQs and SRQ.
    fn update_use_counts(&mut self, spec: &QpSpec, update: fn(&mut usize)) -> Result<()> {
        update(self.get_pd_use_count(spec.pd)?);
        update(&mut self.get_cq(spec.send_cq.id())?.use_count);
        update(&mut self.get_cq(spec.receive_cq.id())?.use_count);
        if let Some(shared) = spec.shared {
            update(&mut self.get_srq(shared.srq)?.use_count);
        }
        Ok(())
    }

    /// `endpoint_count` and `listeners` come from the connection manager.
    pub fn get_statistics(
        &self,
        id: AppId,
        endpoint_count: usize,
        listeners: Vec<SocketAddr>,
    ) -> AppStatistics {
        let [mr_count, region_bytes, mw_count] = match &self.local_shard {
            Some(shard) => shard.load_memory_usage(),
            None => self.memory.get_usage(),
        };
        AppStatistics {
            id,
            name: self.client.name.clone(),
            pid: self.client.pid,
            pds: self.pds.len(),
            regions: mr_count as usize,
            region_bytes,
            windows: mw_count as usize,
            cqs: self.cqs.len(),
            srqs: self.srqs.len(),
            qps: self.qps.len(),
            queue_bytes: self.heap.get_used_bytes(),
            endpoints: endpoint_count,
            listeners,
        }
    }
}
