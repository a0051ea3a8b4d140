//! The shard's TCP endpoints: active and passive opens, and the demultiplexing of segments.

mod flow_map;

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rnic_link::{Link, Transmitter};
use rnic_tcp::{Segment, Stack, TcpContext, TcpParams, receive_in_time_wait, send_reset};

use crate::connection::{Connection, ConnectionUlp};
use crate::flow::Flow;
use crate::llp::{Llp, TcpLlp};
use crate::scheduler::EntryIndex;
use crate::time::Nanos;
use crate::{CloseReason, ListenerId, Listeners};
use flow_map::FlowMap;

/// RFC 6056 §3.2: the largest range is the hardest to guess.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 1024..=u16::MAX;
/// The number of random ports to try before a linear search.
const RANDOM_PORT_ATTEMPTS: usize = 256;

type ShardTables<'a> = crate::network::ShardTables<'a, TcpLlp>;

pub(crate) struct FlowTable {
    stack: Stack,
    flows: FlowMap,
    listeners: Listeners,
    rng: StdRng,
    /// The number of segments that matched no flow and opened none.
    no_connection_drops: u64,
}

impl FlowTable {
    pub fn new(params: &TcpParams, seed: [u8; 32]) -> Self {
        let mut rng = StdRng::from_seed(seed);
        Self {
            stack: Stack::new(params, rng.random()),
            flows: FlowMap::default(),
            listeners: Listeners::default(),
            rng,
            no_connection_drops: 0,
        }
    }

    pub fn listeners_mut(&mut self) -> &mut Listeners {
        &mut self.listeners
    }

    /// Borrows the state that one call into a TCP connection needs.
    #[inline(always)]
    pub fn borrow_io<'a>(&'a mut self, tx: &'a mut Transmitter, now: Nanos) -> TcpContext<'a> {
        let stack = &mut self.stack;
        TcpContext { stack, tx, now }
    }

    /// Returns the number of dropped segments, by metrics label.
    pub fn get_drop_counts(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let own_counts = [("tcp_no_connection", self.no_connection_drops)];
        self.stack.counters().drops().into_iter().chain(own_counts)
    }

    /// Returns the number of retransmissions, by metrics label.
    pub fn get_retransmission_counts(&self) -> impl IntoIterator<Item = (&'static str, u64)> {
        self.stack.counters().retransmissions()
    }

    /// Processes the IP packet `ip`, whose TCP header is at `tcp_offset`.
    #[inline]
    pub fn handle_segment(
        &mut self,
        tx: &mut Transmitter,
        tables: &mut ShardTables,
        flow: Flow,
        ip: &mut [u8],
        tcp_offset: usize,
    ) {
        let Some(segment) = Segment::parse(ip, tcp_offset) else {
            return;
        };
        let Some(index) = self.flows.find(&flow) else {
            return self.handle_unknown_flow(tx, tables, flow, &segment);
        };
        let ShardTables { scheduler, cx, .. } = tables;
        scheduler.prefetch(index);
        let (connection, llp) = scheduler[index].expect_iwarp();
        let io = &mut self.borrow_io(tx, cx.now());
        llp.receive(io, &segment, ConnectionUlp::new(connection, cx));
        scheduler.schedule(index);
    }

    /// Handles an ICMP report that the segment at `sequence` exceeded the path MTU `mtu`.
    pub fn handle_packet_too_big(
        &mut self,
        tables: &mut ShardTables,
        flow: Flow,
        sequence: u32,
        mtu: usize,
    ) {
        if let Some(index) = self.flows.find(&flow) {
            let (_, llp) = tables.scheduler[index].expect_iwarp();
            llp.handle_packet_too_big(tables.cx.now(), sequence, mtu);
            tables.scheduler.schedule(index);
        }
    }

    #[cold]
    fn handle_unknown_flow(
        &mut self,
        tx: &mut Transmitter,
        tables: &mut ShardTables,
        flow: Flow,
        segment: &Segment,
    ) {
        let Flow { local, remote } = flow;
        if receive_in_time_wait(
            &mut self.borrow_io(tx, tables.cx.now()),
            local,
            remote,
            segment,
        ) {
            return;
        }
        match self.listeners.find(local) {
            None if tx.forward_to_kernel(segment.packet()) => {}
            // The peer retransmits the SYN.
            Some(_) if segment.is_connection_request() && tables.cx.mailbox().is_backlogged() => {
                tables.cx.count_backlog_drop();
            }
            Some(listener) if segment.is_connection_request() => {
                if !self.accept_syn(tx, tables, flow, segment, listener) {
                    tables.cx.count_close(&CloseReason::TooManyConnections);
                    send_reset(tx, local, remote, segment);
                }
            }
            _ => {
                self.no_connection_drops += 1;
                send_reset(tx, local, remote, segment);
            }
        }
    }

    /// Starts a passive open. Returns false if there is no capacity for another connection.
    fn accept_syn(
        &mut self,
        tx: &mut Transmitter,
        tables: &mut ShardTables,
        flow: Flow,
        syn: &Segment,
        listener: ListenerId,
    ) -> bool {
        if tables.connections.is_pending_full() {
            self.evict_oldest_pending(tx, tables);
        }
        if !self.reserve_capacity(tx, tables) {
            return false;
        }
        let Some(llp) = TcpLlp::accept(&mut self.borrow_io(tx, tables.cx.now()), flow, syn) else {
            return false;
        };
        let id = (tables.connections).allocate_incoming_id(tables.cx.shard_index());
        let connection = Connection::new_responder(tables.cx, id, flow, listener);
        self.insert(tables, connection, llp);
        true
    }

    /// Starts an active open, from an ephemeral port if the local port of `flow` is 0. Returns the
    /// final flow and its LLP, for [`Self::insert`].
    pub fn connect(
        &mut self,
        link: &mut Link,
        tables: &mut ShardTables,
        mut flow: Flow,
    ) -> Result<(Flow, TcpLlp), CloseReason> {
        if !self.reserve_capacity(link.tx(), tables) {
            return Err(CloseReason::TooManyConnections);
        }
        if flow.local.port() == 0 {
            flow = (self.allocate_ephemeral_port(link, flow)).ok_or(CloseReason::AddressInUse)?;
        } else if !link.owns_flow(flow.local, flow.remote) {
            let owner_shard = link.get_owner_shard(flow.local, flow.remote);
            return Err(CloseReason::WrongShard(owner_shard));
        } else if !self.flows.is_available(flow) {
            return Err(CloseReason::AddressInUse);
        }
        let llp = TcpLlp::connect(&mut self.borrow_io(link.tx(), tables.cx.now()), flow)?;
        Ok((flow, llp))
    }

    /// Returns `flow` with a free local port whose packets are steered to this shard.
    fn allocate_ephemeral_port(&mut self, link: &Link, flow: Flow) -> Option<Flow> {
        let random_ports =
            (0..RANDOM_PORT_ATTEMPTS).map(|_| self.rng.random_range(EPHEMERAL_PORTS));
        (random_ports.chain(EPHEMERAL_PORTS))
            .map(|port| Flow::new(SocketAddr::new(flow.local.ip(), port), flow.remote))
            .find(|&flow| {
                link.owns_flow(flow.local, flow.remote)
                    && !self.listeners.has_port(flow.local.port())
                    && self.flows.is_available(flow)
            })
    }

    /// Adds a connection to all tables, and schedules it.
    pub fn insert(
        &mut self,
        tables: &mut ShardTables,
        connection: Connection,
        llp: TcpLlp,
    ) -> EntryIndex {
        let flow = connection.flow();
        let index = tables.insert(connection, llp);
        self.flows.insert(flow, index);
        index
    }

    /// Removes a closed connection from all tables, and resets it unless TCP has closed.
    #[cold]
    pub fn remove(&mut self, tx: &mut Transmitter, tables: &mut ShardTables, index: EntryIndex) {
        let (connection, llp) = tables.remove(index);
        self.flows.remove(&connection.flow());
        llp.abort(&mut self.borrow_io(tx, tables.cx.now()));
    }

    /// Evicts pending connections until one more connection fits. Returns false if none fits.
    fn reserve_capacity(&mut self, tx: &mut Transmitter, tables: &mut ShardTables) -> bool {
        while tables.connections.len() >= tables.cx.params().max_connections {
            if !self.evict_oldest_pending(tx, tables) {
                return false;
            }
        }
        true
    }

    /// Returns false if no connection is pending.
    fn evict_oldest_pending(&mut self, tx: &mut Transmitter, tables: &mut ShardTables) -> bool {
        let Some(index) = tables.connections.pop_oldest_pending() else {
            return false;
        };
        // Its setup may have completed earlier in this poll iteration.
        if let Some(connection) = tables.scheduler[index].get_connection()
            && !connection.is_established()
        {
            connection.enter_closed(tables.cx, CloseReason::TooManyConnections);
            if tables.remove_socket(index).is_none() {
                self.remove(tx, tables, index);
            }
        }
        true
    }
}
