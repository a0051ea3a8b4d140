//! The sockets that no shard runs: listeners, connections before their MPA Request, and connections
//! after their last user.
//!
//! Closing a socket that has unread bytes would reset it, and discard the bytes that it has yet to
//! send. So a released socket *lingers*: it sends a FIN, and is read until the peer's FIN arrives.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rnic_iwarp::MpaRequest;
use rnic_shard::{CloseReason, ListenerId, MAX_PENDING, ShardReport};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown, sockopt};
use rustix::process::{Resource, getrlimit};

use crate::options::{SOCKET_FLAGS, query_tcp_info};

/// Exceeds the length of any MPA Request.
const PEEK_LEN: usize = 1024;
const ACCEPT_BURST_SIZE: usize = 64;
/// How long a listener waits after this process has run out of descriptors or memory.
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);
const WAKEUP_KEY: u64 = 0;

/// An accepted connection that has yet to send its whole MPA Request.
pub(crate) struct PendingSocket {
    pub fd: OwnedFd,
    pub listener: ListenerId,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    deadline: Instant,
}

/// A connection that is no longer pending.
pub(crate) type Outcome = (PendingSocket, Result<MpaRequest, CloseReason>);

/// The kernel's counters, in the order of [`Self::LINK_LABELS`], and then the retransmissions.
#[derive(Clone, Copy, Default)]
struct Totals([u64; 5]);

impl Totals {
    const LINK_LABELS: [&str; 4] = ["received", "received_bytes", "sent", "sent_bytes"];

    fn add_socket(&mut self, socket: &OwnedFd) {
        let info = query_tcp_info(socket.as_fd());
        let counts = [
            info.tcpi_segs_in.into(),
            info.tcpi_bytes_received,
            info.tcpi_segs_out.into(),
            info.tcpi_bytes_acked,
            info.tcpi_total_retrans.into(),
        ];
        (self.0.iter_mut().zip(counts)).for_each(|(total, count)| *total += count);
    }
}

/// Each socket in `epoll_fd` has a key. Keys increase, so the first entry of a map is its oldest.
#[derive(Default)]
struct State {
    last_key: u64,
    listeners: HashMap<u64, (Arc<OwnedFd>, ListenerId)>,
    /// The listeners that may have connections to accept.
    ready_listeners: BTreeSet<u64>,
    accept_resume_time: Option<Instant>,
    pending: BTreeMap<u64, PendingSocket>,
    lingering: BTreeMap<u64, (Arc<OwnedFd>, Instant)>,
    /// The sockets that the control plane or a shard has.
    open: HashMap<RawFd, Arc<OwnedFd>>,
    closed_totals: Totals,
    is_stopped: bool,
}

pub(crate) struct Monitor {
    state: Mutex<State>,
    epoll_fd: OwnedFd,
    wakeup_fd: OwnedFd,
    setup_timeout: Duration,
    linger_timeout: Duration,
}

/// Peers must not use up the descriptors of this process, which may be the program's.
pub(crate) fn get_max_socket_count() -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (limit / 4).clamp(1, MAX_PENDING as u64) as usize
}

/// Discards some input. Returns false at the end of the stream, or after an error.
fn discard_input(socket: &OwnedFd) -> bool {
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let result = net::recv(socket, &mut buffer, RecvFlags::DONTWAIT);
    matches!(result, Ok((_, 1..)) | Err(Errno::AGAIN))
}

/// Returns `None` while the MPA Request is incomplete.
fn peek_request(socket: &OwnedFd, has_hangup: bool) -> Option<Result<MpaRequest, CloseReason>> {
    let mut buffer = [0; PEEK_LEN];
    let result = net::recv(socket, &mut buffer, RecvFlags::DONTWAIT | RecvFlags::PEEK);
    match MpaRequest::parse(&buffer[..result.map_or(0, |(len, _)| len)]) {
        Ok(Some((_, request))) => Some(Ok(request)),
        Ok(None) => has_hangup.then_some(Err(CloseReason::ClosedDuringSetup)),
        Err(error) => {
            discard_input(socket);
            Some(Err(CloseReason::Setup(error)))
        }
    }
}

/// Calls from any thread.
impl Monitor {
    pub fn new(setup_timeout: Duration, linger_timeout: Duration) -> io::Result<Self> {
        let epoll_fd = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let wakeup_fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (data, flags) = (EventData::new_u64(WAKEUP_KEY), EventFlags::IN);
        epoll::add(&epoll_fd, &wakeup_fd, data, flags | EventFlags::ET)?;
        Ok(Self {
            state: Mutex::default(),
            epoll_fd,
            wakeup_fd,
            setup_timeout,
            linger_timeout,
        })
    }

    fn wake_thread(&self) {
        let _ = rustix::io::write(&self.wakeup_fd, &1_u64.to_ne_bytes());
    }

    fn register(&self, state: &mut State, socket: &OwnedFd, flags: EventFlags) -> io::Result<u64> {
        state.last_key += 1;
        let data = EventData::new_u64(state.last_key);
        epoll::add(&self.epoll_fd, socket, data, flags | EventFlags::IN)?;
        Ok(state.last_key)
    }

    /// Returns the key for [`Self::remove_listener`].
    pub fn insert_listener(&self, socket: &Arc<OwnedFd>, id: ListenerId) -> io::Result<u64> {
        let state = &mut *self.state.lock();
        let key = self.register(state, socket, EventFlags::ET)?;
        state.listeners.insert(key, (socket.clone(), id));
        Ok(key)
    }

    pub fn remove_listener(&self, key: u64) {
        if let Some((socket, _)) = self.state.lock().listeners.remove(&key) {
            self.stop_listening(&socket);
        }
    }

    /// This frees the port even if a forked child has the socket too.
    fn stop_listening(&self, socket: &OwnedFd) {
        let _ = epoll::delete(&self.epoll_fd, socket);
        let _ = net::shutdown(socket, Shutdown::Read);
    }

    pub fn remove_all_listeners(&self) {
        for (_, (socket, _)) in self.state.lock().listeners.drain() {
            self.stop_listening(&socket);
        }
    }

    pub fn insert_open(&self, socket: &Arc<OwnedFd>) {
        (self.state.lock().open).insert(socket.as_raw_fd(), socket.clone());
    }

    /// Resets an open socket if that has been requested, and otherwise has it linger.
    pub fn close_socket(&self, socket: &Arc<OwnedFd>) {
        let state = &mut *self.state.lock();
        state.open.remove(&socket.as_raw_fd());
        state.closed_totals.add_socket(socket);
        if sockopt::socket_linger(socket) == Ok(Some(Duration::ZERO)) {
            let _ = net::connect_unspec(socket);
            return;
        }
        let _ = net::shutdown(socket, Shutdown::Write);
        if discard_input(socket)
            && !state.is_stopped
            && let Ok(key) = self.register(state, socket, EventFlags::empty())
        {
            let deadline = Instant::now() + self.linger_timeout;
            state.lingering.insert(key, (socket.clone(), deadline));
            if state.lingering.len() == 1 {
                self.wake_thread();
            } else if state.lingering.len() > get_max_socket_count()
                && let Some((_, (oldest, _))) = state.lingering.pop_first()
            {
                let _ = epoll::delete(&self.epoll_fd, oldest);
            }
        }
    }

    /// Whether the peers have acknowledged everything that the lingering sockets have sent.
    pub fn are_closes_acknowledged(&self) -> bool {
        self.state.lock().lingering.values().all(|(socket, _)| {
            let info = query_tcp_info(socket.as_fd());
            info.tcpi_unacked == 0 && info.tcpi_notsent_bytes == 0
        })
    }

    pub fn add_counts_to(&self, report: &mut ShardReport) {
        let state = self.state.lock();
        let mut totals = state.closed_totals;
        (state.open.values()).for_each(|socket| totals.add_socket(socket));
        let [link_counts @ .., retransmissions] = totals.0;
        for (label, count) in Totals::LINK_LABELS.into_iter().zip(link_counts) {
            *report.link.entry(label.into()).or_default() += count;
        }
        (report.retransmissions).insert("kernel".into(), retransmissions);
        report.connections += state.pending.len() as u64;
    }

    /// Closes the sockets that it owns, and makes [`Self::wait`] return `None`.
    pub fn stop(&self) {
        self.remove_all_listeners();
        let mut state = self.state.lock();
        state.pending.clear();
        state.lingering.clear();
        state.is_stopped = true;
        self.wake_thread();
    }
}

/// The monitor's thread.
impl Monitor {
    /// Waits for events or timeouts, and handles them.
    pub fn wait(&self) -> Option<Vec<Outcome>> {
        let deadline = Self::get_deadline(&self.state.lock());
        let timeout = deadline.map(|time| time.saturating_duration_since(Instant::now()));
        // A timeout above `i32::MAX` milliseconds would need `epoll_pwait2`.
        let timeout = timeout.map(|timeout| timeout.min(Duration::from_secs(3600)));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut buffer = [MaybeUninit::uninit(); 64];
        let result = epoll::wait(&self.epoll_fd, &mut buffer, timeout.as_ref());
        let (state, mut outcomes) = (&mut *self.state.lock(), Vec::new());
        for &mut epoll::Event { flags, data, .. } in result.map_or(&mut [][..], |it| it.0) {
            self.handle_event(state, data.u64(), flags, &mut outcomes);
        }
        let now = Instant::now();
        state.accept_resume_time.take_if(|time| *time <= now);
        if state.accept_resume_time.is_none() {
            for key in std::mem::take(&mut state.ready_listeners) {
                self.accept_burst(state, key, &mut outcomes);
            }
        }
        while let Some(entry) = (state.pending.first_entry()).filter(|it| it.get().deadline <= now)
        {
            outcomes.push((entry.remove(), Err(CloseReason::SetupTimeout)));
        }
        while let Some(entry) = (state.lingering.first_entry()).filter(|it| it.get().1 <= now) {
            let _ = epoll::delete(&self.epoll_fd, entry.remove().0);
        }
        for (socket, _) in &outcomes {
            let _ = epoll::delete(&self.epoll_fd, &socket.fd);
        }
        (!state.is_stopped).then_some(outcomes)
    }

    fn get_deadline(state: &State) -> Option<Instant> {
        let accept_time = (!state.ready_listeners.is_empty())
            .then(|| state.accept_resume_time.unwrap_or_else(Instant::now));
        let setup_deadline = state.pending.values().next().map(|socket| socket.deadline);
        let linger_deadline = state.lingering.values().next().map(|entry| entry.1);
        let deadlines = [accept_time, setup_deadline, linger_deadline];
        deadlines.into_iter().flatten().min()
    }

    fn handle_event(
        &self,
        state: &mut State,
        key: u64,
        flags: EventFlags,
        outcomes: &mut Vec<Outcome>,
    ) {
        let has_hangup = flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        if state.listeners.contains_key(&key) {
            state.ready_listeners.insert(key);
        } else if let Some(socket) = state.pending.get(&key)
            && let Some(result) = peek_request(&socket.fd, has_hangup)
        {
            outcomes.extend(state.pending.remove(&key).map(|socket| (socket, result)));
        } else if let Some((socket, _)) = state.lingering.get(&key)
            && !discard_input(socket)
        {
            let _ = epoll::delete(&self.epoll_fd, socket);
            state.lingering.remove(&key);
        }
    }

    fn accept_burst(&self, state: &mut State, key: u64, outcomes: &mut Vec<Outcome>) {
        let Some((socket, listener)) = state.listeners.get(&key).cloned() else {
            return;
        };
        let max_pending_count = get_max_socket_count();
        for _ in 0..ACCEPT_BURST_SIZE {
            let (fd, remote) = match net::acceptfrom_with(&socket, SOCKET_FLAGS) {
                Ok(accepted) => accepted,
                Err(Errno::AGAIN) => return,
                Err(Errno::CONNABORTED) => continue,
                Err(_) => {
                    state.accept_resume_time = Some(Instant::now() + ACCEPT_RETRY_INTERVAL);
                    break;
                }
            };
            let [Some(local), Some(remote)] = [net::getsockname(&fd).ok(), remote]
                .map(|address| SocketAddr::try_from(address?).ok())
            else {
                continue;
            };
            let pending = PendingSocket {
                fd,
                listener,
                local,
                remote,
                deadline: Instant::now() + self.setup_timeout,
            };
            let flags = EventFlags::RDHUP | EventFlags::ET;
            if let Some(result) = peek_request(&pending.fd, false) {
                outcomes.push((pending, result));
            } else if let Ok(key) = self.register(state, &pending.fd, flags) {
                state.pending.insert(key, pending);
            }
            if state.pending.len() > max_pending_count
                && let Some((_, oldest)) = state.pending.pop_first()
            {
                outcomes.push((oldest, Err(CloseReason::TooManyConnections)));
            }
        }
        state.ready_listeners.insert(key);
    }
}
