//! The events that a [`Channel`] returns.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rnic_protocol::{AsyncEvent, EndpointId, Failure, PeerParams, QpEvent, Result};
use rnic_queues::{CqId, QpId, SrqId};
use rustix::event::{PollFd, PollFlags, poll};

use super::client::Client;
use super::dispatcher::QueuedEvent;
use super::{Channel, Endpoint};

/// An asynchronous event of an object that is associated with a channel.
#[derive(Debug)]
pub enum Event {
    /// A connection request. Dropping `endpoint` rejects it.
    Request {
        /// The listening endpoint.
        listener: EndpointId,
        /// A new endpoint on the same channel, on which to accept or reject.
        endpoint: Endpoint,
        /// The local address.
        local: SocketAddr,
        /// The peer's address.
        remote: SocketAddr,
        /// The peer's private data and requested parameters.
        peer: PeerParams,
        /// The shard that runs the connection.
        shard: usize,
    },
    /// The queue pair is connected.
    Established {
        /// The endpoint that the event belongs to.
        endpoint: EndpointId,
        /// The local address.
        local: SocketAddr,
        /// The peer's address.
        remote: SocketAddr,
        /// The peer's private data and parameters.
        peer: PeerParams,
    },
    /// The peer has answered [`Endpoint::resolve_service`].
    ServiceResolved {
        /// The endpoint that the event belongs to.
        endpoint: EndpointId,
        /// The number of the peer's UD QP.
        qp: QpId,
        /// Its Q_Key.
        qkey: u32,
        /// The peer's private data, padded with zeros.
        private_data: Vec<u8>,
    },
    /// Connection setup failed. The QP's state is unchanged.
    Failed {
        /// The endpoint that the event belongs to.
        endpoint: EndpointId,
        /// The cause.
        failure: Failure,
    },
    /// The connection has closed, and its outstanding work requests have been flushed.
    Disconnected {
        /// The endpoint that the event belongs to.
        endpoint: EndpointId,
        /// The cause, or `None` if either application requested the close.
        error: Option<String>,
    },
    /// A user-defined event, queued by [`Endpoint::note`].
    Note {
        /// The endpoint that the event belongs to.
        endpoint: EndpointId,
        /// The token that was passed to [`Endpoint::note`].
        token: u32,
    },
    /// An armed CQ has a new completion.
    Completion {
        /// The CQ.
        cq: CqId,
    },
    /// A CQ has overflowed: it has lost a completion, and accepts no more.
    CqOverflow {
        /// The CQ.
        cq: CqId,
    },
    /// A shared receive queue has fallen below its limit.
    SrqLimit {
        /// The SRQ.
        srq: SrqId,
    },
    /// An asynchronous event of a QP.
    Qp {
        /// The QP.
        qp: QpId,
        /// The event type.
        event: QpEvent,
    },
    /// The device has changed state. See [`Channel::subscribe_to_device`].
    Device(DeviceEvent),
}

/// A state change of the whole device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceEvent {
    /// The port has lost its link.
    PortDown,
    /// The port has regained its link.
    PortActive,
    /// The RNIC has stopped, and no longer accesses registered memory.
    Stopped,
}

impl Channel {
    /// Takes the next event, if there is one.
    #[inline]
    pub fn try_next(&self) -> Result<Option<Event>> {
        Ok(self.try_pop()?.and_then(|queued| match queued {
            QueuedEvent::Note(endpoint, token) => Some(Event::Note { endpoint, token }),
            QueuedEvent::AsyncEvent(event) => convert_event(self.client(), event),
        }))
    }

    /// Sleeps until there is an event, or `timeout` has passed.
    pub fn next(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        let (start, descriptor) = (Instant::now(), self.descriptor()?);
        loop {
            let remaining = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
            let event = self.try_next()?;
            if event.is_some() || remaining.is_some_and(|remaining| remaining.is_zero()) {
                return Ok(event);
            }
            if self.prepare_to_block() {
                continue;
            }
            let remaining = remaining.and_then(|remaining| remaining.try_into().ok());
            // Errors such as `EINTR` are harmless, because the next iteration checks for an event.
            let _ = poll(
                &mut [PollFd::new(&descriptor, PollFlags::IN)],
                remaining.as_ref(),
            );
        }
    }
}

fn convert_event(client: &Arc<Client>, event: AsyncEvent) -> Option<Event> {
    Some(match event {
        AsyncEvent::Request {
            listener,
            endpoint,
            local,
            remote,
            peer,
            shard,
        } => {
            let endpoint = Endpoint::with_id(client, endpoint);
            Event::Request {
                listener,
                endpoint,
                local,
                remote,
                peer,
                shard,
            }
        }
        AsyncEvent::Established {
            endpoint,
            local,
            remote,
            peer,
        } => Event::Established {
            endpoint,
            local,
            remote,
            peer,
        },
        AsyncEvent::ServiceResolved {
            endpoint,
            qp,
            qkey,
            private_data,
        } => Event::ServiceResolved {
            endpoint,
            qp,
            qkey,
            private_data,
        },
        AsyncEvent::Failed(endpoint, failure) => Event::Failed { endpoint, failure },
        AsyncEvent::Disconnected(endpoint, error) => Event::Disconnected { endpoint, error },
        AsyncEvent::Completion(cq) => Event::Completion { cq },
        AsyncEvent::CqOverflow(cq) => Event::CqOverflow { cq },
        AsyncEvent::SrqLimit(srq) => Event::SrqLimit { srq },
        AsyncEvent::Qp(qp, event) => Event::Qp { qp, event },
        AsyncEvent::PortState(false) => Event::Device(DeviceEvent::PortDown),
        AsyncEvent::PortState(true) => Event::Device(DeviceEvent::PortActive),
        AsyncEvent::Stopped => Event::Device(DeviceEvent::Stopped),
        AsyncEvent::QpFailed(_) | AsyncEvent::Datagram(_) | AsyncEvent::LongReceiveWait(_) => {
            return None;
        }
    })
}
