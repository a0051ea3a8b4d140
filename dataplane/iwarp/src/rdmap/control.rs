//! The control message, which extends RDMAP between two rnic ends. See `docs/protocol.md`.

use rnic_queues::SrqId;

use super::opcode::Opcode;
use crate::bytes::{be32, be64, put};
use crate::ddp::Msn;
use crate::error::StreamError;
use crate::mpa::FpduWriter;

/// The parts of InfiniBand's transports that iWARP lacks.
///
/// Counts are of the Sends, Writes and Immediate Data messages since setup, and wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlMessage {
    /// This many messages have been accepted.
    Ack(u32),
    /// The next message found no receive WQE. It and all later requests are dropped until `Resume`.
    RnrNak {
        /// The number of messages accepted before it.
        accepted: u32,
        /// Its MSN.
        msn: Msn,
    },
    /// The requests that follow begin with the one that got the RNR NAK. Before any request, it enables
    /// acknowledgements.
    Resume,
    /// The next Send carries this immediate value.
    Immediate(u64),
    /// The XRC requests that follow are for this SRQ, and for its PD.
    SelectSrq(SrqId),
}

impl ControlMessage {
    const LEN: usize = 12;

    /// Parses its wire format.
    #[inline]
    pub fn parse(payload: &[u8]) -> Result<Self, StreamError> {
        let bytes: &[u8; Self::LEN] = Opcode::ControlMessage.check_payload_len(payload)?;
        match be32(bytes, 0) {
            0 => Ok(Self::Ack(be32(bytes, 8))),
            1 => Ok(Self::RnrNak {
                accepted: be32(bytes, 8),
                msn: Msn(be32(bytes, 4)),
            }),
            2 => Ok(Self::Resume),
            3 => Ok(Self::Immediate(be64(bytes, 4))),
            4 => Ok(Self::SelectSrq(SrqId(be32(bytes, 8)))),
            _ => Err(StreamError::ControlMessage),
        }
    }

    /// Writes its FPDU. Returns false if it does not fit.
    #[inline]
    pub fn try_write(self, writer: &mut FpduWriter<'_>) -> bool {
        let (kind, value): (u32, u64) = match self {
            Self::Ack(accepted) => (0, accepted.into()),
            Self::RnrNak { accepted, msn } => (1, u64::from(msn.0) << 32 | u64::from(accepted)),
            Self::Resume => (2, 0),
            Self::Immediate(value) => (3, value),
            Self::SelectSrq(srq) => (4, srq.0.into()),
        };
        let mut bytes = [0; Self::LEN];
        put(&mut bytes, 0, kind.to_be_bytes());
        put(&mut bytes, 4, value.to_be_bytes());
        writer.try_write(
            Opcode::ControlMessage
                .create_untagged_header(Msn(0))
                .encode(),
            &bytes,
        )
    }
}
