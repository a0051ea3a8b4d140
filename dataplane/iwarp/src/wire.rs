//! The wire formats of all three layers, for tests and tools that parse captured streams.

pub use crate::ddp::{Msn, TaggedHeader, UntaggedHeader};
pub use crate::mpa::{Enhanced, FrameKind, Framing, Parsed, RtrForms, StartupFrame};
pub use crate::rdmap::{Opcode, Segment, TaggedSegment, Terminate, UntaggedSegment};
