//! Opens the sockets of an RNIC's control plane.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rnic_shard::socket::{BoundSocket, IncomingSocket, Socket, SocketProvider};
use rnic_shard::{ListenerId, MAX_PENDING, ShardReport};
use rustix::net::{self, sockopt};

use crate::monitor::Monitor;
use crate::options::{TcpOptions, set_optional};
use crate::tcp_socket::{TcpSocket, start_connect};

type IncomingHandler = Arc<dyn Fn(IncomingSocket) + Send + Sync>;

/// A [`SocketProvider`]. Its thread and its descriptors exist from its first socket on.
pub struct SocketService {
    options: TcpOptions,
    timeouts: (Duration, Duration),
    handle_incoming: IncomingHandler,
    monitor: Mutex<Option<Arc<Monitor>>>,
}

impl SocketService {
    /// Its thread calls `handle_incoming`, with no lock held.
    ///
    /// `setup_timeout` limits the wait for an MPA Request, and `linger_timeout` that for the peer's
    /// FIN after a socket has been dropped.
    pub fn new(
        options: TcpOptions,
        (setup_timeout, linger_timeout): (Duration, Duration),
        handle_incoming: impl Fn(IncomingSocket) + Send + Sync + 'static,
    ) -> Self {
        Self {
            options,
            timeouts: (setup_timeout, linger_timeout),
            handle_incoming: Arc::new(handle_incoming),
            monitor: Mutex::default(),
        }
    }

    fn get_monitor(&self) -> Option<Arc<Monitor>> {
        self.monitor.lock().clone()
    }

    fn get_or_start_monitor(&self) -> io::Result<Arc<Monitor>> {
        let mut slot = self.monitor.lock();
        if let Some(monitor) = &*slot {
            return Ok(monitor.clone());
        }
        let monitor = Arc::new(Monitor::new(self.timeouts.0, self.timeouts.1)?);
        let (thread_monitor, handler) = (monitor.clone(), self.handle_incoming.clone());
        rnic_os::spawn_without_signals("rnic-sockets", move || {
            run_monitor_thread(&thread_monitor, &*handler);
        })?;
        Ok(slot.insert(monitor).clone())
    }

    /// Stops accepting connections.
    pub fn close_listeners(&self) {
        self.get_monitor().inspect(|it| it.remove_all_listeners());
    }

    /// Whether the peers have acknowledged everything that the dropped sockets have sent.
    pub fn are_closes_acknowledged(&self) -> bool {
        (self.get_monitor()).is_none_or(|it| it.are_closes_acknowledged())
    }

    /// Closes the listeners and the dropped sockets, and ends the thread.
    pub fn stop(&self) {
        self.get_monitor().inspect(|it| it.stop());
    }
}

impl Drop for SocketService {
    fn drop(&mut self) {
        self.stop();
    }
}

fn run_monitor_thread(monitor: &Arc<Monitor>, handle_incoming: &dyn Fn(IncomingSocket)) {
    while let Some(outcomes) = monitor.wait() {
        for (pending, result) in outcomes {
            handle_incoming(IncomingSocket {
                listener: pending.listener,
                local: pending.local,
                remote: pending.remote,
                result: result
                    .map(|request| (TcpSocket::new_monitored(pending.fd, monitor), request)),
            });
        }
    }
}

impl SocketProvider for SocketService {
    fn bind(&self, address: SocketAddr, v6_only: bool) -> io::Result<Box<dyn BoundSocket>> {
        let fd = self.options.create_socket(address)?;
        // The connections of an earlier listener may still use the port.
        sockopt::set_socket_reuseaddr(&fd, true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&fd, v6_only)?;
        }
        net::bind(&fd, &address)?;
        Ok(Box::new(Listener {
            fd: Arc::new(fd),
            monitor: self.get_or_start_monitor()?,
            key: None,
        }))
    }

    fn connect(
        &self,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> io::Result<(Arc<dyn Socket>, SocketAddr)> {
        let (fd, monitor) = (
            self.options.create_socket(remote)?,
            self.get_or_start_monitor()?,
        );
        sockopt::set_socket_reuseaddr(&fd, true)?;
        // An ephemeral port is then shared between destinations.
        let option = (libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT);
        set_optional(fd.as_fd(), option, 1);
        net::bind(&fd, &local)?;
        start_connect(&fd, remote)?;
        let port = SocketAddr::try_from(net::getsockname(&fd)?)?.port();
        let local = SocketAddr::new(local.ip(), port);
        Ok((TcpSocket::new_monitored(fd, &monitor), local))
    }

    fn add_counts_to(&self, report: &mut ShardReport) {
        self.get_monitor().inspect(|it| it.add_counts_to(report));
    }
}

struct Listener {
    fd: Arc<OwnedFd>,
    monitor: Arc<Monitor>,
    /// Its key in `monitor`, once it listens.
    key: Option<u64>,
}

impl BoundSocket for Listener {
    fn listen(&mut self, listener: ListenerId) -> io::Result<()> {
        if let Some(key) = self.key.take() {
            self.monitor.remove_listener(key);
        }
        net::listen(&self.fd, MAX_PENDING as i32)?;
        self.key = Some(self.monitor.insert_listener(&self.fd, listener)?);
        Ok(())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.key.inspect(|&key| self.monitor.remove_listener(key));
    }
}
