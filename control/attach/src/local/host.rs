//! Runs the local shard: executes its commands, and delivers its events.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rnic_progress::{PendingEvents, ShardHost, ShardSlot, Shutdown, WakeupFd};
use rnic_protocol::{
    AsyncEvent, Error, ErrorKind, EventSink, LocalCommand, LocalShardInfo, Reply, Request, Result,
    SessionInfo, ShardEvent,
};
use rnic_queues::{
    AtomicLock, CqId, Doorbell, MemoryTable, PdId, QpId, RingEnd, RingSegment, SharedBlock,
    SharedMemory, SrqId, Wake, WakeupSocket,
};
use rnic_shard::{
    Command, ConnectionCommand, DatagramEvent, LinkPeer, PeerId, QpPrefix, RingCommand,
    RingNetwork, Shard, ShardHandle, SocketNetwork,
};
use rnic_socket::{EpollPoller, TcpSocket};

use super::queues::{LocalQueues, Translation};
use crate::control_socket::ControlSocket;

/// The longest sleep of the progress thread. Nothing relies on it.
const MAX_SLEEP: Duration = Duration::from_secs(3600);
const FLUSH_POLL_INTERVAL: Duration = Duration::from_millis(1);
const FLUSH_LOCK_TIMEOUT: Duration = Duration::from_millis(200);
/// A command and its consequences, such as an MPA Request or a close, take this many poll iterations.
const POLLS_PER_COMMAND: usize = 2;

/// The armed CQs that have new CQEs. They are reported once the shard is unlocked, so that the
/// woken thread does not find it locked.
#[derive(Default)]
struct PendingCompletions {
    is_pending: PendingEvents,
    cqs: Mutex<Vec<CqId>>,
}

struct CompletionWaker(CqId, Arc<PendingCompletions>);

impl Wake for CompletionWaker {
    fn wake(&self) {
        self.1.cqs.lock().push(self.0);
        self.1.is_pending.wake();
    }
}

struct CommandState {
    queues: LocalQueues,
    /// While the shard is paused, the commands that have arrived.
    deferred: Option<Vec<(LocalCommand, Vec<OwnedFd>)>>,
}

/// The owner of the local shard. Its locks are taken in the order of its fields.
pub struct LocalHost {
    /// Held for a call and its effect on `commands`.
    call_lock: Mutex<()>,
    commands: Mutex<CommandState>,
    slot: ShardSlot<RingNetwork>,
    /// Held while events are sent, so that they stay in order.
    events: Mutex<ShardHandle>,
    pending_events: Arc<PendingEvents>,
    completions: Arc<PendingCompletions>,
    counters: SharedBlock,
    socket: Arc<ControlSocket>,
    event_sink: Arc<dyn EventSink>,
    /// Wakes the dataplane's shard 0.
    gateway_waker: OnceLock<Arc<dyn Wake>>,
    /// Fails the call that creates a UD QP, and has caused that link.
    has_gateway_link_failed: AtomicBool,
    epoch: Instant,
}

impl LocalHost {
    pub(super) fn new(
        socket: &Arc<ControlSocket>,
        session: &SessionInfo,
        info: &LocalShardInfo,
        heap: &Arc<SharedMemory>,
        event_sink: Arc<dyn EventSink>,
    ) -> Result<Self> {
        let (wakeup_fd, pending_events) = (WakeupFd::new()?, Arc::<PendingEvents>::default());
        let (mut shard, events) = Shard::new(
            session.device.shards as u16,
            info.params.clone(),
            RingNetwork::default(),
            wakeup_fd.clone(),
            pending_events.clone(),
        );
        if let Some(params) = info.sockets {
            shard.set_socket_network(SocketNetwork::new_local(
                Box::new(EpollPoller::new()?),
                params,
            ));
        }
        let app = session.app;
        let doorbell = session.doorbells.last().ok_or_else(Error::unfitting)?;
        let doorbell = Doorbell::open(heap, *doorbell)?;
        shard.execute(Duration::ZERO, Command::AddDoorbell { app, doorbell });
        let atomic_lock = AtomicLock::new(SharedBlock::open(heap, info.atomic_lock)?);
        shard.memory_mut().set_atomic_lock(atomic_lock);
        let shutdown = Arc::new(Shutdown::new(vec![wakeup_fd.clone()]));
        Ok(Self {
            call_lock: Mutex::default(),
            commands: Mutex::new(CommandState {
                queues: LocalQueues::new(app, heap.clone()),
                deferred: None,
            }),
            slot: ShardSlot::new(shard, wakeup_fd, shutdown)?,
            events: Mutex::new(events),
            pending_events,
            completions: Arc::default(),
            counters: SharedBlock::open(heap, info.counters)?,
            socket: socket.clone(),
            event_sink,
            gateway_waker: OnceLock::new(),
            has_gateway_link_failed: AtomicBool::new(false),
            epoch: Instant::now(),
        })
    }

    pub(super) fn waker(&self) -> Arc<dyn Wake> {
        self.slot.wakeup_fd().clone()
    }

    pub(crate) fn set_gateway_waker(&self, waker: Arc<dyn Wake>) {
        let _ = self.gateway_waker.set(waker);
    }

    /// Runs `work`, and then stops the shard, even if `work` panics.
    pub(super) fn run_until_stopped(&self, work: impl FnOnce()) {
        self.slot.shutdown().catch_panic(work);
        self.stop();
    }

    /// Drops the shard, after which it accesses no memory of the application.
    pub(super) fn stop(&self) {
        self.slot.shutdown().request();
        self.slot.close();
    }

    /// Sends the deferred posts and the acknowledgments that wait for the application's next call.
    ///
    /// It then waits up to `timeout` for TCP to deliver the sockets' bytes. The exit of a container's
    /// first process also kills the dataplane, and removes the network.
    ///
    /// It gives up on a locked shard, because `exit` may have been called in a signal handler.
    pub fn flush_output(&self, timeout: Duration) {
        let deadline = self.now() + timeout;
        let transmit = |shard: &mut Shard<RingNetwork>| {
            shard.transmit(self.now());
            shard.are_sockets_acknowledged()
        };
        while self.slot.with_timeout(FLUSH_LOCK_TIMEOUT, transmit) == Some(false)
            && self.now() < deadline
        {
            std::thread::sleep(FLUSH_POLL_INTERVAL);
        }
    }

    /// Stops the shard after the socket has closed. `fail_call` ends a call that has paused it.
    pub fn stop_for_disconnect(&self, fail_call: impl FnOnce()) {
        self.slot.shutdown().request();
        let state = self.commands.lock();
        if state.deferred.is_some() {
            drop(state);
            fail_call();
        }
        self.stop();
    }

    /// Runs `update` on the shard's STag table.
    pub(super) fn update_memory(&self, update: impl FnOnce(&mut MemoryTable)) {
        self.slot.with(|shard| update(shard.memory_mut()));
        self.handle_events(Duration::ZERO);
    }

    pub(super) fn get_qp_pd(&self, id: QpId) -> Result<PdId> {
        self.commands.lock().queues.get_qp_pd(id)
    }

    /// Makes a control call, after the events that the shard has raised so far.
    pub(super) fn call(&self, request: Request) -> Result<Reply> {
        let _call_guard = self.call_lock.lock();
        // Waits for a poll iteration in another thread, so that its events are queued.
        self.slot.with(|_| {});
        self.deliver_completions();
        self.send_events();
        let result = self.socket.call(request.clone());
        if let Request::CreateQp(_) = request
            && self.has_gateway_link_failed.swap(false, SeqCst)
            && let Ok(Reply::Qp(layout)) = result
        {
            self.socket.call(Request::DestroyQp(layout.id))?;
            let reason = "cannot open the ring for UD QPs: this process may have reached RLIMIT_NOFILE or RLIMIT_AS";
            return Err(Error::new(ErrorKind::Quota, reason));
        }
        let queues = &mut self.commands.lock().queues;
        if let Request::ModifyQp(id, _) = request {
            queues.set_released(id, false);
        }
        self.record_call(queues, &request, result?)
    }

    fn record_call(
        &self,
        queues: &mut LocalQueues,
        request: &Request,
        reply: Reply,
    ) -> Result<Reply> {
        let create_waker = |id| Arc::new(CompletionWaker(id, self.completions.clone())) as _;
        queues.record_call(request, &reply, create_waker)?;
        Ok(reply)
    }

    /// Like [`Self::call`], but the shard adds no CQE until the call has taken effect on its queues.
    pub(super) fn call_with_shard_paused(&self, request: Request) -> Result<Reply> {
        let _call_guard = self.call_lock.lock();
        // No thread holds `commands` and waits for the shard while `deferred` is present.
        self.commands.lock().deferred = Some(Vec::new());
        let result = self.slot.with(|_| {
            // `stop_for_disconnect` may be waiting for the shard, and would never fail the call.
            if self.slot.shutdown().is_requested() {
                return Err(Error::stopped());
            }
            let reply = self.socket.call(request.clone())?;
            self.record_call(&mut self.commands.lock().queues, &request, reply)
        });
        let mut state = self.commands.lock();
        for (command, descriptors) in state.deferred.take().unwrap_or_default() {
            self.execute_local_command(&state.queues, command, descriptors);
        }
        drop(state);
        self.handle_events(Duration::ZERO);
        result.unwrap_or_else(|| Err(Error::stopped()))
    }

    /// Makes the shard drop a QP, and refuse it until the next call that modifies it.
    pub(super) fn release_qp(&self, id: QpId) {
        let _call_guard = self.call_lock.lock();
        let mut state = self.commands.lock();
        state.queues.set_released(id, true);
        self.execute(Command::Connection(ConnectionCommand::ReleaseQp(id)));
    }

    /// Makes the shard drop an SRQ, if it is an XRC SRQ.
    pub(super) fn release_srq(&self, id: SrqId) {
        let _call_guard = self.call_lock.lock();
        let mut state = self.commands.lock();
        for command in state.queues.remove_xrc_srq(id) {
            self.execute(command);
        }
    }

    /// Executes a command of the control plane.
    pub fn handle_command(&self, command: LocalCommand, descriptors: Vec<OwnedFd>) {
        let mut state = self.commands.lock();
        match &mut state.deferred {
            Some(deferred) => deferred.push((command, descriptors)),
            None => self.execute_local_command(&state.queues, command, descriptors),
        }
        drop(state);
        self.handle_events(Duration::ZERO);
    }

    /// If the memory of a peer or a segment cannot be mapped, the shard fails its connections.
    fn execute_local_command(
        &self,
        queues: &LocalQueues,
        command: LocalCommand,
        mut descriptors: Vec<OwnedFd>,
    ) {
        let has_socket = matches!(command, LocalCommand::ConnectSocket(..));
        let mut take_socket = || descriptors.pop().map(TcpSocket::from_descriptor);
        let command = match command {
            LocalCommand::AcceptSocket(open) => Some(Command::AcceptSocket(open, take_socket())),
            LocalCommand::Qp(id, access, command)
            | LocalCommand::ConnectSocket(id, access, command) => {
                match queues.translate(id, access, command) {
                    Translation::Execute(Command::Qp(spec, command)) if has_socket => {
                        Some(Command::ConnectSocket(spec, command, take_socket()))
                    }
                    Translation::Execute(command) => Some(command),
                    Translation::Report(events) => {
                        return events
                            .into_iter()
                            .for_each(|event| self.socket.send_event(event));
                    }
                }
            }
            LocalCommand::Connection(command) => Some(Command::Connection(command)),
            LocalCommand::Ring(command) => {
                if let RingCommand::RemovePeer(peer) = command {
                    self.slot.remove_wakeup_socket(get_socket_key(peer));
                }
                Some(Command::Ring(command))
            }
            LocalCommand::Datagram(command) => Some(Command::Datagram(command)),
            LocalCommand::AddDatagramLink(id, peer) => {
                self.open_link(id, peer, descriptors).or_else(|| {
                    (self.has_gateway_link_failed)
                        .fetch_or(peer.prefix == QpPrefix::GATEWAY, SeqCst);
                    (self.socket)
                        .send_event(ShardEvent::Datagram(DatagramEvent::LinkFailed(peer.prefix)));
                    None
                })
            }
            LocalCommand::AddPeer(peer) => self.open_peer(peer, descriptors),
            LocalCommand::AddSegment(peer, index) => (descriptors.pop())
                .and_then(|memfd| RingSegment::map(memfd).ok())
                .map(|segment| Command::AddSegment(peer, index, segment)),
        };
        if let Some(command) = command {
            self.execute(command);
        }
    }

    fn open_peer(&self, peer: PeerId, descriptors: Vec<OwnedFd>) -> Option<Command> {
        let [memfd, socket] = descriptors.try_into().ok()?;
        let memory = SharedMemory::map_and_close(memfd).ok()?;
        let wake = Arc::new(WakeupSocket::from(socket));
        (self
            .slot
            .add_wakeup_socket(get_socket_key(peer), wake.clone()))
        .ok()?;
        Some(Command::AddPeer { peer, memory, wake })
    }

    /// The slot removes the wakeup socket once the peer has closed its end.
    fn open_link(&self, id: PeerId, peer: LinkPeer, descriptors: Vec<OwnedFd>) -> Option<Command> {
        let [memfd, socket] = descriptors.try_into().ok()?;
        let end = Box::new(RingEnd::map(memfd, id.side).ok()?);
        let socket = Arc::new(WakeupSocket::from(socket));
        (self
            .slot
            .add_wakeup_socket(get_socket_key(id), socket.clone()))
        .ok()?;
        let wake = match peer.prefix {
            QpPrefix::GATEWAY => self.gateway_waker.get()?.clone(),
            _ => socket,
        };
        Some(Command::AddDatagramLink(peer, end, wake))
    }

    fn execute(&self, command: Command) {
        let now = self.now();
        self.slot.with(|shard| {
            shard.execute(now, command);
            (0..POLLS_PER_COMMAND).all(|_| shard.poll(now));
            self.publish_counters(shard);
        });
    }

    #[inline]
    fn deliver_completions(&self) {
        if self.completions.is_pending.is_set() {
            self.completions.is_pending.clear();
            while let Some(cq) = { self.completions.cqs.lock().pop() } {
                self.event_sink.notify(AsyncEvent::Completion(cq));
            }
        }
    }

    #[cold]
    fn send_events(&self) {
        let events = self.events.lock();
        self.pending_events.clear();
        while let Some(event) = events.pop_event() {
            self.socket.send_event(event);
        }
    }
}

fn get_socket_key(peer: PeerId) -> u64 {
    peer.pair * 2 + peer.side as u64
}

impl ShardHost for LocalHost {
    type Network = RingNetwork;

    const POLLS_PER_CLOCK_READ: u64 = 8;

    #[inline]
    fn slot(&self) -> &ShardSlot<RingNetwork> {
        &self.slot
    }

    #[inline]
    fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    #[inline]
    fn publish_counters(&self, shard: &Shard<RingNetwork>) {
        self.counters.store(shard.counters().to_words());
    }

    #[inline]
    fn handle_events(&self, _: Duration) -> bool {
        self.deliver_completions();
        let has_events = self.pending_events.is_set();
        if has_events {
            self.send_events();
        }
        has_events
    }

    fn sleep(&self, now: Duration, _: Duration) {
        self.slot.sleep(now, now + MAX_SLEEP);
    }
}
