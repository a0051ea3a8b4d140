//! Argument and quota checks that several kinds of request share.

use std::fmt::Display;

use crate::{Error, ErrorKind, Result};

/// Fails with [`ErrorKind::Invalid`] and `message` unless `condition` is true.
pub fn require(condition: bool, message: impl Display) -> Result<()> {
    condition
        .then_some(())
        .ok_or_else(|| Error::invalid(message))
}

/// The error for an object that does not exist. Another application's object gets the same error,
/// so that its existence is not disclosed.
pub fn make_not_found_error(kind: &str, id: impl Display) -> Error {
    Error::invalid(format_args!(
        "{kind} {id} does not exist in this application"
    ))
}

/// Fails with [`ErrorKind::Quota`] if `count` objects of `kind` have reached `limit`.
pub fn check_quota(kind: &str, count: usize, limit: u32) -> Result<()> {
    let message = format_args!("the application has reached its limit of {limit} {kind}");
    (count < limit as usize)
        .then_some(())
        .ok_or_else(|| Error::new(ErrorKind::Quota, message))
}

/// Fails with [`ErrorKind::Busy`] if other objects refer to the one that is to be destroyed.
pub fn check_unused(kind: &str, id: impl Display, use_count: usize) -> Result<()> {
    let message = format_args!("cannot destroy {kind} {id}: {use_count} objects still use it");
    (use_count == 0)
        .then_some(())
        .ok_or_else(|| Error::new(ErrorKind::Busy, message))
}
