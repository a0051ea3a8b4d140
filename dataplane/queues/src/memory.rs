//! Registered memory: the STag table, MRs and MWs, and copies to and from their backing memory.

mod atomic_lock;
mod backing;
mod buffers;
mod entry;
mod guard;
mod process;
mod scatter;
mod span;
mod table;
mod words;

pub use atomic_lock::AtomicLock;
pub use backing::Memory;
pub use buffers::{CopyBuffers, DeferredBytes, ReadAhead};
pub use entry::{StagEntry, WindowKind};
pub use guard::{DeniedAccess, GuardControl, GuardLayout, PageState};
pub use process::ProcessMemory;
pub use scatter::ScatterState;
pub use span::{SegmentEnd, Span};
pub use table::MemoryTable;
pub use words::PartialWord;

use crate::{Access, AccessContext, AccessError, Invalidator};
