//! Asynchronous events, as in `ibv_get_async_event`.

use rnic_queues::{CqId, SrqId};
use serde::{Deserialize, Serialize};

use crate::QpError;

/// An asynchronous event that a QP raises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename = "ShardQpEvent")]
pub enum QpEvent {
    /// An error has moved the QP to the error state.
    Failed(QpFailure),
    /// This error has moved a UD or UC QP to the send queue error (SQE) state.
    SendQueueError(QpError),
    /// The QP consumes no more WQEs of its SRQ (`IBV_EVENT_QP_LAST_WQE_REACHED`).
    LastWqeReached,
    /// The QP holds more WQEs of its SRQ than its soft limit.
    SrqSoftLimitReached,
    /// The SRQ holds fewer WQEs than its `srq_limit` (`IBV_EVENT_SRQ_LIMIT_REACHED`).
    SrqLimitReached(SrqId),
    /// A CQE was dropped because this CQ was full (`IBV_EVENT_CQ_ERR`).
    CqOverflow(CqId),
    /// An inbound message has waited a second for a receive WQE.
    LongReceiveWait,
}

/// The class of the error that moved a QP to the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QpFailure {
    /// A remote access was denied (`IBV_EVENT_QP_ACCESS_ERR`).
    Access,
    /// A request was invalid (`IBV_EVENT_QP_REQ_ERR`).
    Request,
    /// Any other error (`IBV_EVENT_QP_FATAL`).
    Fatal,
    /// A CQE reports the error, so the application gets no event.
    Reported,
}
