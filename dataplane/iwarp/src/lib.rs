//! The iWARP protocols, without IO: MPA (RFC 5044, 6581), DDP (RFC 5041) and RDMAP (RFC 5040, 7306).
//!
//! An [`MpaInitiator`] and an [`MpaRequest`] exchange startup frames, which yields
//! [`NegotiatedParams`]. With those, a [`QueuePair`](rnic_qp::QueuePair) becomes a [`Stream`], which
//! turns WQEs into bytes, and bytes into placed data and CQEs.
//!
//! The layers are the modules `mpa`, `ddp` and `rdmap`. None of them uses a layer above it, and
//! `stream` joins them. `ib_compat` holds the rules for QPs that are connected without rdma_cm.

#![forbid(unsafe_code)]

mod bytes;
mod close_reason;
mod config;
mod ddp;
mod error;
mod ib_compat;
mod mpa;
mod rdmap;
mod setup;
mod stream;
mod terminate_code;
pub mod wire;

pub use close_reason::StreamCloseReason;
pub use config::StreamConfig;
pub use error::{StreamError, UnsupportedWqe};
pub use mpa::{MAX_FPDU, MIN_EMSS, SetupError};
pub use rdmap::Extensions;
pub use setup::{
    MAX_PRIVATE_DATA, MpaInitiator, MpaParams, MpaReply, MpaRequest, NegotiatedParams,
    PeerMpaParams, Role,
};
pub use stream::{CLOSE_TIMEOUT, ReceiveResult, Stream, StreamState};
pub use terminate_code::TerminateCode;
