//! The file system path of a memif control socket.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::{fs, io};

use rustix::fs::{Mode, OFlags};
use rustix::io::{DupFlags, Errno, dup3};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};

use crate::error::{Error, Parameter};

/// The path of a memif control socket, which may exceed the 108 bytes of `sockaddr_un`.
///
/// The directory is kept open, and the socket is addressed through `/proc/self/fd`.
pub struct MemifSocket {
    path: String,
    directory: OwnedFd,
}

impl MemifSocket {
    /// Returns the directory part of `path`.
    pub fn get_directory(path: &str) -> &Path {
        Path::new(path.rfind('/').map_or(".", |slash| &path[..=slash]))
    }

    /// Opens the directory of `path`. The socket itself need not exist.
    pub fn open(path: &str) -> io::Result<Self> {
        Ok(Self {
            path: path.to_owned(),
            directory: open_directory(path)?,
        })
    }

    /// Fails if a running server is bound to the path. The server does not notice the probe.
    pub fn check_unused(&self) -> Result<(), Error> {
        // memif sockets are SEQPACKET, so a DGRAM connect to a bound one fails with EPROTOTYPE.
        let result = socket_with(
            AddressFamily::UNIX,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            None,
        )
        .and_then(|socket| connect(socket, &SocketAddrUnix::new(self.format_short_path())?));
        // No other result proves that the path is unused.
        if matches!(result, Err(Errno::CONNREFUSED | Errno::NOENT)) {
            return Ok(());
        }
        let message = format!(
            "{} is in use by a running server; stop it, choose another path, or set role = \"client\"",
            self.path
        );
        Err(Error::invalid(Parameter::Device, message))
    }

    /// Unlinks a socket file that a terminated server left behind.
    pub(crate) fn remove_stale_file(&self) -> Result<(), Error> {
        if fs::symlink_metadata(&self.path).is_ok_and(|file| file.file_type().is_socket()) {
            self.check_unused()?;
            fs::remove_file(&self.path)?;
        }
        Ok(())
    }

    /// Returns the path for the driver. It is unique to `self`, so the driver does not confuse
    /// two ends of one link in the same process.
    pub(crate) fn format_short_path(&self) -> String {
        let name = self.path.rsplit('/').next().unwrap_or_default();
        format!("/proc/self/fd/{}/{name}", self.directory.as_raw_fd())
    }

    /// Reopens the directory under the same descriptor number, in case it was deleted and created
    /// again, as a service manager does on restart.
    pub(crate) fn reopen_directory(&mut self) {
        if let Ok(directory) = open_directory(&self.path) {
            let _ = dup3(directory, &mut self.directory, DupFlags::CLOEXEC);
        }
    }
}

fn open_directory(socket_path: &str) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = MemifSocket::get_directory(socket_path);
    Ok(rustix::fs::open(directory, flags, Mode::empty())?)
}
