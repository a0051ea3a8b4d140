//! The errors that move a QP to the error state. They are `Copy`, so reporting one allocates nothing.

use std::fmt;

use rnic_queues::{Access, AccessError, CqId, Remote, Sge, SrqId, Stag, Status};
use serde::{Deserialize, Serialize};

/// An error that moves a QP to the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant is described by its message")]
pub enum QpError {
    #[error("{access}: {}", Denial(*.cause, .access.operation.required_access()))]
    RemoteAccess {
        access: RemoteAccess,
        cause: AccessError,
    },
    #[error("{0}: qp_access_flags lacks {flag}", flag = FlagNames(.0.operation.required_access()))]
    RemoteAccessDisabled(RemoteAccess),
    #[error("Send with Invalidate of rkey {rkey}: {cause}")]
    RemoteInvalidate { rkey: Stag, cause: AccessError },

    #[error("send WQE with wr_id {wr_id:#x} failed: {error}")]
    SendWqe { wr_id: u64, error: WqeError },

    #[error("receive WQE with wr_id {wr_id:#x} is malformed")]
    MalformedReceiveWqe { wr_id: u64 },
    #[error("receive WQE with wr_id {wr_id:#x} failed: {error}")]
    ReceiveSge { wr_id: u64, error: SgeError },
    #[error(
        "a Send has a segment at offset {offset}, outside the {capacity} bytes of the receive WQE with wr_id {wr_id:#x}"
    )]
    MessageOffset {
        wr_id: u64,
        offset: u32,
        capacity: u32,
    },
    #[error(
        "a Send of at least {len} bytes is too long for the {capacity} bytes of the receive WQE with wr_id {wr_id:#x}"
    )]
    MessageTooLong { wr_id: u64, len: u64, capacity: u32 },
    #[error("a Send exceeds the QP's hard limit of {0} receive WQEs from its SRQ")]
    SrqHardLimit(u32),
    #[error(
        "a request has remote_srqn {0}, which is no SRQ of the QP's XRC domain in this process"
    )]
    UnknownXrcSrq(SrqId),
    #[error("a request is for an XRC SRQ that has been destroyed")]
    XrcSrqDestroyed,

    #[error("CQ {0} overflowed")]
    CqOverflow(CqId),
}

impl QpError {
    /// Whether the access check of the peer's Write has failed.
    pub fn is_denied_write(&self) -> bool {
        matches!(self, Self::RemoteAccess { access, .. } | Self::RemoteAccessDisabled(access)
            if access.operation == RemoteOperation::Write)
    }

    /// The status of the failed send WQE, if the error is a send WQE's.
    pub fn send_status(&self) -> Option<Status> {
        match self {
            Self::SendWqe { error, .. } => Some(error.status()),
            _ => None,
        }
    }

    /// The status of the receive WQE that the error occurred in, if that WQE's CQE reports it.
    pub fn receive_status(&self) -> Option<Status> {
        match self {
            Self::MessageTooLong { .. } | Self::MessageOffset { .. } => Some(Status::LocalLength),
            Self::ReceiveSge { .. } => Some(Status::LocalProtection),
            _ => None,
        }
    }
}

/// Why a send WQE cannot be executed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant is described by its message")]
pub enum WqeError {
    #[error("it is malformed, or was overwritten before it completed")]
    Malformed,
    #[error("{0}")]
    Sge(SgeError),
    #[error(
        "cannot bind the MW with rkey {rkey} to the MR with lkey {lkey}, address {address:#x}, length {len}: {cause}"
    )]
    Bind {
        rkey: Stag,
        lkey: Stag,
        address: u64,
        len: u64,
        cause: AccessError,
    },
    #[error("cannot invalidate rkey {rkey}: {cause}")]
    Invalidate { rkey: Stag, cause: AccessError },
    #[error(
        "a Read or atomic needs an ORD (initiator depth) above 0, and a peer with an IRD above 0"
    )]
    ZeroOrd,
    #[error("an atomic needs 8 bytes for its result, but its SGEs hold {0}")]
    AtomicLength(u32),
    #[error("the remote address {0:#x} of an Atomic Write is not a multiple of 8")]
    MisalignedAtomicWrite(u64),
    #[error("the peer had no receive WQE posted, and rnr_retry is exhausted")]
    RnrRetryExceeded,
    #[error("a datagram of {len} bytes exceeds the port's active_mtu of {mtu} bytes")]
    ExceedsMtu { len: u32, mtu: u32 },
    #[error("the error was injected by --fault-error-after")]
    InjectedError,
    #[error("--fault-loss dropped every retransmission")]
    InjectedLoss,
}

impl WqeError {
    /// Attaches the `wr_id` of the failed WQE.
    pub fn with_wr_id(self, wr_id: u64) -> QpError {
        QpError::SendWqe { wr_id, error: self }
    }

    fn status(self) -> Status {
        match self {
            Self::Sge(_) => Status::LocalProtection,
            Self::Bind { .. } | Self::Invalidate { .. } => Status::WindowBind,
            Self::AtomicLength(_) | Self::ExceedsMtu { .. } => Status::LocalLength,
            Self::MisalignedAtomicWrite(_) => Status::RemoteInvalidRequest,
            Self::Malformed | Self::ZeroOrd => Status::LocalQpOperation,
            Self::RnrRetryExceeded => Status::RnrRetryExceeded,
            Self::InjectedError | Self::InjectedLoss => Status::RetryExceeded,
        }
    }
}

/// A failed access to the memory of a WQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SgeError {
    /// The SGE that failed, if it can be identified.
    pub sge: Option<Sge>,
    /// The access flags that its MR needs.
    pub required_access: Access,
    /// The check that failed.
    pub cause: AccessError,
}

impl fmt::Display for SgeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(Sge { addr, len, lkey }) = self.sge {
            write!(f, "lkey {lkey}, address {addr:#x}, length {len}: ")?;
        }
        Denial(self.cause, self.required_access).fmt(f)
    }
}

/// The kind of a peer's access to local memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RemoteOperation {
    /// An RDMA Write.
    Write,
    /// An RDMA Read.
    Read,
    /// An atomic operation.
    Atomic,
}

impl RemoteOperation {
    /// The flag that both the QP and the MR or MW must have.
    #[inline]
    pub(crate) fn required_access(self) -> Access {
        match self {
            Self::Write => Access::REMOTE_WRITE,
            Self::Read => Access::REMOTE_READ,
            Self::Atomic => Access::REMOTE_ATOMIC,
        }
    }
}

/// A peer's access to local memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteAccess {
    /// Its kind.
    pub operation: RemoteOperation,
    /// The rkey and the address.
    pub target: Remote,
    /// The length in bytes.
    pub len: u32,
}

impl RemoteAccess {
    /// An access to `len` bytes at `target`.
    #[inline(always)]
    pub fn new(operation: RemoteOperation, target: Remote, len: u32) -> Self {
        Self {
            operation,
            target,
            len,
        }
    }
}

impl fmt::Display for RemoteAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (operation, len) = (self.operation, self.len);
        let Remote { stag, offset } = self.target;
        write!(
            f,
            "remote {operation:?} with rkey {stag}, address {offset:#x}, length {len}"
        )
    }
}

/// Displays an [`AccessError`], naming the required flags if they are what is missing.
struct Denial(AccessError, Access);

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(AccessError::Rights, required) if !required.is_empty() => {
                write!(f, "the MR or MW lacks access flag {}", FlagNames(required))
            }
            Self(cause, _) => cause.fmt(f),
        }
    }
}

/// Displays access flags by name.
struct FlagNames(Access);

impl fmt::Display for FlagNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bitflags::parser::to_writer(&self.0, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remote_access_errors_name_rkey_range_and_missing_flag() {
        let target = Remote {
            stag: Stag(0x1234_5678),
            offset: 0x7000,
        };
        let access = RemoteAccess::new(RemoteOperation::Write, target, 64);
        let prefix = "remote Write with rkey 0x12345678, address 0x7000, length 64";
        let cause = AccessError::Rights;
        assert_eq!(
            QpError::RemoteAccess { access, cause }.to_string(),
            format!("{prefix}: the MR or MW lacks access flag REMOTE_WRITE")
        );
        assert_eq!(
            QpError::RemoteAccessDisabled(access).to_string(),
            format!("{prefix}: qp_access_flags lacks REMOTE_WRITE")
        );
    }
}
