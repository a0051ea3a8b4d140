//! RDMAP (RFC 5040, RFC 7306): from WQEs to messages, and from messages to CQEs and responses.
//!
//! Each part owns its state. [`Requester`] executes the send queue, [`Responder`] serves the peer's
//! Reads and atomics, and [`Arbiter`] alternates between the two. [`Receiver`] handles the peer's
//! Writes and Sends, and [`RtrExchange`] the first FPDU in each direction.

mod acknowledger;
mod arbiter;
mod control;
mod extensions;
mod messages;
mod opcode;
mod receiver;
mod requester;
mod responder;
mod rnr;
mod rtr;
mod segment;
mod terminate;
mod writes;

pub(crate) use arbiter::{Arbiter, TransmitError};
pub(crate) use control::ControlMessage;
pub use extensions::Extensions;
pub(crate) use extensions::{PeerKind, Signature};
pub use opcode::Opcode;
pub(crate) use receiver::Receiver;
pub(crate) use requester::{Requester, WindowEdges};
pub(crate) use responder::Responder;
pub(crate) use rnr::RnrPolicy;
pub(crate) use rtr::RtrExchange;
pub use segment::{Segment, TaggedSegment, UntaggedSegment};
pub use terminate::Terminate;
