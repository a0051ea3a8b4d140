//! Dispatches requests and shard events to the object table, connection manager and inspector.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rand::RngExt;
use rnic_config::{Config, IpNet};
use rnic_mad::sidr;
use rnic_protocol::{
    AsyncEvent, ClientInfo, ConnectionPage, Cursor, Datagram, Device, Error, ErrorKind, EventSink,
    Inspect, Limits, LocalShardSink, MrAttributes, Reply, Request, Result, SessionInfo, Statistics,
};
use rnic_qp::Counters;
use rnic_queues::{AddressVector, AppId, Memory, QpId, QpType, QueueAllocator, SharedMemory};
use rnic_roce::PortParams;
use rnic_shard::socket::{IncomingSocket, SocketParams, SocketProvider};
use rnic_shard::{Command, DatagramEvent, Event, RingCommand, ShardHandle, ShardParams};

use crate::call::{CallStatus, Continuation, PendingCall};
use crate::cm::{CmContext, ConnectionManager};
use crate::datagram::DatagramManager;
use crate::failure_log::FailureLog;
use crate::host::{HostNetwork, HostSystem};
use crate::ids::IdAllocator;
use crate::inspector::Inspector;
use crate::objects::{App, LocalShardState, ObjectTable};
use crate::shards::{ShardId, Shards};

/// The number of local connections in one page of a listing.
const LOCAL_PAGE_SIZE: usize = 1024;
/// The number of QPs in one page of a listing.
const QP_PAGE_SIZE: usize = 256;

/// The control plane of one RNIC.
pub struct ControlPlane {
    objects: ObjectTable,
    cm: ConnectionManager,
    datagrams: DatagramManager,
    host: HostNetwork,
    inspector: Inspector,
    shards: Shards,
    ids: IdAllocator,
    failures: FailureLog,
    now: Duration,
    mac: [u8; 6],
    /// The LID of applications that do not use the kernel's network.
    lid: u16,
    /// The addresses of a DPDK port.
    port_addresses: Vec<IpNet>,
    local_shard_params: ShardParams,
    /// The message counters of the local shards whose sessions have been closed.
    closed_local_counters: Counters,
}

impl ControlPlane {
    /// `start_time` is the wall-clock time at which the shards' clocks were zero. `seed` must be
    /// secret, because STags and QP numbers are derived from it.
    pub fn new(
        config: &Config,
        mac: [u8; 6],
        shards: Vec<ShardHandle>,
        start_time: SystemTime,
        seed: [u8; 32],
    ) -> Self {
        let mut ids = IdAllocator::new(seed);
        let private_lid = ids.rng().random_range(Device::PRIVATE_LIDS);
        let port_addresses = Vec::from_iter(
            config
                .dpdk_port()
                .into_iter()
                .flat_map(|port| port.address.clone()),
        );
        Self {
            objects: ObjectTable::default(),
            cm: ConnectionManager::new(config),
            datagrams: DatagramManager::default(),
            host: HostNetwork::new(config),
            inspector: Inspector::new(start_time),
            shards: Shards::new(shards, config.faults.is_none()),
            failures: FailureLog::default(),
            now: Duration::ZERO,
            mac,
            lid: Device::derive_lid(&port_addresses).unwrap_or(private_lid),
            port_addresses,
            local_shard_params: crate::params::to_local_shard_params(config),
            closed_local_counters: Counters::default(),
            ids,
        }
    }

    /// Gives an RNIC without a DPDK port the kernel's network. Call it before the first session.
    pub fn set_host_system(&mut self, system: Arc<dyn HostSystem>) {
        self.host.set_system(system);
    }

    /// Gives such an RNIC the kernel's TCP. Each of its shards must have a socket network.
    pub fn set_socket_provider(&mut self, provider: Arc<dyn SocketProvider>) {
        self.host.set_socket_provider(provider);
    }

    /// Handles the result of a passive open on one of the socket provider's listeners.
    pub fn handle_incoming_socket(&mut self, incoming: IncomingSocket) {
        let (cm, cx) = &mut self.borrow_cm();
        cm.handle_incoming_socket(cx, incoming);
    }

    /// Describes the device as a new application sees it.
    fn create_device(&self, uses_host_network: bool, limits: Limits) -> Device {
        let host_addresses = self.host.list_addresses();
        let networks = host_addresses.iter().map(|address| address.network);
        let networks = Vec::from_iter(networks.take(AddressVector::MAX_SOURCE_COUNT));
        let host_lid = Device::derive_lid(&networks);
        match host_addresses.first() {
            Some(first) if uses_host_network => Device {
                guid: Device::derive_guid(Device::derive_mac(first.network.addr())),
                lid: host_lid.unwrap_or(self.lid),
                alternate_lid: Some(self.lid),
                uses_host_network,
                shards: self.shards.count(),
                addresses: networks,
                datagram_mtu: PortParams::new(Vec::new(), Some(first.mtu)).mtu,
                limits,
            },
            _ => Device {
                guid: Device::derive_guid(self.mac),
                lid: self.lid,
                alternate_lid: host_lid,
                uses_host_network,
                shards: self.shards.count(),
                addresses: self.port_addresses.clone(),
                datagram_mtu: self.local_shard_params.datagram.mtu,
                limits,
            },
        }
    }

    fn borrow_cm(&mut self) -> (&mut ConnectionManager, CmContext<'_>) {
        let (cm, _, cx) = self.borrow_managers();
        (cm, cx)
    }

    fn borrow_managers(&mut self) -> (&mut ConnectionManager, &mut DatagramManager, CmContext<'_>) {
        let cx = CmContext {
            now: self.now,
            ids: &mut self.ids,
            shards: &mut self.shards,
            objects: &mut self.objects,
            host: &mut self.host,
            failures: &mut self.failures,
        };
        (&mut self.cm, &mut self.datagrams, cx)
    }

    /// Opens an application's session, and returns its queue heap. It may post work at once.
    ///
    /// With a `local_sink`, the application runs a local shard.
    pub fn open_session(
        &mut self,
        client: ClientInfo,
        event_sink: Arc<dyn EventSink>,
        local_sink: Option<Arc<dyn LocalShardSink>>,
    ) -> Result<(SessionInfo, Arc<SharedMemory>)> {
        let limits = client.limits;
        let port_offset = self.host.check_request(client.host_network)?;
        let device = self.create_device(port_offset.is_some(), limits);
        let mut shard_params = self.local_shard_params.clone();
        shard_params.datagram.addresses = device.addresses.iter().map(IpNet::addr).collect();
        shard_params.datagram.mtu = device.datagram_mtu;
        let sockets = port_offset.map(|port_offset| SocketParams {
            port_offset,
            ..self.host.socket_params()
        });
        let heap = QueueAllocator::new(limits.queue_memory)?;
        let doorbells = (0..self.shards.count()).map(|_| heap.create_doorbell());
        let doorbells = doorbells.collect::<Result<Vec<_>, _>>()?;
        let memory = heap.memory().clone();
        let local_state = (local_sink.as_ref().map(|_| LocalShardState::new(&heap))).transpose()?;
        let local_doorbell = local_state.as_ref().map(|state| &state.doorbell);
        let layouts = (doorbells.iter().chain(local_doorbell)).map(|doorbell| doorbell.layout());
        let layouts = layouts.collect();
        let local_shard =
            (local_state.as_ref()).map(|state| state.create_info(shard_params, sockets, limits));
        let app = (self.objects).insert_app(App::new(client, event_sink, heap, local_state));
        if let Some(port_offset) = port_offset {
            self.host.insert_app(app, port_offset);
        }
        if let Some(sink) = local_sink {
            self.shards.add_local(app, sink);
            if self.inspector.capture().is_some() {
                (self.shards).send_ring_command(app, RingCommand::Capture(true));
            }
        }
        let session_info = SessionInfo {
            app,
            device,
            doorbells: layouts,
            local_shard,
        };
        for (shard, doorbell) in doorbells.into_iter().enumerate() {
            self.shards
                .send(shard, Command::AddDoorbell { app, doorbell });
        }
        Ok((session_info, memory))
    }

    /// Frees all of an application's objects. After the reply, no shard accesses its memory.
    pub fn close_session(&mut self, app: AppId) -> CallStatus {
        if let Some(shard) = self
            .objects
            .get_app(app)
            .ok()
            .and_then(|app| app.local_shard())
        {
            shard.add_counters_to(&mut self.closed_local_counters);
        }
        let Some((qps, memory)) = self.objects.remove_app(app) else {
            return CallStatus::DONE;
        };
        self.shards.remove_local(app);
        let (cm, cx) = &mut self.borrow_cm();
        for qp in qps {
            cm.release_qp(cx, qp);
            cx.objects.remove_qp(qp);
        }
        cm.close_app_endpoints(cx, app);
        for event in cm.local().create_final_events(app) {
            self.handle_local_event(app, event);
        }
        let (cm, datagrams, cx) = &mut self.borrow_managers();
        cm.local().remove_app(cx, app);
        datagrams.remove_app(cx, app);
        for entry in memory.into_entries() {
            self.objects.revoke_stag(&mut self.shards, &entry);
        }
        self.host.remove_app(&mut self.shards, app);
        self.inspector.remove_app(&mut self.shards, app);
        self.shards.broadcast(|| Command::RemoveDoorbell { app });
        CallStatus::reply_after_all_shards(&self.shards, Reply::Done)
    }

    /// Starts to register an MR. The reply is [`Reply::Stag`] or [`Reply::GuardedMr`].
    pub fn register_mr(
        &mut self,
        app: AppId,
        region: MrAttributes,
        memory: Memory,
    ) -> Result<CallStatus> {
        self.objects
            .register_mr(&mut self.ids, &mut self.shards, app, region, memory)
    }

    /// Starts a call. `request` is untrusted input.
    pub fn call(&mut self, app_id: AppId, request: Request) -> Result<CallStatus> {
        let (done, ready) = (|()| CallStatus::DONE, CallStatus::Ready);
        let shard_count = self.shards.count();
        let (cm, datagrams, cx) = &mut self.borrow_managers();
        let app = cx.objects.get_app(app_id)?;
        if let Some(id) = cm.find_udp_endpoint(app_id, &request) {
            return cm.call_udp_endpoint(cx, app_id, id, request);
        }
        match request {
            Request::SetStrict(is_strict) => {
                app.set_strict(is_strict);
                Ok(CallStatus::DONE)
            }
            Request::Instrument(faults) => app.instrument(faults).map(ready),
            // The owner of the port answers these itself. Without a port, the link is down.
            Request::IsLinkUp | Request::WatchPort => Ok(ready(Reply::Flag(false))),
            Request::SelectSource(remote) => cm
                .select_source(cx, app_id, remote)
                .map(Reply::Source)
                .map(ready),

            Request::CreatePd => cx
                .objects
                .create_pd(cx.ids, app_id)
                .map(Reply::Pd)
                .map(ready),
            Request::DestroyPd(pd) => app.destroy_pd(pd).map(done),
            Request::CreateMw(pd, kind) => cx
                .objects
                .create_mw(cx.ids, cx.shards, app_id, pd, kind, None),
            Request::Deregister(stag) => cx.objects.deregister(cx.shards, app_id, stag),
            Request::HasBoundMws(stag) => app.has_bound_mws(stag).map(Reply::Flag).map(ready),

            Request::ReserveStags(unused_stags) => (cx.objects)
                .reserve_stags(cx.ids, app_id, &unused_stags)
                .map(Reply::Stags)
                .map(ready),
            Request::MergeInvalidation(stag, is_invalidated) => app
                .merge_invalidation(stag, is_invalidated)
                .map(Reply::Flag)
                .map(ready),
            Request::ExportMw(pd, kind, stag) => {
                (cx.objects).create_mw(cx.ids, cx.shards, app_id, pd, kind, Some(stag))
            }
            Request::BindMw(pd, qp, bind) => {
                app.bind_mw(pd, qp, &bind);
                Ok(CallStatus::DONE)
            }
            Request::MarkMemoryExported => {
                app.get_local_shard()?.is_exported = true;
                Ok(CallStatus::DONE)
            }

            Request::CreateCq { depth, notify } => {
                app.create_cq(cx.ids, shard_count, depth, notify).map(ready)
            }
            Request::ResizeCq(cq, depth) => app.resize_cq(cq, depth).map(ready),
            Request::DestroyCq(cq) => app.destroy_cq(cq).map(done),
            Request::CreateSrq { pd, depth, sges } => app
                .create_srq(cx.ids, shard_count, pd, depth, sges)
                .map(ready),
            Request::CreateXrcSrq(attributes) => (cx.objects)
                .create_xrc_srq(cx.ids, shard_count, app_id, &attributes)
                .map(ready),
            Request::OpenXrcFile(file, domain) => (cx.objects)
                .open_xrc_file(app_id, file, domain)
                .map(Reply::Flag)
                .map(ready),
            Request::SetSrqLimit(srq, limit) => app.set_srq_limit(srq, limit).map(done),
            Request::SrqLimit(srq) => app.get_srq_limit(srq).map(Reply::Count).map(ready),
            Request::DestroySrq(srq) => cx.objects.destroy_srq(cx.shards, app_id, srq),

            Request::CreateQp(attributes) if attributes.qp_type == QpType::Ud => {
                datagrams.create_qp(cx, app_id, &attributes).map(ready)
            }
            Request::CreateQp(attributes) => {
                cx.objects.create_qp(cx.ids, app_id, &attributes).map(ready)
            }
            Request::ModifyQp(qp, change) => cm.modify_qp(cx, app_id, qp, &change),
            Request::QueryQp(qp) => self.query_qp(app_id, qp),
            Request::HasQp(id) => {
                // The number of a UD QP is all that protects it, so that stays secret.
                let qp_type = cx.objects.get_qp(id).map(|qp| qp.spec().qp_type);
                Ok(ready(Reply::Flag(
                    qp_type.is_some_and(|it| it != QpType::Ud),
                )))
            }
            Request::DestroyQp(qp) => self.destroy_qp(app_id, qp),
            Request::AttachMulticast(qp, group) => datagrams.attach_qp(cx, app_id, qp, group),
            Request::DetachMulticast(qp, group) => datagrams.detach_qp(cx, app_id, qp, group),

            Request::Bind(id, address, v6_only) => cm
                .bind(cx, app_id, id, address, v6_only)
                .map(Reply::Bound)
                .map(ready),
            Request::Listen(id) => cm.listen(cx, app_id, id),
            Request::Connect(id, remote, qp, params) => {
                cm.connect(cx, app_id, id, remote, qp, params)
            }
            Request::Accept(id, qp, params) => cm.accept(cx, app_id, id, qp, params),
            Request::Reject(id, private_data) => cm.reject(cx, app_id, id, private_data).map(done),
            Request::Disconnect(id) => cm.disconnect(cx, app_id, id, true).map(done),
            Request::Abort(id) => cm.disconnect(cx, app_id, id, false).map(done),
            Request::CloseEndpoint(id) => {
                cm.close_endpoint(cx, app_id, id);
                Ok(CallStatus::DONE)
            }
            Request::CreateUdpEndpoint(id)
            | Request::ResolveService(id, ..)
            | Request::AcceptService(id, ..) => cm.call_udp_endpoint(cx, app_id, id, request),

            Request::Inspect(_) if !app.is_owner() => Err(Error::new(
                ErrorKind::Denied,
                "only the user who runs the RNIC may inspect it",
            )),
            Request::Inspect(Inspect::Connections(Cursor { shard, from }))
                if shard == shard_count =>
            {
                let connections = cm
                    .list_local_connections(from as usize)
                    .take(LOCAL_PAGE_SIZE);
                let connections: Vec<_> = connections.collect();
                let next = (connections.len() == LOCAL_PAGE_SIZE).then(|| Cursor {
                    shard,
                    from: from + LOCAL_PAGE_SIZE as u32,
                });
                Ok(ready(Reply::Connections(ConnectionPage {
                    connections,
                    next,
                })))
            }
            Request::Inspect(Inspect::QueuePairs(first)) => {
                let reports = (cx.objects.iter_qps(first).take(QP_PAGE_SIZE))
                    .map(|qp| qp.create_report(cm.get_setup_wait(qp)));
                Ok(ready(Reply::QueuePairs(reports.collect())))
            }
            Request::Inspect(request) => {
                if request == Inspect::ReceiveDatagrams {
                    cx.host.open_datagrams(cx.shards, app_id)?;
                }
                let token = self.ids.allocate_serial();
                self.inspector
                    .handle_request(&mut self.shards, app_id, token, request)
            }
        }
    }

    /// Waits for the QP's shard, so that the status reflects the events that it has pending.
    fn query_qp(&mut self, app: AppId, id: QpId) -> Result<CallStatus> {
        let shard = self.objects.get_owned_qp(app, id)?.shard();
        if let Some(shard) = shard {
            self.shards.send(shard, Command::Barrier);
        }
        Ok(CallStatus::continue_after(
            self.shards.create_barrier(shard),
            Continuation::QueryQp(id),
        ))
    }

    fn destroy_qp(&mut self, app: AppId, id: QpId) -> Result<CallStatus> {
        let spec = self.objects.get_owned_qp(app, id)?.spec().clone();
        let (cm, datagrams, cx) = &mut self.borrow_managers();
        datagrams.remove_qp(cx, app, id);
        let shard = cm.release_qp(cx, id);
        self.objects.remove_qp(id);
        self.objects.get_app(app)?.free_qp(&spec)?;
        Ok(CallStatus::finish_after_shard(&self.shards, shard))
    }

    /// Continues a call after the shards have been polled.
    pub fn resume(&mut self, call: PendingCall) -> CallStatus {
        if !self.shards.have_passed(&call.barrier) {
            return CallStatus::Waiting(call);
        }
        // Events that the shards raised before the barrier reach the application before the reply.
        self.poll(self.now);
        let reply = match call.continuation {
            Continuation::Reply(reply) => return CallStatus::Ready(reply),
            Continuation::DiscardWqes(spec) => {
                if let Ok(app) = self.objects.get_app(spec.app) {
                    app.unbind_mws_from_qp(spec.id);
                }
                spec.send.discard();
                if spec.shared.is_none() {
                    spec.receive.discard();
                }
                return CallStatus::DONE;
            }
            Continuation::QueryQp(id) => {
                let status = self.objects.get_qp(id).map(|qp| qp.get_status());
                Some(status.map_or(Reply::Done, Reply::QpStatus))
            }
            Continuation::Statistics(token) => self.take_statistics(token),
            Continuation::Connections(token) => {
                self.inspector.take_page(token).map(Reply::Connections)
            }
        };
        reply.map_or(CallStatus::Waiting(call), CallStatus::Ready)
    }

    /// Returns the statistics once every shard has reported. The owner of the port adds its counters.
    fn take_statistics(&mut self, token: u64) -> Option<Reply> {
        let mut shards = self.inspector.take_reports(token, self.shards.count())?;
        // The local shards count as part of shard 0.
        let report = shards.first_mut()?;
        let mut local_counters = self.closed_local_counters;
        for shard in self
            .objects
            .iter_apps()
            .filter_map(|(_, app)| app.local_shard())
        {
            shard.add_counters_to(&mut local_counters);
        }
        report.engine += local_counters;
        report.add_engine_drops(&local_counters);
        self.cm.local().add_counts_to(report);
        if let Some(provider) = self.host.socket_provider() {
            provider.add_counts_to(report);
        }
        let applications = self.objects.iter_apps().map(|(id, app)| {
            let (endpoint_count, listeners) = self.cm.get_endpoint_usage(id);
            app.get_statistics(id, endpoint_count, listeners)
        });
        Some(Reply::Statistics(Box::new(Statistics {
            uptime: self.now,
            port: None,
            shards,
            applications: applications.collect(),
            failures: self.failures.list_records(),
        })))
    }

    /// Advances the clock. Call it before [`Self::call`].
    pub fn set_time(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }

    /// Runs expired timers and handles the shards' events. Returns whether there were any.
    pub fn poll(&mut self, now: Duration) -> bool {
        self.set_time(now);
        let (cm, cx) = &mut self.borrow_cm();
        let mut has_progress = cm.handle_timeout(cx);
        for shard in 0..self.shards.count() {
            while let Some(event) = self.shards.next_event(shard) {
                self.handle_event(shard.into(), event);
                has_progress = true;
            }
        }
        has_progress
    }

    /// Handles an event of the local shard of `app`. It is untrusted input.
    pub fn handle_local_event(&mut self, app: AppId, event: Event) {
        let capture = self.inspector.capture().cloned();
        let (cm, datagrams, cx) = &mut self.borrow_managers();
        if let Event::Datagram(event) = event {
            return datagrams.handle_local_event(cx, app, event, capture.as_ref());
        }
        if let Some(event) = cm.local().filter_event(cx, app, event, capture.as_ref()) {
            let initiator = match event {
                Event::Established { conn, .. } if conn.incoming_shard().is_none() => Some(conn),
                _ => None,
            };
            self.handle_event(ShardId::Local(app), event);
            if let Some(conn) = initiator {
                (self.shards).send_ring_command(app, RingCommand::OpenInput(conn));
            }
        }
    }

    fn handle_event(&mut self, shard: ShardId, event: Event) {
        let (cm, cx) = &mut self.borrow_cm();
        match event {
            Event::Request {
                conn,
                listener,
                local,
                remote,
                peer,
            } => cm.handle_request(cx, (conn, shard), listener, (local, remote), peer),
            Event::Established {
                conn,
                local,
                remote,
                peer,
                negotiated,
            } => cm.handle_established(cx, conn, (local, remote), peer, &negotiated),
            Event::Closed {
                conn,
                remote,
                reason,
                qp,
            } => cm.handle_closed(cx, conn, remote, reason, qp),
            Event::PeerDisconnected { conn, reason } => {
                cm.handle_peer_disconnected(cx, conn, &reason)
            }
            Event::Doorbell(qp) => cm.handle_doorbell(cx, qp),
            Event::BadRequest { remote, reason } => self
                .failures
                .record_failure(self.now, remote, None, &reason),
            Event::Qp(qp, event) => self.objects.handle_qp_event(qp, event),
            Event::Datagram(DatagramEvent::QpFailed(id, error))
                if let Some(qp) = cx.objects.get_qp(id) =>
            {
                qp.set_error(Some(error.to_string()))
            }
            Event::Datagram(DatagramEvent::Mad(header, mad)) if sidr::is_cm_class(&mad) => {
                cm.handle_mad(cx, &header, &mad)
            }
            Event::Datagram(DatagramEvent::Mad(header, mad)) => {
                let (local, remote) = (header.destination, header.source);
                let datagram = Datagram { local, remote, mad };
                let readers = self.inspector.iter_datagram_readers();
                for app in readers.filter(|&app| self.host.is_reachable_from(app, remote)) {
                    self.objects
                        .notify(app, AsyncEvent::Datagram(datagram.clone()));
                }
            }
            Event::Report { token, report } => self.inspector.add_report(token, *report),
            Event::Connections {
                token,
                connections,
                next,
            } => {
                if let ShardId::Dataplane(index) = shard {
                    self.inspector.add_page(token, index, connections, next);
                }
            }
            Event::RingReleased(_) | Event::Captured(..) | Event::Datagram(_) => {}
        }
    }

    /// The time at which [`Self::poll`] must be called even if no shard has pending events.
    pub fn deadline(&self) -> Option<Duration> {
        self.cm.deadline()
    }

    /// Stops all listeners, and starts a graceful close of every connection.
    pub fn close_all(&mut self) {
        self.shards.broadcast(|| Command::CloseAll);
    }
}
