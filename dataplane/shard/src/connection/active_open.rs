//! The state of an MPA initiator until it has the Reply, and its retry policy.

use std::time::Duration;

use rnic_iwarp::{MpaInitiator, MpaParams, MpaReply, SetupError};
use rnic_qp::RcRetryAttributes;
use rnic_queues::{Access, QpSpec};

use crate::CloseReason;
use crate::time::{Nanos, to_nanos};

/// A refused connection is retried for this long. Programs that were written for slower stacks
/// often signal their peer to connect just before they call `rdma_listen`.
pub const REFUSED_RETRY_TIMEOUT: Duration = Duration::from_millis(500);
const MIN_BACKOFF: Nanos = 1_000_000;
const MAX_BACKOFF: Nanos = REFUSED_RETRY_TIMEOUT.as_nanos() as Nanos / 8;

/// The QP attributes that can be modified in any state. `None` leaves an attribute unchanged.
#[derive(Clone, Copy, Default)]
pub struct QpUpdate {
    pub access: Option<Access>,
    pub ord: Option<u16>,
    pub retry: Option<RcRetryAttributes>,
}

pub(super) struct ActiveOpen {
    initiator: MpaInitiator,
    qp: QpSpec,
    /// Applied to the stream when it is created.
    deferred_update: QpUpdate,
    start_time: Nanos,
    /// The time of the next attempt, during a backoff.
    retry_time: Option<Nanos>,
    /// Whether any attempt has established the LLP connection.
    has_connected: bool,
}

impl ActiveOpen {
    pub fn new(params: MpaParams, qp: QpSpec, now: Nanos) -> Self {
        Self {
            initiator: MpaInitiator::new(params),
            qp,
            deferred_update: QpUpdate::default(),
            start_time: now,
            retry_time: None,
            has_connected: false,
        }
    }

    pub fn qp(&self) -> &QpSpec {
        &self.qp
    }

    pub fn is_out_of_band(&self) -> bool {
        self.initiator.is_out_of_band()
    }

    pub fn deferred_update(&self) -> QpUpdate {
        self.deferred_update
    }

    pub fn retry_time(&self) -> Option<Nanos> {
        self.retry_time
    }

    /// Ends any backoff, and returns the MPA Request to send on a new LLP connection.
    pub fn start_attempt(&mut self) -> Vec<u8> {
        self.retry_time = None;
        self.initiator.encode_request()
    }

    /// Records that the LLP connection is established. Returns true the first time.
    pub fn mark_connected(&mut self) -> bool {
        !std::mem::replace(&mut self.has_connected, true)
    }

    /// Returns the Reply's length and contents, or `None` if it is incomplete.
    pub fn parse_reply(&self, bytes: &[u8]) -> Result<Option<(usize, MpaReply)>, SetupError> {
        self.initiator.parse_reply(bytes)
    }

    pub fn defer_update(&mut self, update: QpUpdate) {
        let deferred = &mut self.deferred_update;
        deferred.access = update.access.or(deferred.access);
        deferred.ord = update.ord.or(deferred.ord);
        deferred.retry = update.retry.or(deferred.retry);
    }

    /// Schedules another attempt after one that failed with `error`. Returns false if the failure is
    /// final. After a reset, the next attempt uses MPA revision 1.
    pub fn schedule_retry(&mut self, error: &CloseReason, now: Nanos) -> bool {
        let elapsed = now - self.start_time;
        match *error {
            CloseReason::Refused
                if elapsed < to_nanos(REFUSED_RETRY_TIMEOUT)
                    && !self.initiator.is_out_of_band() => {}
            CloseReason::RESET if let Some(fallback) = self.initiator.create_fallback() => {
                self.initiator = fallback;
            }
            _ => return false,
        }
        self.retry_time = Some(now + (elapsed / 2).clamp(MIN_BACKOFF, MAX_BACKOFF));
        true
    }
}
