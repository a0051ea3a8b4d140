//! Wakeups for a thread that is blocked in this process or another.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// A target for wakeups, such as a sleeping shard or a completion channel.
pub trait Wake: Send + Sync {
    /// Delivers a wakeup. Never blocks.
    fn wake(&self);
}

/// Creates two connected sockets, each of which wakes the other. Either may be passed to another
/// process.
///
/// This is a socket pair rather than an eventfd: a process that shares an eventfd can make the
/// other's calls on it block, and cannot detect that the other has exited.
pub fn create_wakeup_pair() -> io::Result<(WakeupSocket, WakeupSocket)> {
    let (first, second) = net::socketpair(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    Ok((WakeupSocket(first), WakeupSocket(second)))
}

/// One end of a wakeup pair. Its descriptor is readable while a wakeup from the other is pending.
#[derive(Debug)]
pub struct WakeupSocket(OwnedFd);

impl Wake for WakeupSocket {
    fn wake(&self) {
        // Errors are harmless: a full socket is already readable, and a closed one has no receiver.
        let _ = net::send(&self.0, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }
}

impl WakeupSocket {
    /// Consumes pending wakeups without blocking. Returns false once the other end is closed.
    pub fn clear(&self) -> bool {
        match net::recv(&self.0, &mut [0; 1024], RecvFlags::DONTWAIT) {
            Ok((len, _)) => len > 0,
            Err(error) => matches!(error, Errno::AGAIN | Errno::INTR),
        }
    }
}

impl AsFd for WakeupSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for WakeupSocket {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl From<WakeupSocket> for OwnedFd {
    fn from(socket: WakeupSocket) -> Self {
        socket.0
    }
}
