//! The states of a stream.

use crate::close_reason::StreamCloseReason;

/// The state of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum StreamState {
    /// The stream processes WQEs, once [`Stream::has_started`](crate::Stream::has_started) is true.
    Open,
    /// One side has begun a graceful close. Outstanding work completes first.
    Closing(StreamCloseReason),
    /// The peer has disconnected while one of its Sends waits for a receive WQE. Its messages are
    /// still delivered, and the send queue is flushed.
    ReceiveOnly,
    /// The QP has been flushed. Pending acknowledgements, responses and any Terminate are being sent.
    Terminating(StreamCloseReason),
    /// Nothing more is sent or received. The caller closes the LLP connection.
    Closed(StreamCloseReason),
}

impl StreamState {
    /// The close reason, once the QP has been flushed.
    #[inline]
    pub(super) fn close_reason(&self) -> Option<StreamCloseReason> {
        match *self {
            Self::Open | Self::Closing(_) | Self::ReceiveOnly => None,
            Self::Terminating(reason) | Self::Closed(reason) => Some(reason),
        }
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        matches!(self, Self::Terminating(_) | Self::Closed(_))
    }
}

impl super::Stream {
    /// Whether the CRCs of received FPDUs are checked.
    pub fn checks_crc(&self) -> bool {
        self.inbound.crc
    }

    /// Sets [`StreamConfig::waits_for_stopped_peer`](crate::StreamConfig::waits_for_stopped_peer).
    pub fn wait_for_stopped_peer(&mut self) {
        self.config.waits_for_stopped_peer = true;
    }
}
