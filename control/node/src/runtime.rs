//! The shards and the control plane of one RNIC, which any thread may poll.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rnic_config::{Config, Idle, PortKind};
use rnic_control::{CallStatus, ControlPlane};
use rnic_dpdk::{Port, PortEvent};
use rnic_progress::{PendingEvents, ShardHost, ShardSlot, Shutdown, WakeupFd};
use rnic_protocol::{AsyncEvent, ClientInfo, Error, ErrorKind, Limits, Reply, Result, ShardEvent};
use rnic_queues::{AppId, Wake};
use rnic_shard::socket::IncomingSocket;
use rnic_shard::{Shard, TcpNetwork};
use rnic_socket::SocketService;

use crate::applications::Applications;
use crate::socket_port::KernelNetwork;
use crate::sockets::{IncomingSink, create_socket_network, create_socket_service};

/// How long a control call busy-waits for a shard on another thread before it sleeps.
const CALL_SPIN_DURATION: Duration = Duration::from_micros(20);
/// After this time a calling shard thread also polls the other shards, whose poll callbacks may be
/// blocked on it.
const CALL_STALL_TIMEOUT: Duration = Duration::from_millis(2);
/// The maximum sleep of a shard, with and without an RX interrupt.
const MAX_SLEEP: Duration = Duration::from_millis(500);
const MAX_SLEEP_WITHOUT_INTERRUPT: Duration = Duration::from_millis(1);
/// How long after the start a physical link may still be negotiating.
const LINK_NEGOTIATION_TIMEOUT: Duration = Duration::from_secs(10);
const LINK_POLL_INTERVAL: Duration = Duration::from_millis(10);

thread_local! {
    /// The address of the `ShardSlot` that this thread polls, or 0.
    pub(crate) static CURRENT_SHARD_SLOT: Cell<usize> = const { Cell::new(0) };
}

pub(crate) struct Runtime {
    pub config: Config,
    pub shard_slots: Box<[ShardSlot]>,
    /// Whether each shard has queued events for the control plane.
    pending_events: Box<[Arc<PendingEvents>]>,
    pub port: Mutex<Option<Port>>,
    /// Counters of dropped management datagrams, by cause.
    pub management_drops: Mutex<Vec<(&'static str, u64)>>,
    /// Whether each shard has a dedicated thread, so that control calls need not poll it.
    pub has_threads: AtomicBool,
    pub shutdown: Arc<Shutdown>,
    pub applications: Arc<Applications>,
    /// It opens nothing if there is a DPDK port.
    sockets: Arc<SocketService>,
    epoch: Instant,
    /// Not used again once the shutdown has been requested: a panic may have left it inconsistent.
    control_plane: Mutex<ControlPlane>,
    /// The control plane's next timer, in nanoseconds. An earlier value wakes shard 0's thread.
    control_plane_deadline: AtomicU64,
    progress_condvar: Condvar,
}

impl Runtime {
    pub fn open(config: &Config) -> Result<Arc<Self>> {
        config.validate()?;
        let no_device = |error| Error::new(ErrorKind::NoDevice, error);
        if let Some(port) = config.port.as_ref().filter(|_| config.has_socket_port()) {
            crate::host::check_port(port).map_err(no_device)?;
        }
        let opened = config
            .dpdk_port()
            .map(|port| crate::port::open_port(port, config.dataplane.shards()));
        let (port, queues) = opened.transpose().map_err(no_device)?.unzip();
        let mac = queues
            .as_ref()
            .map_or([2, 0, 0, 0, 0, 1], |queues| queues.mac);
        let (mut shard_slots, mut handles) = (Vec::new(), Vec::new());
        let links: Vec<_> = rnic_link::create_links(
            &rnic_control::to_link_params(config),
            queues,
            rand::random(),
        )
        .into_iter()
        .collect();
        let wakeup_fds = links.iter().map(|_| WakeupFd::new());
        let wakeup_fds = wakeup_fds.collect::<std::io::Result<Vec<_>>>()?;
        let shutdown = Arc::new(Shutdown::new(wakeup_fds.clone()));
        let applications = Arc::<Applications>::default();
        if let Some(port) = &port {
            let (shutdown, applications) = (shutdown.clone(), applications.clone());
            port.set_event_handler(move |event| match event {
                PortEvent::LinkChanged { is_up } => applications.report_link_change(is_up),
                PortEvent::ThreadPanicked => shutdown.request(),
            });
        }
        let pending_events: Box<[Arc<PendingEvents>]> =
            links.iter().map(|_| Arc::default()).collect();
        let kernel_network = port.is_none().then(KernelNetwork::new).transpose()?;
        let tcp_params = rnic_control::to_tcp_params(config);
        for ((index, link), wakeup_fd) in (0..).zip(links).zip(wakeup_fds) {
            let (mut shard, handle) = Shard::new(
                index,
                rnic_control::to_shard_params(config),
                TcpNetwork::new(link, port.is_some(), &tcp_params, rand::random()),
                wakeup_fd.clone(),
                pending_events[usize::from(index)].clone(),
            );
            if let Some(network) = kernel_network.as_ref().filter(|_| index == 0) {
                shard.set_datagram_socket(network.clone());
            }
            if port.is_none() {
                shard.set_socket_network(create_socket_network(config)?);
            }
            shard_slots.push(ShardSlot::new(shard, wakeup_fd, shutdown.clone())?);
            handles.push(handle);
        }
        let mut control_plane =
            ControlPlane::new(config, mac, handles, SystemTime::now(), rand::random());
        let incoming_sink = Arc::new(OnceLock::new());
        let sockets = Arc::new(create_socket_service(config, incoming_sink.clone()));
        if let Some(network) = kernel_network {
            control_plane.set_socket_provider(sockets.clone());
            control_plane.set_host_system(network);
        }
        let runtime = Arc::new(Self {
            config: config.clone(),
            shard_slots: shard_slots.into(),
            pending_events,
            port: Mutex::new(port),
            management_drops: Mutex::default(),
            has_threads: AtomicBool::new(false),
            shutdown,
            applications,
            sockets,
            epoch: Instant::now(),
            control_plane: Mutex::new(control_plane),
            control_plane_deadline: AtomicU64::new(u64::MAX),
            progress_condvar: Condvar::new(),
        });
        incoming_sink.get_or_init(|| Arc::downgrade(&runtime));
        Ok(runtime)
    }

    pub fn get_own_client_info(&self) -> ClientInfo {
        ClientInfo::for_current_process(Limits::new(&self.config))
    }

    #[inline]
    pub fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    /// Polls a shard once, and then the control plane if it is due. Returns whether there was work.
    #[inline]
    pub fn poll_shard(&self, index: usize, now: Duration) -> bool {
        let is_busy = self.shard_slots[index].try_with(|shard| shard.poll(now));
        (is_busy == Some(true)) | self.poll_control_plane_if_due(index, now)
    }

    #[inline]
    fn poll_control_plane_if_due(&self, index: usize, now: Duration) -> bool {
        self.is_control_plane_due(index, now) && self.poll_control_plane(index, now)
    }

    #[inline]
    fn is_control_plane_due(&self, index: usize, now: Duration) -> bool {
        self.pending_events[index].is_set()
            || now.as_nanos() as u64 >= self.control_plane_deadline.load(Relaxed)
    }

    /// Returns false if another thread holds the control plane's lock. That must not count as work:
    /// the shard would spin until the holder runs again, possibly on the core that it needs.
    #[cold]
    fn poll_control_plane(&self, index: usize, now: Duration) -> bool {
        let Some(mut control_plane) = self.control_plane.try_lock() else {
            return false;
        };
        if !self.shutdown.is_requested() {
            self.pending_events[index].clear();
            self.shutdown.catch_panic(|| {
                control_plane.poll(now);
                self.publish_deadline(&control_plane);
            });
            self.progress_condvar.notify_all();
        }
        true
    }

    fn publish_deadline(&self, control_plane: &ControlPlane) {
        let deadline = control_plane
            .deadline()
            .map_or(u64::MAX, |at| at.as_nanos() as u64);
        if deadline != self.control_plane_deadline.load(Relaxed)
            && deadline < self.control_plane_deadline.swap(deadline, Relaxed)
        {
            self.shard_slots[0].wakeup_fd().wake();
        }
    }

    /// Sleeps until a shard, which has been idle for `idle_time`, has work.
    pub fn sleep_on_shard(&self, index: usize, now: Duration, idle_time: Duration) {
        let slot = &self.shard_slots[index];
        let backoff = (idle_time / 4).min(MAX_SLEEP_WITHOUT_INTERRUPT);
        if self.is_control_plane_due(index, now) {
            // Another thread held the control plane's lock, and its release sends no wakeup.
            return slot.sleep(now, now + backoff);
        }
        let max_sleep = match slot.is_interrupt_driven() {
            true => MAX_SLEEP,
            false => backoff,
        };
        slot.sleep(
            now,
            (now + max_sleep).min(Duration::from_nanos(
                self.control_plane_deadline.load(Relaxed),
            )),
        );
    }

    pub fn with_control_plane<T>(
        &self,
        work: impl FnOnce(&mut ControlPlane) -> Result<T>,
    ) -> Result<T> {
        self.run_control_plane(&mut self.control_plane.lock(), work)
    }

    /// Runs `work` on the locked control plane. During a shutdown it completes the shutdown first,
    /// because a caller that gets `Error::stopped` may free its registered memory.
    fn run_control_plane<T>(
        &self,
        control_plane: &mut MutexGuard<'_, ControlPlane>,
        work: impl FnOnce(&mut ControlPlane) -> Result<T>,
    ) -> Result<T> {
        if !self.shutdown.is_requested()
            && let Some(result) = self.shutdown.catch_panic(|| work(control_plane))
        {
            return result;
        }
        MutexGuard::unlocked(control_plane, || self.stop());
        Err(Error::stopped())
    }

    /// Passes an event of the local shard of `app` to the control plane.
    pub fn handle_local_event(&self, app: AppId, event: ShardEvent) {
        self.update_control_plane(|control_plane| control_plane.handle_local_event(app, event));
    }

    fn update_control_plane(&self, update: impl FnOnce(&mut ControlPlane)) {
        let _ = self.with_control_plane(|control_plane| {
            control_plane.set_time(self.now());
            update(control_plane);
            self.publish_deadline(control_plane);
            Ok(())
        });
    }

    /// Runs `start` on the control plane, and waits for the reply.
    pub fn call(
        &self,
        start: impl FnOnce(&mut ControlPlane) -> Result<CallStatus>,
    ) -> Result<Reply> {
        let (mut control_plane, start_time) = (self.control_plane.lock(), self.now());
        let mut status = self.run_control_plane(&mut control_plane, |control_plane| {
            control_plane.set_time(start_time);
            start(control_plane)
        })?;
        let mut must_spin = true;
        loop {
            self.publish_deadline(&control_plane);
            let wait = match status {
                CallStatus::Ready(reply) => return Ok(reply),
                CallStatus::Waiting(wait) => wait,
            };
            if must_spin {
                let has_polled = MutexGuard::unlocked(&mut control_plane, || {
                    self.poll_dependent_shards(self.now() > start_time + CALL_STALL_TIMEOUT)
                });
                must_spin = has_polled || self.now() < start_time + CALL_SPIN_DURATION;
            } else {
                self.progress_condvar
                    .wait_for(&mut control_plane, MAX_SLEEP);
            }
            status = self.run_control_plane(&mut control_plane, |control_plane| {
                Ok(control_plane.resume(wait))
            })?;
        }
    }

    /// Polls the shards that depend on this thread for progress, or all shards if `includes_all`.
    /// Returns whether there were any.
    fn poll_dependent_shards(&self, includes_all: bool) -> bool {
        let is_dependent = |(_, slot): &(usize, &ShardSlot)| {
            includes_all
                || !self.has_threads.load(Relaxed)
                || CURRENT_SHARD_SLOT.get() == std::ptr::from_ref(*slot).addr()
        };
        let mut has_polled = false;
        for (index, slot) in self.shard_slots.iter().enumerate().filter(is_dependent) {
            if slot.is_locked() {
                // The lock's holder may have been preempted on this core.
                std::thread::yield_now();
            }
            self.poll_shard(index, self.now());
            has_polled = true;
        }
        has_polled
    }

    /// Closes every connection gracefully, and waits for up to `timeout` until the peers have
    /// acknowledged.
    pub fn drain(&self, timeout: Duration) {
        self.sockets.close_listeners();
        let _ = self.with_control_plane(|control_plane| {
            control_plane.close_all();
            Ok(())
        });
        self.run_until(timeout, |shard| {
            shard.is_drained() && self.sockets.are_closes_acknowledged()
        });
    }

    /// Waits for up to `timeout`, while the link is up, until `condition` holds for every shard.
    pub fn run_until(&self, timeout: Duration, condition: impl Fn(&Shard) -> bool) {
        let deadline = self.now() + timeout;
        let is_done = |slot: &ShardSlot| slot.with(|shard| condition(shard)) != Some(false);
        let has_link = || self.port.lock().as_ref().is_none_or(Port::link_up);
        let mut backoff = Duration::from_micros(20);
        while self.now() < deadline && has_link() && !self.shard_slots.iter().all(is_done) {
            for _ in 0..64 {
                self.poll_dependent_shards(false);
            }
            std::thread::sleep(backoff);
            backoff = (backoff * 2).min(Duration::from_millis(1));
        }
    }

    /// Subscribes `app` to port state changes, and returns whether its port is active.
    pub fn watch_port(&self, app: AppId) -> bool {
        let kind = self.config.port.as_ref().map(|port| port.kind);
        let port = self.port.lock().clone();
        let is_link_up = || port.as_ref().is_none_or(Port::link_up);
        // Programs exit if the port is down at their start, so a link gets the time to come up.
        let may_negotiate = matches!(kind, Some(PortKind::Pci | PortKind::AfXdp | PortKind::Vdev));
        while may_negotiate
            && port.as_ref().is_some_and(|port| !port.has_been_up())
            && self.now() < LINK_NEGOTIATION_TIMEOUT
        {
            std::thread::sleep(LINK_POLL_INTERVAL);
        }
        // A memif link needs the peer's process, and one of the two processes has to start first.
        (self.applications).watch_port(app, || kind == Some(PortKind::Memif) || is_link_up())
    }

    /// Drops the shards and the port, after which nothing touches an application's memory, and
    /// notifies the applications. Any thread may call it, repeatedly, if it holds no lock of the RNIC.
    pub fn stop(&self) {
        self.shutdown.request();
        self.shard_slots.iter().for_each(ShardSlot::close);
        let control_plane = self.control_plane.lock();
        for event_sink in self.applications.take_all() {
            self.shutdown
                .catch_panic(|| event_sink.notify(AsyncEvent::Stopped));
        }
        self.progress_condvar.notify_all();
        drop(control_plane);
        drop(self.port.lock().take());
        self.sockets.stop();
    }

    /// Delivers the shards' last events, unless a panic has stopped the RNIC already.
    pub fn flush_events(&self) {
        let _ = self.with_control_plane(|control_plane| Ok(control_plane.poll(self.now())));
    }
}

impl IncomingSink for Runtime {
    fn handle_incoming_socket(&self, incoming: IncomingSocket) {
        self.update_control_plane(|control_plane| control_plane.handle_incoming_socket(incoming));
    }
}

/// An embedded RNIC with one shard.
impl ShardHost for Runtime {
    type Network = TcpNetwork;

    /// TCP measures round trips.
    const POLLS_PER_CLOCK_READ: u64 = 1;

    #[inline]
    fn slot(&self) -> &ShardSlot {
        &self.shard_slots[0]
    }

    #[inline]
    fn now(&self) -> Duration {
        Runtime::now(self)
    }

    #[inline]
    fn handle_events(&self, now: Duration) -> bool {
        self.poll_control_plane_if_due(0, now)
    }

    fn sleep(&self, now: Duration, idle_time: Duration) {
        if self.config.dataplane.idle != Some(Idle::Spin) {
            self.sleep_on_shard(0, now, idle_time);
        }
    }
}
