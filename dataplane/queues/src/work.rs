//! Send work requests.

use serde::{Deserialize, Serialize};

use crate::{Access, Opcode, Stag};

/// A scatter/gather element, laid out like `ibv_sge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(C)]
pub struct Sge {
    /// The address (tagged offset) of the first byte.
    pub addr: u64,
    /// The length in bytes.
    pub len: u32,
    /// The lkey of the MR that contains the buffer.
    pub lkey: Stag,
}

bitflags::bitflags! {
    /// The ordering and signaling flags of a send work request.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
    pub struct SendFlags: u8 {
        /// Start only after earlier RDMA Reads and atomics have completed.
        const FENCE = 1;
        /// Generate a completion on success too.
        const SIGNALED = 2;
        /// Raise a solicited event at the peer.
        const SOLICITED = 4;
        /// Start only after all earlier work requests have completed.
        const LOCAL_FENCE = 8;
    }
}

/// An address in the peer's memory: an rkey and a remote address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Remote {
    /// The rkey of the peer's MR or MW.
    pub stag: Stag,
    /// The remote address (tagged offset).
    pub offset: u64,
}

impl Remote {
    /// Returns this address advanced by `bytes`, wrapping at 2^64.
    #[inline]
    #[must_use]
    pub fn plus(self, bytes: u64) -> Self {
        Self {
            offset: self.offset.wrapping_add(bytes),
            ..self
        }
    }

    /// Encodes the STag and then the offset in network byte order, for sending to a peer.
    pub fn to_bytes(self) -> [u8; 12] {
        let [_, _, _, _, bytes @ ..] =
            (u128::from(self.stag.0) << 64 | u128::from(self.offset)).to_be_bytes();
        bytes
    }

    /// Decodes the output of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes([a, b, c, d, offset @ ..]: [u8; 12]) -> Self {
        Self {
            stag: Stag(u32::from_be_bytes([a, b, c, d])),
            offset: u64::from_be_bytes(offset),
        }
    }
}

/// The parameters of a work request that binds an MW to a range of an MR.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bind {
    /// The MW's rkey after the bind: its index with the new key.
    pub window: Stag,
    /// The STag of the MR.
    pub region: Stag,
    /// The start of the range, as a tagged offset in the MR.
    pub addr: u64,
    /// The length in bytes.
    pub len: u64,
    /// The MW's access flags.
    pub access: Access,
}

/// The operation of a send work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendOp {
    /// Send: the payload is placed in the peer's next receive WQE.
    Send,
    /// Send with Invalidate, which invalidates this STag at the peer.
    SendInvalidate(Stag),
    /// Send with immediate data, which appears in the peer's receive completion.
    SendImmediate(u64),
    /// RDMA Write.
    Write(Remote),
    /// RDMA Write with immediate data.
    WriteImmediate(Remote, u64),
    /// Atomic Write of this value to an aligned 64-bit word, after all earlier Reads and atomics
    /// have completed. It needs an rnic peer, and has no payload.
    AtomicWrite(Remote, u64),
    /// Immediate Data without a payload (RFC 7306).
    Immediate(u64),
    /// RDMA Read into the scatter list.
    Read(Remote),
    /// RDMA Read that invalidates the lkey of the first SGE when it completes.
    ReadInvalidate(Remote),
    /// Masked FetchAdd (RFC 7306). The original value is stored in the scatter list.
    FetchAdd {
        /// The address of the remote 64-bit word.
        target: Remote,
        /// The value to add.
        add: u64,
        /// Each set bit is the most significant bit of a field; its carry is discarded.
        mask: u64,
    },
    /// Masked CmpSwap (RFC 7306). The original value is stored in the scatter list.
    CmpSwap {
        /// The address of the remote 64-bit word.
        target: Remote,
        /// The value to compare the word with.
        compare: u64,
        /// The bits to compare.
        compare_mask: u64,
        /// The value to store if the comparison succeeds.
        swap: u64,
        /// The bits to store.
        swap_mask: u64,
    },
    /// Bind an MW.
    Bind(Bind),
    /// Invalidate a local STag.
    LocalInvalidate(Stag),
}

impl SendOp {
    /// The opcode that this operation's completion reports.
    #[inline]
    pub const fn opcode(&self) -> Opcode {
        match self {
            Self::Send | Self::SendInvalidate(_) | Self::SendImmediate(_) | Self::Immediate(_) => {
                Opcode::Send
            }
            Self::Write(_) | Self::WriteImmediate(..) => Opcode::Write,
            Self::AtomicWrite(..) => Opcode::AtomicWrite,
            Self::Read(_) | Self::ReadInvalidate(_) => Opcode::Read,
            Self::FetchAdd { .. } => Opcode::FetchAdd,
            Self::CmpSwap { .. } => Opcode::CmpSwap,
            Self::Bind(_) => Opcode::Bind,
            Self::LocalInvalidate(_) => Opcode::LocalInvalidate,
        }
    }

    #[inline]
    pub(crate) const fn may_be_inline(&self) -> bool {
        matches!(self.opcode(), Opcode::Send | Opcode::Write)
    }
}

/// A send work request, without its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendWork {
    /// An application-defined identifier, returned in the completion.
    pub wr_id: u64,
    /// The operation and its operands.
    pub op: SendOp,
    /// The ordering and signaling flags.
    pub flags: SendFlags,
}

/// The local buffers of a send work request.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// Registered memory, which is in use until the work request completes.
    Sges(&'a [Sge]),
    /// Inline data, which is copied into the WQE. Valid for Sends and RDMA Writes.
    Inline(&'a [u8]),
    /// Inline data that is gathered from several slices.
    InlinePieces(&'a [&'a [u8]]),
}
