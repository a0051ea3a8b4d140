//! Access flags, and the inputs and errors of a memory access check.

use serde::{Deserialize, Serialize};

use crate::{PdId, QpId};

bitflags::bitflags! {
    /// Access flags, with the values of `ibv_access_flags`. Local read access is always enabled.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
    pub struct Access: u8 {
        /// Incoming Sends and Read Responses may be placed in the memory.
        const LOCAL_WRITE = 1;
        /// Peers may access the memory with RDMA Write.
        const REMOTE_WRITE = 2;
        /// Peers may access the memory with RDMA Read.
        const REMOTE_READ = 4;
        /// Peers may access the memory with atomic operations.
        const REMOTE_ATOMIC = 8;
        /// MWs may be bound to the MR.
        const BIND = 16;
        /// The first byte has tagged offset 0.
        const ZERO_BASED = 32;
    }
}

impl Access {
    /// All remote access flags.
    pub const REMOTE: Self = Self::REMOTE_WRITE
        .union(Self::REMOTE_READ)
        .union(Self::REMOTE_ATOMIC);
}

/// The QP on whose behalf memory is accessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AccessContext {
    /// The QP's PD.
    pub pd: PdId,
    /// The QP number.
    pub qp: QpId,
}

/// The origin of a request to invalidate an STag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invalidator {
    /// A Local Invalidate work request, which may name an STag that is already invalid.
    Local,
    /// A Send with Invalidate, which requires a valid STag with remote access (RFC 5040 §7.2).
    Peer,
}

/// The reason that a memory access, bind or invalidation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum AccessError {
    /// The STag's index is unknown, its key is wrong, it was invalidated, or its MW is not bound.
    #[error("no valid MR or MW has this key")]
    InvalidStag,
    /// The QP and the STag have different PDs (RFC 5042 §6.1.1).
    #[error("the MR or MW belongs to a different PD than the QP")]
    WrongDomain,
    /// The STag is restricted to another stream (RFC 5041 §8.2).
    #[error("the MR or MW is bound to a different QP")]
    WrongStream,
    /// A required access flag is not set.
    #[error("the MR or MW lacks the required access flag")]
    Rights,
    /// The end of the range would exceed 2^64.
    #[error("the address plus the length overflows 64 bits")]
    Wraps,
    /// The first byte is out of bounds.
    #[error("the range starts {by} bytes before the start of the MR or MW")]
    BeforeStart {
        /// The distance from the first byte to the start of the MR or MW.
        by: u64,
    },
    /// The last byte is out of bounds.
    #[error("the range ends {by} bytes past the end of the MR or MW")]
    PastEnd {
        /// The number of bytes by which the range exceeds the MR or MW.
        by: u64,
    },
    /// The target of an atomic operation is not 8-byte aligned (RFC 7306 §5.1).
    #[error("the address is not a multiple of 8")]
    Misaligned,
    /// The STag is shared by several streams (RFC 5040 §8.1.1), or is an MR with bound MWs.
    #[error("the key cannot be invalidated: it is not bound to one QP, or its MR has bound MWs")]
    CannotInvalidate,
    /// The STags are not an MW and an MR, or the MW's type does not permit this bind.
    #[error(
        "the keys are not an MW and an MR that it may be bound to, or a type 2 MW is already bound or has length 0"
    )]
    CannotBind,
    /// The SGEs hold fewer bytes than the access needs.
    #[error("the scatter/gather list is too short")]
    ListTooShort,
    /// The registered pages have been unmapped, replaced or protected against the access.
    #[error("the application has unmapped or protected the registered memory")]
    Fault,
    /// The application's [`AtomicLock`](crate::AtomicLock) was not released in time.
    #[error("the application was stopped in the middle of another atomic operation")]
    AtomicLockTimeout,
}
