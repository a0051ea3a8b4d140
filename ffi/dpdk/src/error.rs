//! The error type of [`Port::open`](crate::Port::open).

use std::ffi::c_int;
use std::io;

use crate::log;

/// A failure to open a port.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The device or the process cannot use the value of a parameter.
    #[error("{parameter:?}: {message}")]
    InvalidParameter {
        /// The parameter to change.
        parameter: Parameter,
        /// The cause, and how to correct it.
        message: String,
    },
    /// A DPDK call failed.
    #[error("DPDK could not {operation}: {cause}")]
    Dpdk {
        /// The operation, as a verb phrase that follows "could not".
        operation: String,
        /// The last lines of DPDK's log, or the errno's description if nothing was logged.
        cause: String,
    },
    /// A system call failed.
    #[error("cannot open the port: {0}")]
    System(#[from] io::Error),
    /// The process forked after EAL's initialization, so DPDK's memory is shared with the parent.
    #[error("a port cannot be opened in a child of a process that had opened one before it forked")]
    Forked,
}

/// A field of [`PortParams`](crate::PortParams) that an error refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameter {
    /// `kind`.
    Kind,
    /// `device`.
    Device,
    /// `buffer_count`.
    BufferCount,
    /// `uses_hugepages`.
    Hugepages,
}

impl Error {
    pub(crate) fn invalid(parameter: Parameter, message: String) -> Self {
        Self::InvalidParameter { parameter, message }
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::System(errno.into())
    }
}

/// Converts a `status` that is a negative errno into an error for `operation`.
pub(crate) fn check_status(status: c_int, operation: &str) -> Result<(), Error> {
    if status >= 0 {
        return Ok(());
    }
    let describe_errno = || io::Error::from_raw_os_error(-status).to_string();
    Err(Error::Dpdk {
        operation: operation.to_owned(),
        cause: log::take_recent_lines().unwrap_or_else(describe_errno),
    })
}
