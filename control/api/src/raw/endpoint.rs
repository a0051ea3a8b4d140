//! Endpoints, which listen, connect and accept.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rnic_protocol::{EndpointId, Params, Request, Result};
use rnic_queues::QpId;

use super::client::{Client, reply};
use super::dispatcher::{EventSource, QueuedEvent};
use super::{Channel, Qp};

/// A listener or one end of a connection, like an `rdma_cm_id`. Dropping it closes the connection
/// gracefully.
#[derive(Clone)]
pub struct Endpoint(Arc<Inner>);

struct Inner {
    client: Arc<Client>,
    id: EndpointId,
}

impl Channel {
    /// Creates an endpoint whose events are delivered to this channel.
    pub fn create_endpoint(&self) -> Result<Endpoint> {
        let endpoint = Endpoint::new(self.client());
        endpoint.migrate(self)?;
        Ok(endpoint)
    }

    /// Creates an endpoint in the UDP port space (`RDMA_PS_UDP`). In place of connecting, it uses
    /// [`Endpoint::resolve_service`] and [`Endpoint::accept_service`].
    pub fn create_udp_endpoint(&self) -> Result<Endpoint> {
        let endpoint = self.create_endpoint()?;
        self.client()
            .call_unit(Request::CreateUdpEndpoint(endpoint.id()))?;
        Ok(endpoint)
    }
}

impl Endpoint {
    fn new(client: &Arc<Client>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self::with_id(client, EndpointId(NEXT.fetch_add(1, Relaxed)))
    }

    pub(super) fn with_id(client: &Arc<Client>, id: EndpointId) -> Self {
        let client = client.clone();
        Self(Arc::new(Inner { client, id }))
    }

    /// The ID that identifies this endpoint in events.
    pub fn id(&self) -> EndpointId {
        self.0.id
    }

    /// Binds `local`, and returns the bound address. Port 0 selects a free port, and `[::]`
    /// includes IPv4.
    pub fn bind(&self, local: SocketAddr) -> Result<SocketAddr> {
        self.bind_with(local, false)
    }

    /// Like [`bind`](Self::bind). With `v6_only`, `[::]` excludes IPv4.
    pub fn bind_with(&self, local: SocketAddr, v6_only: bool) -> Result<SocketAddr> {
        let reply = self.0.client.call(Request::Bind(self.id(), local, v6_only));
        Ok(reply!(reply, Bound(address)))
    }

    /// Listens on the bound address. Each connection request raises an
    /// [`Event::Request`](super::Event::Request).
    pub fn listen(&self) -> Result<()> {
        self.0.client.call_unit(Request::Listen(self.id()))
    }

    /// Starts connecting `qp` to `remote`. An `Established` or `Failed` event follows. Work
    /// requests that are posted meanwhile stay queued.
    pub fn connect(&self, remote: SocketAddr, qp: &Qp, params: &Params) -> Result<()> {
        let qp = qp.get_checked_id(&self.0.client)?;
        (self.0.client).call_unit(Request::Connect(self.id(), remote, qp, params.clone()))
    }

    /// Accepts this endpoint's connection request. An `Established` or `Failed` event follows.
    pub fn accept(&self, qp: &Qp, params: &Params) -> Result<()> {
        let qp = qp.get_checked_id(&self.0.client)?;
        (self.0.client).call_unit(Request::Accept(self.id(), qp, params.clone()))
    }

    /// Asks the UDP endpoint that listens at `remote` for its UD QP, with at most 180 bytes of private
    /// data. A `ServiceResolved` or `Failed` event follows.
    pub fn resolve_service(&self, remote: SocketAddr, private_data: &[u8]) -> Result<()> {
        (self.0.client).call_unit(Request::ResolveService(
            self.id(),
            remote,
            private_data.to_vec(),
        ))
    }

    /// Answers this UDP endpoint's request, with at most 136 bytes of private data. No event follows.
    pub fn accept_service(&self, qp: QpId, qkey: u32, private_data: &[u8]) -> Result<()> {
        (self.0.client).call_unit(Request::AcceptService(
            self.id(),
            qp,
            qkey,
            private_data.to_vec(),
        ))
    }

    /// Rejects this endpoint's connection request. No event follows.
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        (self.0.client).call_unit(Request::Reject(self.id(), private_data.to_vec()))
    }

    /// Closes the connection after its outstanding work requests complete. Does nothing if it is
    /// closed.
    pub fn disconnect(&self) -> Result<()> {
        self.0.client.call_unit(Request::Disconnect(self.id()))
    }

    /// Closes the connection immediately, and flushes its outstanding work requests.
    pub fn abort(&self) -> Result<()> {
        self.0.client.call_unit(Request::Abort(self.id()))
    }

    /// Moves the endpoint and its pending events to the channel `to`.
    pub fn migrate(&self, to: &Channel) -> Result<()> {
        to.subscribe(&self.0.client, EventSource::Endpoint(self.id()))
    }

    /// Queues a user-defined [`Event::Note`](super::Event::Note) after this endpoint's pending
    /// events.
    pub fn note(&self, token: u32) -> Result<()> {
        let Inner { client, id } = &*self.0;
        client.check_running()?;
        (client.dispatcher).push(EventSource::Endpoint(*id), QueuedEvent::Note(*id, token));
        Ok(())
    }

    /// Queues one [`Event::Note`](super::Event::Note) when the RNIC stops, or now if it has stopped.
    pub fn set_stop_note(&self, token: u32) {
        self.0.client.dispatcher.set_stop_note(self.id(), token);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id().fmt(f)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.client.close_endpoint(self.id);
    }
}
