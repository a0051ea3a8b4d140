//! Out-of-band connections: QPs that name their peer with `ibv_modify_qp`, as on InfiniBand.
//!
//! A QP that reaches RTR listens, and connects once. The earlier side's attempt is refused and the
//! later side's is accepted, so a QP that waits needs no timer. Posted work starts one, which
//! repeats the attempt with exponential backoff until `timeout` and `retry_cnt` are exceeded. A UC
//! QP does not fail then: see `unreliable`.

mod connect_queue;
mod path;
mod unreliable;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rnic_iwarp::{MpaParams, PeerMpaParams};
use rnic_protocol::{BY_HAND_PORT, Result};
use rnic_queues::{AppId, QpId, QpType};
use rnic_shard::{CloseReason, Command, ConnId, ListenerId, QpCommand, TcpCommand};

use super::connections::ConnectionTable;
use super::context::CmContext;
use super::sockets::{OutOfBandListeners, OutgoingSocket};
use crate::shards::{Barrier, ShardId};
use connect_queue::ConnectQueue;
pub(super) use path::QpPath;
use path::{decode_private_data, encode_private_data};

/// The listener on [`BY_HAND_PORT`]. Endpoints' listeners have nonzero IDs.
pub(super) const LISTENER: ListenerId = ListenerId(0);
/// The backoff equals the time that work has waited so far, within these bounds.
const MIN_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// The shard that receives the doorbells of QPs without a stream.
const DOORBELL_SHARD: u16 = 0;

/// The state of a QP from RTR until its connection is established or it fails.
struct Setup {
    path: QpPath,
    attempt: Attempt,
    /// The peer's request, held until our own attempt has been refused.
    deferred_request: Option<ConnId>,
    /// Whether we rejected the peer's request in favor of our own attempt.
    is_peer_ready: bool,
    /// When posted work was first seen.
    work_since: Option<Duration>,
    /// This QP's entry in [`OutOfBandManager::timers`].
    timer: Option<Duration>,
    /// Whether the timeout has expired, so that the next failed attempt fails the QP.
    is_last_attempt: bool,
    last_failure: Option<CloseReason>,
    /// In [`Attempt::Dropping`], is passed once the QP's shard has released it.
    release_barrier: Option<Barrier>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Attempt {
    Idle,
    /// In the [`ConnectQueue`], with this sequence number.
    Queued(u64),
    Connecting,
    Accepting,
    /// A shard holds this UC QP, and drops its messages.
    Dropping,
}

pub(super) struct OutOfBandManager {
    default_params: MpaParams,
    /// Every out-of-band QP, until it is reset or destroyed.
    qps: BTreeMap<QpId, QpPath>,
    setups: BTreeMap<QpId, Setup>,
    timers: BTreeSet<(Duration, QpId)>,
    connect_queue: ConnectQueue,
    kernel_listeners: OutOfBandListeners,
}

/// If QP `id` and its peer on `path` can use their local shards, returns their applications.
fn find_local_apps(cx: &mut CmContext, id: QpId, path: &QpPath) -> Option<(AppId, AppId)> {
    let mut find_app =
        |id| Some(cx.objects.get_qp(id)?.spec().app).filter(|&app| cx.shards.has_local(app));
    (find_app(id).zip(find_app(path.remote_qp))).filter(|_| path.local == path.remote)
}

/// If QP `id` reaches its peer on `path` through the kernel's TCP, returns its application.
fn find_socket_app(cx: &mut CmContext, id: QpId, path: &QpPath) -> Option<AppId> {
    let app = cx.objects.get_qp(id)?.spec().app;
    (path.local != path.remote && cx.host.has_access(app)).then_some(app)
}

/// Whether QP `id` may get a connection on one of the RNIC's own shards.
pub(super) fn may_use_dataplane(cx: &mut CmContext, id: QpId, path: &QpPath) -> bool {
    let has_peer = path.local != path.remote || cx.objects.get_qp(path.remote_qp).is_some();
    has_peer
        && find_local_apps(cx, id, path).is_none()
        && !find_socket_app(cx, id, path).is_some_and(|app| cx.shards.has_local(app))
}

fn start_connect(
    cx: &mut CmContext,
    connections: &mut ConnectionTable,
    id: QpId,
    path: &QpPath,
    params: MpaParams,
) -> Result<ConnId, CloseReason> {
    let local = SocketAddr::new(path.local, 0);
    let remote = SocketAddr::new(path.remote, BY_HAND_PORT);
    Ok(if let Some((app, peer)) = find_local_apps(cx, id, path) {
        let listener = Some((peer, LISTENER));
        connections.connect_locally(cx, (app, None), id, (local, remote, params), listener)
    } else if let Some(app) = find_socket_app(cx, id, path) {
        (connections.local.check_capacity(cx, app)).map_err(|_| CloseReason::TooManyConnections)?;
        let outgoing = OutgoingSocket::connect(cx, local, remote);
        let outgoing = outgoing.map_err(|error| CloseReason::from_socket_error(&error))?;
        connections.connect_socket(cx, (app, None), id, (outgoing, remote, params))
    } else {
        connections.connect(cx, None, id, (local, remote, params))
    })
}

impl OutOfBandManager {
    pub fn new(default_params: MpaParams) -> Self {
        Self {
            default_params,
            qps: BTreeMap::new(),
            setups: BTreeMap::new(),
            timers: BTreeSet::new(),
            connect_queue: ConnectQueue::default(),
            kernel_listeners: OutOfBandListeners::default(),
        }
    }

    pub fn contains(&self, id: QpId) -> bool {
        self.qps.contains_key(&id)
    }

    /// Whether the QP is in RTR or RTS, and has yet to connect.
    pub fn is_in_setup(&self, id: QpId) -> bool {
        self.setups.contains_key(&id)
    }

    pub fn deadline(&self) -> Option<Duration> {
        match self.connect_queue.is_runnable() {
            true => Some(Duration::ZERO),
            false => self.timers.first().map(|&(deadline, _)| deadline),
        }
    }

    /// Opens the kernel's listener if QP `id` needs it. [`Self::start_setup`] must follow a success.
    pub fn open_listener(&mut self, cx: &mut CmContext, id: QpId, path: &QpPath) -> Result<()> {
        match find_socket_app(cx, id, path) {
            Some(_) => self.kernel_listeners.open(cx, path.local, LISTENER),
            None => Ok(()),
        }
    }

    /// Returns the application whose QP waits for the MPA Request `peer` on the kernel's TCP.
    pub fn find_socket_target(
        &self,
        cx: &mut CmContext,
        remote: IpAddr,
        peer: &PeerMpaParams,
    ) -> Option<AppId> {
        let (id, remote_qp, _) = decode_private_data(&peer.private_data)?;
        find_socket_app(cx, id, &self.find_path(id, remote, remote_qp)?)
    }

    /// Starts to connect a QP that has reached RTR.
    pub fn start_setup(
        &mut self,
        cx: &mut CmContext,
        connections: &mut ConnectionTable,
        id: QpId,
        path: QpPath,
    ) {
        self.insert_setup(cx, id, path);
        self.queue_attempt(id);
        self.resume_local_peer(cx, connections, id, path);
        self.check_for_work(cx, connections, id);
        self.start_queued_attempts(cx, connections);
    }

    /// Makes QP `id` accept its peer's request.
    fn insert_setup(&mut self, cx: &mut CmContext, id: QpId, path: QpPath) {
        if self.setups.is_empty() {
            let address = SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), BY_HAND_PORT);
            cx.shards.broadcast(|| {
                Command::Tcp(TcpCommand::Listen {
                    id: LISTENER,
                    address,
                    v6_only: false,
                })
            });
        }
        self.connect_queue.add_waiter(path.remote);
        // Only a UC QP that has lost its peer can fail here. It still makes its own attempts.
        let _ = self.open_listener(cx, id, &path);
        if path.local != path.remote {
            self.kernel_listeners.add_waiter(path.local);
        }
        self.qps.insert(id, path);
        let setup = Setup {
            path,
            attempt: Attempt::Idle,
            deferred_request: None,
            is_peer_ready: false,
            work_since: None,
            timer: None,
            is_last_attempt: false,
            last_failure: None,
            release_barrier: None,
        };
        self.setups.insert(id, setup);
    }

    /// Stops connecting a QP that is connected, has failed, or is being released.
    pub fn end_setup(&mut self, cx: &mut CmContext, connections: &mut ConnectionTable, id: QpId) {
        self.replace_attempt(id, Attempt::Idle);
        self.set_timer(id, None);
        let Some(setup) = self.setups.remove(&id) else {
            return;
        };
        if let Some(conn) = setup.deferred_request {
            connections.reject(cx, conn, Vec::new());
        }
        self.connect_queue.remove_waiter(setup.path.remote);
        if setup.path.local != setup.path.remote {
            self.kernel_listeners.remove_waiter(setup.path.local);
        }
        if self.setups.is_empty() {
            cx.shards
                .broadcast(|| Command::Tcp(TcpCommand::Unlisten(LISTENER)));
        }
    }

    /// Removes a QP that is being reset or destroyed.
    pub fn remove(&mut self, cx: &mut CmContext, connections: &mut ConnectionTable, id: QpId) {
        self.end_setup(cx, connections, id);
        self.qps.remove(&id);
    }

    /// Ends the current attempt, and releases its entry or slot in the connect queue.
    fn replace_attempt(&mut self, id: QpId, next: Attempt) {
        let Some(setup) = self.setups.get_mut(&id) else {
            return;
        };
        match std::mem::replace(&mut setup.attempt, next) {
            Attempt::Queued(sequence) => self.connect_queue.cancel(setup.path.remote, sequence),
            Attempt::Connecting => self.connect_queue.finish_handshake(setup.path.remote),
            Attempt::Idle | Attempt::Accepting | Attempt::Dropping => {}
        }
    }

    fn queue_attempt(&mut self, id: QpId) {
        if let Some(setup) = self.setups.get_mut(&id)
            && setup.attempt == Attempt::Idle
        {
            setup.attempt = Attempt::Queued(self.connect_queue.push(setup.path.remote, id));
        }
    }

    fn start_queued_attempts(&mut self, cx: &mut CmContext, connections: &mut ConnectionTable) {
        while let Some(id) = self.connect_queue.pop() {
            let Some(setup) = self.setups.get_mut(&id) else {
                continue;
            };
            setup.attempt = Attempt::Connecting;
            let path = setup.path;
            // A peer on this RNIC that does not wait for this QP would reject the request.
            let may_succeed = path.local != path.remote
                || self.find_path(path.remote_qp, path.local, id).is_some();
            let result = match may_succeed.then(|| self.build_mpa_params(cx, id)).flatten() {
                Some(params) => start_connect(cx, connections, id, &path, params),
                None => Err(CloseReason::Refused),
            };
            if let Err(reason) = result {
                self.handle_failed_attempt(cx, connections, id, &reason);
            }
        }
    }

    /// The path of QP `id`, if it waits for `remote_qp` at `remote`.
    fn find_path(&self, id: QpId, remote: IpAddr, remote_qp: QpId) -> Option<QpPath> {
        let path = self.setups.get(&id)?.path;
        (path.remote == remote && path.remote_qp == remote_qp).then_some(path)
    }

    fn build_mpa_params(&self, cx: &mut CmContext, id: QpId) -> Option<MpaParams> {
        let path = self.setups.get(&id)?.path;
        let is_local = find_local_apps(cx, id, &path).is_some();
        let qp = cx.objects.get_qp(id)?;
        let qp_type = qp.spec().qp_type;
        // UC has no Reads or atomics.
        let get_depth = |depth: u16| {
            if qp_type == QpType::Uc {
                0
            } else {
                depth.max(1)
            }
        };
        Some(MpaParams {
            crc: self.default_params.crc && !is_local,
            revision: 2,
            peer_to_peer: (path.local, id) != (path.remote, path.remote_qp),
            ird: get_depth(qp.ird()),
            ord: get_depth(qp.ord()),
            private_data: encode_private_data(path.remote_qp, id, qp_type)?,
            ib_compat: Some(qp.retry_attributes()),
            traffic_class: path.traffic_class,
            ..self.default_params.clone()
        })
    }

    /// Accepts a request only for a QP that waits for that remote address, QP number and QP type.
    ///
    /// If both ends connect at once, the attempt from the lower address and QP number wins.
    pub fn handle_request(
        &mut self,
        cx: &mut CmContext,
        connections: &mut ConnectionTable,
        conn: ConnId,
        remote: IpAddr,
        peer: &PeerMpaParams,
    ) {
        let target =
            decode_private_data(&peer.private_data).and_then(|(id, remote_qp, qp_type)| {
                let path = self.find_path(id, remote, remote_qp)?;
                cx.objects
                    .get_qp(id)
                    .filter(|qp| qp.spec().qp_type == qp_type)?;
                let order = (path.local, id).cmp(&(remote, remote_qp));
                // A local shard runs only its own application's QPs.
                let is_foreign = matches!(connections.get_shard(conn)?, ShardId::Local(app)
                if cx.objects.get_owned_qp(app, id).is_err());
                (peer.peer_to_peer == order.is_ne() && !is_foreign).then_some((id, order))
            });
        let Some((id, order)) = target else {
            return connections.reject(cx, conn, Vec::new());
        };
        if order.is_eq()
            && let Some(params) = self.build_mpa_params(cx, id)
        {
            return connections.accept_loopback(cx, conn, params);
        }
        let rejected = match self.setups.get_mut(&id) {
            Some(setup) if setup.attempt == Attempt::Connecting && order.is_gt() => {
                setup.deferred_request.replace(conn)
            }
            Some(setup) if matches!(setup.attempt, Attempt::Connecting | Attempt::Accepting) => {
                setup.is_peer_ready = true;
                Some(conn)
            }
            Some(setup) if setup.attempt == Attempt::Dropping => {
                if let Some(previous) = setup.deferred_request.replace(conn) {
                    connections.reject(cx, previous, Vec::new());
                }
                return self.stop_dropping(cx, connections, id);
            }
            _ => return self.accept(cx, connections, conn, id),
        };
        if let Some(conn) = rejected {
            connections.reject(cx, conn, Vec::new());
        }
    }

    fn accept(
        &mut self,
        cx: &mut CmContext,
        connections: &mut ConnectionTable,
        conn: ConnId,
        id: QpId,
    ) {
        if let Some(params) = self.build_mpa_params(cx, id) {
            self.replace_attempt(id, Attempt::Accepting);
            connections.accept(cx, conn, id, params);
        }
    }

    pub fn handle_established(
        &mut self,
        cx: &mut CmContext,
        connections: &mut ConnectionTable,
        id: QpId,
    ) {
        if let Some(setup) = self.setups.get(&id) {
            self.connect_queue
                .record_response(setup.path.remote, cx.now);
        }
        self.end_setup(cx, connections, id);
    }

    /// Handles a connection that was closed before it was established.
    pub fn handle_failed_attempt(
        &mut self,
        cx: &mut CmContext,
        connections: &mut ConnectionTable,
        id: QpId,
        reason: &CloseReason,
    ) {
        let Some(setup) = self.setups.get_mut(&id) else {
            return;
        };
        setup.last_failure = Some(reason.clone());
        let is_peer_ready = std::mem::take(&mut setup.is_peer_ready);
        let deferred_request = setup.deferred_request.take();
        let (remote, is_last_attempt) = (setup.path.remote, setup.is_last_attempt);
        self.replace_attempt(id, Attempt::Idle);
        if matches!(reason, CloseReason::Refused | CloseReason::Rejected(_)) {
            self.connect_queue.record_response(remote, cx.now);
        }
        // The attempt's shard may have got the doorbell, or on a local shard the post itself.
        self.check_for_work(cx, connections, id);
        match deferred_request.filter(|&conn| connections.contains(conn)) {
            Some(conn) => self.accept(cx, connections, conn, id),
            None if is_peer_ready => self.queue_attempt(id),
            None if is_last_attempt => self.fail_setup(cx, connections, id),
            None => {}
        }
    }

    /// Starts a waiting QP's timer if it has posted work, or else subscribes to its doorbell.
    pub fn check_for_work(
        &mut self,
        cx: &mut CmContext,
        connections: &mut ConnectionTable,
        id: QpId,
    ) {
        let setup = self
            .setups
            .get_mut(&id)
            .filter(|setup| setup.work_since.is_none());
        let (Some(setup), Some(qp)) = (setup, cx.objects.get_qp(id)) else {
            return;
        };
        if qp.spec().send.has_unretired() {
            setup.work_since = Some(cx.now);
            return self.handle_timer(cx, connections, id);
        }
        // With a connection in progress, a stream may already own the doorbell.
        if connections.find_by_qp(id).is_none() {
            qp.spec().send.enable_doorbell(DOORBELL_SHARD);
        }
        cx.shards.send(
            usize::from(DOORBELL_SHARD),
            Command::Qp(qp.spec().clone(), QpCommand::WatchDoorbell),
        );
    }

    fn set_timer(&mut self, id: QpId, deadline: Option<Duration>) {
        let Some(setup) = self.setups.get_mut(&id) else {
            return;
        };
        if let Some(previous) = std::mem::replace(&mut setup.timer, deadline) {
            self.timers.remove(&(previous, id));
        }
        self.timers.extend(deadline.map(|deadline| (deadline, id)));
    }

    /// Runs expired timers and starts queued attempts. Returns whether there were any.
    pub fn handle_timeout(
        &mut self,
        cx: &mut CmContext,
        connections: &mut ConnectionTable,
    ) -> bool {
        let is_due = self.deadline().is_some_and(|deadline| deadline <= cx.now);
        while let Some(&(deadline, id)) = self.timers.first()
            && deadline <= cx.now
        {
            self.timers.pop_first();
            self.handle_timer(cx, connections, id);
        }
        self.start_queued_attempts(cx, connections);
        is_due
    }

    /// Repeats the attempt of a QP with posted work, or fails it.
    ///
    /// After the timeout, a remote RNIC that is responding gets one last attempt. So a QP whose
    /// peer is ready never fails for the time that it spent in the connect queue.
    fn handle_timer(&mut self, cx: &mut CmContext, connections: &mut ConnectionTable, id: QpId) {
        let now = cx.now;
        let (Some(setup), Some(qp)) = (self.setups.get_mut(&id), cx.objects.get_qp(id)) else {
            return;
        };
        if setup.attempt == Attempt::Dropping {
            return self.stop_dropping(cx, connections, id);
        }
        let work_since = setup.work_since.unwrap_or(now);
        let mut next = now + (now - work_since).clamp(MIN_BACKOFF, MAX_BACKOFF);
        // A peer that does not answer on a ring or on a connected socket has only been stopped.
        let is_peer_stopped = match connections.find_socket_by_qp(id) {
            Some(socket) => socket.query_info().is_connected,
            None => matches!(qp.shard(), Some(ShardId::Local(_))),
        };
        if qp.spec().qp_type == QpType::Uc {
            setup.is_last_attempt = now >= work_since + unreliable::SETUP_TIMEOUT;
        } else if let Some(timeout) = qp
            .retry_attributes()
            .ack_timeout()
            .filter(|_| !is_peer_stopped)
        {
            let last_response = self.connect_queue.get_last_response(setup.path.remote);
            let response_deadline = work_since.max(last_response) + timeout;
            if now >= response_deadline {
                return self.fail_setup(cx, connections, id);
            }
            setup.is_last_attempt = now >= work_since + timeout;
            next = match setup.is_last_attempt {
                true => response_deadline,
                false => next.min(work_since + timeout),
            };
        }
        self.set_timer(id, Some(next));
        self.queue_attempt(id);
    }

    fn fail_setup(&mut self, cx: &mut CmContext, connections: &mut ConnectionTable, id: QpId) {
        let is_peer_missing = self.setups.get(&id).is_some_and(|Setup { path, .. }| {
            path.local == path.remote && cx.objects.get_qp(path.remote_qp).is_none()
        });
        let (Some(setup), Some(qp)) = (self.setups.get(&id), cx.objects.get_qp(id)) else {
            return;
        };
        if qp.spec().qp_type == QpType::Uc {
            return self.start_dropping(cx, connections, id);
        }
        let QpPath {
            remote, remote_qp, ..
        } = setup.path;
        let mut message = format!(
            "connection timed out after {:.1?}: remote QP {remote_qp} at {remote} did not reach RTR with dest_qp_num {id}",
            qp.retry_attributes().ack_timeout().unwrap_or_default(),
        );
        if let Some(reason) = &setup.last_failure {
            message += &format!(" ({reason})");
        }
        if is_peer_missing && cx.host.has_access(qp.spec().app) {
            message += "; if it is on another RNIC with this host's address, share one RNIC \
                (RNIC_SOCKET and attach.group), or give each its own port.address";
        }
        let remote = SocketAddr::new(remote, BY_HAND_PORT);
        cx.failures
            .record_failure(cx.now, remote, Some(qp.spec()), &message);
        qp.set_error(Some(message));
        self.end_setup(cx, connections, id);
        connections.fail_qp(cx, id, QpCommand::MarkPeerUnreachable);
    }
}
