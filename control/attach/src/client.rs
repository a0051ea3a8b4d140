//! The client side of the attach socket.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use rnic_protocol::{
    AsyncEvent, ClientInfo, ControlChannel, Error, ErrorKind, EventSink, InlineProgress, Limits,
    MemoryRange, MrAttributes, Reply, Request, Result, SessionInfo,
};
use rnic_queues::{
    AccessContext, Bind, PdId, ProcessMemory, QpId, Sge, SharedMemory, Wake, WakeupSocket,
};

use crate::control_socket::ControlSocket;
use crate::local::{LocalHost, LocalShard};
use crate::message::{self, Purpose, ServerMessage};
use crate::wire::Received;
use crate::{find_running_socket, inherited, socket};

/// A session with an RNIC in another process.
pub struct Client {
    socket: Arc<ControlSocket>,
    info: SessionInfo,
    heap: Arc<SharedMemory>,
    wakers: Vec<Arc<dyn Wake>>,
    local_shard: Option<LocalShard>,
    reader: Option<JoinHandle<()>>,
}

impl Client {
    /// Attaches to the RNIC at `socket`. Asynchronous events go to `event_sink`.
    pub fn connect(socket: &Path, event_sink: Arc<dyn EventSink>) -> Result<Self> {
        Self::open_session(socket::connect(socket)?, socket, Purpose::Use, event_sink)
    }

    /// Attaches to the running RNIC, or else to the one whose connection this process has inherited.
    pub fn connect_to_default(event_sink: Arc<dyn EventSink>) -> Result<Self> {
        match find_running_socket() {
            Ok(socket) => Self::connect(&socket, event_sink),
            Err(error) => {
                let (stream, label) = (inherited::connect().ok_or(error)?, "the inherited socket");
                Self::open_session(stream, Path::new(label), Purpose::Use, event_sink)
            }
        }
    }

    /// Like [`connect`](Self::connect), for an inspection tool. The RNIC's owner is exempt from
    /// `attach.max_applications`.
    pub fn inspect(socket: &Path, event_sink: Arc<dyn EventSink>) -> Result<Self> {
        Self::open_session(
            socket::connect(socket)?,
            socket,
            Purpose::Inspect,
            event_sink,
        )
    }

    fn open_session(
        stream: UnixStream,
        socket: &Path,
        purpose: fn(String) -> Purpose,
        event_sink: Arc<dyn EventSink>,
    ) -> Result<Self> {
        let name = ClientInfo::for_current_process(Limits::new(&Default::default())).name;
        // Without this descriptor, only memory from `Rnic::allocate` can serve remote connections.
        let memory = ProcessMemory::open_own().ok();
        let memory: Vec<_> = memory.iter().map(AsFd::as_fd).collect();
        let (stream, reply) =
            message::perform_handshake_on(stream, socket, purpose(name), &memory)?;
        let mut descriptors = reply.descriptors.into_iter();
        let (Some(info), Some(heap)) = (reply.message, descriptors.next()) else {
            let reason = "did not receive the queue heap's descriptor: this process may have reached RLIMIT_NOFILE";
            return Err(Error::new(ErrorKind::NoDevice, reason));
        };
        let heap = SharedMemory::map(heap)?;
        let socket = ControlSocket::new(stream)?;
        let start_local_shard = |local_info| {
            let guard_heap = descriptors.next().ok_or_else(Error::unfitting)?;
            LocalShard::start(
                &socket,
                (&info, local_info),
                &heap,
                guard_heap,
                event_sink.clone(),
            )
        };
        let local_shard = info
            .local_shard
            .as_ref()
            .map(start_local_shard)
            .transpose()?;
        let wakers = descriptors.map(|fd| Arc::new(WakeupSocket::from(fd)) as _);
        let wakers: Vec<Arc<dyn Wake>> = wakers
            .chain(local_shard.iter().map(LocalShard::waker))
            .collect();
        if let (Some(shard), Some(waker)) = (&local_shard, wakers.first()) {
            shard.host().set_gateway_waker(waker.clone());
        }
        let (incoming, host) = (
            socket.clone(),
            local_shard.as_ref().map(|it| it.host().clone()),
        );
        // The host refers to the socket.
        let weak_host = host.as_ref().map(Arc::downgrade).unwrap_or_default();
        let handler_sink = event_sink.clone();
        socket.set_handler(move |received| handle_message(received, &weak_host, &*handler_sink));
        let reader = rnic_os::spawn_without_signals("rnic-events", move || {
            run_events_thread(&incoming, host.as_deref(), &*event_sink);
        })?;
        Ok(Self {
            socket,
            info,
            heap,
            wakers,
            local_shard,
            reader: Some(reader),
        })
    }
}

fn handle_message(
    received: Received<ServerMessage>,
    host: &Weak<LocalHost>,
    event_sink: &dyn EventSink,
) {
    match received.message {
        ServerMessage::AsyncEvent(event) => event_sink.notify(event),
        ServerMessage::LocalCommand(command) if let Some(host) = host.upgrade() => {
            host.handle_command(command, received.descriptors);
        }
        ServerMessage::LocalCommand(_) | ServerMessage::Reply(_) => {}
    }
}

/// Reads the RNIC's messages until it closes the socket, and then reports that it has stopped.
fn run_events_thread(socket: &ControlSocket, host: Option<&LocalHost>, event_sink: &dyn EventSink) {
    socket.read_until_closed();
    // A caller that gets an error may free its registered memory, so the shard stops first. Only a
    // call that has paused the shard must fail before that.
    if let Some(host) = host {
        host.stop_for_disconnect(|| socket.fail_calls());
    }
    let _ = catch_unwind(AssertUnwindSafe(|| event_sink.notify(AsyncEvent::Stopped)));
    socket.fail_calls();
}

impl ControlChannel for Client {
    fn session_info(&self) -> &SessionInfo {
        &self.info
    }

    fn heap(&self) -> &Arc<SharedMemory> {
        &self.heap
    }

    fn wakers(&self) -> Vec<Arc<dyn Wake>> {
        self.wakers.clone()
    }

    fn guard_heap(&self) -> &Arc<SharedMemory> {
        (self.local_shard.as_ref()).map_or(&self.heap, LocalShard::guard_heap)
    }

    fn progress(&self) -> Option<Arc<dyn InlineProgress>> {
        self.local_shard.as_ref().map(LocalShard::progress)
    }

    fn call(&self, request: Request) -> Result<Reply> {
        match &self.local_shard {
            Some(shard) => shard.call(request),
            None => self.socket.call(request),
        }
    }

    unsafe fn register_mr(&self, region: MrAttributes, bytes: MemoryRange) -> Result<Reply> {
        match &self.local_shard {
            // SAFETY: the caller keeps the range valid until it is deregistered.
            Some(shard) => unsafe { shard.register_mr(region, bytes) },
            None => self.socket.register_mr(region, &bytes.into(), None),
        }
    }

    fn gather(&self, sges: &[Sge], access_context: AccessContext, output: &mut [u8]) -> bool {
        (self.local_shard.as_ref()).is_some_and(|shard| shard.gather(sges, access_context, output))
    }

    fn drain(&self, timeout: Duration) {
        if let Some(shard) = &self.local_shard {
            shard.host().flush_output(timeout);
        }
    }

    fn report_bind(&self, pd: PdId, qp: QpId, bind: &Bind) {
        if let Some(shard) = &self.local_shard {
            shard.report_bind(pd, qp, bind);
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.local_shard.take();
        // The RNIC closes its end after freeing the session's objects, which ends the reader thread.
        self.socket.close();
        let _ = self.reader.take().map(JoinHandle::join);
    }
}
