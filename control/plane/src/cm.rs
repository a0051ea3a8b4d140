//! The connection manager: endpoints, connections, and the QP transitions that start or end one.
//!
//! A QP is connected either through an endpoint, as with rdma_cm, or out of band (`out_of_band`).
//! Both send their shard commands through the `ConnectionTable`.

mod connections;
mod context;
mod endpoints;
mod local;
mod out_of_band;
mod params;
mod ports;
mod services;
mod sockets;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rnic_config::Config;
use rnic_iwarp::{NegotiatedParams, PeerMpaParams};
use rnic_link::Addresses;
use rnic_protocol::{
    AsyncEvent, BY_HAND_PORT, ConnectionReport, EndpointId, Error, ErrorKind, Params, QpChange,
    QpEvent, QpState, Reply, Request, Result,
};
use rnic_queues::{AppId, QpId, QpType};
use rnic_roce::{CONTROLLED_QKEY, Header};
use rnic_shard::socket::IncomingSocket;
use rnic_shard::{
    CloseReason, Command, ConnId, ConnectionCommand, ListenerId, QpCommand, QpDisposition,
};

use crate::call::{CallStatus, Continuation};
use crate::objects::Qp;
use crate::shards::{GATEWAY_SHARD, ShardId};
use connections::{ClosedConnection, ConnectionTable, Phase};
pub(crate) use context::CmContext;
use endpoints::{EndpointState, EndpointTable};
pub(crate) use local::LocalConnections;
use out_of_band::{OutOfBandManager, QpPath};
use params::{ParamDefaults, check_private_data};
use rnic_protocol::checks::require;
use services::ServiceTable;
use sockets::{OutgoingSocket, describe_connect_error};

pub(crate) struct ConnectionManager {
    addresses: Addresses,
    defaults: ParamDefaults,
    endpoints: EndpointTable,
    connections: ConnectionTable,
    out_of_band: OutOfBandManager,
    services: ServiceTable,
}

/// Requests on endpoints.
impl ConnectionManager {
    pub fn new(config: &Config) -> Self {
        let defaults = ParamDefaults::new(config);
        Self {
            addresses: Addresses::new(&crate::params::to_link_params(config)),
            endpoints: EndpointTable::default(),
            connections: ConnectionTable::default(),
            out_of_band: OutOfBandManager::new(defaults.mpa().clone()),
            services: ServiceTable::default(),
            defaults,
        }
    }

    /// Returns the local address that routes to `remote`.
    pub fn select_source(&self, cx: &CmContext, app: AppId, remote: IpAddr) -> Result<IpAddr> {
        select_source(cx, &self.addresses, app, remote)
    }

    /// Whether a connection to `ip` stays on this machine.
    fn is_local_address(&self, cx: &CmContext, ip: IpAddr) -> bool {
        self.addresses.is_local(ip) || cx.host.is_host_address(ip)
    }

    pub fn bind(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        id: EndpointId,
        address: SocketAddr,
        v6_only: bool,
    ) -> Result<SocketAddr> {
        self.endpoints
            .bind(cx, &self.addresses, (app, id), address, v6_only)
    }

    pub fn listen(&mut self, cx: &mut CmContext, app: AppId, id: EndpointId) -> Result<CallStatus> {
        let status = self.endpoints.listen(cx, app, id)?;
        let find_listener = |address| self.endpoints.find_listener_at(address);
        self.connections.local.join_waiting(cx, find_listener);
        Ok(status)
    }

    pub fn connect(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        id: EndpointId,
        remote: SocketAddr,
        qp: QpId,
        params: Params,
    ) -> Result<CallStatus> {
        let destination = SocketAddr::new(remote.ip().to_canonical(), remote.port());
        let listener = self.endpoints.find_listener_at(destination);
        let may_use_ring = cx.shards.has_local(app)
            && self.is_local_address(cx, destination.ip())
            && destination.port() != BY_HAND_PORT
            && listener.is_none_or(|(peer, _)| cx.shards.has_local(peer));
        let is_on_link = listener.is_some() && self.addresses.is_local(destination.ip());
        let may_use_socket =
            cx.host.has_access(app) && !(listener.is_some() && may_use_ring) && !is_on_link;
        check_private_data(&params.private_data)?;
        self.check_endpoint_qp(cx.objects.get_owned_qp(app, qp)?)?;
        require(
            remote.port() != 0,
            format_args!("cannot connect to {remote}: the port is 0"),
        )?;
        let source = self.select_source(cx, app, remote.ip())?;
        let endpoint = self.endpoints.get_or_create(cx, app, id)?;
        require(
            endpoint.state == EndpointState::Idle,
            format_args!(
                "cannot connect to {remote}: the endpoint is listening or has been connected"
            ),
        )?;
        let local = match endpoint.bound_address {
            Some(bound) if !bound.ip().is_unspecified() => bound,
            bound => SocketAddr::new(source, bound.map_or(0, |bound| bound.port())),
        };
        if may_use_ring || may_use_socket && cx.shards.has_local(app) {
            self.connections.local.check_capacity(cx, app)?;
        } else if cx.objects.get_app(app)?.needs_export() {
            return Ok(CallStatus::Ready(Reply::ExportRequired));
        }
        // Another RNIC of this machine may listen there. If none does, one of this RNIC may yet.
        let outgoing = match may_use_socket.then(|| OutgoingSocket::connect(cx, local, destination))
        {
            Some(Ok(outgoing)) => Some(outgoing).filter(|it| !may_use_ring || !it.has_failed()),
            Some(Err(error)) if !may_use_ring => {
                return Err(describe_connect_error(remote, &error));
            }
            Some(Err(_)) | None => None,
        };
        let (owner, limits) = (Some((app, id)), cx.objects.get_app(app)?.limits());
        let params =
            (self.defaults).to_mpa_params(params, &limits, may_use_ring && outgoing.is_none())?;
        let connections = &mut self.connections;
        let conn = match outgoing {
            Some(outgoing) => {
                connections.connect_socket(cx, (app, owner), qp, (outgoing, destination, params))
            }
            None if may_use_ring => connections.connect_locally(
                cx,
                (app, owner),
                qp,
                (local, destination, params),
                listener,
            ),
            None => connections.connect(cx, owner, qp, (local, destination, params)),
        };
        endpoint.state = EndpointState::Active(conn);
        Ok(CallStatus::DONE)
    }

    pub fn accept(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        id: EndpointId,
        qp: QpId,
        params: Params,
    ) -> Result<CallStatus> {
        let conn = self.get_pending_request(cx, app, id)?;
        let is_local = matches!(self.connections.get_shard(conn), Some(ShardId::Local(_)));
        let limits = cx.objects.get_app(app)?.limits();
        let params =
            self.defaults
                .to_mpa_params(params, &limits, self.connections.has_ring(conn))?;
        self.check_endpoint_qp(cx.objects.get_owned_qp(app, qp)?)?;
        if !is_local && cx.objects.get_app(app)?.needs_export() {
            return Ok(CallStatus::Ready(Reply::ExportRequired));
        }
        self.endpoints
            .set_state(app, id, EndpointState::Active(conn));
        self.connections.accept(cx, conn, qp, params);
        Ok(CallStatus::DONE)
    }

    pub fn reject(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        id: EndpointId,
        private_data: Vec<u8>,
    ) -> Result<()> {
        check_private_data(&private_data)?;
        let conn = self.get_pending_request(cx, app, id)?;
        self.endpoints.set_state(app, id, EndpointState::Closed);
        self.connections.reject(cx, conn, private_data);
        Ok(())
    }

    fn get_pending_request(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        id: EndpointId,
    ) -> Result<ConnId> {
        match self.endpoints.get_or_create(cx, app, id)?.state {
            EndpointState::RequestPending(conn) => Ok(conn),
            EndpointState::Closed => Err(Error::new(
                ErrorKind::PeerGone,
                "the connection request is no longer pending",
            )),
            _ => Err(Error::invalid(
                "the endpoint has no connection request to accept or reject",
            )),
        }
    }

    pub fn disconnect(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        id: EndpointId,
        graceful: bool,
    ) -> Result<()> {
        match self.endpoints.get_or_create(cx, app, id)?.state {
            EndpointState::RequestPending(conn) | EndpointState::Active(conn) => {
                self.connections.disconnect(cx, conn, graceful);
            }
            EndpointState::Closed => {}
            EndpointState::Idle | EndpointState::Listening(_) => {
                return Err(Error::invalid("the endpoint is not connected"));
            }
        }
        Ok(())
    }

    pub fn close_endpoint(&mut self, cx: &mut CmContext, app: AppId, id: EndpointId) {
        if let Some(conn) = self.endpoints.remove(cx, app, id) {
            self.connections.abandon(cx, conn);
        }
    }

    pub fn close_app_endpoints(&mut self, cx: &mut CmContext, app: AppId) {
        self.services.remove_app(cx, app);
        for conn in self.endpoints.remove_app(cx, app) {
            self.connections.abandon(cx, conn);
        }
    }

    /// Returns the application's endpoint count and listening addresses.
    pub fn get_endpoint_usage(&self, app: AppId) -> (usize, Vec<SocketAddr>) {
        let (count, listeners) = self.endpoints.get_usage(app);
        (count + self.services.count_endpoints(app), listeners)
    }

    /// Returns the endpoint of `request` if it is in the UDP port space.
    pub fn find_udp_endpoint(&self, app: AppId, request: &Request) -> Option<EndpointId> {
        self.services.find_target(app, request)
    }

    /// Executes a request on the endpoint `id` of the UDP port space.
    pub fn call_udp_endpoint(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        id: EndpointId,
        request: Request,
    ) -> Result<CallStatus> {
        self.services.call(cx, &self.addresses, (app, id), request)
    }
}

/// Requests on QPs.
impl ConnectionManager {
    fn check_endpoint_qp(&self, qp: &Qp) -> Result<()> {
        let (id, qp_type) = (qp.spec().id, qp.spec().qp_type);
        require(
            qp_type == QpType::Rc,
            format_args!(
                "QP {id} has type {qp_type}, but the connection manager connects only RC QPs"
            ),
        )?;
        self.check_connectable(qp)
    }

    fn check_connectable(&self, qp: &Qp) -> Result<()> {
        let id = qp.spec().id;
        require(
            qp.shard().is_none() && !self.out_of_band.contains(id),
            format_args!("QP {id} is already connected or has failed; reset it first"),
        )?;
        require(
            qp.state() != QpState::Reset,
            format_args!("QP {id} is in the reset state; move it to Init first"),
        )
    }

    /// Validates all of `change` before it applies any of it.
    pub fn modify_qp(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        id: QpId,
        change: &QpChange,
    ) -> Result<CallStatus> {
        let limits = cx.objects.get_app(app)?.limits();
        for (name, requested, limit) in [
            ("IRD (max_dest_rd_atomic)", change.ird, limits.ird),
            ("ORD (max_rd_atomic)", change.ord, limits.ord),
        ] {
            let requested = requested.unwrap_or(0);
            require(
                requested <= limit,
                format_args!("{name} {requested} exceeds the limit of {limit}"),
            )?;
        }
        if let Some(qkey) = change.qkey.filter(|qkey| qkey & CONTROLLED_QKEY != 0)
            && !cx.objects.get_app(app)?.is_owner()
        {
            let message = format_args!(
                "only the user who runs the RNIC may set the controlled Q_Key {qkey:#x}"
            );
            return Err(Error::new(ErrorKind::Denied, message));
        }
        let qp = cx.objects.get_owned_qp(app, id)?;
        let is_ud = qp.spec().qp_type == QpType::Ud;
        if let Some(next) = change.state {
            qp.check_transition(next, self.out_of_band.contains(id))?;
        }
        let mut path = None;
        if let Some(peer) = change.peer {
            require(
                !is_ud,
                format_args!("QP {id} has type UD, and so has no remote QP"),
            )?;
            require(
                change.state == Some(QpState::ReadyToReceive),
                format_args!("QP {id}: the remote QP can be set only in the transition to RTR"),
            )?;
            self.check_connectable(qp)?;
            path = Some(QpPath::resolve(
                peer,
                change.traffic_class,
                |ip| self.is_local_address(cx, ip),
                |ip| self.select_source(cx, app, ip),
            )?);
        }
        let ud_shard = match cx.shards.has_local(app) {
            true => ShardId::Local(app),
            false => GATEWAY_SHARD,
        };
        if (path.is_some_and(|path| out_of_band::may_use_dataplane(cx, id, &path))
            || is_ud && ud_shard == GATEWAY_SHARD)
            && cx.objects.get_app(app)?.needs_export()
        {
            return Ok(CallStatus::Ready(Reply::ExportRequired));
        }
        if let Some(path) = &path {
            self.out_of_band.open_listener(cx, id, path)?;
        }
        let qp = cx.objects.get_owned_qp(app, id)?;
        qp.apply_change(change);
        let shard = qp.shard();
        match change.state {
            Some(QpState::Reset) => return self.reset_qp(cx, app, id),
            Some(QpState::Closing) if qp.state() == QpState::Error => return Ok(CallStatus::DONE),
            Some(QpState::Closing) if let Some(conn) = self.connections.find_by_qp(id) => {
                qp.start_draining();
                self.connections.disconnect(cx, conn, true);
                return Ok(CallStatus::DONE);
            }
            Some(QpState::Error | QpState::Closing) => {
                self.out_of_band.end_setup(cx, &mut self.connections, id);
                let shard = self.connections.fail_qp(cx, id, QpCommand::SetError);
                cx.objects.mark_qp_failed(id);
                return Ok(CallStatus::finish_after_shard(cx.shards, shard));
            }
            None | Some(QpState::Init | QpState::ReadyToReceive | QpState::ReadyToSend) => {}
        }
        if let Some(attributes) = qp.get_ud_attributes() {
            let command = Command::Qp(qp.assign_shard(ud_shard), QpCommand::OpenUd(attributes));
            cx.shards.send(ud_shard, command);
            return Ok(CallStatus::finish_after_shard(cx.shards, Some(ud_shard)));
        }
        if let Some(shard) = shard {
            let command = ConnectionCommand::ModifyQp {
                qp: id,
                access: change.access,
                ord: change.ord,
                retry: Some(qp.retry_attributes()),
            };
            cx.shards.send(shard, Command::Connection(command));
        }
        if let Some(path) = path {
            self.out_of_band
                .start_setup(cx, &mut self.connections, id, path);
        }
        Ok(CallStatus::finish_after_shard(cx.shards, shard))
    }

    fn reset_qp(&mut self, cx: &mut CmContext, app: AppId, id: QpId) -> Result<CallStatus> {
        let shard = self.release_qp(cx, id);
        let qp = cx.objects.get_owned_qp(app, id)?;
        qp.reset();
        let continuation = Continuation::DiscardWqes(Box::new(qp.spec().clone()));
        Ok(CallStatus::continue_after(
            cx.shards.create_barrier(shard),
            continuation,
        ))
    }

    /// Closes a QP's connection, and has its shard release its rings. Returns that shard.
    pub fn release_qp(&mut self, cx: &mut CmContext, id: QpId) -> Option<ShardId> {
        self.out_of_band.remove(cx, &mut self.connections, id);
        self.connections.detach_qp(id);
        let shard = cx.objects.get_qp(id)?.take_shard()?;
        cx.shards
            .send(shard, Command::Connection(ConnectionCommand::ReleaseQp(id)));
        Some(shard)
    }
}

/// Shard events and timers.
impl ConnectionManager {
    pub fn handle_request(
        &mut self,
        cx: &mut CmContext,
        (conn, shard): (ConnId, ShardId),
        listener: ListenerId,
        (local, remote): (SocketAddr, SocketAddr),
        peer: PeerMpaParams,
    ) {
        if listener == out_of_band::LISTENER {
            self.connections.insert_request(shard, conn, None);
            return self.out_of_band.handle_request(
                cx,
                &mut self.connections,
                conn,
                remote.ip(),
                &peer,
            );
        }
        if let Some((app, listener)) = self.endpoints.find_listener(listener)
            && let Some(endpoint) = self.endpoints.insert_request(cx, app, conn)
        {
            self.connections
                .insert_request(shard, conn, Some((app, endpoint)));
            let peer = self.defaults.to_peer_params(peer);
            cx.objects.notify(
                app,
                AsyncEvent::Request {
                    listener,
                    endpoint,
                    local,
                    remote,
                    peer,
                    shard: match shard {
                        ShardId::Dataplane(index) => index,
                        ShardId::Local(_) => 0,
                    },
                },
            );
        } else {
            let private_data = Vec::new();
            let command = ConnectionCommand::Reject { conn, private_data };
            cx.shards.send(shard, Command::Connection(command));
        }
    }

    /// Gives a connection from one of the kernel's listeners to the application that it is for.
    pub fn handle_incoming_socket(&mut self, cx: &mut CmContext, incoming: IncomingSocket) {
        let (params, listener) = (cx.host.socket_params(), incoming.listener);
        let [local, remote] =
            [incoming.local, incoming.remote].map(|it| params.to_program_address(it));
        let (socket, request) = match incoming.result {
            Ok(result) => result,
            Err(reason) => {
                self.connections.local.count_close(&reason);
                return cx.failures.record_failure(cx.now, remote, None, &reason);
            }
        };
        let app = match listener {
            out_of_band::LISTENER => {
                self.out_of_band
                    .find_socket_target(cx, remote.ip(), request.peer())
            }
            _ => self.endpoints.find_listener(listener).map(|(app, _)| app),
        };
        match app.filter(|&app| self.connections.local.check_capacity(cx, app).is_ok()) {
            Some(app) => {
                self.connections
                    .accept_socket(cx, (app, listener), (local, remote), socket)
            }
            None => {
                self.connections.local.count_close(&CloseReason::Canceled);
                let _ = socket.send(&request.reject(&[]), false);
            }
        }
    }

    pub fn handle_established(
        &mut self,
        cx: &mut CmContext,
        conn: ConnId,
        (local, remote): (SocketAddr, SocketAddr),
        peer: PeerMpaParams,
        negotiated: &NegotiatedParams,
    ) {
        let Some((owner, qp)) = self.connections.mark_established(conn) else {
            return;
        };
        match qp {
            Some(id) if self.out_of_band.contains(id) => {
                self.out_of_band
                    .handle_established(cx, &mut self.connections, id);
            }
            Some(id) if let Some(qp) = cx.objects.get_qp(id) => {
                qp.mark_established(negotiated.ird, negotiated.ord);
            }
            _ => {}
        }
        if let Some((app, endpoint)) = owner {
            let peer = self.defaults.to_peer_params(peer);
            cx.objects.notify(
                app,
                AsyncEvent::Established {
                    endpoint,
                    local,
                    remote,
                    peer,
                },
            );
        }
    }

    /// Reports a disconnect, while the QP can still receive the peer's last Sends.
    pub fn handle_peer_disconnected(
        &mut self,
        cx: &mut CmContext,
        conn: ConnId,
        reason: &CloseReason,
    ) {
        if let Some((app, endpoint)) = self.connections.mark_peer_disconnected(conn) {
            cx.objects.notify(
                app,
                AsyncEvent::Disconnected(endpoint, describe_error(reason)),
            );
        }
    }

    pub fn handle_closed(
        &mut self,
        cx: &mut CmContext,
        conn: ConnId,
        remote: SocketAddr,
        reason: CloseReason,
        disposition: QpDisposition,
    ) {
        let Some(ClosedConnection {
            owner,
            qp,
            phase,
            reason,
        }) = self.connections.handle_closed(cx, conn, reason)
        else {
            return;
        };
        let error = describe_error(&reason);
        if let Some(id) = qp {
            apply_disposition(cx, id, disposition, error.clone());
            if disposition == QpDisposition::PeerLost {
                self.out_of_band
                    .handle_peer_lost(cx, &mut self.connections, id);
            }
            if disposition == QpDisposition::NotRetained && self.out_of_band.contains(id) {
                return self.out_of_band.handle_failed_attempt(
                    cx,
                    &mut self.connections,
                    id,
                    &reason,
                );
            }
        }
        if error.is_some() {
            let spec = qp.and_then(|id| Some(cx.objects.get_qp(id)?.spec()));
            cx.failures.record_failure(cx.now, remote, spec, &reason);
        }
        let Some((app, id)) = owner else {
            return;
        };
        // After a failed active open, the endpoint can connect again.
        let state = match phase == Phase::Setup && !id.is_incoming() {
            true => EndpointState::Idle,
            false => EndpointState::Closed,
        };
        self.endpoints.set_state(app, id, state);
        let event = match phase {
            Phase::Setup => AsyncEvent::Failed(id, self.defaults.to_failure(reason)),
            Phase::Established => AsyncEvent::Disconnected(id, error),
            Phase::PeerDisconnected => return,
        };
        cx.objects.notify(app, event);
    }

    pub fn handle_doorbell(&mut self, cx: &mut CmContext, qp: QpId) {
        self.out_of_band
            .check_for_work(cx, &mut self.connections, qp);
    }

    /// Handles a MAD of the communication management class.
    pub fn handle_mad(&mut self, cx: &mut CmContext, header: &Header, mad: &[u8]) {
        self.services.handle_mad(cx, header, mad);
    }

    /// Runs the timers that are due. Returns whether there were any.
    pub fn handle_timeout(&mut self, cx: &mut CmContext) -> bool {
        self.connections.local.handle_timeout(cx)
            | self.services.handle_timeout(cx)
            | self.out_of_band.handle_timeout(cx, &mut self.connections)
    }

    pub fn deadline(&self) -> Option<Duration> {
        let deadlines = [
            self.out_of_band.deadline(),
            self.services.deadline(),
            self.connections.local.deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn local(&mut self) -> &mut LocalConnections {
        &mut self.connections.local
    }

    /// Returns what `qp` waits for, if its connection is being set up.
    pub fn get_setup_wait(&self, qp: &crate::objects::Qp) -> Option<rnic_protocol::QpWait> {
        use rnic_protocol::{ConnectionState, QpWait};
        let id = qp.spec().id;
        let state = (self.connections.find_by_qp(id)).map(|it| self.connections.get_status(it).0);
        match state {
            Some(ConnectionState::Established | ConnectionState::Closing) => None,
            _ if self.out_of_band.is_in_setup(id) => Some(QpWait::PeerRtr),
            Some(ConnectionState::Accepting) => Some(QpWait::PeerRtr),
            Some(ConnectionState::Connecting) => Some(QpWait::Connection),
            None => None,
        }
    }

    /// Yields the ends of the local connections, from the one with index `start_index` on.
    pub fn list_local_connections(
        &self,
        start_index: usize,
    ) -> impl Iterator<Item = ConnectionReport> {
        (self.connections.local).list_ends(start_index, |conn| self.connections.get_status(conn))
    }
}

fn select_source(
    cx: &CmContext,
    addresses: &Addresses,
    app: AppId,
    remote: IpAddr,
) -> Result<IpAddr> {
    let remote = remote.to_canonical();
    let select_on_link = || (addresses.select_source(remote)).map_err(|error| error.to_string());
    (cx.host
        .select_source(app, remote)
        .unwrap_or_else(select_on_link))
    .map_err(|reason| {
        Error::new(
            ErrorKind::NoRoute,
            format_args!("no route to {remote}: {reason}"),
        )
    })
}

/// Returns `None` if either application requested the close.
fn describe_error(reason: &CloseReason) -> Option<String> {
    (!reason.is_orderly()).then(|| reason.to_string())
}

/// Updates a QP whose connection has been closed.
fn apply_disposition(
    cx: &mut CmContext,
    id: QpId,
    disposition: QpDisposition,
    error: Option<String>,
) {
    let Some(qp) = cx.objects.get_qp(id) else {
        return;
    };
    match disposition {
        QpDisposition::NotRetained => _ = qp.take_shard(),
        QpDisposition::PeerLost => {
            qp.set_error(error.or_else(|| Some("the remote QP has disconnected".into())))
        }
        QpDisposition::Failed => qp.set_error(error),
    }
    if qp.finish_draining() {
        let app = qp.spec().app;
        cx.objects.notify(app, AsyncEvent::Qp(id, QpEvent::Drained));
    }
    if disposition == QpDisposition::Failed {
        cx.objects.mark_qp_failed(id);
    }
}
