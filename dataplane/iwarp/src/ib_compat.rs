//! IB compatibility mode: the rules for QPs that are connected out of band, with `ibv_modify_qp`.
//!
//! Their applications expect InfiniBand's semantics (`docs/protocol.md`). A stream stores the mode
//! once, in an [`IbCompat`], and each method here is one difference from standard iWARP.

use std::time::Duration;

use rnic_qp::{QpError, RcRetryAttributes};
use rnic_queues::QpType;

use crate::close_reason::StreamCloseReason;
use crate::error::StreamError;

/// How long a UC Send waits for a receive WQE before it is dropped. A software receiver can be
/// descheduled while its shard runs, and programs assume that adapters lose nothing in that case.
const UC_RECEIVE_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub(crate) struct IbCompat {
    /// Present if the stream is in IB compatibility mode.
    attributes: Option<RcRetryAttributes>,
    is_unreliable: bool,
}

impl IbCompat {
    pub fn new(attributes: Option<RcRetryAttributes>, qp_type: QpType) -> Self {
        Self {
            attributes,
            is_unreliable: qp_type == QpType::Uc,
        }
    }

    pub fn is_enabled(self) -> bool {
        self.attributes.is_some()
    }

    /// Whether its QP is UC, and so drops a message that it cannot accept.
    pub fn is_unreliable(self) -> bool {
        self.is_unreliable
    }

    /// Applies `ibv_modify_qp`. Other streams ignore these attributes.
    pub fn set_retry_attributes(&mut self, attributes: RcRetryAttributes) {
        self.attributes = self.attributes.and(Some(attributes));
    }

    /// Other streams retry without limit and have no ACK timeout: the receiver limits RNR waits,
    /// and the LLP's timeouts detect a lost peer.
    #[inline]
    pub fn retry_attributes(self) -> RcRetryAttributes {
        self.attributes.unwrap_or_default()
    }

    /// Whether the peer is known to be rnic, and both directions are acknowledged, from the start.
    pub fn implies_extensions(self) -> bool {
        self.is_enabled()
    }

    /// The delay before an RNR NAK, if `min_rnr_timer` sets it. UC drops the Send instead.
    pub fn get_rnr_nak_delay(self) -> Option<Duration> {
        match self.is_unreliable {
            true => Some(UC_RECEIVE_TIMEOUT),
            false => self.attributes.map(RcRetryAttributes::rnr_timeout),
        }
    }

    /// InfiniBand has no graceful close, so the peer's FIN is never an error and nothing is drained.
    pub fn closes_on_fin(self) -> bool {
        self.is_enabled()
    }

    /// Whether the QP stays out of the error state after `reason`, until its next send WQE. A UC QP
    /// is not notified of its peer's errors.
    pub fn defers_error_state(self, reason: StreamCloseReason) -> bool {
        let is_terminated = matches!(reason, StreamCloseReason::Terminated(_));
        self.is_enabled() && (reason.is_peer_loss() || self.is_unreliable && is_terminated)
    }

    /// On InfiniBand, an operation that `qp_access_flags` forbids is an invalid request.
    pub fn translate_error(self, error: StreamError) -> StreamError {
        match error {
            StreamError::Qp(error @ QpError::RemoteAccessDisabled(_)) if self.is_enabled() => {
                StreamError::InvalidRequest(error)
            }
            other => other,
        }
    }
}
