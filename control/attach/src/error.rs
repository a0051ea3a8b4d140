//! Errors of attaching to an RNIC, and of serving one.

use std::io;
use std::path::{Path, PathBuf};

use rnic_protocol::ABI_VERSION;
use serde::{Deserialize, Serialize};

/// The reason why an RNIC refuses a client.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// The RNIC has this different ABI version. The variant must stay first, so that every version
    /// can decode it.
    #[error(
        "its ABI version is {}, and this program's is {ABI_VERSION}; \
         run the dataplane and the program with the same release of rnic",
        .0.escape_debug()
    )]
    Version(String),
    /// The RNIC has reached `attach.max_applications`, which has this value.
    #[error("it has reached attach.max_applications, which is {0}")]
    Full(usize),
    /// A shutdown was requested, but the RNIC is not the client's private dataplane.
    #[error("stop it first, or set attach.socket")]
    NotPrivate,
    /// A shutdown was requested, but the private dataplane still has clients.
    #[error("`rnic exec` started it, and programs are still using it")]
    InUse,
    /// The control plane could not open a session.
    #[error("{0}")]
    Failed(String),
}

/// Errors of attaching to an RNIC, and of serving one.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No process listens on this socket.
    #[error("no RNIC is running at {0:?}; start one with `rnic run`, or use `rnic exec`")]
    NotRunning(PathBuf),
    /// The socket belongs to a live RNIC.
    #[error("an RNIC is already running at {socket:?}: {reason}")]
    AlreadyRunning {
        /// The socket's path.
        socket: PathBuf,
        /// Why the running RNIC refused to shut down.
        reason: Refusal,
    },
    /// The RNIC refused this client.
    #[error("the RNIC at {socket:?} refused this program: {reason}")]
    Refused {
        /// The socket's path.
        socket: PathBuf,
        /// The reason that the RNIC gave.
        reason: Refusal,
    },
    /// All per-process socket names of this process are in use.
    #[error("this process has too many RNICs: all of its socket names are in use")]
    TooMany,
    /// A path has the wrong type, owner or permissions.
    #[error("{path:?} is not safe to use: {reason}")]
    Unsafe {
        /// The directory or socket.
        path: PathBuf,
        /// The check that failed.
        reason: &'static str,
    },
    /// The processes with these PIDs each have an RNIC.
    #[error("RNICs run in several processes; choose one with --pid: {0:?}")]
    Ambiguous(Vec<u32>),
    /// The process with this PID has no RNIC.
    #[error("process {0} has no RNIC that this user can inspect")]
    NotInProcess(u32),
    /// The configuration does not suit this host.
    #[error(transparent)]
    Config(#[from] rnic_config::Error),
    /// The private dataplane failed to start.
    #[error("cannot start a private dataplane: {0}")]
    Private(String),
    /// A system call failed.
    #[error("cannot {operation} {path:?}: {cause}")]
    Io {
        /// The operation that failed.
        operation: &'static str,
        /// The path that it was applied to.
        path: PathBuf,
        /// The operating system's error.
        cause: io::Error,
    },
}

/// Adds the operation and the path to an I/O error.
pub(crate) trait IoContext<T> {
    fn context(self, operation: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn context(self, operation: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::Io {
            operation,
            path: path.to_owned(),
            cause: cause.into(),
        })
    }
}

impl From<Error> for rnic_protocol::Error {
    fn from(error: Error) -> Self {
        Self::new(rnic_protocol::ErrorKind::NoDevice, error)
    }
}
