//! Sends commands to shards, and tracks which of them have been executed.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rnic_protocol::{LocalCommand, LocalShardSink};
use rnic_queues::AppId;
use rnic_shard::{
    Command, CommandSequence, DatagramCommand, Event, RingCommand, ShardHandle, TcpCommand,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ShardId {
    /// One of the RNIC's own shards, by index.
    Dataplane(usize),
    /// The shard in an attached program. The control plane never waits for it.
    Local(AppId),
}

/// The shard that sends and receives RoCEv2 packets.
pub(crate) const GATEWAY_SHARD: ShardId = ShardId::Dataplane(0);

impl From<usize> for ShardId {
    fn from(index: usize) -> Self {
        Self::Dataplane(index)
    }
}

pub(crate) struct Shards {
    handles: Vec<ShardHandle>,
    /// The sequence number of the last command sent to each shard.
    last_sequences: Vec<CommandSequence>,
    round_robin_index: usize,
    local_sinks: BTreeMap<AppId, Arc<dyn LocalShardSink>>,
    /// False with `[faults]`, which applies to frames: local connections then use TCP.
    allows_rings: bool,
}

/// Is passed once each listed shard has executed the command with the listed sequence number.
#[derive(Debug, Default)]
pub(crate) struct Barrier(Vec<(usize, CommandSequence)>);

impl Shards {
    pub fn new(handles: Vec<ShardHandle>, allows_rings: bool) -> Self {
        let last_sequences = vec![CommandSequence::default(); handles.len()];
        Self {
            handles,
            last_sequences,
            round_robin_index: 0,
            local_sinks: BTreeMap::new(),
            allows_rings,
        }
    }

    /// The number of the RNIC's own shards.
    pub fn count(&self) -> usize {
        self.handles.len()
    }

    /// Selects a shard by round-robin.
    pub fn select_next(&mut self) -> usize {
        self.round_robin_index = (self.round_robin_index + 1) % self.count();
        self.round_robin_index
    }

    /// Selects the shard for a connection of `app` on the kernel's TCP.
    pub fn select_for_socket(&mut self, app: AppId) -> ShardId {
        match self.has_local(app) {
            true => ShardId::Local(app),
            false => self.select_next().into(),
        }
    }

    pub fn add_local(&mut self, app: AppId, sink: Arc<dyn LocalShardSink>) {
        self.local_sinks.insert(app, sink);
    }

    pub fn remove_local(&mut self, app: AppId) {
        self.local_sinks.remove(&app);
    }

    /// Whether the local shard of `app` can carry connections.
    pub fn has_local(&self, app: AppId) -> bool {
        self.allows_rings && self.local_sinks.contains_key(&app)
    }

    /// A local shard gets only the commands for QPs, connections, rings, sockets and datagrams.
    pub fn send(&mut self, shard: impl Into<ShardId>, command: Command) {
        let app = match shard.into() {
            ShardId::Dataplane(index) => {
                return self.last_sequences[index] = self.handles[index].submit(command);
            }
            ShardId::Local(app) => app,
        };
        let mut socket = None;
        let command = match command {
            Command::ConnectSocket(spec, command, new_socket) => {
                socket = new_socket;
                LocalCommand::ConnectSocket(spec.id, spec.access, command)
            }
            Command::AcceptSocket(open, new_socket) => {
                socket = new_socket;
                LocalCommand::AcceptSocket(open)
            }
            Command::Qp(spec, command) => LocalCommand::Qp(spec.id, spec.access, command),
            Command::Connection(command) => LocalCommand::Connection(command),
            Command::Ring(command) => LocalCommand::Ring(command),
            Command::Datagram(command) => LocalCommand::Datagram(command),
            _ => return,
        };
        // Without the descriptor, the shard fails the connection.
        let descriptor = socket.and_then(|socket| socket.as_fd().try_clone_to_owned().ok());
        self.send_local(app, command, Vec::from_iter(descriptor));
    }

    /// Does nothing if the application's session has been closed.
    pub fn send_local(&self, app: AppId, command: LocalCommand, descriptors: Vec<OwnedFd>) {
        if let Some(sink) = self.local_sinks.get(&app) {
            sink.send_command(command, descriptors);
        }
    }

    pub fn send_to_gateway(&mut self, command: DatagramCommand) {
        self.send(GATEWAY_SHARD, Command::Datagram(command));
    }

    /// Starts to receive RoCEv2 packets. Until then they go to the kernel tap, if there is one.
    pub fn enable_datagrams(&mut self) {
        self.send(GATEWAY_SHARD, Command::Tcp(TcpCommand::AcceptDatagrams));
    }

    pub fn send_ring_command(&self, app: AppId, command: RingCommand) {
        self.send_local(app, LocalCommand::Ring(command), Vec::new());
    }

    pub fn broadcast_to_local(&self, command: &RingCommand) {
        (self.local_sinks.keys()).for_each(|&app| self.send_ring_command(app, command.clone()));
    }

    /// Sends a command to each of the RNIC's own shards.
    pub fn broadcast(&mut self, make_command: impl Fn() -> Command) {
        (0..self.count()).for_each(|shard| self.send(shard, make_command()));
    }

    /// Creates a barrier behind all commands sent to `shards` so far.
    pub fn create_barrier(&self, shards: impl IntoIterator<Item: Into<ShardId>>) -> Barrier {
        let with_sequence = |shard| match Into::into(shard) {
            ShardId::Dataplane(index) => Some((index, self.last_sequences[index])),
            ShardId::Local(_) => None,
        };
        Barrier(shards.into_iter().filter_map(with_sequence).collect())
    }

    pub fn create_global_barrier(&self) -> Barrier {
        self.create_barrier(0..self.count())
    }

    pub fn have_passed(&self, barrier: &Barrier) -> bool {
        (barrier.0.iter()).all(|&(shard, sequence)| self.handles[shard].is_applied(sequence))
    }

    pub fn next_event(&mut self, shard: usize) -> Option<Event> {
        self.handles[shard].flush();
        self.handles[shard].pop_event()
    }
}
