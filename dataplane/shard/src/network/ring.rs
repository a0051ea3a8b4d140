//! The network of a local shard: rings in the memory that it shares with each of its peers.
//!
//! Each pair of programs has its own doorbells and segments, so a faulty program can disturb only
//! its own connections.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;

use rnic_queues::{
    Doorbell, DoorbellLayout, DoorbellWriter, LayoutError, RingSegment, SharedMemory, Side, Wake,
};

use super::Network;
use crate::connection::{Connection, ConnectionUlp};
use crate::context::ShardContext;
use crate::flow::Flow;
use crate::llp::{Llp, Peer, RingIo, RingLlp};
use crate::polled_set::{PolledRings, PolledSet};
use crate::qp_registry::store_at;
use crate::scheduler::{EntryIndex, Scheduler};
use crate::time::Nanos;
use crate::transport::Transport;
use crate::{CloseReason, Command, ConnId, Event, PeerId, RingCommand, RingId};

type ShardTables<'a> = super::ShardTables<'a, RingLlp>;

/// The size of the memory that holds the doorbells of a pair of local shards.
pub const PEER_MEMORY_LEN: usize = 2 * Doorbell::LEN;

/// Unacknowledged rings are checked after both this time and this many poll iterations. The count
/// keeps a program that shares its core from waking peers that are runnable but not scheduled.
const PROGRESS_CHECK_INTERVAL: Nanos = 25_000;
const POLLS_PER_PROGRESS_CHECK: u32 = 64;

/// The maximum number of rings that one poll iteration reads for their doorbells. The application
/// then replies while their connections are still in the cache, and the replies carry the ACKs.
const RECEIVE_BURST_SIZE: usize = 32;

struct PeerEntry {
    id: PeerId,
    doorbell: Doorbell,
    /// Whether the doorbell has been drained since the last check of unacknowledged rings.
    has_rung: bool,
    peer: Arc<Peer>,
    segments: Vec<Option<RingSegment>>,
    /// The scheduler entry of each slot.
    owners: Vec<Option<EntryIndex>>,
}

impl PeerEntry {
    fn new(
        id: PeerId,
        memory: &Arc<SharedMemory>,
        wake: Arc<dyn Wake>,
    ) -> Result<Self, LayoutError> {
        let get_layout = |side: Side| DoorbellLayout {
            offset: (side as usize * Doorbell::LEN) as u64,
        };
        let peer_layout = get_layout(id.side.to_opposite());
        let doorbell = DoorbellWriter::new(memory, [(peer_layout, wake.clone())])?;
        Ok(Self {
            id,
            doorbell: Doorbell::open(memory, get_layout(id.side))?,
            has_rung: false,
            peer: Arc::new(Peer { doorbell, wake }),
            segments: Vec::new(),
            owners: Vec::new(),
        })
    }
}

/// The connections between a program and the other programs of its RNIC.
pub struct RingNetwork {
    peers: Vec<PeerEntry>,
    polled_rings: PolledSet,
    /// The rung entries that exceeded a burst, in order. An index may be vacant, or may have been reused.
    receive_backlog: VecDeque<EntryIndex>,
    io: RingIo,
    /// The time and the number of poll iterations until the next check of unacknowledged rings.
    next_progress_check: (Nanos, u32),
}

impl Default for RingNetwork {
    fn default() -> Self {
        Self {
            peers: Vec::new(),
            polled_rings: PolledSet::new(),
            receive_backlog: VecDeque::new(),
            io: RingIo::default(),
            next_progress_check: (0, 0),
        }
    }
}

impl RingNetwork {
    fn find_peer(&mut self, id: PeerId) -> Option<&mut PeerEntry> {
        self.peers.iter_mut().find(|entry| entry.id == id)
    }

    /// Adds a connection that has no ring yet.
    fn insert(tables: &mut ShardTables, connection: Connection) -> EntryIndex {
        let is_initiator = connection.id().incoming_shard().is_none();
        let llp = RingLlp::new(tables.scheduler.get_vacant_index(), is_initiator);
        let is_full = tables.connections.len() >= tables.cx.params().max_connections;
        let index = tables.insert(connection, llp);
        if is_full {
            Self::fail(tables, index, CloseReason::TooManyConnections);
        }
        index
    }

    fn fail(tables: &mut ShardTables, index: EntryIndex, reason: CloseReason) {
        let (connection, _) = tables.scheduler[index].expect_iwarp();
        connection.abort(tables.cx, reason);
        tables.scheduler.schedule(index);
    }

    fn attach(&mut self, tables: &mut ShardTables, index: EntryIndex, ring: RingId) {
        let (connection, llp) = tables.scheduler[index].expect_iwarp();
        if connection.is_closed() {
            return;
        }
        let segment_index = (ring.slot / RingSegment::SLOT_COUNT) as usize;
        if let Some(entry) = self.find_peer(ring.peer)
            && let Some(Some(segment)) = entry.segments.get(segment_index)
        {
            let end = segment.open_end(ring.slot, ring.peer.side);
            llp.attach(end, entry.peer.clone(), ring.slot);
            store_at(&mut entry.owners, ring.slot, Some(index));
            // The peer may have rung the doorbell already.
            receive_entry(tables, index);
        } else {
            Self::fail(tables, index, CloseReason::NoSharedMemory);
        }
    }

    fn execute_ring_command(&mut self, tables: &mut ShardTables, command: RingCommand) {
        let find = |conn: ConnId| tables.connections.find(conn);
        match command {
            RingCommand::Attach(conn, ring) if let Some(index) = find(conn) => {
                self.attach(tables, index, ring);
            }
            RingCommand::Fail(conn, reason) if let Some(index) = find(conn) => {
                Self::fail(tables, index, reason);
            }
            RingCommand::PeerGone(conn) if let Some(index) = find(conn) => {
                let (_, llp) = tables.scheduler[index].expect_iwarp();
                llp.mark_peer_gone();
                receive_entry(tables, index);
            }
            RingCommand::OpenInput(conn) if let Some(index) = find(conn) => {
                tables.scheduler[index].expect_iwarp().1.open_input();
                receive_entry(tables, index);
            }
            RingCommand::Attach(..)
            | RingCommand::Fail(..)
            | RingCommand::PeerGone(_)
            | RingCommand::OpenInput(_) => {}
            RingCommand::Incoming {
                conn,
                ring,
                listener,
                local,
                remote,
            } => {
                let flow = Flow::new(local, remote);
                let connection = Connection::new_responder(tables.cx, conn, flow, listener);
                let index = Self::insert(tables, connection);
                self.attach(tables, index, ring);
            }
            RingCommand::RemovePeer(id) => self.peers.retain(|entry| entry.id != id),
            RingCommand::Capture(is_enabled) => tables.cx.set_capturing(is_enabled),
        }
    }

    /// Wakes the peers that have stopped polling while bytes wait for them.
    #[cold]
    fn check_peer_progress(&mut self, scheduler: &mut Scheduler<Transport<RingLlp>>, now: Nanos) {
        self.next_progress_check = (now + PROGRESS_CHECK_INTERVAL, POLLS_PER_PROGRESS_CHECK);
        let is_active = |peer: &Arc<Peer>| {
            (self
                .peers
                .iter()
                .find(|entry| Arc::ptr_eq(&entry.peer, peer)))
            .is_some_and(|entry| entry.has_rung || entry.doorbell.is_rung())
        };
        self.io.unacked_entries.retain(|&index| {
            (scheduler.get_mut(index).and_then(Transport::get_llp))
                .is_some_and(|llp| llp.check_peer_progress(is_active))
        });
        for entry in &mut self.peers {
            entry.has_rung = false;
        }
    }

    /// Reads one burst of the rings whose doorbells have been rung. Returns true if there was work.
    #[inline(always)]
    fn drain_doorbells(&mut self, tables: &mut ShardTables, now: Nanos) -> bool {
        let (mut is_busy, mut count) = (false, 0);
        for entry in &mut self.peers {
            entry.doorbell.drain(|slot| {
                entry.has_rung = true;
                let Some(&Some(index)) = entry.owners.get(slot as usize) else {
                    return;
                };
                count += 1;
                if count <= RECEIVE_BURST_SIZE {
                    self.polled_rings.try_insert(tables, index, now);
                    is_busy |= tables.poll_entry(index);
                } else {
                    self.receive_backlog.push_back(index);
                    is_busy = true;
                }
            });
        }
        is_busy
    }

    #[inline(never)]
    fn receive_from_backlog(&mut self, tables: &mut ShardTables) {
        let count = self.receive_backlog.len().min(RECEIVE_BURST_SIZE);
        for index in self.receive_backlog.drain(..count) {
            tables.poll_entry(index);
        }
    }
}

/// Passes the new input of an entry to its connection, and schedules it.
#[inline(always)]
fn receive_entry(tables: &mut ShardTables, index: EntryIndex) {
    let (connection, llp) = tables.scheduler[index].expect_iwarp();
    llp.receive(ConnectionUlp::new(connection, tables.cx));
    connection.update_credit(llp, tables.cx);
    tables.scheduler.schedule(index);
}

impl PolledRings for ShardTables<'_> {
    fn disable_doorbell(&mut self, index: EntryIndex) -> bool {
        self.scheduler[index].expect_iwarp().1.set_polled(true);
        true
    }

    fn enable_doorbell(&mut self, index: EntryIndex) {
        if let Some(llp) = self.scheduler.get_mut(index).and_then(Transport::get_llp) {
            llp.set_polled(false);
        }
    }

    #[inline(always)]
    fn poll_entry(&mut self, index: EntryIndex) -> bool {
        let has_changed = matches!(self.scheduler.get(index), Some(Transport::Iwarp(_, llp)) if llp.has_changed());
        if has_changed {
            receive_entry(self, index);
        }
        has_changed
    }
}

impl Network for RingNetwork {
    type Llp = RingLlp;

    #[inline(always)]
    fn borrow_io(&mut self, now: Nanos) -> &mut RingIo {
        self.io.now = now;
        &mut self.io
    }

    fn connect(
        &mut self,
        tables: &mut ShardTables,
        flow: Flow,
        create_connection: impl FnOnce(&ShardContext, Flow) -> Connection,
    ) -> Result<EntryIndex, CloseReason> {
        let connection = create_connection(tables.cx, flow);
        Ok(Self::insert(tables, connection))
    }

    #[cold]
    fn remove(&mut self, tables: &mut ShardTables, index: EntryIndex) {
        let (connection, llp) = tables.remove(index);
        if let Some((peer, slot)) = llp.get_slot()
            && let Some(entry) =
                (self.peers.iter_mut()).find(|entry| Arc::ptr_eq(&entry.peer, peer))
        {
            store_at(&mut entry.owners, slot, None);
        }
        llp.abort(&mut &mut self.io);
        tables.cx.post_event(Event::RingReleased(connection.id()));
    }

    fn execute_command(&mut self, tables: &mut ShardTables, command: Command) {
        match command {
            Command::Ring(command) => self.execute_ring_command(tables, command),
            // Without the peer, its connections fail with `CloseReason::NoSharedMemory`.
            Command::AddPeer { peer, memory, wake } => {
                self.peers.extend(PeerEntry::new(peer, &memory, wake).ok());
            }
            Command::AddSegment(peer, index, segment) => {
                if let Some(entry) = self.find_peer(peer) {
                    store_at(&mut entry.segments, index, Some(segment));
                }
            }
            _ => {}
        }
    }

    #[inline(always)]
    fn receive(&mut self, tables: &mut ShardTables) -> bool {
        let now = tables.cx.now();
        let mut is_busy = self.polled_rings.poll(tables, now);
        if self.receive_backlog.is_empty() {
            is_busy |= self.drain_doorbells(tables, now);
        } else {
            self.receive_from_backlog(tables);
            is_busy = true;
        }
        match &mut self.next_progress_check {
            (_, poll_count @ 1..) => *poll_count -= 1,
            (time, 0) if now >= *time => self.check_peer_progress(tables.scheduler, now),
            _ => {}
        }
        is_busy
    }

    fn prepare_to_sleep(&mut self, tables: &mut ShardTables) -> bool {
        self.polled_rings.clear(tables);
        tables.scheduler.ready_count() == 0
            && self.receive_backlog.is_empty()
            && (self.peers.iter()).all(|entry| entry.doorbell.prepare_to_sleep())
    }

    fn clear_sleeping(&mut self) {
        for entry in &self.peers {
            entry.doorbell.cancel_sleep();
        }
    }

    /// Peers use the wakeup sockets of [`Command::AddPeer`], which the shard's owner monitors.
    fn list_readiness_fds(&self) -> Option<Vec<RawFd>> {
        Some(Vec::new())
    }
}
