//! The payloads of RDMAP's fixed-size messages (RFC 5040 §4, RFC 7306 §4 and §5).

use rnic_qp::AtomicOperation;
use rnic_queues::{Remote, Stag};

use super::opcode::Opcode;
use crate::bytes::{be32, be64, put};
use crate::error::StreamError;

/// A Read Request (RFC 5040 §4.4).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadRequest {
    /// The data sink's STag and tagged offset.
    pub sink: Remote,
    /// The length in bytes.
    pub len: u32,
    /// The data source's STag and tagged offset.
    pub source: Remote,
}

impl ReadRequest {
    /// Its length on the wire.
    pub const LEN: usize = 28;

    /// Parses its wire format.
    #[inline]
    pub fn parse(payload: &[u8]) -> Result<Self, StreamError> {
        let bytes: &[u8; Self::LEN] = Opcode::ReadRequest.check_payload_len(payload)?;
        Ok(Self {
            sink: parse_remote(bytes, 0),
            len: be32(bytes, 12),
            source: parse_remote(bytes, 16),
        })
    }

    /// Returns its wire format.
    #[inline]
    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        put_remote(&mut bytes, 0, self.sink);
        put(&mut bytes, 12, self.len.to_be_bytes());
        put_remote(&mut bytes, 16, self.source);
        bytes
    }
}

/// An Atomic Request (RFC 7306 §5.2.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicRequest {
    /// The request identifier, which the response echoes.
    pub id: u32,
    /// The STag and tagged offset of the 64-bit word.
    pub target: Remote,
    /// The operation and its operands.
    pub operation: AtomicOperation,
}

impl AtomicRequest {
    /// Its length on the wire.
    pub const LEN: usize = 52;
    const FETCH_ADD: u8 = 0;
    const CMP_SWAP: u8 = 2;

    /// Parses its wire format.
    #[inline]
    pub fn parse(payload: &[u8]) -> Result<Self, StreamError> {
        let bytes: &[u8; Self::LEN] = Opcode::AtomicRequest.check_payload_len(payload)?;
        let (data, mask) = (be64(bytes, 20), be64(bytes, 28));
        let operation = match bytes[3] & 0x0F {
            Self::FETCH_ADD => AtomicOperation::FetchAdd { add: data, mask },
            Self::CMP_SWAP => AtomicOperation::CmpSwap {
                compare: be64(bytes, 36),
                compare_mask: be64(bytes, 44),
                swap: data,
                swap_mask: mask,
            },
            code => return Err(StreamError::AtomicOperation(code)),
        };
        Ok(Self {
            id: be32(bytes, 4),
            target: parse_remote(bytes, 8),
            operation,
        })
    }

    /// Returns its wire format.
    #[inline]
    pub fn encode(&self) -> [u8; Self::LEN] {
        let (code, operands) = match self.operation {
            AtomicOperation::FetchAdd { add, mask } => (Self::FETCH_ADD, [add, mask, 0, u64::MAX]),
            AtomicOperation::CmpSwap {
                compare,
                compare_mask,
                swap,
                swap_mask,
            } => (Self::CMP_SWAP, [swap, swap_mask, compare, compare_mask]),
        };
        let mut bytes = [0; Self::LEN];
        bytes[3] = code;
        put(&mut bytes, 4, self.id.to_be_bytes());
        put_remote(&mut bytes, 8, self.target);
        for (index, operand) in operands.into_iter().enumerate() {
            put(&mut bytes, 20 + 8 * index, operand.to_be_bytes());
        }
        bytes
    }
}

/// An Atomic Response (RFC 7306 §5.2.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicResponse {
    /// The identifier of the request.
    pub id: u32,
    /// The original value of the word.
    pub old: u64,
}

impl AtomicResponse {
    /// Its length on the wire.
    pub const LEN: usize = 12;

    /// Parses its wire format.
    #[inline]
    pub fn parse(payload: &[u8]) -> Result<Self, StreamError> {
        let bytes: &[u8; Self::LEN] = Opcode::AtomicResponse.check_payload_len(payload)?;
        Ok(Self {
            id: be32(bytes, 0),
            old: be64(bytes, 4),
        })
    }

    /// Returns its wire format.
    #[inline]
    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        put(&mut bytes, 0, self.id.to_be_bytes());
        put(&mut bytes, 4, self.old.to_be_bytes());
        bytes
    }
}

#[inline]
fn parse_remote(bytes: &[u8], at: usize) -> Remote {
    Remote {
        stag: Stag(be32(bytes, at)),
        offset: be64(bytes, at + 4),
    }
}

#[inline]
fn put_remote(bytes: &mut [u8], at: usize, remote: Remote) {
    put(bytes, at, remote.stag.0.to_be_bytes());
    put(bytes, at + 4, remote.offset.to_be_bytes());
}
