//! The endpoints of all applications, with their bound addresses and listeners.
//!
//! An endpoint is the control plane's side of an `rdma_cm_id`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use rnic_link::Addresses;
use rnic_protocol::{EndpointId, Error, ErrorKind, Reply, Result};
use rnic_queues::AppId;
use rnic_shard::{Command, ConnId, ListenerId, Listeners, TcpCommand};

use super::context::CmContext;
use super::ports::PortTable;
use super::sockets::KernelPort;
use crate::call::CallStatus;
use rnic_protocol::checks::{check_quota, require};

/// The number of ephemeral ports to try, since the kernel's other sockets use some, and the port
/// offset can wrap some into the privileged range.
const MAX_EPHEMERAL_ATTEMPTS: usize = 256;

#[derive(Clone, Copy, Default)]
pub(super) struct Endpoint {
    pub bound_address: Option<SocketAddr>,
    pub state: EndpointState,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum EndpointState {
    #[default]
    Idle,
    Listening(ListenerId),
    /// The application has yet to accept or reject this connection request.
    RequestPending(ConnId),
    /// The connection is being set up, or is established.
    Active(ConnId),
    /// The connection has been closed, or the request has been rejected or has ended.
    Closed,
}

#[derive(Default)]
pub(super) struct EndpointTable {
    by_app: BTreeMap<AppId, BTreeMap<EndpointId, Endpoint>>,
    listeners: BTreeMap<ListenerId, (AppId, EndpointId)>,
    listening_addresses: Listeners,
    ports: PortTable,
    /// For the addresses in `ports` whose applications use the host's network.
    kernel_ports: BTreeMap<SocketAddr, KernelPort>,
}

impl EndpointTable {
    /// The application numbers its own endpoints, so the first request that names one creates it.
    pub fn get_or_create(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        id: EndpointId,
    ) -> Result<&mut Endpoint> {
        let limit = cx.objects.get_app(app)?.limits().endpoints;
        let endpoints = self.by_app.entry(app).or_default();
        if !endpoints.contains_key(&id) {
            require(
                !id.is_incoming(),
                format_args!(
                    "connection request {:#x} does not exist in this application",
                    id.0
                ),
            )?;
            check_quota("endpoints", endpoints.len(), limit)?;
        }
        Ok(endpoints.entry(id).or_default())
    }

    /// Creates the endpoint of a connection request. Returns `None` if the quota is exhausted.
    pub fn insert_request(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        conn: ConnId,
    ) -> Option<EndpointId> {
        let limit = cx.objects.get_app(app).ok()?.limits().endpoints;
        let endpoints = self.by_app.entry(app).or_default();
        (endpoints.len() < limit as usize).then(|| {
            let (id, state) = (EndpointId(conn.0), EndpointState::RequestPending(conn));
            endpoints.insert(
                id,
                Endpoint {
                    bound_address: None,
                    state,
                },
            );
            id
        })
    }

    /// Does nothing if the endpoint does not exist.
    pub fn set_state(&mut self, app: AppId, id: EndpointId, state: EndpointState) {
        if let Some(endpoint) = self.by_app.get_mut(&app).and_then(|all| all.get_mut(&id)) {
            endpoint.state = state;
        }
    }

    pub fn find_listener(&self, id: ListenerId) -> Option<(AppId, EndpointId)> {
        self.listeners.get(&id).copied()
    }

    /// Returns the listener that would accept a connection to `address`, and its application.
    pub fn find_listener_at(&self, address: SocketAddr) -> Option<(AppId, ListenerId)> {
        let id = self.listening_addresses.find(address)?;
        Some((self.listeners.get(&id)?.0, id))
    }

    pub fn bind(
        &mut self,
        cx: &mut CmContext,
        addresses: &Addresses,
        (app, id): (AppId, EndpointId),
        requested: SocketAddr,
        v6_only: bool,
    ) -> Result<SocketAddr> {
        let endpoint = self.get_or_create(cx, app, id)?;
        require(
            endpoint.bound_address.is_none() && endpoint.state == EndpointState::Idle,
            format_args!("cannot bind to {requested}: the endpoint is already bound or connected"),
        )?;
        let may_retry = |error: &Error| {
            matches!(error.kind, ErrorKind::AddressInUse | ErrorKind::Denied)
                && requested.port() == 0
        };
        let mut attempt_count = 0;
        let address = loop {
            let address = self.ports.bind(cx, addresses, app, requested, v6_only)?;
            let Err(error) = self.bind_kernel_port(cx, app, address, v6_only) else {
                break address;
            };
            self.ports.release(address);
            attempt_count += 1;
            if !may_retry(&error) || attempt_count == MAX_EPHEMERAL_ATTEMPTS {
                return Err(error);
            }
        };
        self.get_or_create(cx, app, id)?.bound_address = Some(address);
        Ok(address)
    }

    fn bind_kernel_port(
        &mut self,
        cx: &CmContext,
        app: AppId,
        address: SocketAddr,
        v6_only: bool,
    ) -> Result<()> {
        if cx.host.has_access(app) {
            (self.kernel_ports).insert(address, KernelPort::bind(cx, address, v6_only)?);
        }
        Ok(())
    }

    pub fn listen(&mut self, cx: &mut CmContext, app: AppId, id: EndpointId) -> Result<CallStatus> {
        let is_used = |id| self.listeners.contains_key(&ListenerId(id));
        let listener = ListenerId(cx.ids.allocate_id(is_used));
        let endpoint = self.get_or_create(cx, app, id)?;
        let address = match (endpoint.state, endpoint.bound_address) {
            (EndpointState::Listening(_), _) => return Ok(CallStatus::DONE),
            (EndpointState::Idle, Some(address)) => address,
            _ => {
                return Err(Error::invalid(
                    "cannot listen: the endpoint must be bound and not connected",
                ));
            }
        };
        if let Some(port) = self.kernel_ports.get_mut(&address) {
            port.listen(cx, listener)?;
        }
        self.set_state(app, id, EndpointState::Listening(listener));
        self.listeners.insert(listener, (app, id));
        let v6_only = self.ports.is_v6_only(address);
        self.listening_addresses.add(listener, address, v6_only);
        cx.shards.broadcast(|| {
            Command::Tcp(TcpCommand::Listen {
                id: listener,
                address,
                v6_only,
            })
        });
        Ok(CallStatus::reply_after_all_shards(cx.shards, Reply::Done))
    }

    /// Removes an endpoint. Returns its connection, which the caller must close.
    pub fn remove(&mut self, cx: &mut CmContext, app: AppId, id: EndpointId) -> Option<ConnId> {
        let endpoint = self.by_app.get_mut(&app)?.remove(&id)?;
        self.release(cx, endpoint)
    }

    /// Removes an application's endpoints. Returns their connections, which the caller must close.
    pub fn remove_app(&mut self, cx: &mut CmContext, app: AppId) -> Vec<ConnId> {
        let endpoints = self.by_app.remove(&app).unwrap_or_default().into_values();
        endpoints
            .filter_map(|endpoint| self.release(cx, endpoint))
            .collect()
    }

    /// Releases the endpoint's port and listener, and returns its connection.
    fn release(&mut self, cx: &mut CmContext, endpoint: Endpoint) -> Option<ConnId> {
        if let Some(address) = endpoint.bound_address {
            self.ports.release(address);
            self.kernel_ports.remove(&address);
        }
        match endpoint.state {
            EndpointState::Listening(id) => {
                self.listeners.remove(&id);
                self.listening_addresses.remove(id);
                cx.shards
                    .broadcast(|| Command::Tcp(TcpCommand::Unlisten(id)));
                None
            }
            EndpointState::RequestPending(conn) | EndpointState::Active(conn) => Some(conn),
            EndpointState::Idle | EndpointState::Closed => None,
        }
    }

    /// Returns the application's endpoint count and listening addresses.
    pub fn get_usage(&self, app: AppId) -> (usize, Vec<SocketAddr>) {
        let Some(endpoints) = self.by_app.get(&app) else {
            return (0, Vec::new());
        };
        let addresses = (endpoints.values())
            .filter(|endpoint| matches!(endpoint.state, EndpointState::Listening(_)))
            .filter_map(|endpoint| endpoint.bound_address);
        (endpoints.len(), addresses.collect())
    }
}
