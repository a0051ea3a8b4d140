//! The error codes of all three layers, as a Terminate carries them (RFC 6580 §3).

use std::fmt;

use rnic_qp::QpFailure;
use serde::{Deserialize, Serialize};

/// Why a stream was terminated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TerminateCode {
    /// 0 for RDMAP, 1 for DDP, 2 for MPA.
    pub layer: u8,
    /// The error type.
    pub kind: u8,
    /// The error code.
    pub code: u8,
}

impl TerminateCode {
    /// The code written `layer/kind/code`.
    pub const fn new(layer: u8, kind: u8, code: u8) -> Self {
        Self { layer, kind, code }
    }

    /// Whether it reports a denied memory access.
    pub fn is_access_error(self) -> bool {
        self.layer <= 1 && self.kind == 1
    }

    /// Whether a received message caused it, rather than a local failure or an MPA error.
    pub fn is_caused_by_message(self) -> bool {
        self.layer <= 1 && (self.layer, self.kind) != (0, 0)
    }

    fn description(self) -> &'static str {
        match (self.layer, self.kind, self.code) {
            (0, 0, _) => "a local failure",
            (0 | 1, 1, 0x00) => "invalid STag",
            (0 | 1, 1, 0x01) => "out of bounds",
            (0, 1, 0x02) => "no access right",
            (0, 1, 0x03) => "STag not for this stream",
            (1, 1, 0x02) => "STag not writable on this stream",
            (0, 1, 0x04) | (1, 1, 0x03) => "the offset wraps",
            (0, 1 | 2, 0x09) => "STag cannot be invalidated",
            (0, 1, _) => "a protection error",
            (0, 2, 0x05) => "wrong RDMAP version",
            (0, 2, 0x06) => "unexpected opcode",
            (0, 2, 0x07) => "an error fatal to the stream",
            (0, 2, 0x08) => "an error fatal to its RNIC",
            (1, 0, _) => "a failure in DDP",
            (1, 1, 0x04) | (1, 2, 0x06) => "wrong DDP version",
            (1, 2, 0x01) => "invalid queue number",
            (1, 2, 0x02) => "no buffer for the message",
            (1, 2, 0x03) => "MSN out of range",
            (1, 2, 0x04) => "invalid message offset",
            (1, 2, 0x05) => "message too long for its buffer",
            (2, 0, 0x01) => "TCP connection lost",
            (2, 0, 0x02) => "bad CRC",
            (2, 0, 0x03) => "marker and length disagree",
            (2, 0, 0x04) => "bad start-up frame",
            (2, 0, 0x05) => "a local failure in setup",
            (2, 0, 0x06) => "IRD too small",
            (2, 0, 0x07) => "no common ready-to-receive message",
            _ => "an unspecified error",
        }
    }
}

impl fmt::Display for TerminateCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { layer, kind, code } = self;
        write!(f, "{} ({layer}/{kind}/{code:02X})", self.description())
    }
}

impl From<TerminateCode> for QpFailure {
    fn from(code: TerminateCode) -> Self {
        if code.is_access_error() {
            Self::Access
        } else if code.is_caused_by_message() {
            Self::Request
        } else {
            Self::Fatal
        }
    }
}
