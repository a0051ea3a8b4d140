//! A QP with its endpoint: the part that blocking and async connections share.

use std::net::SocketAddr;
use std::sync::OnceLock;

use crate::raw::{
    Capacity, Channel, Completion, Cq, Endpoint, Event, Extra, Failure, Payload, Pd, Qp, QpConfig,
    QpState, SendFlags, SendWork, Status,
};
use crate::work::{Done, Work, WorkError};
use crate::{Access, Buffer, Error, ErrorKind, Exposed, Opcode, Params, PeerParams, Result, Rnic};

/// A graceful close has no reason, so the queries for one are bounded. The first retry can overlap
/// the poll iteration that flushed the QP.
const CLOSE_QUERY_RETRY_COUNT: usize = 3;

/// The side that a QP takes in connection setup.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Initiator { remote: SocketAddr },
    Responder { peer_ord: u16 },
}

/// An endpoint that has not connected or accepted yet, with a channel of its own.
pub(crate) struct UnconnectedEndpoint {
    endpoint: Endpoint,
    channel: Channel,
    role: Role,
}

impl UnconnectedEndpoint {
    pub fn new_initiator(channel: Channel, remote: SocketAddr) -> Result<Self> {
        Ok(Self {
            endpoint: channel.create_endpoint()?,
            channel,
            role: Role::Initiator { remote },
        })
    }

    /// Moves the `endpoint` of a connection request from `peer` to `channel`.
    pub fn new_responder(channel: Channel, endpoint: Endpoint, peer: &PeerParams) -> Result<Self> {
        endpoint.migrate(&channel)?;
        Ok(Self {
            endpoint,
            channel,
            role: Role::Responder { peer_ord: peer.ord },
        })
    }

    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.endpoint.reject(private_data)
    }
}

pub(crate) struct QueuePair {
    pub qp: Qp,
    pub pd: Pd,
    /// Set once the connection is established.
    peer: OnceLock<PeerParams>,
    /// Set once the QP has been found in the error state.
    close_reason: OnceLock<Option<String>>,
    setup: UnconnectedEndpoint,
}

impl QueuePair {
    /// Creates a QP whose two work queues have `depth` slots each, and complete in `cq`.
    pub fn new(rnic: &Rnic, setup: UnconnectedEndpoint, cq: &Cq, depth: u32) -> Result<Self> {
        let capacity = Capacity {
            sends: depth,
            receives: depth,
            ..Capacity::default()
        };
        let qp = rnic.0.create_qp(&QpConfig {
            capacity,
            ..QpConfig::new(cq, cq)
        })?;
        Ok(Self {
            qp,
            pd: rnic.0.clone(),
            peer: OnceLock::new(),
            close_reason: OnceLock::new(),
            setup,
        })
    }

    pub fn channel(&self) -> &Channel {
        &self.setup.channel
    }

    pub fn peer(&self) -> &PeerParams {
        self.peer.get().expect("the connection is established")
    }

    /// Connects or accepts. Pass the channel's events to [`Self::handle_setup_event`] afterwards.
    pub fn start_setup(&self, mut params: Params) -> Result<()> {
        match self.setup.role {
            Role::Initiator { remote } => self.setup.endpoint.connect(remote, &self.qp, &params),
            Role::Responder { peer_ord } => {
                params.ird = params.ird.max(peer_ord);
                self.setup.endpoint.accept(&self.qp, &params)
            }
        }
    }

    /// Returns whether `event` establishes the connection, or the error if it fails the setup.
    pub fn handle_setup_event(&self, event: Event) -> Result<bool> {
        match event {
            Event::Established { peer, .. } => Ok(self.peer.set(peer).is_ok()),
            Event::Failed { failure, .. } => Err(convert_connect_failure(failure)),
            _ => Ok(false),
        }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.setup.endpoint
    }

    pub fn expose(&self, len: usize, access: Access) -> Result<Exposed> {
        Exposed::new(&self.pd, len, access, Some(self.qp.id()))
    }

    /// Converts the `completion` of the work request that was posted with `buffer`.
    #[inline]
    pub fn complete(&self, completion: &Completion, mut buffer: Buffer) -> Result<Done, WorkError> {
        if completion.status != Status::Success {
            let error = self.get_completion_error(completion.status);
            return Err(WorkError::with_buffer(error, buffer));
        }
        match completion.opcode {
            Opcode::Receive => buffer.set_len(completion.byte_len as usize),
            Opcode::ReceiveImmediate => buffer.set_len(0),
            _ => {}
        }
        let immediate = match completion.extra {
            Extra::Immediate(value) => Some(value),
            _ => None,
        };
        Ok(Done {
            opcode: completion.opcode,
            buffer,
            immediate,
        })
    }

    #[cold]
    pub fn get_completion_error(&self, status: Status) -> Error {
        match (self.query_close_reason(), status) {
            (Err(error), _) => error,
            (Ok(Some(reason)), _) => Error::new(ErrorKind::PeerGone, reason),
            (Ok(None), Status::Flushed) => {
                Error::new(ErrorKind::Closed, "the connection has been closed")
            }
            (Ok(None), status) => Error::invalid(status),
        }
    }

    /// Returns why the QP failed, or `None` after a graceful close. A shard flushes a QP when its
    /// stream ends, but reports the reason only in a later poll iteration.
    fn query_close_reason(&self) -> Result<Option<String>> {
        if let Some(reason) = self.close_reason.get() {
            return Ok(reason.clone());
        }
        let mut status = self.qp.query()?;
        for _ in 0..CLOSE_QUERY_RETRY_COUNT {
            if status.error.is_some() {
                break;
            }
            // This runs one iteration of a shard in this process, and a query one of any other.
            self.pd.rnic().poll_until(|| true);
            status = self.qp.query()?;
        }
        if status.state == QpState::Error {
            let _ = self.close_reason.set(status.error.clone());
        }
        Ok(status.error)
    }
}

/// Posts a signaled work request to `qp`, whose PD is `pd`. A receive covers the whole capacity of
/// `buffer`.
///
/// # Safety
///
/// On success, `buffer` must not be accessed or dropped until the completion has been polled, or
/// the QP has been destroyed.
#[inline(always)]
pub(crate) unsafe fn post_work(
    (qp, pd): (&Qp, &Pd),
    wr_id: u64,
    work: Work,
    buffer: &mut Buffer,
) -> Result<()> {
    if !buffer.is_registered_in(pd) {
        return Err(Error::invalid("the buffer belongs to another `Rnic`"));
    }
    let result = match work {
        Work::Send(op) => {
            let flags = SendFlags::SIGNALED;
            // SAFETY: the caller leaves `buffer` unmodified and unreferenced until the completion.
            unsafe {
                qp.post_send(
                    &SendWork { wr_id, op, flags },
                    Payload::Sges(&[buffer.sge()]),
                )
            }
        }
        Work::Receive => {
            buffer.set_len(buffer.capacity());
            // SAFETY: the caller leaves `buffer` unreferenced until the completion.
            unsafe { qp.post_receive(wr_id, &[buffer.sge()]) }
        }
    };
    result.map_err(Error::invalid)
}

fn convert_connect_failure(failure: Failure) -> Error {
    match failure {
        Failure::Rejected(peer) if !peer.private_data.is_empty() => {
            let reason = format_args!(
                "the peer rejected the connection: {}",
                peer.private_data.escape_ascii()
            );
            Error::new(ErrorKind::PeerGone, reason)
        }
        Failure::Unreachable => Error::new(ErrorKind::NoRoute, failure),
        other => Error::new(ErrorKind::PeerGone, other),
    }
}
