//! The errors that terminate a stream, with their messages, Terminate codes and CQE statuses.

use rnic_qp::{QpError, QpFailure, RemoteOperation, WqeError};
use rnic_queues::{AccessError, Stag, Status};
use serde::{Deserialize, Serialize};

use crate::terminate_code::TerminateCode;

/// A locally detected error. It terminates its own stream only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant is described by its message")]
pub enum StreamError {
    #[error("the peer's ORD of {peer_ord} exceeds the local IRD of {ird}")]
    IrdTooSmall { ird: u16, peer_ord: u16 },
    #[error("the peer accepts no form of the ready-to-receive message")]
    NoCommonRtr,

    #[error("an FPDU has a bad CRC")]
    Crc,
    #[error("a marker does not point to the start of its FPDU")]
    Marker,
    #[error("the peer closed the connection with a message unfinished or a request outstanding")]
    ClosedEarly,

    #[error("a DDP segment is shorter than its header")]
    ShortSegment,
    #[error("a segment has a DDP version other than 1")]
    DdpVersion { is_tagged: bool },
    #[error("a segment has an RDMAP version other than 1")]
    RdmapVersion,
    #[error("a segment has the invalid queue number {0}")]
    Queue(u32),
    #[error("a segment has opcode {0}, which is unknown or invalid on its queue")]
    Opcode(u8),
    #[error("a message with opcode {opcode} has the invalid length {len}")]
    MessageSize { opcode: u8, len: u32 },
    #[error("an Atomic Request has the unknown atomic opcode {0}")]
    AtomicOperation(u8),
    #[error("the peer's control message is malformed, or acknowledges messages that were not sent")]
    ControlMessage,

    #[error("the peer has more Reads and atomics outstanding than the local IRD of {0}")]
    IrdExceeded(u16),
    #[error("a message has MSN {found}, expected {expected}")]
    Msn { expected: u32, found: u32 },
    #[error("a Send found no receive WQE, and none was posted before the timeout")]
    NoReceive,
    #[error("a Send found no receive WQE; an iWARP adapter does not wait for one (strict mode)")]
    NoReceiveStrict,

    #[error("a message ended with bytes missing")]
    Hole { is_tagged: bool },
    #[error("a message has too many gaps between its placed segments")]
    TooManyGaps,
    #[error("the peer has too many messages in progress")]
    TooManyOpen,
    #[error("a partly received message made too little progress within rdma.message_timeout")]
    MessageStalled,

    #[error("a response matches no outstanding Read or atomic")]
    UnexpectedResponse,
    #[error("a Read Response has STag {0}, which is not the sink STag of its request")]
    ResponseStag(Stag),
    #[error("a Read Response lies outside the requested range")]
    ResponseBounds,

    #[error("outstanding WQEs made no progress while the connection was closing")]
    DrainStalled,
    #[error("the peer did not acknowledge a WQE within the QP's timeout and retry_cnt")]
    AckTimeout,
    #[error("send WQE with wr_id {wr_id:#x} failed: {reason}")]
    UnsupportedWqe { wr_id: u64, reason: UnsupportedWqe },

    #[error("{0}")]
    Qp(QpError),
    /// An error that InfiniBand classifies as an invalid request, and iWARP as an access error.
    #[error("{0}")]
    InvalidRequest(QpError),
}

/// Why iWARP cannot carry a send WQE that is valid in verbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant is described by its message")]
pub enum UnsupportedWqe {
    #[error(
        "Send with Immediate needs rnic at both ends, with MPA revision 2 in peer-to-peer mode; use Write with Immediate"
    )]
    SendImmediate,
    #[error("Atomic Write needs rnic at both ends, with MPA revision 2 in peer-to-peer mode")]
    AtomicWrite,
    #[error(
        "an iWARP adapter needs remote write access (REMOTE_WRITE) on the MR of a Read's sink, lkey {0} (strict mode)"
    )]
    SinkAccess(Stag),
    #[error("an iWARP adapter reads into one scatter/gather element only (strict mode)")]
    SinkSgeCount,
}

impl From<QpError> for StreamError {
    #[inline]
    fn from(error: QpError) -> Self {
        Self::Qp(error)
    }
}

impl StreamError {
    /// The code of its Terminate (RFC 5040 §4.8, RFC 5041 §7.2, RFC 5044 §8, RFC 6581 §8).
    pub fn terminate_code(&self) -> TerminateCode {
        let (layer, kind, code) = match *self {
            Self::Qp(error) => get_qp_error_code(error),
            Self::UnsupportedWqe { .. } | Self::DrainStalled | Self::AckTimeout => (0, 0, 0x00),
            Self::RdmapVersion => (0, 2, 0x05),
            Self::Opcode(_)
            | Self::AtomicOperation(_)
            | Self::UnexpectedResponse
            | Self::InvalidRequest(_) => (0, 2, 0x06),
            Self::MessageSize { .. } | Self::ControlMessage | Self::MessageStalled => (0, 2, 0x07),
            Self::ShortSegment | Self::TooManyGaps => (1, 0, 0x00),
            Self::ResponseStag(_) => (1, 1, 0x00),
            Self::ResponseBounds | Self::Hole { is_tagged: true } => (1, 1, 0x01),
            Self::DdpVersion { is_tagged: true } => (1, 1, 0x04),
            Self::Queue(_) => (1, 2, 0x01),
            Self::NoReceive | Self::NoReceiveStrict | Self::IrdExceeded(_) | Self::TooManyOpen => {
                (1, 2, 0x02)
            }
            Self::Msn { .. } => (1, 2, 0x03),
            Self::Hole { is_tagged: false } => (1, 2, 0x04),
            Self::DdpVersion { is_tagged: false } => (1, 2, 0x06),
            Self::ClosedEarly => (2, 0, 0x01),
            Self::Crc => (2, 0, 0x02),
            Self::Marker => (2, 0, 0x03),
            Self::IrdTooSmall { .. } => (2, 0, 0x06),
            Self::NoCommonRtr => (2, 0, 0x07),
        };
        TerminateCode::new(layer, kind, code)
    }

    /// Its label in the metrics. Users rely on these names.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Qp(error) | Self::InvalidRequest(error) => get_qp_error_label(error),
            Self::IrdTooSmall { .. } | Self::NoCommonRtr => "set_up_terms",
            Self::Crc => "bad_crc",
            Self::Marker => "bad_marker",
            Self::ClosedEarly => "closed_early",
            Self::ShortSegment
            | Self::DdpVersion { .. }
            | Self::RdmapVersion
            | Self::Queue(_)
            | Self::Opcode(_)
            | Self::MessageSize { .. }
            | Self::AtomicOperation(_)
            | Self::ControlMessage => "malformed",
            Self::IrdExceeded(_) => "ird_exceeded",
            Self::Msn { .. } => "invalid_msn",
            Self::NoReceive | Self::NoReceiveStrict => "no_receive",
            Self::Hole { .. } => "bytes_missing",
            Self::TooManyGaps | Self::TooManyOpen => "too_much_disorder",
            Self::MessageStalled | Self::DrainStalled | Self::AckTimeout => "stalled",
            Self::UnexpectedResponse | Self::ResponseStag(_) | Self::ResponseBounds => {
                "bad_response"
            }
            Self::UnsupportedWqe { .. } => "bad_work_request",
        }
    }

    /// The status of the failed send WQE, if a send WQE's CQE reports the error.
    pub(crate) fn send_status(&self) -> Option<Status> {
        match self {
            Self::Qp(error) => error.send_status(),
            Self::UnsupportedWqe { reason, .. } => Some(match reason {
                UnsupportedWqe::SendImmediate | UnsupportedWqe::AtomicWrite => {
                    Status::LocalQpOperation
                }
                UnsupportedWqe::SinkAccess(_) => Status::LocalProtection,
                UnsupportedWqe::SinkSgeCount => Status::LocalLength,
            }),
            Self::ResponseStag(_) | Self::ResponseBounds | Self::Hole { is_tagged: true } => {
                Some(Status::BadResponse)
            }
            Self::AckTimeout => Some(Status::RetryExceeded),
            _ => None,
        }
    }

    /// The status of the failed receive WQE, if a receive WQE's CQE reports the error.
    pub(crate) fn receive_status(&self) -> Option<Status> {
        match self {
            Self::Qp(error) => error.receive_status(),
            _ => None,
        }
    }

    /// Its class in the asynchronous event.
    pub(crate) fn failure(&self) -> QpFailure {
        match self.send_status().or(self.receive_status()) {
            Some(_) => QpFailure::Reported,
            None => self.terminate_code().into(),
        }
    }
}

fn get_qp_error_code(error: QpError) -> (u8, u8, u8) {
    match error {
        QpError::RemoteAccess { access, cause } => get_access_code(access.operation, cause),
        QpError::RemoteAccessDisabled(access) => {
            get_access_code(access.operation, AccessError::Rights)
        }
        QpError::SendWqe { .. } | QpError::MalformedReceiveWqe { .. } | QpError::CqOverflow(_) => {
            (0, 0, 0x00)
        }
        QpError::RemoteInvalidate { .. } => (0, 1, 0x09),
        QpError::UnknownXrcSrq(_) | QpError::XrcSrqDestroyed => (1, 2, 0x01),
        QpError::ReceiveSge { .. } => (1, 0, 0x00),
        QpError::SrqHardLimit(_) => (1, 2, 0x02),
        QpError::MessageOffset { .. } => (1, 2, 0x04),
        QpError::MessageTooLong { .. } => (1, 2, 0x05),
    }
}

/// DDP reports the errors of a Write's STag, and RDMAP those of a Read's or an atomic's.
fn get_access_code(operation: RemoteOperation, cause: AccessError) -> (u8, u8, u8) {
    use AccessError::{
        BeforeStart, InvalidStag, Misaligned, PastEnd, Rights, Wraps, WrongDomain, WrongStream,
    };
    use RemoteOperation::Write;
    match (operation, cause) {
        (Write, BeforeStart { .. } | PastEnd { .. }) => (1, 1, 0x01),
        (Write, WrongDomain | WrongStream | Rights) => (1, 1, 0x02),
        (Write, Wraps) => (1, 1, 0x03),
        (Write, _) => (1, 1, 0x00),
        (_, InvalidStag) => (0, 1, 0x00),
        (_, BeforeStart { .. } | PastEnd { .. }) => (0, 1, 0x01),
        (_, Rights) => (0, 1, 0x02),
        (_, WrongDomain | WrongStream) => (0, 1, 0x03),
        (_, Wraps) => (0, 1, 0x04),
        (_, Misaligned) => (0, 2, 0x07),
        _ => (0, 1, 0xFF),
    }
}

fn get_qp_error_label(error: &QpError) -> &'static str {
    match error {
        QpError::RemoteAccess { cause, .. } | QpError::RemoteInvalidate { cause, .. } => {
            match cause {
                AccessError::InvalidStag => "invalid_stag",
                AccessError::BeforeStart { .. }
                | AccessError::PastEnd { .. }
                | AccessError::Wraps => "out_of_bounds",
                AccessError::Misaligned => "misaligned",
                _ => "access_denied",
            }
        }
        QpError::RemoteAccessDisabled(_) => "access_denied",
        QpError::UnknownXrcSrq(_) | QpError::XrcSrqDestroyed => "invalid_srq",
        QpError::SrqHardLimit(_) => "share_exceeded",
        QpError::MessageOffset { .. } | QpError::MessageTooLong { .. } => "message_too_long",
        QpError::SendWqe {
            error: WqeError::RnrRetryExceeded,
            ..
        } => "rnr_retries_exceeded",
        QpError::SendWqe {
            error: WqeError::InjectedError | WqeError::InjectedLoss,
            ..
        } => "injected_fault",
        QpError::SendWqe { .. }
        | QpError::ReceiveSge { .. }
        | QpError::MalformedReceiveWqe { .. } => "bad_work_request",
        QpError::CqOverflow(_) => "completion_overflow",
    }
}
