//! The listening socket: binding it, replacing a stale one, and its permissions.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{process, thread};

use rustix::net::{self, SocketFlags};

use crate::error::{Error, IoContext};
use crate::socket::{connect, create_unix_socket, get_parent_directory, with_address};

/// A lock on a socket's directory. Without it, an RNIC could remove as stale a socket that another
/// has bound but does not listen on yet.
pub struct DirectoryLock {
    _directory: File,
}

impl DirectoryLock {
    /// Proceeds without the lock after about 2 s, because any user who can read the directory can
    /// hold it.
    pub fn acquire(socket: &Path) -> Result<Self, Error> {
        let path = get_parent_directory(socket);
        let created = DirBuilder::new().recursive(true).mode(0o755).create(path);
        created.context("create the directory", path)?;
        let directory = File::open(path).context("open", path)?;
        for _ in 0..1000 {
            match directory.try_lock() {
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(2)),
                _ => break,
            }
        }
        Ok(Self {
            _directory: directory,
        })
    }

    /// Removes the socket at `path` if nothing listens on it. Returns whether `path` is now free.
    pub fn remove_stale_socket(&self, path: &Path) -> Result<bool, Error> {
        let Ok(metadata) = fs::symlink_metadata(path) else {
            return Ok(true);
        };
        if !metadata.file_type().is_socket() {
            return Err(Error::Unsafe {
                path: path.to_owned(),
                reason: "the file exists and is not a socket",
            });
        }
        match connect(path) {
            Err(Error::NotRunning(_)) => {}
            other => return other.map(|_| false),
        }
        match fs::remove_file(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(true),
            removed => removed
                .map(|()| true)
                .context("remove the stale socket", path),
        }
    }
}

/// A listening socket, whose file is removed on drop.
pub struct Listener {
    pub listener: UnixListener,
    pub path: PathBuf,
    /// The file's device and inode numbers, and the PID of its creator.
    identity: (u64, u64, u32),
}

impl Listener {
    /// Listens at `path`, accessible to this user and to `group`. Returns `None` if another process
    /// listens there.
    pub fn bind(path: &Path, group: Option<u32>) -> Result<Option<Self>, Error> {
        let lock = DirectoryLock::acquire(path)?;
        if !lock.remove_stale_socket(path)? {
            return Ok(None);
        }
        let bind = || {
            let listener = create_unix_socket(SocketFlags::NONBLOCK)?;
            with_address(path, |address| net::bind(&listener, address))?;
            io::Result::Ok(Self {
                listener: listener.into(),
                path: path.to_owned(),
                identity: get_identity(path)?,
            })
        };
        let socket = bind().context("listen at", path)?;
        // No client can connect before `listen`, so the file's initial mode does not matter.
        if group.is_some() {
            std::os::unix::fs::lchown(path, None, group).context("apply attach.group to", path)?;
        }
        let mode = Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 });
        fs::set_permissions(path, mode).context("set the permissions of", path)?;
        net::listen(&socket.listener, 1024).context("listen at", path)?;
        Ok(Some(socket))
    }

    /// Removes the socket file, unless it has been replaced or this is a forked child.
    pub fn unlink(&self) {
        if get_identity(&self.path).is_ok_and(|current| current == self.identity) {
            // If this fails, the next RNIC removes the file as stale.
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.unlink();
    }
}

fn get_identity(path: &Path) -> io::Result<(u64, u64, u32)> {
    let metadata = fs::symlink_metadata(path)?;
    Ok((metadata.dev(), metadata.ino(), process::id()))
}
