//! MPA (RFC 5044, RFC 6581): startup frames, and the framing of ULPDUs in a byte stream.

mod fpdu;
mod markers;
mod startup;

pub use fpdu::{FpduWriter, Framing, MAX_FPDU, MIN_EMSS, Parsed};
pub use startup::{Enhanced, FrameKind, RtrForms, SetupError, StartupFrame};
