//! `rnic exec --strict`: rejects the work requests that an iWARP adapter rejects at post time.
//!
//! The engine handles errors that an adapter reports on the wire: a Send with no receive WQE, or a Read
//! into an MR without remote write access.

use std::sync::atomic::Ordering;

use rnic_api::raw::{Payload, SendOp};

use super::Qp;
use crate::call::{Error, Result};

pub fn create_error(operation: &str) -> Error {
    Error::invalid(format_args!("--strict: iWARP adapters do not {operation}"))
}

#[cold]
pub fn check_send(qp: &Qp, op: &SendOp, payload: &Payload<'_>) -> Result<()> {
    let operation = match (op, payload) {
        _ if !qp.is_established.load(Ordering::Relaxed) => {
            "accept send work requests before the connection is established"
        }
        (SendOp::SendImmediate(_), _) => "support Send with Immediate",
        (SendOp::AtomicWrite(..), _) => "support Atomic Write",
        (SendOp::WriteImmediate(..), _) => "all support Write with Immediate (RFC 7306)",
        (SendOp::FetchAdd { .. } | SendOp::CmpSwap { .. }, _) => "all support atomics (RFC 7306)",
        (SendOp::Read(_), Payload::Sges([_, _, ..])) => "read into more than one SGE",
        _ => return Ok(()),
    };
    Err(create_error(operation))
}
