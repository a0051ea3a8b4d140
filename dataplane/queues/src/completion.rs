//! Work completions: the opcodes, statuses and fields of a CQE.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{QpId, Stag};

macro_rules! byte_enum {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $value:literal, $description:literal;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[repr(u8)]
        pub enum $name {
            $(#[doc = $description] $variant = $value,)*
        }

        impl $name {
            /// Returns the variant with the value `byte`.
            #[inline]
            pub const fn from_byte(byte: u8) -> Option<Self> {
                match byte {
                    $($value => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $description,)*
                })
            }
        }
    };
}

byte_enum! {
    /// The operation that completed, with the values of `ibv_wc_opcode`.
    Opcode {
        Send = 0, "Send";
        Write = 1, "Write";
        Read = 2, "Read";
        CmpSwap = 3, "CmpSwap";
        FetchAdd = 4, "FetchAdd";
        Bind = 5, "MW bind";
        LocalInvalidate = 6, "local invalidate";
        AtomicWrite = 9, "Atomic Write";
        Receive = 128, "receive";
        ReceiveImmediate = 129, "receive of Immediate Data";
    }
}

byte_enum! {
    /// The completion status of a work request, with the values of `ibv_wc_status`.
    Status {
        Success = 0, "success";
        LocalLength = 1, "local length error (IBV_WC_LOC_LEN_ERR)";
        LocalQpOperation = 2, "invalid work request (IBV_WC_LOC_QP_OP_ERR)";
        LocalProtection = 4, "local protection error (IBV_WC_LOC_PROT_ERR)";
        Flushed = 5, "flushed because the QP is in the error state (IBV_WC_WR_FLUSH_ERR)";
        WindowBind = 6, "MW bind error (IBV_WC_MW_BIND_ERR)";
        BadResponse = 7, "invalid response from the peer (IBV_WC_BAD_RESP_ERR)";
        LocalAccess = 8, "local access error (IBV_WC_LOC_ACCESS_ERR)";
        RemoteInvalidRequest = 9, "remote invalid request error (IBV_WC_REM_INV_REQ_ERR)";
        RemoteAccess = 10, "remote access error (IBV_WC_REM_ACCESS_ERR)";
        RemoteOperation = 11, "remote operation error (IBV_WC_REM_OP_ERR)";
        RetryExceeded = 12, "transport retry count exceeded (IBV_WC_RETRY_EXC_ERR)";
        RnrRetryExceeded = 13, "RNR retry count exceeded: the peer posted no receive WQE (IBV_WC_RNR_RETRY_EXC_ERR)";
        RemoteAborted = 16, "aborted by the peer (IBV_WC_REM_ABORT_ERR)";
        Fatal = 19, "fatal RNIC error (IBV_WC_FATAL_ERR)";
        ResponseTimeout = 20, "response timeout (IBV_WC_RESP_TIMEOUT_ERR)";
        General = 21, "general error (IBV_WC_GENERAL_ERR)";
    }
}

/// The optional fields of a receive completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Extra {
    /// There are none.
    #[default]
    None,
    /// Immediate data (`IBV_WC_WITH_IMM`).
    Immediate(u64),
    /// The local STag that a Send with Invalidate invalidated (`IBV_WC_WITH_INV`).
    Invalidated(Stag),
    /// A datagram, whose buffer starts with a 40-byte GRH (`IBV_WC_GRH`).
    Datagram {
        /// The number of the sending QP (`src_qp`).
        source_qp: QpId,
        /// The immediate data, if any.
        immediate: Option<u32>,
    },
}

/// A work completion, the equivalent of `ibv_wc`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The `wr_id` of the work request.
    pub wr_id: u64,
    /// The QP that executed the work request.
    pub qp: QpId,
    /// The completion status.
    pub status: Status,
    /// The operation that completed.
    pub opcode: Opcode,
    /// The number of bytes transferred.
    pub byte_len: u32,
    /// Whether the sender set the Solicited Event flag.
    pub solicited: bool,
    /// The immediate data, invalidated STag or source QP of a received message.
    pub extra: Extra,
}

impl Completion {
    /// Creates an unsolicited completion with [`Extra::None`].
    #[inline]
    pub const fn new(wr_id: u64, qp: QpId, opcode: Opcode, status: Status, byte_len: u32) -> Self {
        Self {
            wr_id,
            qp,
            status,
            opcode,
            byte_len,
            solicited: false,
            extra: Extra::None,
        }
    }
}
