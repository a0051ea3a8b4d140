//! Opening an RNIC, starting it, and opening sessions on it.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use rnic_config::Config;
use rnic_os::spawn_without_signals;
use rnic_progress::InlineDriver;
use rnic_protocol::{ClientInfo, EventSink, InlineProgress, LocalShardSink, Result};

use crate::management::MadSocket;
use crate::runtime::Runtime;
use crate::{Guest, Running, Session, Topic, shard_thread};

/// An RNIC in this process.
#[derive(Clone)]
pub struct Node(Arc<Runtime>);

impl Node {
    /// Opens the port, and creates the shards and the control plane.
    pub fn open(config: &Config) -> Result<Self> {
        Runtime::open(config).map(Self)
    }

    /// The configuration that was passed to [`open`](Self::open).
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// Spawns a thread for each shard, pinned if `dataplane.cores` is set. Shard `i` runs the poll
    /// callback `callbacks[i]`, if there is one.
    pub fn run(&self, callbacks: Vec<Guest>) -> Result<Running> {
        let (mut running, mut callbacks) = (Running::new(&self.0), callbacks.into_iter());
        for index in 0..self.0.shard_slots.len() {
            let (runtime, callback) = (self.0.clone(), callbacks.next());
            running.spawn(index, move || {
                shard_thread::run_poll_loop(&runtime, index, callback)
            })?;
        }
        self.0.has_threads.store(true, Relaxed);
        self.spawn_management_thread()?;
        Ok(running)
    }

    /// Starts the RNIC for an application in this process. With a single shard, it also returns the
    /// handle through which the application's calls poll that shard.
    pub fn embed(&self) -> Result<(Running, Option<Arc<dyn InlineProgress>>)> {
        if self.0.shard_slots.len() > 1 {
            return Ok((self.run(Vec::new())?, None));
        }
        let (mut running, progress) = (Running::new(&self.0), InlineDriver::new(self.0.clone()));
        let thread_progress = progress.clone();
        running.spawn(0, move || thread_progress.run_progress_thread())?;
        self.spawn_management_thread()?;
        Ok((running, Some(progress)))
    }

    /// Opens a session for an application, whose asynchronous events go to `event_sink`. With a
    /// `local_sink`, it runs a local shard.
    pub fn session(
        &self,
        client_info: ClientInfo,
        event_sink: Arc<dyn EventSink>,
        local_sink: Option<Arc<dyn LocalShardSink>>,
    ) -> Result<Session> {
        Session::new(self.0.clone(), client_info, event_sink, local_sink)
    }

    /// Closes every connection gracefully, and waits up to `timeout` for the peers' acknowledgments.
    pub fn drain(&self, timeout: std::time::Duration) {
        self.0.drain(timeout);
    }

    /// Opens a session for this process, without quotas.
    pub fn own_session(&self, event_sink: Arc<dyn EventSink>) -> Result<Session> {
        self.session(self.0.get_own_client_info(), event_sink, None)
    }

    /// Starts a thread of this RNIC, with all signals blocked. A panic in it stops the RNIC.
    pub fn spawn_thread(
        &self,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> std::io::Result<JoinHandle<()>> {
        let shutdown = self.0.shutdown.clone();
        spawn_without_signals(name, move || _ = shutdown.catch_panic(work))
    }

    /// Queries the RNIC at `to`, and returns its JSON response. `connections` restricts
    /// [`Topic::Connections`] to those IDs.
    pub fn query(&self, to: IpAddr, topic: Topic, connections: Option<&[u64]>) -> Result<Vec<u8>> {
        MadSocket::open(&self.0)?.query(to.to_canonical(), topic, connections)
    }

    /// Spawns the management thread if `[management]` is configured. It exits when the RNIC stops.
    fn spawn_management_thread(&self) -> Result<()> {
        if let Some(management) = self.config().management.clone() {
            let socket = MadSocket::open(&self.0)?;
            self.spawn_thread("rnic-management", move || {
                _ = socket.serve(&management.allow)
            })?;
        }
        Ok(())
    }
}
