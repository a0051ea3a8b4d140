//! The local shard of a simulated application, which is polled when its threads would run.

use std::collections::{BTreeMap, VecDeque};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rnic_attach::{LocalQueues, Translation};
use rnic_protocol::{
    AsyncEvent, EventSink, LocalCommand, LocalShardSink, MemoryRegistry, MrAttributes, QpState,
    Reply, Request, SessionInfo, ShardEvent,
};
use rnic_queues::{
    AppId, CqId, Doorbell, Memory, RingEnd, RingSegment, SharedBlock, SharedMemory, Stag, Wake,
};
use rnic_shard::{
    Command, ConnectionCommand, PeerId, QpPrefix, RingCommand, RingNetwork, Shard, ShardHandle,
};

use crate::wake_flag::WakeFlag;

/// The number of poll iterations that follow a command, as in an attached program.
const POLLS_PER_COMMAND: usize = 2;

/// Maps each event of a local shard to the events that the control plane gets.
pub(crate) type EventFilter = Box<dyn FnMut(ShardEvent) -> Vec<ShardEvent>>;

/// Replaces the wakeup sockets: the flag of the shard on each side of a pair, until its peer takes it.
pub(crate) type PeerWakeups = Arc<Mutex<BTreeMap<PeerId, Arc<WakeFlag>>>>;

fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("the mutex is not poisoned")
}

/// Replaces the socket on which an application receives its shard's commands.
pub(crate) struct CommandQueue {
    commands: Mutex<VecDeque<(LocalCommand, Vec<OwnedFd>)>>,
    awake: Arc<WakeFlag>,
    peer_wakeups: PeerWakeups,
}

impl CommandQueue {
    pub fn new(peer_wakeups: PeerWakeups) -> Arc<Self> {
        Arc::new(Self {
            commands: Mutex::default(),
            awake: WakeFlag::new_awake(),
            peer_wakeups,
        })
    }
}

impl LocalShardSink for CommandQueue {
    fn send_command(&self, command: LocalCommand, descriptors: Vec<OwnedFd>) {
        if let LocalCommand::AddPeer(peer) | LocalCommand::AddDatagramLink(peer, _) = command {
            lock_mutex(&self.peer_wakeups).insert(peer, self.awake.clone());
        }
        lock_mutex(&self.commands).push_back((command, descriptors));
    }
}

struct CompletionWaker(CqId, Arc<dyn EventSink>);

impl Wake for CompletionWaker {
    fn wake(&self) {
        self.1.notify(AsyncEvent::Completion(self.0));
    }
}

/// The memory that a local shard shares with one peer.
#[derive(Clone)]
pub struct PeerMemory {
    /// The doorbells of both sides.
    pub doorbells: Memory,
    /// The headers and buffers of the rings.
    pub segments: Vec<Memory>,
}

fn to_memory(mapping: Arc<SharedMemory>) -> Memory {
    let len = mapping.len();
    Memory::shared(mapping, 0, len).expect("the range is the whole mapping")
}

pub(crate) struct LocalShard {
    /// Whether the application's process is stopped, as by SIGSTOP.
    pub is_stopped: bool,
    pub event_filter: EventFilter,
    pub peers: BTreeMap<PeerId, PeerMemory>,
    /// The memory of the newest datagram link to each prefix.
    pub datagram_links: BTreeMap<QpPrefix, Memory>,
    gateway_waker: Arc<WakeFlag>,
    /// The socket on which the gateway wakes this shard.
    gateway_socket: Option<UnixStream>,
    app: AppId,
    shard: Shard<RingNetwork>,
    handle: ShardHandle,
    queues: LocalQueues,
    registry: MemoryRegistry,
    command_queue: Arc<CommandQueue>,
    /// The events that have been taken from `handle` or did not come from the shard.
    events: Vec<ShardEvent>,
    event_sink: Arc<dyn EventSink>,
    counters: SharedBlock,
}

impl LocalShard {
    pub fn new(
        session: &SessionInfo,
        heap: &Arc<SharedMemory>,
        command_queue: Arc<CommandQueue>,
        event_sink: Arc<dyn EventSink>,
        gateway_waker: Arc<WakeFlag>,
    ) -> Self {
        let info = (session.local_shard.as_ref()).expect("the configuration has no [faults]");
        let (app, index) = (session.app, session.device.shards);
        let (mut shard, handle) = Shard::new(
            index as u16,
            info.params.clone(),
            RingNetwork::default(),
            command_queue.awake.clone(),
            Arc::new(WakeFlag::default()),
        );
        let doorbell = Doorbell::open(heap, session.doorbells[index]).expect("the layout is valid");
        shard.execute(Duration::ZERO, Command::AddDoorbell { app, doorbell });
        Self {
            is_stopped: false,
            event_filter: Box::new(|event| vec![event]),
            peers: BTreeMap::new(),
            datagram_links: BTreeMap::new(),
            gateway_waker,
            gateway_socket: None,
            app,
            shard,
            handle,
            queues: LocalQueues::new(app, heap.clone()),
            registry: MemoryRegistry::default(),
            command_queue,
            events: Vec::new(),
            event_sink,
            counters: SharedBlock::open(heap, info.counters).expect("the layout is valid"),
        }
    }

    pub fn waker(&self) -> Arc<dyn Wake> {
        self.command_queue.awake.clone()
    }

    pub fn connection_count(&self) -> usize {
        self.shard.connection_count()
    }

    pub fn count_pending_commands(&self) -> usize {
        lock_mutex(&self.command_queue.commands).len()
    }

    pub fn is_busy(&self) -> bool {
        let queue = &self.command_queue;
        !self.is_stopped && (queue.awake.is_set() || !lock_mutex(&queue.commands).is_empty())
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.shard.deadline().filter(|_| !self.is_stopped)
    }

    /// Executes at most one command, and polls the shard if it is awake or has an expired timer.
    pub fn poll(&mut self, now: Duration) {
        if !self.is_stopped {
            self.execute_next_command(now);
            if let Some(socket) = &mut self.gateway_socket
                && socket.read(&mut [0; 64]).is_ok_and(|len| len > 0)
            {
                self.command_queue.awake.wake();
            }
            self.command_queue.awake.poll_shard(&mut self.shard, now);
        }
    }

    /// Publishes the counters, and returns the events for the control plane.
    pub fn take_events(&mut self) -> Vec<ShardEvent> {
        self.counters.store(self.shard.counters().to_words());
        self.collect_events();
        (self.events.drain(..).flat_map(&mut self.event_filter)).collect()
    }

    fn collect_events(&mut self) {
        (self.events).extend(std::iter::from_fn(|| self.handle.pop_event()));
    }

    /// Runs `work` as an application's thread does, which leaves the shard's thread asleep if it can.
    fn run_inline<T>(&mut self, work: impl FnOnce(&mut Shard<RingNetwork>) -> T) -> T {
        assert!(!self.is_stopped, "a stopped application makes no calls");
        let result = work(&mut self.shard);
        let awake = &self.command_queue.awake;
        if !awake.is_set() && !self.shard.prepare_to_sleep() {
            awake.wake();
        }
        result
    }

    /// Transmits the new WQEs of the QP in `doorbell_slot`. Returns false if the shard lacks the QP.
    pub fn transmit_qp(&mut self, now: Duration, doorbell_slot: u32) -> bool {
        let app = self.app;
        self.run_inline(|shard| shard.transmit_qp(now, app, doorbell_slot))
    }

    fn execute_command(&mut self, now: Duration, command: Command) {
        self.run_inline(|shard| {
            shard.execute(now, command);
            (0..POLLS_PER_COMMAND).all(|_| shard.poll(now));
        });
        self.collect_events();
    }

    /// Returns false if no command was pending.
    fn execute_next_command(&mut self, now: Duration) -> bool {
        let next = lock_mutex(&self.command_queue.commands).pop_front();
        let Some((command, descriptors)) = next else {
            return false;
        };
        if let Some(command) = self.translate_command(command, descriptors) {
            self.execute_command(now, command);
        }
        true
    }

    fn translate_command(
        &mut self,
        command: LocalCommand,
        descriptors: Vec<OwnedFd>,
    ) -> Option<Command> {
        let mut descriptors = descriptors.into_iter();
        let memfd = descriptors.next();
        let map_memfd = || {
            let duplicate = memfd.as_ref().expect("the command has a memfd").try_clone();
            (duplicate.and_then(SharedMemory::map_and_close)).expect("the memfd is mapped")
        };
        Some(match command {
            LocalCommand::Qp(id, access, command) => {
                match self.queues.translate(id, access, command) {
                    Translation::Execute(command) => command,
                    Translation::Report(events) => {
                        self.events.extend(events);
                        return None;
                    }
                }
            }
            LocalCommand::Connection(command) => Command::Connection(command),
            LocalCommand::Ring(command) => {
                if let RingCommand::RemovePeer(peer) = &command {
                    self.peers.remove(peer).expect("the peer has been added");
                }
                Command::Ring(command)
            }
            LocalCommand::Datagram(command) => Command::Datagram(command),
            LocalCommand::AddDatagramLink(id, peer) => {
                self.datagram_links
                    .insert(peer.prefix, to_memory(map_memfd()));
                if peer.prefix == QpPrefix::GATEWAY {
                    let socket = UnixStream::from(descriptors.next()?);
                    socket.set_nonblocking(true).expect("the socket is open");
                    self.gateway_socket = Some(socket);
                }
                let end = RingEnd::map(memfd?, id.side).expect("the ring is mapped");
                let peer_id = PeerId {
                    side: id.side.to_opposite(),
                    ..id
                };
                let wake = lock_mutex(&self.command_queue.peer_wakeups).remove(&peer_id);
                Command::AddDatagramLink(
                    peer,
                    Box::new(end),
                    wake.unwrap_or(self.gateway_waker.clone()),
                )
            }
            LocalCommand::AddPeer(peer) => {
                let (memory, side) = (map_memfd(), peer.side.to_opposite());
                let (doorbells, segments) = (to_memory(memory.clone()), Vec::new());
                let peer_memory = PeerMemory {
                    doorbells,
                    segments,
                };
                self.peers.insert(peer, peer_memory);
                let wakeups = &self.command_queue.peer_wakeups;
                let wake = lock_mutex(wakeups).remove(&PeerId { side, ..peer });
                let wake = wake.expect("both sides get AddPeer");
                Command::AddPeer { peer, memory, wake }
            }
            LocalCommand::ConnectSocket(..) | LocalCommand::AcceptSocket(_) => {
                unreachable!("a simulated control plane has no socket provider")
            }
            LocalCommand::AddSegment(peer, index) => {
                let peer_memory = self.peers.get_mut(&peer).expect("the peer has been added");
                peer_memory.segments.push(to_memory(map_memfd()));
                let segment = RingSegment::map(memfd?).expect("the segment is mapped");
                Command::AddSegment(peer, index, segment)
            }
        })
    }
}

/// Control calls. The application has exported its memory, so the control plane has each MR too.
impl LocalShard {
    /// Makes the shard drop the QP that `request` resets or destroys.
    pub fn prepare_call(&mut self, now: Duration, request: &Request) {
        let id = match request {
            Request::DestroyQp(id) => *id,
            Request::ModifyQp(id, change) if change.state == Some(QpState::Reset) => *id,
            _ => return,
        };
        self.queues.set_released(id, true);
        self.execute_command(now, Command::Connection(ConnectionCommand::ReleaseQp(id)));
    }

    /// Executes the commands that precede the reply to `request`. `reply` is `None` after a failure.
    pub fn finish_call(&mut self, now: Duration, request: &Request, reply: Option<&Reply>) {
        while self.execute_next_command(now) {}
        match (request, reply) {
            (&Request::ModifyQp(id, _), _) => self.queues.set_released(id, false),
            (&Request::DestroyQp(id), Some(_)) => self.registry.unbind_from_qp(id),
            (&Request::Deregister(stag), Some(_)) if let Ok(entry) = self.registry.remove(stag) => {
                entry.unbind();
                self.shard.memory_mut().remove(stag.index());
            }
            _ => {}
        }
        let create_waker = |id| Arc::new(CompletionWaker(id, self.event_sink.clone())) as _;
        if let Some(reply) = reply {
            (self.queues.record_call(request, reply, create_waker)).expect("the queues open");
        }
    }

    pub fn insert_mr(&mut self, stag: Stag, region: &MrAttributes, memory: Memory) {
        let entry = self.registry.insert_mr(stag, region, memory);
        self.shard.memory_mut().insert(entry);
    }
}
