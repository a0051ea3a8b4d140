//! The MPA Request and Reply (RFC 5044 §7.1.1, RFC 6581 §6 and §9).

use serde::{Deserialize, Serialize};

use crate::bytes::field;

const KEY_LEN: usize = 16;
const HEADER_LEN: usize = 20;
const MAX_PRIVATE_DATA_LEN: usize = 512;
const MARKERS: u8 = 0x80;
const CRC: u8 = 0x40;
const REJECT: u8 = 0x20;
const ENHANCED: u8 = 0x10;
const HIGH_FLAG: u16 = 0x8000;
const LOW_FLAG: u16 = 0x4000;

/// Why an MPA startup frame is invalid. The connection is closed without a Reply or a Terminate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum SetupError {
    /// The first bytes are not the expected key.
    #[error("the peer does not speak MPA: its first bytes are not the expected key")]
    Key,
    /// The revision is neither 1 nor 2.
    #[error("the peer uses MPA revision {0}; only revisions 1 and 2 are supported")]
    Revision(u8),
    /// The length is above 512, or too short for the IRD and ORD words.
    #[error("the peer's MPA frame has an invalid length of {0} bytes of private data")]
    PrivateDataLength(u16),
    /// RFC 6581 §10: a Reply must be enhanced if and only if its Request is.
    #[error("the peer's MPA Reply does not have the form of our Request")]
    Mismatch,
}

impl SetupError {
    /// Its label in the metrics. Users rely on these names.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Key => "mpa_key",
            Self::Revision(_) | Self::Mismatch => "mpa_revision",
            Self::PrivateDataLength(_) => "mpa_private_data",
        }
    }
}

/// The type of a startup frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// From the initiator.
    Request,
    /// From the responder.
    Reply,
}

impl FrameKind {
    fn key(self) -> &'static [u8; KEY_LEN] {
        match self {
            Self::Request => b"MPA ID Req Frame",
            Self::Reply => b"MPA ID Rep Frame",
        }
    }
}

/// A set of the zero-length messages that can serve as the RTR message (RFC 6581 §9.2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RtrForms {
    /// A zero-length Send (flag B).
    pub send: bool,
    /// A zero-length Write (flag C).
    pub write: bool,
    /// A zero-length Read (flag D).
    pub read: bool,
}

impl RtrForms {
    /// All three forms.
    pub const ALL: Self = Self {
        send: true,
        write: true,
        read: true,
    };
}

/// The IRD and ORD words at the start of the private data of an enhanced frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enhanced {
    /// The sender's IRD.
    pub ird: u16,
    /// The sender's ORD.
    pub ord: u16,
    /// Present in peer-to-peer mode.
    pub rtr: Option<RtrForms>,
}

impl Enhanced {
    /// The IRD or ORD value that means that MPA does not negotiate it.
    pub const NOT_NEGOTIATED: u16 = 0x3FFF;
    const LEN: usize = 4;

    fn parse(bytes: &[u8; Self::LEN]) -> Self {
        let [first, second] = [0, 2].map(|at| u16::from_be_bytes(field(bytes, at)));
        Self {
            ird: first & Self::NOT_NEGOTIATED,
            ord: second & Self::NOT_NEGOTIATED,
            rtr: (first & HIGH_FLAG != 0).then_some(RtrForms {
                send: first & LOW_FLAG != 0,
                write: second & HIGH_FLAG != 0,
                read: second & LOW_FLAG != 0,
            }),
        }
    }

    fn encode(&self) -> impl Iterator<Item = u8> {
        let word = |high: bool, low: bool, depth: u16| {
            let flags = (u16::from(high) * HIGH_FLAG) | (u16::from(low) * LOW_FLAG);
            (flags | depth.min(Self::NOT_NEGOTIATED)).to_be_bytes()
        };
        let forms = self.rtr.unwrap_or_default();
        let first = word(self.rtr.is_some(), forms.send, self.ird);
        let second = word(forms.write, forms.read, self.ord);
        first.into_iter().chain(second)
    }
}

/// A Request or a Reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StartupFrame {
    /// The M flag: the sender requires markers.
    pub markers: bool,
    /// The C flag: the sender requests CRCs.
    pub crc: bool,
    /// The R flag: the Reply rejects the connection.
    pub reject: bool,
    /// The MPA revision: 1 or 2.
    pub revision: u8,
    /// Revision 2 only.
    pub enhanced: Option<Enhanced>,
    /// The application's part of the private data.
    pub private_data: Vec<u8>,
}

impl StartupFrame {
    /// Returns the frame at the start of `bytes` and its length, or `None` if it is incomplete.
    pub fn parse(kind: FrameKind, bytes: &[u8]) -> Result<Option<(usize, Self)>, SetupError> {
        if !kind.key().starts_with(&bytes[..bytes.len().min(KEY_LEN)]) {
            return Err(SetupError::Key);
        }
        if bytes.len() < HEADER_LEN {
            return Ok(None);
        }
        let [flags, revision, high, low] = field(bytes, KEY_LEN);
        if !(1..=2).contains(&revision) {
            return Err(SetupError::Revision(revision));
        }
        let private_len = u16::from_be_bytes([high, low]);
        let is_enhanced = revision == 2 && flags & ENHANCED != 0;
        let min_len = if is_enhanced { Enhanced::LEN } else { 0 };
        if !(min_len..=MAX_PRIVATE_DATA_LEN).contains(&private_len.into()) {
            return Err(SetupError::PrivateDataLength(private_len));
        }
        let len = HEADER_LEN + usize::from(private_len);
        let Some(private) = bytes.get(HEADER_LEN..len) else {
            return Ok(None);
        };
        let frame = Self {
            markers: flags & MARKERS != 0,
            crc: flags & CRC != 0,
            reject: kind == FrameKind::Reply && flags & REJECT != 0,
            revision,
            enhanced: is_enhanced.then(|| Enhanced::parse(&field(private, 0))),
            private_data: private[min_len..].to_vec(),
        };
        Ok(Some((len, frame)))
    }

    /// Returns its wire format. Private data beyond 512 bytes is truncated.
    pub fn encode(&self, kind: FrameKind) -> Vec<u8> {
        let flags = (u8::from(self.markers) * MARKERS)
            | (u8::from(self.crc) * CRC)
            | (u8::from(self.reject) * REJECT)
            | (u8::from(self.enhanced.is_some()) * ENHANCED);
        let private: Vec<u8> = (self.enhanced.iter().flat_map(Enhanced::encode))
            .chain(self.private_data.iter().copied())
            .take(MAX_PRIVATE_DATA_LEN)
            .collect();
        let private_len = (private.len() as u16).to_be_bytes();
        [
            &kind.key()[..],
            &[flags, self.revision],
            &private_len,
            &private,
        ]
        .concat()
    }
}
