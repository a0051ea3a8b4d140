//! Creating and connecting Unix sockets, at paths of any length.

use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::error::{Error, IoContext};

/// The timeout of `connect`, and of each read during the handshake.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub fn get_parent_directory(socket: &Path) -> &Path {
    let directory = socket
        .parent()
        .filter(|directory| *directory != Path::new(""));
    directory.unwrap_or(Path::new("."))
}

/// Calls `operation` with an address for `path`, even if `path` is too long for `sun_path`.
pub fn with_address(
    path: &Path,
    operation: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<()>,
) -> io::Result<()> {
    if let Ok(address) = SocketAddrUnix::new(path) {
        return Ok(operation(&address)?);
    }
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let directory = rustix::fs::open(get_parent_directory(path), flags, Mode::empty())?;
    let short_path = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd()));
    let short_path = short_path.join(path.file_name().unwrap_or_default());
    Ok(operation(&SocketAddrUnix::new(short_path)?)?)
}

pub fn create_unix_socket(flags: SocketFlags) -> io::Result<std::os::fd::OwnedFd> {
    let flags = flags | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
    Ok(socket?)
}

pub fn connect(path: &Path) -> Result<UnixStream, Error> {
    let connect = || {
        let socket = create_unix_socket(SocketFlags::empty())?;
        sockopt::set_socket_timeout(&socket, Timeout::Send, Some(HANDSHAKE_TIMEOUT))?;
        with_address(path, |address| {
            rustix::io::retry_on_intr(|| net::connect(&socket, address))
        })?;
        sockopt::set_socket_timeout(&socket, Timeout::Send, None)?;
        io::Result::Ok(socket.into())
    };
    let not_running_kinds = [ErrorKind::NotFound, ErrorKind::ConnectionRefused];
    match connect() {
        Err(cause) if not_running_kinds.contains(&cause.kind()) => {
            Err(Error::NotRunning(path.to_owned()))
        }
        other => other.context("connect to the RNIC at", path),
    }
}
