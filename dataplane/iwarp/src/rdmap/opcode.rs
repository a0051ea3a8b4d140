//! RDMAP opcodes (RFC 5040 §4.1, RFC 7306 §4.1), and the DDP queues that they use.

use crate::error::StreamError;

/// The type of an RDMAP message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[expect(missing_docs, reason = "the names are the RFCs'")]
pub enum Opcode {
    Write = 0,
    ReadRequest = 1,
    ReadResponse = 2,
    Send = 3,
    SendInvalidate = 4,
    SendSolicited = 5,
    SendSolicitedInvalidate = 6,
    Terminate = 7,
    Immediate = 8,
    ImmediateSolicited = 9,
    AtomicRequest = 10,
    AtomicResponse = 11,
    /// An extension, used only between two rnic ends.
    ControlMessage = 15,
}

impl Opcode {
    pub(super) const STANDARD_QUEUE_COUNT: u32 = 4;

    #[inline]
    pub(super) fn from_code(code: u8) -> Option<Self> {
        Some(match code {
            0 => Self::Write,
            1 => Self::ReadRequest,
            2 => Self::ReadResponse,
            3 => Self::Send,
            4 => Self::SendInvalidate,
            5 => Self::SendSolicited,
            6 => Self::SendSolicitedInvalidate,
            7 => Self::Terminate,
            8 => Self::Immediate,
            9 => Self::ImmediateSolicited,
            10 => Self::AtomicRequest,
            11 => Self::AtomicResponse,
            15 => Self::ControlMessage,
            _ => return None,
        })
    }

    /// The opcode of a Send with these options.
    #[inline]
    pub fn send(solicited: bool, invalidates: bool) -> Self {
        match (solicited, invalidates) {
            (false, false) => Self::Send,
            (false, true) => Self::SendInvalidate,
            (true, false) => Self::SendSolicited,
            (true, true) => Self::SendSolicitedInvalidate,
        }
    }

    /// Its DDP queue number, or `None` if it is tagged.
    #[inline]
    pub fn queue(self) -> Option<u32> {
        match self {
            Self::Write | Self::ReadResponse => None,
            Self::Send
            | Self::SendInvalidate
            | Self::SendSolicited
            | Self::SendSolicitedInvalidate
            | Self::Immediate
            | Self::ImmediateSolicited => Some(0),
            Self::ReadRequest | Self::AtomicRequest => Some(1),
            Self::Terminate => Some(2),
            Self::AtomicResponse => Some(3),
            Self::ControlMessage => Some(4),
        }
    }

    /// Whether it requests a solicited event.
    #[inline]
    pub fn is_solicited(self) -> bool {
        matches!(
            self,
            Self::SendSolicited | Self::SendSolicitedInvalidate | Self::ImmediateSolicited
        )
    }

    /// Whether it invalidates an STag.
    #[inline]
    pub fn invalidates(self) -> bool {
        matches!(self, Self::SendInvalidate | Self::SendSolicitedInvalidate)
    }

    /// Whether it is Immediate Data.
    #[inline]
    pub fn is_immediate(self) -> bool {
        matches!(self, Self::Immediate | Self::ImmediateSolicited)
    }

    /// Checks that `payload` has the fixed length `N` of a message with this opcode.
    #[inline]
    pub(crate) fn check_payload_len<const N: usize>(
        self,
        payload: &[u8],
    ) -> Result<&[u8; N], StreamError> {
        payload.try_into().map_err(|_| StreamError::MessageSize {
            opcode: self as u8,
            len: payload.len() as u32,
        })
    }
}
