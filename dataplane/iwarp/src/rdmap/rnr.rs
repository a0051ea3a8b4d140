//! Receiver not ready (RNR): how long a Send waits for a receive WQE, and what follows the timeout.

use std::time::Duration;

use super::acknowledger::Acknowledger;
use super::terminate::Terminate;
use crate::ddp::Msn;
use crate::error::StreamError;

/// The default of `rdma.receive_wait`.
const DEFAULT_RECEIVE_TIMEOUT: Duration = Duration::from_secs(30);

/// Without a fixed delay, an RNR NAK follows after a quarter of the time that the Send has waited so
/// far, within these bounds. Until then, the Send blocks the peer's ACKs that follow it.
const MIN_NAK_DELAY: Duration = Duration::from_millis(5);
const MAX_NAK_DELAY: Duration = Duration::from_millis(500);

/// A waiting Send is polled or retransmitted at shorter intervals than this, unless a process is stopped.
pub(super) const MIN_STOP_DURATION: Duration = Duration::from_secs(2);

/// A Send that waits for a receive WQE.
#[derive(Clone, Copy, Debug)]
pub(super) struct RnrWait {
    pub deadline: Option<Duration>,
    /// The Terminate to send at the deadline. `None` if an RNR NAK is sent instead.
    pub terminate: Option<Terminate>,
}

/// The properties of a stream that determine its RNR timeout. `docs/protocol.md` has the table.
pub(crate) struct RnrPolicy {
    /// If set, every wait ends with an RNR NAK after this delay.
    pub fixed_nak_delay: Option<Duration>,
    /// `rdma.receive_wait`.
    pub configured_timeout: Option<Duration>,
    pub is_strict: bool,
    pub is_peer_rnic: bool,
    pub is_peer_disconnected: bool,
    pub has_infinite_rnr_retry: bool,
}

impl RnrPolicy {
    /// Returns the wait for the Send in `ulpdu`, or the error if it must not wait.
    pub(super) fn create_wait(
        &self,
        acknowledger: Option<&mut Acknowledger>,
        msn: Msn,
        ulpdu: &[u8],
        now: Duration,
    ) -> Result<RnrWait, StreamError> {
        let nak_after = |delay| RnrWait {
            deadline: Some(now + delay),
            terminate: None,
        };
        if let Some(delay) = self.fixed_nak_delay {
            return Ok(nak_after(delay));
        }
        if self.is_strict {
            return Err(StreamError::NoReceiveStrict);
        }
        let timeout = self.get_total_timeout(acknowledger.is_some());
        let start = acknowledger.map(|acknowledger| acknowledger.record_rnr_wait(msn, now));
        let deadline = timeout.map(|timeout| start.unwrap_or(now) + timeout);
        let nak_delay = start.map(|start| ((now - start) / 4).clamp(MIN_NAK_DELAY, MAX_NAK_DELAY));
        match nak_delay {
            _ if deadline.is_some_and(|at| at <= now) => Err(StreamError::NoReceive),
            Some(delay) if deadline.is_none_or(|at| now + delay < at) => Ok(nak_after(delay)),
            _ => Ok(RnrWait {
                deadline,
                terminate: Some(Terminate::new(
                    StreamError::NoReceive.terminate_code(),
                    ulpdu,
                )),
            }),
        }
    }

    /// The timeout across all attempts of one Send. `None` is infinite.
    fn get_total_timeout(&self, sends_acks: bool) -> Option<Duration> {
        match self.configured_timeout {
            // The wait then occupies only the application's own QP.
            _ if self.is_peer_disconnected => None,
            Some(Duration::ZERO) => Some(Duration::ZERO),
            _ if self.is_peer_rnic && self.has_infinite_rnr_retry => None,
            // Without acknowledgements, the Send has already completed at the peer.
            None if self.is_peer_rnic && !sends_acks => None,
            configured => Some(configured.unwrap_or(DEFAULT_RECEIVE_TIMEOUT)),
        }
    }
}
