//! The error type of control plane calls.

use std::fmt::Display;
use std::io;

use rnic_queues::{LayoutError, QueueAllocationError};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// The result of a control plane call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed control plane call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    /// The category, for programs to match on.
    pub kind: ErrorKind,
    /// A description of the cause.
    pub message: String,
}

/// The category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// An argument is invalid, or the object is in the wrong state.
    Invalid,
    /// The application has reached a limit.
    Quota,
    /// The object is in use.
    Busy,
    /// Only the user who runs the RNIC may make this call.
    Denied,
    /// The memory is not mapped with the required protection.
    BadMemory,
    /// Another endpoint is bound to the address.
    AddressInUse,
    /// The address is not an address of this RNIC.
    AddressNotAvailable,
    /// There is no route to the address.
    NoRoute,
    /// The peer has aborted the connection or the request.
    PeerGone,
    /// The connection has been closed gracefully.
    Closed,
    /// A CQ has overflowed.
    Overflow,
    /// The RNIC could not be opened, or has stopped.
    NoDevice,
    /// A system call failed with this `errno`.
    System(i32),
}

impl Error {
    /// Creates an error.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = message.to_string();
        Self { kind, message }
    }

    /// Creates an [`ErrorKind::Invalid`] error.
    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// The error of every call after the RNIC has stopped.
    pub fn stopped() -> Self {
        Self::new(ErrorKind::NoDevice, "the RNIC has stopped")
    }

    /// The error for a reply whose type does not match the request.
    pub fn unfitting() -> Self {
        Self::new(
            ErrorKind::NoDevice,
            "the RNIC sent a reply of the wrong type for the request",
        )
    }

    /// The closest `errno` value.
    pub fn errno(&self) -> i32 {
        let errno = match self.kind {
            ErrorKind::Invalid => Errno::INVAL,
            ErrorKind::Quota => Errno::NOMEM,
            ErrorKind::Busy => Errno::BUSY,
            ErrorKind::Denied => Errno::ACCESS,
            ErrorKind::BadMemory => Errno::FAULT,
            ErrorKind::AddressInUse => Errno::ADDRINUSE,
            ErrorKind::AddressNotAvailable => Errno::ADDRNOTAVAIL,
            ErrorKind::NoRoute => Errno::NETUNREACH,
            ErrorKind::PeerGone => Errno::CONNRESET,
            ErrorKind::Closed => Errno::PIPE,
            ErrorKind::Overflow => Errno::OVERFLOW,
            ErrorKind::NoDevice => Errno::NODEV,
            ErrorKind::System(errno) => return errno,
        };
        errno.raw_os_error()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let errno = error.raw_os_error().unwrap_or(Errno::IO.raw_os_error());
        Self::new(ErrorKind::System(errno), error)
    }
}

impl From<QueueAllocationError> for Error {
    fn from(error: QueueAllocationError) -> Self {
        match error {
            QueueAllocationError::TooLarge { .. } => Self::invalid(error),
            QueueAllocationError::Full => Self::new(ErrorKind::Quota, error),
        }
    }
}

impl From<LayoutError> for Error {
    fn from(error: LayoutError) -> Self {
        Self::new(ErrorKind::NoDevice, error)
    }
}

impl From<rnic_config::Error> for Error {
    fn from(error: rnic_config::Error) -> Self {
        Self::new(ErrorKind::NoDevice, error)
    }
}
