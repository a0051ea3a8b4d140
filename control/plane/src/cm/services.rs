//! The endpoints of `RDMA_PS_UDP`, which resolve an address and port to a UD QP with SIDR on QP 1.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rand::RngExt;
use rnic_link::Addresses;
use rnic_mad::sidr::{self, Message, REPLY_DATA_LEN, REQUEST_DATA_LEN, Resolution, Transaction};
use rnic_protocol::checks::{check_quota, require};
use rnic_protocol::{AsyncEvent, EndpointId, Error, Failure, PeerParams, Reply, Request, Result};
use rnic_queues::{AppId, QpId};
use rnic_roce::{GSI_QP, Header};
use rnic_shard::{
    ConnId, DatagramCommand, ListenerId, Listeners, MAX_PENDING, REFUSED_RETRY_TIMEOUT,
};

use super::context::CmContext;
use super::local::INCOMING_SHARD;
use super::ports::PortTable;
use crate::call::CallStatus;

/// The interval before a request's first retransmission. It doubles up to the maximum.
const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(50);
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long a request is retransmitted.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(20);

type Key = (AppId, EndpointId);

/// A message that can be sent again.
struct Transmission {
    header: Header,
    transaction: Transaction,
    message: Message,
}

impl Transmission {
    fn send(&self, cx: &mut CmContext) {
        let Header {
            source,
            destination,
            ..
        } = self.header;
        let mad = sidr::encode(self.transaction, &self.message, source, destination);
        cx.shards
            .send_to_gateway(DatagramCommand::SendMad(self.header, mad));
    }
}

#[derive(Default)]
enum State {
    #[default]
    Idle,
    Listening(ListenerId),
    Resolving {
        request: Transmission,
        start_time: Duration,
        retry_time: Duration,
    },
    /// The application has yet to reply. The reply is the rejection that closing the endpoint sends.
    Requested(Transmission),
    Replied(Transmission),
}

#[derive(Default)]
struct Endpoint {
    bound_address: Option<SocketAddr>,
    state: State,
}

#[derive(Default)]
struct AppEndpoints {
    endpoints: BTreeMap<EndpointId, Endpoint>,
    /// The number of endpoints in [`State::Requested`].
    pending_count: usize,
}

#[derive(Default)]
pub(super) struct ServiceTable {
    apps: BTreeMap<AppId, AppEndpoints>,
    ports: PortTable,
    listeners: BTreeMap<ListenerId, Key>,
    listening_addresses: Listeners,
    /// The endpoints in [`State::Resolving`], by request ID.
    outbound: BTreeMap<u32, Key>,
    /// Their request IDs, by `retry_time`.
    timers: BTreeSet<(Duration, u32)>,
    /// The endpoints of inbound requests, by source address and request ID.
    inbound: BTreeMap<(IpAddr, u32), Key>,
}

/// Requests.
impl ServiceTable {
    fn find_endpoint(&mut self, (app, id): Key) -> Option<&mut Endpoint> {
        self.apps.get_mut(&app)?.endpoints.get_mut(&id)
    }

    fn get_endpoint(&mut self, key: Key) -> Result<&mut Endpoint> {
        (self.find_endpoint(key))
            .ok_or_else(|| Error::invalid("the endpoint is not in the UDP port space"))
    }

    /// Returns the endpoint of a request that both port spaces have, if it is in this table.
    pub fn find_target(&self, app: AppId, request: &Request) -> Option<EndpointId> {
        match *request {
            Request::Bind(id, ..)
            | Request::Listen(id)
            | Request::Connect(id, ..)
            | Request::Accept(id, ..)
            | Request::Reject(id, _)
            | Request::Disconnect(id)
            | Request::Abort(id)
            | Request::CloseEndpoint(id) => self
                .apps
                .get(&app)?
                .endpoints
                .contains_key(&id)
                .then_some(id),
            _ => None,
        }
    }

    /// Executes a request on the endpoint in `key`.
    pub fn call(
        &mut self,
        cx: &mut CmContext,
        addresses: &Addresses,
        key: Key,
        request: Request,
    ) -> Result<CallStatus> {
        match request {
            Request::CreateUdpEndpoint(id) => {
                let limit = cx.objects.get_app(key.0)?.limits().endpoints;
                let endpoints = &mut self.apps.entry(key.0).or_default().endpoints;
                require(
                    !id.is_incoming(),
                    format_args!("endpoint ID {:#x} is reserved for requests", id.0),
                )?;
                check_quota("endpoints", endpoints.len(), limit)?;
                cx.host.open_datagrams(cx.shards, key.0)?;
                endpoints.entry(id).or_default();
                cx.shards.enable_datagrams();
                return Ok(CallStatus::reply_after_all_shards(cx.shards, Reply::Done));
            }
            Request::Bind(_, requested, v6_only) => {
                let address = self.bind(cx, addresses, key, requested, v6_only)?;
                return Ok(CallStatus::Ready(Reply::Bound(address)));
            }
            Request::Listen(_) => self.listen(cx, key)?,
            Request::ResolveService(_, remote, private_data) => {
                self.resolve(cx, addresses, key, remote, private_data)?
            }
            Request::AcceptService(_, QpId(qp), qkey, private_data) => {
                self.send_reply(cx, key, Resolution::Found { qp, qkey }, private_data)?;
            }
            Request::Reject(_, private_data) => {
                self.send_reply(cx, key, Resolution::Rejected, private_data)?
            }
            Request::CloseEndpoint(_) => self.remove(cx, key),
            _ => {
                return Err(Error::invalid(
                    "an endpoint in the UDP port space has no connection",
                ));
            }
        }
        Ok(CallStatus::DONE)
    }

    fn bind(
        &mut self,
        cx: &mut CmContext,
        addresses: &Addresses,
        key: Key,
        requested: SocketAddr,
        v6_only: bool,
    ) -> Result<SocketAddr> {
        require(
            matches!(
                self.get_endpoint(key)?,
                Endpoint {
                    bound_address: None,
                    state: State::Idle
                }
            ),
            format_args!("cannot bind to {requested}: the endpoint is already bound or in use"),
        )?;
        let address = self.ports.bind(cx, addresses, key.0, requested, v6_only)?;
        self.get_endpoint(key)?.bound_address = Some(address);
        Ok(address)
    }

    fn listen(&mut self, cx: &mut CmContext, key: Key) -> Result<()> {
        let listener = ListenerId(
            cx.ids
                .allocate_id(|id| self.listeners.contains_key(&ListenerId(id))),
        );
        let endpoint = self.get_endpoint(key)?;
        let address = match (&endpoint.state, endpoint.bound_address) {
            (State::Listening(_), _) => return Ok(()),
            (State::Idle, Some(address)) => address,
            _ => {
                return Err(Error::invalid(
                    "cannot listen: the endpoint must be bound and idle",
                ));
            }
        };
        endpoint.state = State::Listening(listener);
        self.listeners.insert(listener, key);
        self.listening_addresses
            .add(listener, address, self.ports.is_v6_only(address));
        Ok(())
    }

    fn resolve(
        &mut self,
        cx: &mut CmContext,
        addresses: &Addresses,
        key: Key,
        remote: SocketAddr,
        private_data: Vec<u8>,
    ) -> Result<()> {
        check_private_data(&private_data, REQUEST_DATA_LEN)?;
        let destination = remote.ip().to_canonical();
        let routed_source = super::select_source(cx, addresses, key.0, destination)?;
        let endpoint = self.get_endpoint(key)?;
        require(
            matches!(endpoint.state, State::Idle),
            format_args!("cannot resolve {remote}: the endpoint is listening or in use"),
        )?;
        let bound = match endpoint.bound_address {
            Some(bound) => bound,
            None => self.bind(cx, addresses, key, (routed_source, 0).into(), false)?,
        };
        let source = Some(bound.ip())
            .filter(|ip| !ip.is_unspecified() && ip.is_ipv4() == destination.is_ipv4());
        // Random, so that a host that is not on the path cannot forge the reply.
        let request_id = loop {
            let id = cx.ids.rng().random();
            if !self.outbound.contains_key(&id) {
                break id;
            }
        };
        let request = Transmission {
            header: Header::for_mad(source.unwrap_or(routed_source), destination, GSI_QP),
            transaction: Transaction::new(request_id, remote.port()),
            message: Message::Request(bound.port(), private_data),
        };
        request.send(cx);
        let (start_time, retry_time) = (cx.now, cx.now + MIN_RETRY_INTERVAL);
        self.get_endpoint(key)?.state = State::Resolving {
            request,
            start_time,
            retry_time,
        };
        self.outbound.insert(request_id, key);
        self.timers.insert((retry_time, request_id));
        Ok(())
    }

    fn send_reply(
        &mut self,
        cx: &mut CmContext,
        key: Key,
        resolution: Resolution,
        private_data: Vec<u8>,
    ) -> Result<()> {
        check_private_data(&private_data, REPLY_DATA_LEN)?;
        let endpoint = self.get_endpoint(key)?;
        let State::Requested(Transmission {
            header,
            transaction,
            ..
        }) = endpoint.state
        else {
            return Err(Error::invalid(
                "the endpoint has no request to accept or reject",
            ));
        };
        let message = Message::Reply(resolution, private_data);
        let reply = Transmission {
            header,
            transaction,
            message,
        };
        reply.send(cx);
        endpoint.state = State::Replied(reply);
        self.apps.entry(key.0).or_default().pending_count -= 1;
        Ok(())
    }

    fn remove(&mut self, cx: &mut CmContext, key: Key) {
        // This fails unless a request is pending.
        let _ = self.send_reply(cx, key, Resolution::Rejected, Vec::new());
        self.end_resolution(key);
        let Some(endpoint) =
            (self.apps.get_mut(&key.0)).and_then(|app| app.endpoints.remove(&key.1))
        else {
            return;
        };
        if let Some(address) = endpoint.bound_address {
            self.ports.release(address);
        }
        match endpoint.state {
            State::Listening(id) => {
                self.listeners.remove(&id);
                self.listening_addresses.remove(id);
            }
            State::Replied(reply) => {
                _ = self
                    .inbound
                    .remove(&(reply.header.destination, reply.transaction.request_id))
            }
            State::Idle | State::Resolving { .. } | State::Requested(_) => {}
        }
    }

    pub fn remove_app(&mut self, cx: &mut CmContext, app: AppId) {
        while let Some(&id) = self
            .apps
            .get(&app)
            .and_then(|app_endpoints| app_endpoints.endpoints.keys().next())
        {
            self.remove(cx, (app, id));
        }
        self.apps.remove(&app);
    }

    pub fn count_endpoints(&self, app: AppId) -> usize {
        self.apps
            .get(&app)
            .map_or(0, |app_endpoints| app_endpoints.endpoints.len())
    }
}

/// MADs and timers.
impl ServiceTable {
    /// Handles a MAD of the communication management class. It is untrusted input.
    pub fn handle_mad(&mut self, cx: &mut CmContext, header: &Header, mad: &[u8]) {
        match sidr::decode(mad) {
            Some((transaction, Message::Request(source_port, private_data))) => {
                self.handle_request(cx, header, transaction, source_port, private_data);
            }
            Some((transaction, Message::Reply(resolution, private_data))) => {
                self.handle_reply(cx, transaction.request_id, resolution, private_data);
            }
            None => {}
        }
    }

    fn handle_request(
        &mut self,
        cx: &mut CmContext,
        header: &Header,
        transaction: Transaction,
        source_port: u16,
        private_data: Vec<u8>,
    ) {
        let inbound_key = (header.source, transaction.request_id);
        if let Some(&key) = self.inbound.get(&inbound_key) {
            if let Some(Endpoint {
                state: State::Replied(reply),
                ..
            }) = self.find_endpoint(key)
            {
                reply.send(cx);
            }
            return;
        }
        let create_reply = |resolution| Transmission {
            header: Header::for_mad(header.destination, header.source, header.source_qp),
            transaction,
            message: Message::Reply(resolution, Vec::new()),
        };
        let local = transaction
            .get_port()
            .map(|port| SocketAddr::new(header.destination, port));
        let listener =
            local.and_then(|local| self.listeners.get(&self.listening_addresses.find(local)?));
        let listener = listener.filter(|&&(app, _)| cx.host.is_reachable_from(app, header.source));
        let (Some(local), Some(&(app, listener))) = (local, listener) else {
            return create_reply(Resolution::Unsupported).send(cx);
        };
        let limit = cx
            .objects
            .get_app(app)
            .map_or(0, |app| app.limits().endpoints);
        let app_endpoints = self.apps.entry(app).or_default();
        // The requester retransmits.
        if app_endpoints.endpoints.len() >= limit as usize
            || app_endpoints.pending_count >= MAX_PENDING
        {
            return;
        }
        let endpoint = EndpointId(ConnId::incoming(INCOMING_SHARD, cx.ids.allocate_serial()).0);
        app_endpoints.endpoints.entry(endpoint).or_default().state =
            State::Requested(create_reply(Resolution::Rejected));
        app_endpoints.pending_count += 1;
        self.inbound.insert(inbound_key, (app, endpoint));
        let event = AsyncEvent::Request {
            listener,
            endpoint,
            local,
            remote: SocketAddr::new(header.source, source_port),
            peer: PeerParams {
                private_data,
                ..Default::default()
            },
            shard: 0,
        };
        cx.objects.notify(app, event);
    }

    fn handle_reply(
        &mut self,
        cx: &mut CmContext,
        request_id: u32,
        resolution: Resolution,
        private_data: Vec<u8>,
    ) {
        let Some(&key @ (app, endpoint)) = self.outbound.get(&request_id) else {
            return;
        };
        let event = match resolution {
            Resolution::Found { qp, qkey } => AsyncEvent::ServiceResolved {
                endpoint,
                qp: QpId(qp),
                qkey,
                private_data,
            },
            Resolution::Rejected => AsyncEvent::Failed(
                endpoint,
                Failure::Rejected(PeerParams {
                    private_data,
                    ..Default::default()
                }),
            ),
            // As for a connection, a server that is about to listen gets some time.
            Resolution::Unsupported
                if let Some(Endpoint {
                    state: State::Resolving { start_time, .. },
                    ..
                }) = self.find_endpoint(key)
                    && cx.now < *start_time + REFUSED_RETRY_TIMEOUT =>
            {
                return;
            }
            Resolution::Unsupported => AsyncEvent::Failed(endpoint, Failure::Refused),
        };
        self.end_resolution(key);
        cx.objects.notify(app, event);
    }

    /// Makes an endpoint idle if it is in [`State::Resolving`].
    fn end_resolution(&mut self, key: Key) {
        if let Some(endpoint) = self.find_endpoint(key)
            && let State::Resolving {
                ref request,
                retry_time,
                ..
            } = endpoint.state
        {
            let request_id = request.transaction.request_id;
            endpoint.state = State::Idle;
            self.outbound.remove(&request_id);
            self.timers.remove(&(retry_time, request_id));
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.timers.first().map(|&(time, _)| time)
    }

    /// Retransmits or fails the requests that are due. Returns whether there were any.
    pub fn handle_timeout(&mut self, cx: &mut CmContext) -> bool {
        let is_due = self.deadline().is_some_and(|time| time <= cx.now);
        while self.deadline().is_some_and(|time| time <= cx.now)
            && let Some((_, request_id)) = self.timers.pop_first()
        {
            let key = self.outbound[&request_id];
            if let Some(Endpoint {
                state:
                    State::Resolving {
                        request,
                        start_time,
                        retry_time,
                    },
                ..
            }) = self.find_endpoint(key)
                && let elapsed = cx.now - *start_time
                && elapsed < RESOLVE_TIMEOUT
            {
                request.send(cx);
                *retry_time = cx.now + elapsed.min(MAX_RETRY_INTERVAL);
                let timer = (*retry_time, request_id);
                self.timers.insert(timer);
            } else {
                self.end_resolution(key);
                cx.objects
                    .notify(key.0, AsyncEvent::Failed(key.1, Failure::TimedOut));
            }
        }
        is_due
    }
}

fn check_private_data(private_data: &[u8], max_len: usize) -> Result<()> {
    let len = private_data.len();
    require(
        len <= max_len,
        format_args!(
            "the private data has {len} bytes, but the limit in the UDP port space is {max_len}"
        ),
    )
}
