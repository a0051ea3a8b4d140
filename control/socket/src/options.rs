//! Creates sockets, and reads and sets their options.

use std::ffi::c_int;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

const KEEPALIVE_PROBE_COUNT: u32 = 4;
/// The range of `TCP_KEEPIDLE` and `TCP_KEEPINTVL`.
const KEEPALIVE_RANGE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(32767));
/// Since Linux 6.15. It also limits the interval between window probes.
const TCP_RTO_MAX_MS: c_int = 44;

pub(crate) const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The options of every connection. An accepted one inherits them from its listener.
#[derive(Clone, Debug)]
pub struct TcpOptions {
    /// `SO_SNDBUF`, or 0 for autotuning.
    pub send_buffer: usize,
    /// `SO_RCVBUF`, or 0 for autotuning.
    pub receive_buffer: usize,
    /// The kernel's name of the algorithm. If it is not available, the kernel's default applies.
    pub congestion_control: Option<&'static str>,
    /// The idle time before the first keepalive probe.
    pub keepalive: Duration,
    /// The idle time after which a peer that answers no probe is dead.
    pub peer_timeout: Duration,
}

impl TcpOptions {
    /// Creates a socket for the address family of `address`.
    pub(crate) fn create_socket(&self, address: SocketAddr) -> io::Result<OwnedFd> {
        let family = match address {
            SocketAddr::V4(_) => AddressFamily::INET,
            SocketAddr::V6(_) => AddressFamily::INET6,
        };
        let socket = socket_with(family, SocketType::STREAM, SOCKET_FLAGS, None)?;
        sockopt::set_tcp_nodelay(&socket, true)?;
        let (min_time, max_time) = KEEPALIVE_RANGE;
        let interval = self.peer_timeout.saturating_sub(self.keepalive) / KEEPALIVE_PROBE_COUNT;
        sockopt::set_tcp_keepidle(&socket, self.keepalive.clamp(min_time, max_time))?;
        sockopt::set_tcp_keepintvl(&socket, interval.clamp(min_time, max_time))?;
        sockopt::set_tcp_keepcnt(&socket, KEEPALIVE_PROBE_COUNT)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        if self.send_buffer > 0 {
            sockopt::set_socket_send_buffer_size(&socket, self.send_buffer)?;
        }
        if self.receive_buffer > 0 {
            sockopt::set_socket_recv_buffer_size(&socket, self.receive_buffer)?;
        }
        if let Some(name) = self.congestion_control {
            let _ = sockopt::set_tcp_congestion(&socket, name);
        }
        let max_rto = (self.peer_timeout / 4).as_millis().clamp(1000, 120_000);
        let option = (libc::IPPROTO_TCP, TCP_RTO_MAX_MS);
        set_optional(socket.as_fd(), option, max_rto as c_int);
        Ok(socket)
    }
}

/// Sets an integer option that some kernels lack.
pub(crate) fn set_optional(socket: BorrowedFd, (level, name): (c_int, c_int), value: c_int) {
    let (pointer, len) = ((&raw const value).cast(), size_of::<c_int>() as _);
    // SAFETY: `pointer` refers to `len` readable bytes.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, len) };
}

/// The fields that the kernel lacks are zero, as all are after an error.
pub(crate) fn query_tcp_info(socket: BorrowedFd) -> libc::tcp_info {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: `tcp_info` has only integers, and the kernel writes at most `len` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (level, name, pointer) = (libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast());
        libc::getsockopt(socket.as_raw_fd(), level, name, pointer, &mut len);
        info
    }
}
