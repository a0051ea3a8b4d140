//! The reasons for which a stream closes.

use std::fmt;

use rnic_qp::QpFailure;
use serde::{Deserialize, Serialize};

use crate::error::StreamError;
use crate::terminate_code::TerminateCode;

/// Why a stream ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamCloseReason {
    /// The application closed it gracefully, and all WQEs completed.
    Closed,
    /// The peer closed it between messages.
    PeerClosed,
    /// The application requested an abortive close, or moved its QP to the error state.
    Aborted,
    /// The application destroyed or reset its QP, whose rings must no longer be accessed.
    QpReleased,
    /// The peer reset the LLP connection.
    LlpReset,
    /// The LLP connection timed out.
    LlpTimeout,
    /// The local end detected an error.
    Error(StreamError),
    /// The peer sent a Terminate.
    Terminated(TerminateCode),
}

impl StreamCloseReason {
    /// Whether the local or the remote application requested the close.
    pub fn is_orderly(&self) -> bool {
        matches!(
            self,
            Self::Closed | Self::PeerClosed | Self::Aborted | Self::QpReleased
        )
    }

    /// Whether the stream was closed by [`Stream::abort`](crate::Stream::abort).
    pub fn is_abort(&self) -> bool {
        matches!(
            self,
            Self::Aborted | Self::QpReleased | Self::LlpReset | Self::LlpTimeout
        )
    }

    /// Whether the peer disconnected without reporting an error in a message that it received.
    pub(crate) fn is_peer_loss(&self) -> bool {
        match self {
            Self::PeerClosed | Self::LlpReset | Self::LlpTimeout => true,
            Self::Terminated(code) => !code.is_caused_by_message(),
            Self::Closed | Self::Aborted | Self::QpReleased | Self::Error(_) => false,
        }
    }

    /// The class of the asynchronous event, if the close is an error.
    pub(crate) fn failure(&self) -> Option<QpFailure> {
        match self {
            Self::Closed
            | Self::PeerClosed
            | Self::Aborted
            | Self::QpReleased
            | Self::LlpReset
            | Self::LlpTimeout => None,
            Self::Error(error) => Some(error.failure()),
            Self::Terminated(code) => Some((*code).into()),
        }
    }

    /// Its label in the metrics. Users rely on these names.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::PeerClosed => "peer_closed",
            Self::Aborted => "aborted",
            Self::QpReleased => "released",
            Self::LlpReset => "reset",
            Self::LlpTimeout => "timed_out",
            Self::Error(error) => error.label(),
            Self::Terminated(_) => "peer_terminated",
        }
    }
}

impl fmt::Display for StreamCloseReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Closed => "closed by the application",
            Self::PeerClosed => "closed by the peer",
            Self::Aborted => "aborted by the application",
            Self::QpReleased => "the application destroyed or reset its queue pair",
            Self::LlpReset => "the peer reset the connection",
            Self::LlpTimeout => "the peer stopped answering",
            Self::Error(error) => return error.fmt(f),
            Self::Terminated(code) => return write!(f, "terminated by the peer: {code}"),
        })
    }
}
