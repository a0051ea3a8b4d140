//! The local shard, which runs in an attached program and carries its connections to the RNIC's other
//! programs through shared memory, and those on the kernel's TCP.
//!
//! The control plane still creates every queue and connection. This module opens the same queues for
//! the shard (`queues`), runs it (`host`), and registers memory without a control call (`memory`).

mod host;
mod memory;
mod queues;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rnic_progress::InlineDriver;
use rnic_protocol::{
    EventSink, InlineProgress, LocalShardInfo, MemoryRange, MrAttributes, QpChange, QpState, Reply,
    Request, Result, SessionInfo,
};
use rnic_queues::{AccessContext, Bind, PdId, QpId, Sge, SharedMemory, Wake};

pub use self::host::LocalHost;
use self::memory::LocalMemory;
pub use self::queues::{LocalQueues, Translation};
use crate::control_socket::ControlSocket;

/// How long a shard that is dropped waits for the delivery of its sockets' bytes.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// A local shard, with the requests that involve it.
pub struct LocalShard {
    host: Arc<LocalHost>,
    driver: Arc<InlineDriver<LocalHost>>,
    guard_heap: Arc<SharedMemory>,
    memory: Mutex<LocalMemory>,
    thread: Option<JoinHandle<()>>,
}

impl LocalShard {
    /// Creates the shard, and starts its progress thread.
    pub fn start(
        socket: &Arc<ControlSocket>,
        (session, info): (&SessionInfo, &LocalShardInfo),
        heap: &Arc<SharedMemory>,
        guard_heap: OwnedFd,
        event_sink: Arc<dyn EventSink>,
    ) -> Result<Self> {
        let guard_heap = SharedMemory::map(guard_heap)?;
        let host = Arc::new(LocalHost::new(socket, session, info, heap, event_sink)?);
        let memory = LocalMemory::new(&host, socket, (session, info), heap, &guard_heap)?;
        let driver = InlineDriver::new(host.clone());
        Ok(Self {
            thread: Some(Self::spawn_progress_thread(&host, &driver, socket)?),
            host,
            driver,
            guard_heap,
            memory: Mutex::new(memory),
        })
    }

    fn spawn_progress_thread(
        host: &Arc<LocalHost>,
        driver: &Arc<InlineDriver<LocalHost>>,
        socket: &Arc<ControlSocket>,
    ) -> io::Result<JoinHandle<()>> {
        let (host, driver, socket) = (host.clone(), driver.clone(), socket.clone());
        rnic_os::spawn_without_signals("rnic-progress", move || {
            host.run_until_stopped(|| driver.run_progress_thread());
            // After a panic in the shard, this ends the session.
            socket.close();
        })
    }

    pub fn host(&self) -> &Arc<LocalHost> {
        &self.host
    }

    pub fn progress(&self) -> Arc<dyn InlineProgress> {
        self.driver.clone()
    }

    pub fn waker(&self) -> Arc<dyn Wake> {
        self.host.waker()
    }

    pub fn guard_heap(&self) -> &Arc<SharedMemory> {
        &self.guard_heap
    }

    pub fn call(&self, request: Request) -> Result<Reply> {
        match request {
            Request::CreateMw(pd, kind) => self.memory.lock().create_mw(pd, kind),
            Request::Deregister(stag) => self.memory.lock().deregister(stag),
            Request::HasBoundMws(stag) => self.memory.lock().has_bound_mws(stag),
            Request::ResizeCq(..) => self.host.call_with_shard_paused(request),
            Request::DestroySrq(srq) => {
                self.host.release_srq(srq);
                self.host.call(request)
            }
            Request::DestroyQp(qp) => {
                self.host.release_qp(qp);
                self.memory.lock().unbind_from_qp(qp);
                self.host.call(request)
            }
            Request::ModifyQp(
                qp,
                QpChange {
                    state: Some(QpState::Reset),
                    ..
                },
            ) => {
                self.host.release_qp(qp);
                let reply = self.host.call(request)?;
                self.memory.lock().handle_qp_reset(qp);
                Ok(reply)
            }
            _ => match self.host.call(request.clone())? {
                Reply::ExportRequired => {
                    self.memory.lock().export()?;
                    self.host.call(request)
                }
                reply => Ok(reply),
            },
        }
    }

    /// # Safety
    ///
    /// As for [`ControlChannel::register_mr`](rnic_protocol::ControlChannel::register_mr).
    pub unsafe fn register_mr(&self, region: MrAttributes, bytes: MemoryRange) -> Result<Reply> {
        // SAFETY: the caller keeps the range valid until it is deregistered.
        let memory = unsafe { bytes.to_memory() }?;
        self.memory.lock().register_mr(region, memory, bytes.into())
    }

    /// Fills `output` from `sges`, through the shard's STag table. Returns whether it succeeded.
    pub fn gather(&self, sges: &[Sge], access_context: AccessContext, output: &mut [u8]) -> bool {
        let mut is_filled = false;
        self.host.update_memory(|table| {
            is_filled = (table.gather(sges.iter().copied(), 0, output, access_context)).is_ok();
        });
        is_filled
    }

    pub fn report_bind(&self, pd: PdId, qp: QpId, bind: &Bind) {
        self.memory.lock().mirror_bind(pd, qp, bind);
    }
}

impl Drop for LocalShard {
    fn drop(&mut self) {
        self.host.flush_output(FLUSH_TIMEOUT);
        self.host.stop();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
