//! A simulated application. Its helper methods panic if a call that should succeed fails.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use rnic_protocol::{
    AsyncEvent, ClientInfo, EndpointId, EventSink, Inspect, Limits, MrAttributes, Reply, Request,
    Result, ShardEvent, Statistics,
};
use rnic_queues::{
    Access, AppId, DoorbellWriter, Memory, PdId, QpId, Remote, Sge, SharedMemory, Stag, Wake,
};

use crate::PeerMemory;
use crate::host::Host;
use crate::local_shard::{CommandQueue, LocalShard};

#[derive(Default)]
struct EventQueue(Mutex<Vec<AsyncEvent>>);

impl EventSink for EventQueue {
    fn notify(&self, event: AsyncEvent) {
        self.0
            .lock()
            .expect("the mutex is not poisoned")
            .push(event);
    }
}

/// An application attached to a simulated RNIC. It starts with one PD.
#[derive(Clone)]
pub struct App(Rc<AppState>);

/// The state that the clones of an [`App`] share.
pub struct AppState {
    /// The default PD.
    pub pd: PdId,
    /// The shared heap that holds the application's queues.
    pub heap: Arc<SharedMemory>,
    pub(crate) doorbells: DoorbellWriter,
    host: Rc<RefCell<Host>>,
    id: AppId,
    events: Arc<EventQueue>,
    next_endpoint_id: Cell<u64>,
}

impl Deref for App {
    type Target = AppState;

    fn deref(&self) -> &AppState {
        &self.0
    }
}

/// Returns the fields of the expected `Reply` variant, and panics on any other result.
#[macro_export]
macro_rules! reply {
    ($result:expr, $variant:ident($($field:ident),+)) => {
        match $result {
            Ok(rnic_protocol::Reply::$variant($($field),+)) => ($($field),+),
            other => panic!("expected {}, found {other:?}", stringify!($variant)),
        }
    };
}

impl App {
    pub(crate) fn attach(shared: Rc<RefCell<Host>>, has_local_shard: bool) -> Self {
        let (mut host, events) = (shared.borrow_mut(), Arc::<EventQueue>::default());
        let limits = Limits {
            queue_memory: 1 << 30,
            ..Limits::new(&host.config)
        };
        let client = ClientInfo {
            name: "sim".into(),
            pid: 0,
            is_owner: true,
            host_network: None,
            limits,
        };
        let command_queue = has_local_shard.then(|| CommandQueue::new(host.peer_wakeups.clone()));
        let local_sink = command_queue.clone().map(|queue| queue as _);
        let (session, heap) = host
            .plane
            .open_session(client, events.clone(), local_sink)
            .expect("the session opens");
        let mut wakers: Vec<Arc<dyn Wake>> = host
            .shards
            .iter()
            .map(|(_, awake)| awake.clone() as _)
            .collect();
        if let Some(queue) = command_queue {
            let shard = LocalShard::new(
                &session,
                &heap,
                queue,
                events.clone(),
                host.shards[0].1.clone(),
            );
            wakers.push(shard.waker());
            host.local_shards.insert(session.app, shard);
            host.execute_request(session.app, Request::MarkMemoryExported)
                .expect("the application has a local shard");
        }
        let doorbells = DoorbellWriter::new(&heap, session.doorbells.into_iter().zip(wakers))
            .expect("the doorbell layouts are valid");
        let pd = reply!(
            host.call(|plane| plane.call(session.app, Request::CreatePd)),
            Pd(pd)
        );
        drop(host);
        Self(Rc::new(AppState {
            pd,
            heap,
            doorbells,
            host: shared,
            id: session.app,
            events,
            next_endpoint_id: Cell::new(0),
        }))
    }

    /// Creates another application on the same RNIC.
    pub fn create_sibling(&self) -> Self {
        Self::attach(self.host.clone(), false)
    }

    /// Creates another application on the same RNIC, with a local shard. That shard has no MWs.
    pub fn create_local_sibling(&self) -> Self {
        Self::attach(self.host.clone(), true)
    }

    /// Sends `request` to the control plane, and returns the reply.
    pub fn call(&self, request: Request) -> Result<Reply> {
        self.host.borrow_mut().execute_request(self.id, request)
    }

    /// Like [`call`](Self::call), but panics if the request fails.
    #[track_caller]
    pub fn call_ok(&self, request: Request) {
        self.call(request).expect("the call succeeds");
    }

    /// Closes the application's session, as if its process had been killed.
    pub fn close_session(&self) {
        let mut host = self.host.borrow_mut();
        host.deliver_local_events();
        host.local_shards.remove(&self.id);
        host.call(|plane| Ok(plane.close_session(self.id)))
            .expect("the session closes");
    }

    /// Returns the RNIC's statistics.
    pub fn get_statistics(&self) -> Statistics {
        *reply!(
            self.call(Request::Inspect(Inspect::Statistics)),
            Statistics(statistics)
        )
    }

    /// Counts the connections on all shards of the RNIC, including the local shards.
    pub fn count_connections(&self) -> usize {
        let host = self.host.borrow();
        let counts = host
            .shards
            .iter()
            .map(|(shard, _)| shard.connection_count());
        counts
            .chain(host.local_shards.values().map(LocalShard::connection_count))
            .sum()
    }

    /// Removes the oldest event for which `filter` returns a value, and returns that value.
    pub fn take_event<T>(&self, mut filter: impl FnMut(&AsyncEvent) -> Option<T>) -> Option<T> {
        let mut events = self.events.0.lock().expect("the mutex is not poisoned");
        let (index, value) = events
            .iter()
            .enumerate()
            .find_map(|(index, event)| Some((index, filter(event)?)))?;
        events.remove(index);
        Some(value)
    }

    /// Removes every event that equals `event`, and returns their number.
    pub fn take_event_count(&self, event: &AsyncEvent) -> usize {
        std::iter::from_fn(|| self.take_event(|it| (it == event).then_some(()))).count()
    }

    /// Allocates an endpoint identifier.
    pub fn allocate_endpoint(&self) -> EndpointId {
        EndpointId(
            self.next_endpoint_id
                .replace(self.next_endpoint_id.get() + 1),
        )
    }

    /// Listens on `port` at the wildcard address.
    pub fn listen(&self, port: u16) -> EndpointId {
        let id = self.allocate_endpoint();
        self.call_ok(Request::Bind(id, SocketAddr::from(([0; 16], port)), false));
        self.call_ok(Request::Listen(id));
        id
    }

    /// Registers `len` zeroed bytes in the default PD, with base tagged offset 0.
    pub fn create_mr(&self, len: usize, access: Access) -> Region {
        self.register(Memory::zeroed(len), self.pd, access, None)
    }

    /// Registers `memory` with base tagged offset 0. With `stream`, only that QP may use the MR.
    pub fn register(
        &self,
        memory: Memory,
        pd: PdId,
        access: Access,
        stream: Option<QpId>,
    ) -> Region {
        let region = MrAttributes {
            is_guarded: false,
            replaces: None,
            reserved_stag: None,
            pd,
            iova: 0,
            access,
            stream,
        };
        let reply = self
            .host
            .borrow_mut()
            .call(|plane| plane.register_mr(self.id, region, memory.clone()));
        let stag = reply!(reply, Stag(stag));
        if let Some(shard) = self.host.borrow_mut().local_shards.get_mut(&self.id) {
            shard.insert_mr(stag, &region, memory.clone());
        }
        Region { stag, memory }
    }
}

/// The local shard. The public methods panic if the application has none.
impl App {
    fn access_local_shard<T>(&self, access: impl FnOnce(&mut LocalShard) -> T) -> T {
        let mut host = self.host.borrow_mut();
        access(
            host.local_shards
                .get_mut(&self.id)
                .expect("the application has a local shard"),
        )
    }

    /// Stops or resumes the application's process. While stopped, it must make no calls.
    pub fn set_stopped(&self, is_stopped: bool) {
        self.access_local_shard(|shard| shard.is_stopped = is_stopped);
    }

    /// Sets the function that maps each event of the shard to those that the control plane gets.
    pub fn set_event_filter(&self, filter: impl FnMut(ShardEvent) -> Vec<ShardEvent> + 'static) {
        self.access_local_shard(|shard| shard.event_filter = Box::new(filter));
    }

    /// Returns the memory that the shard shares with each of its peers, oldest first.
    pub fn list_peer_memory(&self) -> Vec<PeerMemory> {
        self.access_local_shard(|shard| shard.peers.values().cloned().collect())
    }

    /// Counts the commands that the shard has yet to execute.
    pub fn count_pending_commands(&self) -> usize {
        self.access_local_shard(|shard| shard.count_pending_commands())
    }

    /// Returns the memory of the shard's datagram link to `prefix`.
    pub fn get_link_memory(&self, prefix: rnic_shard::QpPrefix) -> Memory {
        self.access_local_shard(|shard| shard.datagram_links[&prefix].clone())
    }

    /// Transmits the new WQEs of the QP in `doorbell_slot`. Returns false unless a local shard has it.
    pub(crate) fn transmit_inline(&self, doorbell_slot: u32) -> bool {
        let host = &mut *self.host.borrow_mut();
        let shard = host.local_shards.get_mut(&self.id);
        let is_local = shard.is_some_and(|shard| shard.transmit_qp(host.now, doorbell_slot));
        host.deliver_local_events();
        is_local
    }
}

/// An MR.
#[derive(Clone)]
pub struct Region {
    /// The lkey and rkey.
    pub stag: Stag,
    /// The registered memory.
    pub memory: Memory,
}

impl Region {
    /// Returns an SGE for `len` bytes at `offset`.
    pub fn make_sge(&self, offset: usize, len: usize) -> Sge {
        Sge {
            addr: offset as u64,
            len: len as u32,
            lkey: self.stag,
        }
    }

    /// Returns the rkey and remote address of the byte at `offset`.
    pub fn make_remote(&self, offset: usize) -> Remote {
        Remote {
            stag: self.stag,
            offset: offset as u64,
        }
    }

    /// Returns a copy of `len` bytes at `offset`.
    pub fn read_bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read(offset, &mut bytes);
        bytes
    }
}
