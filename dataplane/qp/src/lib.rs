//! The verbs semantics of a QP, with no wire format. A transport such as iWARP builds on it.
//!
//! - [`QueuePair`] holds the QP's state, and completes and flushes its WQEs.
//! - [`QpMemory`] checks and performs its memory accesses, binds, invalidations and atomics.
//! - [`ReceiveAllocator`] assigns receive WQEs to inbound messages, within the SRQ limits.
//! - [`is_fenced`] applies the fence flags, and [`RcRetryAttributes`] decodes the RC timers.
//!
//! Failures are [`QpError`]s, which each transport maps to its own wire codes. Time and memory come
//! with each call, in an [`EngineContext`].

#![forbid(unsafe_code)]

mod atomic;
mod context;
mod error;
mod event;
mod fence;
mod memory;
mod queue_pair;
mod receive;
mod retry;

pub use atomic::AtomicOperation;
pub use context::{EngineContext, Scratch};
pub use error::{QpError, RemoteAccess, RemoteOperation, SgeError, WqeError};
pub use event::{QpEvent, QpFailure};
pub use fence::is_fenced;
pub use memory::QpMemory;
pub use queue_pair::{FailedWqe, QueuePair};
pub use receive::{ReceiveAllocator, ReceiveBuffer};
pub use retry::RcRetryAttributes;
pub use rnic_stats::{Counters, Traffic};
