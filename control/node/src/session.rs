//! The control channel of one application to an RNIC in this process.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rnic_control::ControlPlane;
use rnic_dpdk::Port;
use rnic_progress::ShardSlot;
use rnic_protocol::{
    ClientInfo, ControlChannel, ErrorKind, EventSink, InlineProgress, LocalShardSink, MemoryRange,
    MrAttributes, PortStatistics, Reply, Request, Result, SessionInfo, ShardEvent,
};
use rnic_queues::{Memory, SharedMemory, Wake, WakeupSocket, create_wakeup_pair};

use crate::Running;
use crate::runtime::Runtime;

/// How long a new session waits for conflicting ones to close. Their programs may have exited already.
const SESSION_CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const SESSION_CLOSE_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// An application's session. Dropping it frees the application's objects.
pub struct Session {
    runtime: Arc<Runtime>,
    info: SessionInfo,
    heap: Arc<SharedMemory>,
    progress: Option<Arc<dyn InlineProgress>>,
    /// The services and threads of an RNIC that stops with this session, in drop order.
    running: Option<(Box<dyn Send + Sync>, Running)>,
}

impl Session {
    pub(crate) fn new(
        runtime: Arc<Runtime>,
        client_info: ClientInfo,
        event_sink: Arc<dyn EventSink>,
        local_sink: Option<Arc<dyn LocalShardSink>>,
    ) -> Result<Self> {
        let open_session = |control_plane: &mut ControlPlane| {
            let (client_info, local_sink) = (client_info.clone(), local_sink.clone());
            let (info, heap) =
                control_plane.open_session(client_info, event_sink.clone(), local_sink)?;
            runtime.applications.insert(info.app, event_sink.clone());
            Ok((info, heap))
        };
        let deadline = runtime.now() + SESSION_CLOSE_TIMEOUT;
        let (mut info, heap) = loop {
            match runtime.with_control_plane(open_session) {
                Err(error) if error.kind == ErrorKind::Busy && runtime.now() < deadline => {
                    std::thread::sleep(SESSION_CLOSE_POLL_INTERVAL);
                }
                result => break result?,
            }
        };
        // The heap's size depends on the resource limits of this process.
        let device = &mut info.device;
        device.limits = device.limits.fit_to_heap(heap.len(), device.shards);
        Ok(Self {
            runtime,
            info,
            heap,
            progress: None,
            running: None,
        })
    }

    /// Makes the RNIC stop when this session is dropped, right after `services` is dropped. The
    /// first argument is the result of [`Node::embed`](crate::Node::embed).
    pub fn with_owned_rnic(
        mut self,
        (running, progress): (Running, Option<Arc<dyn InlineProgress>>),
        services: impl Send + Sync + 'static,
    ) -> Self {
        (self.progress, self.running) = (progress, Some((Box::new(services) as _, running)));
        self
    }

    /// Registers `memory` as an MR, and returns [`Reply::Stag`].
    pub fn register_memory(&self, region: MrAttributes, memory: Memory) -> Result<Reply> {
        self.runtime
            .call(|control_plane| control_plane.register_mr(self.info.app, region, memory))
    }

    /// Creates one wakeup socket per shard, for an application in another process.
    pub fn create_wakeup_sockets(&self) -> io::Result<Vec<WakeupSocket>> {
        let key = self.info.app.0.into();
        let create_socket = |slot: &ShardSlot| {
            let (own_end, other_end) = create_wakeup_pair()?;
            slot.add_wakeup_socket(key, Arc::new(own_end))?;
            Ok(other_end)
        };
        self.runtime.shard_slots.iter().map(create_socket).collect()
    }

    /// Handles an event of the application's local shard.
    pub fn handle_local_event(&self, event: ShardEvent) {
        self.runtime.handle_local_event(self.info.app, event);
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    fn get_port_statistics(&self) -> Option<PortStatistics> {
        let config = self.runtime.config.port.as_ref()?;
        let statistics = PortStatistics {
            kind: config.kind.to_string(),
            device: config.device.clone(),
            mtu: config.mtu,
            link_up: true,
            counters: Default::default(),
        };
        if self.runtime.config.has_socket_port() {
            return Some(statistics);
        }
        let port = self.runtime.port.lock().clone()?;
        let counters = serde_json::to_value(port.counters()).and_then(serde_json::from_value);
        Some(PortStatistics {
            link_up: port.link_up(),
            counters: counters.ok()?,
            ..statistics
        })
    }
}

impl ControlChannel for Session {
    fn session_info(&self) -> &SessionInfo {
        &self.info
    }

    fn heap(&self) -> &Arc<SharedMemory> {
        &self.heap
    }

    fn progress(&self) -> Option<Arc<dyn InlineProgress>> {
        self.progress.clone()
    }

    fn wakers(&self) -> Vec<Arc<dyn Wake>> {
        self.runtime
            .shard_slots
            .iter()
            .map(|slot| slot.wakeup_fd().clone() as _)
            .collect()
    }

    fn call(&self, request: Request) -> Result<Reply> {
        if request == Request::IsLinkUp {
            return Ok(Reply::Flag(
                self.info.device.uses_host_network
                    || self.runtime.port.lock().as_ref().is_some_and(Port::link_up),
            ));
        }
        if request == Request::WatchPort {
            return Ok(Reply::Flag(self.runtime.watch_port(self.info.app)));
        }
        let mut reply = self
            .runtime
            .call(|control_plane| control_plane.call(self.info.app, request))?;
        if let Reply::Statistics(statistics) = &mut reply {
            statistics.port = self.get_port_statistics();
            let management = self.runtime.management_drops.lock();
            let drops = management
                .iter()
                .map(|(cause, count)| (format!("management_{cause}"), *count));
            statistics.shards[0].drops.extend(drops);
        }
        Ok(reply)
    }

    unsafe fn register_mr(&self, region: MrAttributes, bytes: MemoryRange) -> Result<Reply> {
        // SAFETY: the caller keeps the range valid until it is deregistered.
        self.register_memory(region, unsafe { bytes.to_memory() }?)
    }

    fn linger(&self, timeout: Duration) {
        if self.running.is_some() {
            self.runtime
                .run_until(timeout, rnic_shard::Shard::are_closes_acknowledged);
        }
    }

    fn drain(&self, timeout: Duration) {
        if self.running.is_some() {
            self.runtime.drain(timeout);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let app = self.info.app;
        // This fails only if the RNIC has stopped, which has freed the objects already.
        let _ = self
            .runtime
            .call(|control_plane| Ok(control_plane.close_session(app)));
        self.runtime.applications.remove(app);
        self.runtime
            .shard_slots
            .iter()
            .for_each(|slot| slot.remove_wakeup_socket(app.0.into()));
    }
}
