//! Local connections: their two ends, each on the local shard of an attached program.
//!
//! The control plane replaces TCP's handshake. It finds the listener, and allocates a ring for both
//! ends. MPA then runs over that ring as it does over TCP.
//!
//! A local shard's connection on the kernel's TCP has one end here, with a socket in place of a ring.

mod pairs;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rnic_link::Capture;
use rnic_protocol::checks::check_quota;
use rnic_protocol::{ConnectionReport, ConnectionState, Result, ShardReport};
use rnic_queues::{AppId, QpId};
use rnic_shard::socket::Socket;
use rnic_shard::{
    CloseReason, ConnId, Event, ListenerId, MAX_PENDING, QpDisposition, REFUSED_RETRY_TIMEOUT,
    RingCommand, RingId,
};

use super::context::CmContext;
use pairs::PairTable;

/// The shard index in the IDs of incoming local connections.
pub(super) const INCOMING_SHARD: u16 = u16::MAX;
const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// One end, from its first command until its shard has released it.
struct End {
    app: AppId,
    local: SocketAddr,
    remote: SocketAddr,
    ring: Option<RingId>,
    /// It outlives the program's descriptor, so that completed work is delivered after an exit.
    socket: Option<Arc<dyn Socket>>,
    /// Present until a responder has reported the MPA Request.
    listener: Option<ListenerId>,
    /// Whether it has reported [`Event::Closed`].
    is_closed: bool,
}

#[derive(Default)]
pub(crate) struct LocalConnections {
    ends: BTreeMap<ConnId, End>,
    end_counts: BTreeMap<AppId, usize>,
    pairs: PairTable,
    /// The initiators that have found no listener, each with its deadline, oldest first.
    waiting: VecDeque<(Duration, ConnId)>,
    assigned_port_count: u16,
    close_counts: BTreeMap<&'static str, u64>,
}

/// Setup.
impl LocalConnections {
    /// Fails if `app` has too many ends. A stopped or faulty program does not release them.
    pub(super) fn check_capacity(&self, cx: &mut CmContext, app: AppId) -> Result<()> {
        let limit = cx.objects.get_app(app)?.limits().endpoints + MAX_PENDING as u32;
        let count = self.end_counts.get(&app).copied().unwrap_or(0);
        check_quota("local connections", count, limit)
    }

    /// Replaces port 0. The port only labels the connection, so it need not be free.
    pub(super) fn assign_port(&mut self, mut address: SocketAddr) -> SocketAddr {
        if address.port() == 0 {
            self.assigned_port_count = self.assigned_port_count.wrapping_add(1);
            address.set_port(FIRST_EPHEMERAL_PORT | self.assigned_port_count);
        }
        address
    }

    fn insert_end(
        &mut self,
        conn: ConnId,
        app: AppId,
        (local, remote): (SocketAddr, SocketAddr),
    ) -> &mut End {
        *self.end_counts.entry(app).or_default() += 1;
        self.ends.entry(conn).or_insert(End {
            app,
            local,
            remote,
            ring: None,
            socket: None,
            listener: None,
            is_closed: false,
        })
    }

    /// Records the active open `conn`. Without a `listener`, it waits for one.
    pub(super) fn insert_initiator(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        conn: ConnId,
        addresses: (SocketAddr, SocketAddr),
        listener: Option<(AppId, ListenerId)>,
    ) {
        self.insert_end(conn, app, addresses);
        match listener {
            Some(listener) => self.join(cx, conn, listener),
            None => (self.waiting).push_back((cx.now + REFUSED_RETRY_TIMEOUT, conn)),
        }
    }

    /// Records a connection on `socket`. An incoming one has a `listener`.
    pub(super) fn insert_socket(
        &mut self,
        (app, conn): (AppId, ConnId),
        addresses: (SocketAddr, SocketAddr),
        socket: Arc<dyn Socket>,
        listener: Option<ListenerId>,
    ) {
        let end = self.insert_end(conn, app, addresses);
        (end.socket, end.listener) = (Some(socket), listener);
    }

    pub(super) fn get_socket(&self, conn: ConnId) -> Option<&dyn Socket> {
        self.ends.get(&conn)?.socket.as_deref()
    }

    /// Joins the waiting initiators for which `find_listener` now has a result.
    pub(super) fn join_waiting(
        &mut self,
        cx: &mut CmContext,
        find_listener: impl Fn(SocketAddr) -> Option<(AppId, ListenerId)>,
    ) {
        for (deadline, conn) in std::mem::take(&mut self.waiting) {
            match self.ends.get(&conn).map(|end| find_listener(end.remote)) {
                Some(Some(listener)) => self.join(cx, conn, listener),
                Some(None) => self.waiting.push_back((deadline, conn)),
                None => {}
            }
        }
    }

    /// Allocates a ring for the initiator `conn`, and creates its other end.
    fn join(&mut self, cx: &mut CmContext, conn: ConnId, (peer, listener): (AppId, ListenerId)) {
        let can_accept = cx.shards.has_local(peer) && self.check_capacity(cx, peer).is_ok();
        let Some(end) = self.ends.get_mut(&conn) else {
            return;
        };
        let peer_conn = ConnId::incoming(INCOMING_SHARD, cx.ids.allocate_serial());
        let rings = match can_accept {
            true => (self
                .pairs
                .allocate(cx, [(end.app, conn), (peer, peer_conn)]))
            .map_err(|_| CloseReason::NoSharedMemory),
            false => Err(CloseReason::Refused),
        };
        let [ring, peer_ring] = match rings {
            Ok(rings) => rings,
            Err(reason) => {
                return (cx.shards).send_ring_command(end.app, RingCommand::Fail(conn, reason));
            }
        };
        end.ring = Some(ring);
        (cx.shards).send_ring_command(end.app, RingCommand::Attach(conn, ring));
        let (local, remote) = (end.remote, end.local);
        let peer_end = self.insert_end(peer_conn, peer, (local, remote));
        (peer_end.ring, peer_end.listener) = (Some(peer_ring), Some(listener));
        let command = RingCommand::Incoming {
            conn: peer_conn,
            ring: peer_ring,
            listener,
            local,
            remote,
        };
        cx.shards.send_ring_command(peer, command);
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.waiting.front().map(|&(deadline, _)| deadline)
    }

    /// Refuses the initiators that have waited too long. Returns whether there were any.
    pub(super) fn handle_timeout(&mut self, cx: &mut CmContext) -> bool {
        let waiting_count = self.waiting.len();
        while let Some((_, conn)) = self.waiting.pop_front_if(|entry| entry.0 <= cx.now) {
            if let Some(end) = self.ends.get(&conn) {
                let command = RingCommand::Fail(conn, CloseReason::Refused);
                cx.shards.send_ring_command(end.app, command);
            }
        }
        self.waiting.len() < waiting_count
    }
}

/// Events and teardown.
impl LocalConnections {
    /// Returns an event of the local shard of `app` if the connection manager must handle it. The
    /// result names only that application's objects, and has the addresses that were recorded here.
    pub fn filter_event(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        mut event: Event,
        capture: Option<&Capture>,
    ) -> Option<Event> {
        let conn = match event {
            Event::Request { conn, .. }
            | Event::Established { conn, .. }
            | Event::PeerDisconnected { conn, .. }
            | Event::Closed { conn, .. }
            | Event::RingReleased(conn)
            | Event::Captured(conn, _) => conn,
            Event::BadRequest { remote, .. } => {
                let is_source =
                    |end: &End| end.app == app && end.listener.is_some() && end.remote == remote;
                return self.ends.values().rev().any(is_source).then_some(event);
            }
            Event::Qp(qp, _) => return cx.objects.get_owned_qp(app, qp).is_ok().then_some(event),
            Event::Doorbell(_)
            | Event::Datagram(_)
            | Event::Report { .. }
            | Event::Connections { .. } => return None,
        };
        let end = self.ends.get_mut(&conn).filter(|end| end.app == app)?;
        match &mut event {
            Event::Captured(_, captured) => {
                captured.record(capture?, cx.now, end.local, end.remote);
                return None;
            }
            // The connection manager knows the connection until it has closed.
            Event::RingReleased(_) if end.is_closed || end.listener.is_some() => {
                // A responder that never saw the MPA Request may have failed to map the ring.
                if let (Some(_), Some(ring)) = (end.listener, end.ring) {
                    self.pairs.retire(ring.peer.pair);
                }
                self.release_end(cx, conn);
                return None;
            }
            _ if end.is_closed => return None,
            Event::Request {
                listener,
                local,
                remote,
                ..
            } => (*listener, *local, *remote) = (end.listener.take()?, end.local, end.remote),
            Event::Established { local, remote, .. } => (*local, *remote) = (end.local, end.remote),
            Event::Closed { remote, reason, .. } => {
                (end.is_closed, *remote) = (true, end.remote);
                *self.close_counts.entry(reason.label()).or_default() += 1;
                if let (CloseReason::NoSharedMemory, Some(ring)) = (reason, end.ring) {
                    self.pairs.retire(ring.peer.pair);
                }
            }
            _ => {}
        }
        Some(event)
    }

    fn release_end(&mut self, cx: &mut CmContext, conn: ConnId) {
        let Some(end) = self.ends.remove(&conn) else {
            return;
        };
        self.end_counts
            .entry(end.app)
            .and_modify(|count| *count -= 1);
        if let Some(ring) = end.ring {
            self.pairs.release(cx, ring);
        }
    }

    /// Returns the events that the local shard of `app` would report if its QPs were released.
    pub fn create_final_events(&self, app: AppId) -> Vec<Event> {
        let create_events = |(&conn, end): (&ConnId, &End)| {
            let closed = Event::Closed {
                conn,
                remote: end.remote,
                reason: CloseReason::QP_RELEASED,
                qp: QpDisposition::NotRetained,
            };
            [closed, Event::RingReleased(conn)]
        };
        let ends = self.ends.iter().filter(|(_, end)| end.app == app);
        ends.flat_map(create_events).collect()
    }

    /// Removes an application, after its [final events](Self::create_final_events).
    pub fn remove_app(&mut self, cx: &mut CmContext, app: AppId) {
        self.end_counts.remove(&app);
        self.pairs.remove_app(cx, app);
    }
}

/// Statistics.
impl LocalConnections {
    /// Counts a connection that was closed before any shard had it.
    pub(super) fn count_close(&mut self, reason: &CloseReason) {
        *self.close_counts.entry(reason.label()).or_default() += 1;
    }

    pub fn add_counts_to(&self, report: &mut ShardReport) {
        report.connections += self.ends.len() as u64;
        for (&label, count) in &self.close_counts {
            *report.endings.entry(label.into()).or_default() += count;
        }
    }

    pub(super) fn list_ends(
        &self,
        start_index: usize,
        get_status: impl Fn(ConnId) -> (ConnectionState, Option<QpId>),
    ) -> impl Iterator<Item = ConnectionReport> {
        self.ends.iter().skip(start_index).map(move |(&conn, end)| {
            let (state, qp) = get_status(conn);
            let counts = end.ring.and_then(|ring| self.pairs.load_byte_counts(ring));
            let (bytes_sent, bytes_received) = counts.unwrap_or_default();
            let mut report = ConnectionReport {
                conn,
                qp,
                app: qp.and(Some(end.app)),
                local: end.local,
                remote: end.remote,
                state,
                bytes_sent,
                bytes_received,
                retransmissions: 0,
                rtt_ns: 0,
                window_closed: end.ring.is_some_and(|ring| self.pairs.is_backlogged(ring)),
            };
            if let Some(socket) = &end.socket {
                socket.query_info().fill_report(&mut report);
            }
            report
        })
    }
}
