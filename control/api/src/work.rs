//! Work requests and their results, for blocking and async connections.

use crate::raw::SendOp;
use crate::{Buffer, Error, Opcode, Remote};

/// A successful work completion.
#[derive(Debug)]
pub struct Done {
    /// The operation that completed.
    pub opcode: Opcode,
    /// The work request's buffer, with its [tag](Buffer::tag). After a receive its length is the
    /// message's, and after an atomic it holds the original value.
    pub buffer: Buffer,
    /// The immediate data of a received Write with Immediate.
    pub immediate: Option<u64>,
}

/// A work request that could not be posted, or completed with an error.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct WorkError {
    /// The cause. [`ErrorKind::Closed`](crate::ErrorKind::Closed) means that the connection was
    /// closed gracefully.
    pub error: Error,
    /// The work request's buffer, or `None` if the error concerns no particular work request.
    pub buffer: Option<Buffer>,
}

impl WorkError {
    #[cold]
    pub(crate) fn with_buffer(error: Error, buffer: Buffer) -> Self {
        let buffer = Some(buffer);
        Self { error, buffer }
    }
}

impl From<Error> for WorkError {
    fn from(error: Error) -> Self {
        Self {
            error,
            buffer: None,
        }
    }
}

impl From<WorkError> for Error {
    fn from(failed: WorkError) -> Self {
        failed.error
    }
}

/// The operation of a work request.
#[derive(Clone, Copy)]
pub(crate) enum Work {
    Send(SendOp),
    Receive,
}

impl Work {
    pub fn fetch_add(target: Remote, add: u64) -> Self {
        let mask = 0;
        Self::Send(SendOp::FetchAdd { target, add, mask })
    }

    pub fn compare_swap(target: Remote, compare: u64, swap: u64) -> Self {
        Self::Send(SendOp::CmpSwap {
            target,
            compare,
            compare_mask: !0,
            swap,
            swap_mask: !0,
        })
    }

    /// Returns 0 for the send queue, and 1 for the receive queue.
    #[inline]
    pub fn get_queue_index(&self) -> usize {
        usize::from(matches!(self, Self::Receive))
    }
}
