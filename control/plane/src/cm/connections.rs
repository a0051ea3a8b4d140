//! Tracks each connection from its request to its `Event::Closed`, and sends its shard commands.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use rnic_iwarp::MpaParams;
use rnic_protocol::EndpointId;
use rnic_queues::{AppId, QpId};
use rnic_shard::socket::Socket;
use rnic_shard::{
    CloseReason, Command, ConnId, ConnectionCommand, ConnectionState, ListenerId, PassiveOpen,
    QpCommand,
};

use super::context::CmContext;
use super::local::{INCOMING_SHARD, LocalConnections};
use super::sockets::OutgoingSocket;
use crate::shards::ShardId;

/// The endpoint that gets a connection's events. `None` for an out-of-band connection, and after
/// the endpoint has been closed.
pub(super) type Owner = Option<(AppId, EndpointId)>;

struct Connection {
    shard: ShardId,
    owner: Owner,
    /// `None` before the request is accepted, and after the QP has failed or has been released.
    qp: Option<QpId>,
    /// The local address, remote address and parameters of a connect from a fixed source port. RSS
    /// may assign that flow to another shard, where the connect is then repeated.
    retry_arguments: Option<Box<(SocketAddr, SocketAddr, MpaParams)>>,
    /// The socket of an active open on the kernel's TCP.
    socket: Option<Weak<dyn Socket>>,
    phase: Phase,
}

/// The last event that has been reported for a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Setup,
    Established,
    /// `AsyncEvent::Disconnected` has been delivered ahead of `Event::Closed`.
    PeerDisconnected,
}

pub(super) struct ClosedConnection {
    pub owner: Owner,
    pub qp: Option<QpId>,
    pub phase: Phase,
    pub reason: CloseReason,
}

#[derive(Default)]
pub(super) struct ConnectionTable {
    connections: BTreeMap<ConnId, Connection>,
    by_qp: BTreeMap<QpId, ConnId>,
    pub local: LocalConnections,
}

impl ConnectionTable {
    pub fn contains(&self, conn: ConnId) -> bool {
        self.connections.contains_key(&conn)
    }

    /// The QP's connection, established or not.
    pub fn find_by_qp(&self, qp: QpId) -> Option<ConnId> {
        self.by_qp.get(&qp).copied()
    }

    /// The socket of the QP's active open on the kernel's TCP.
    pub fn find_socket_by_qp(&self, qp: QpId) -> Option<Arc<dyn Socket>> {
        self.connections
            .get(self.by_qp.get(&qp)?)?
            .socket
            .as_ref()?
            .upgrade()
    }

    pub fn get_shard(&self, conn: ConnId) -> Option<ShardId> {
        Some(self.connections.get(&conn)?.shard)
    }

    /// Returns the state and the QP to list for a connection.
    pub fn get_status(&self, conn: ConnId) -> (ConnectionState, Option<QpId>) {
        let Some(connection) = self.connections.get(&conn) else {
            return (ConnectionState::Closing, None);
        };
        let state = match connection.phase {
            Phase::Setup if conn.incoming_shard().is_some() => ConnectionState::Accepting,
            Phase::Setup => ConnectionState::Connecting,
            Phase::Established => ConnectionState::Established,
            Phase::PeerDisconnected => ConnectionState::Closing,
        };
        (state, connection.qp)
    }

    /// Starts an active open on the next shard of the RNIC.
    pub fn connect(
        &mut self,
        cx: &mut CmContext,
        owner: Owner,
        qp: QpId,
        arguments: (SocketAddr, SocketAddr, MpaParams),
    ) -> ConnId {
        let conn = ConnId(cx.ids.allocate_serial());
        let shard = cx.shards.select_next().into();
        self.send_connect(cx, (shard, None), conn, owner, qp, arguments);
        conn
    }

    /// Starts an active open on the local shard of `app`, and joins it to `listener` if there is one.
    pub fn connect_locally(
        &mut self,
        cx: &mut CmContext,
        (app, owner): (AppId, Owner),
        qp: QpId,
        (local, remote, params): (SocketAddr, SocketAddr, MpaParams),
        listener: Option<(AppId, ListenerId)>,
    ) -> ConnId {
        let (conn, local) = (
            ConnId(cx.ids.allocate_serial()),
            self.local.assign_port(local),
        );
        self.send_connect(
            cx,
            (ShardId::Local(app), None),
            conn,
            owner,
            qp,
            (local, remote, params),
        );
        self.local
            .insert_initiator(cx, app, conn, (local, remote), listener);
        conn
    }

    /// Gives the active open on `outgoing` to the local shard of `app`, or else to one of the RNIC's.
    pub fn connect_socket(
        &mut self,
        cx: &mut CmContext,
        (app, owner): (AppId, Owner),
        qp: QpId,
        (outgoing, remote, params): (OutgoingSocket, SocketAddr, MpaParams),
    ) -> ConnId {
        let OutgoingSocket { socket, local } = outgoing;
        let (conn, shard) = (
            ConnId(cx.ids.allocate_serial()),
            cx.shards.select_for_socket(app),
        );
        if shard == ShardId::Local(app) {
            (self.local).insert_socket((app, conn), (local, remote), socket.clone(), None);
        }
        self.send_connect(
            cx,
            (shard, Some(socket)),
            conn,
            owner,
            qp,
            (local, remote, params),
        );
        conn
    }

    /// Gives an incoming connection of `app` to a shard, which then reports its MPA Request.
    pub fn accept_socket(
        &mut self,
        cx: &mut CmContext,
        (app, listener): (AppId, ListenerId),
        (local, remote): (SocketAddr, SocketAddr),
        socket: Arc<dyn Socket>,
    ) {
        let conn = ConnId::incoming(INCOMING_SHARD, cx.ids.allocate_serial());
        let shard = cx.shards.select_for_socket(app);
        if shard == ShardId::Local(app) {
            (self.local).insert_socket(
                (app, conn),
                (local, remote),
                socket.clone(),
                Some(listener),
            );
        }
        let open = PassiveOpen {
            conn,
            listener,
            local,
            remote,
        };
        (cx.shards).send(shard, Command::AcceptSocket(open, Some(socket)));
    }

    /// Whether `conn` runs on a ring in shared memory.
    pub fn has_ring(&self, conn: ConnId) -> bool {
        matches!(self.get_shard(conn), Some(ShardId::Local(_)))
            && self.local.get_socket(conn).is_none()
    }

    fn send_connect(
        &mut self,
        cx: &mut CmContext,
        (shard, socket): (ShardId, Option<Arc<dyn Socket>>),
        conn: ConnId,
        owner: Owner,
        qp: QpId,
        (local, remote, params): (SocketAddr, SocketAddr, MpaParams),
    ) {
        let Some(spec) = cx.objects.get_qp(qp).map(|qp| qp.assign_shard(shard)) else {
            return;
        };
        let connection = Connection {
            shard,
            owner,
            qp: Some(qp),
            retry_arguments: (local.port() != 0 && matches!(shard, ShardId::Dataplane(_)))
                .then(|| Box::new((local, remote, params.clone()))),
            socket: socket.as_ref().map(Arc::downgrade),
            phase: Phase::Setup,
        };
        self.connections.insert(conn, connection);
        self.by_qp.insert(qp, conn);
        let command = QpCommand::Connect {
            conn,
            local,
            remote,
            params,
        };
        let command = match socket {
            Some(_) => Command::ConnectSocket(spec, command, socket),
            None => Command::Qp(spec, command),
        };
        cx.shards.send(shard, command);
    }

    /// Records a connection request that `shard` has received.
    pub fn insert_request(&mut self, shard: ShardId, conn: ConnId, owner: Owner) {
        let connection = Connection {
            shard,
            owner,
            qp: None,
            retry_arguments: None,
            socket: None,
            phase: Phase::Setup,
        };
        self.connections.insert(conn, connection);
    }

    pub fn accept(&mut self, cx: &mut CmContext, conn: ConnId, id: QpId, params: MpaParams) {
        if let Some(connection) = self.connections.get_mut(&conn)
            && let Some(qp) = cx.objects.get_qp(id)
        {
            connection.qp = Some(id);
            self.by_qp.insert(id, conn);
            let qp = qp.assign_shard(connection.shard);
            let command = Command::Qp(qp, QpCommand::Accept { conn, params });
            cx.shards.send(connection.shard, command);
        }
    }

    /// Accepts the request of a QP that is connected to itself. The shard echoes its byte stream.
    pub fn accept_loopback(&mut self, cx: &mut CmContext, conn: ConnId, params: MpaParams) {
        if let Some(connection) = self.connections.get(&conn) {
            let command = ConnectionCommand::AcceptEcho { conn, params };
            cx.shards
                .send(connection.shard, Command::Connection(command));
        }
    }

    pub fn reject(&mut self, cx: &mut CmContext, conn: ConnId, private_data: Vec<u8>) {
        if let Some(connection) = self.connections.remove(&conn) {
            let command = ConnectionCommand::Reject { conn, private_data };
            cx.shards
                .send(connection.shard, Command::Connection(command));
        }
    }

    pub fn disconnect(&mut self, cx: &mut CmContext, conn: ConnId, graceful: bool) {
        if let Some(connection) = self.connections.get_mut(&conn) {
            connection.retry_arguments = None;
            let command = ConnectionCommand::Disconnect { conn, graceful };
            cx.shards
                .send(connection.shard, Command::Connection(command));
        }
    }

    /// Starts a graceful close, and stops reporting the connection's events.
    pub fn abandon(&mut self, cx: &mut CmContext, conn: ConnId) {
        self.disconnect(cx, conn, true);
        if let Some(connection) = self.connections.get_mut(&conn) {
            connection.owner = None;
        }
    }

    /// Unlinks a QP from its connection, so that the connection's later events do not affect it.
    pub fn detach_qp(&mut self, qp: QpId) {
        if let Some(conn) = self.by_qp.remove(&qp)
            && let Some(connection) = self.connections.get_mut(&conn)
        {
            connection.qp = None;
        }
    }

    /// Sends a QP to a shard with a command that closes its connection and flushes its WQEs.
    /// Returns the shard, which keeps the QP until it is released.
    pub fn fail_qp(&mut self, cx: &mut CmContext, id: QpId, command: QpCommand) -> Option<ShardId> {
        let qp = cx.objects.get_qp(id)?;
        let shard = qp.shard().unwrap_or(ShardId::Dataplane(0));
        self.detach_qp(id);
        cx.shards
            .send(shard, Command::Qp(qp.assign_shard(shard), command));
        Some(shard)
    }

    /// Returns the connection's owner and QP.
    pub fn mark_established(&mut self, conn: ConnId) -> Option<(Owner, Option<QpId>)> {
        let connection = self.connections.get_mut(&conn)?;
        (connection.phase, connection.retry_arguments) = (Phase::Established, None);
        Some((connection.owner, connection.qp))
    }

    /// Returns the connection's owner.
    pub fn mark_peer_disconnected(&mut self, conn: ConnId) -> Owner {
        let connection = self.connections.get_mut(&conn)?;
        connection.phase = Phase::PeerDisconnected;
        connection.owner
    }

    /// Removes a closed connection. Returns `None` if it is unknown, or is retried on another shard.
    pub fn handle_closed(
        &mut self,
        cx: &mut CmContext,
        conn: ConnId,
        reason: CloseReason,
    ) -> Option<ClosedConnection> {
        let Connection {
            owner,
            qp,
            retry_arguments,
            phase,
            ..
        } = self.connections.remove(&conn)?;
        let reason = match (reason, qp, retry_arguments) {
            (CloseReason::WrongShard(shard), Some(qp), Some(arguments)) => {
                self.send_connect(
                    cx,
                    (usize::from(shard).into(), None),
                    conn,
                    owner,
                    qp,
                    *arguments,
                );
                return None;
            }
            (CloseReason::WrongShard(_), ..) => CloseReason::Canceled,
            (reason, ..) => reason,
        };
        if let Some(qp) = qp {
            self.by_qp.remove(&qp);
        }
        Some(ClosedConnection {
            owner,
            qp,
            phase,
            reason,
        })
    }
}
