//! The kernel's network: its addresses, and the applications that may use it.
//!
//! An RNIC without a DPDK port treats the host's addresses as local destinations for every
//! application. Only applications with access can bind them or reach other machines: all of a
//! socket port's, and otherwise those that were started with `--network host`.

mod datagrams;

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rnic_config::{Config, HostNetworkRequest, IpNet, PortConfig};
use rnic_link::RouteError;
use rnic_protocol::{Error, ErrorKind, Result};
use rnic_queues::AppId;
use rnic_shard::socket::{SocketParams, SocketProvider};

use crate::shards::Shards;
use datagrams::DatagramState;

/// An address of one of the kernel's interfaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostAddress {
    /// The address, with its prefix length.
    pub network: IpNet,
    /// The interface's index.
    pub interface_index: u32,
    /// The interface's MTU.
    pub mtu: usize,
}

/// The system calls of [`HostNetwork`].
pub trait HostSystem: Send + Sync {
    /// Returns the current addresses, except for loopback and IPv6 link-local ones. Those that other
    /// hosts are most likely to reach are first.
    fn list_addresses(&self) -> Arc<[HostAddress]>;

    /// Returns the source address of the kernel's route to `remote`. It sends nothing.
    fn find_source(&self, remote: IpAddr) -> io::Result<IpAddr>;

    /// Opens the gateway's [`rnic_shard::DatagramSocket`] at `addresses`, until the gateway releases
    /// it. An error has the address that could not be bound.
    fn open_udp(&self, addresses: &[IpAddr], port_offset: u16) -> Result<(), (IpAddr, io::Error)>;

    /// Makes that socket receive the multicast `group` from an interface.
    fn join_group(&self, group: IpAddr, interface_index: u32) -> io::Result<()>;

    /// Reverses [`Self::join_group`].
    fn leave_group(&self, group: IpAddr);
}

pub(crate) struct HostNetwork {
    /// `None` with a DPDK port.
    system: Option<Arc<dyn HostSystem>>,
    port: Option<PortConfig>,
    apps: BTreeSet<AppId>,
    port_offset: u16,
    datagrams: DatagramState,
    socket_provider: Option<Arc<dyn SocketProvider>>,
    socket_params: SocketParams,
}

impl HostNetwork {
    pub fn new(config: &Config) -> Self {
        Self {
            system: None,
            port: config.port.clone(),
            apps: BTreeSet::new(),
            socket_provider: None,
            socket_params: crate::params::to_socket_params(config),
            port_offset: config.port.as_ref().map_or(0, |port| port.port_offset),
            datagrams: DatagramState::default(),
        }
    }

    pub fn set_system(&mut self, system: Arc<dyn HostSystem>) {
        self.system = Some(system);
    }

    pub fn set_socket_provider(&mut self, provider: Arc<dyn SocketProvider>) {
        self.socket_provider = Some(provider);
    }

    pub fn socket_provider(&self) -> Option<&dyn SocketProvider> {
        self.socket_provider.as_deref()
    }

    pub fn socket_params(&self) -> SocketParams {
        SocketParams {
            port_offset: self.port_offset(),
            ..self.socket_params
        }
    }

    /// Returns the port offset of a new application that gets access, or `None` if it gets none.
    pub fn check_request(&self, request: Option<HostNetworkRequest>) -> Result<Option<u16>> {
        (request.iter()).try_for_each(|request| request.check_port(self.port.as_ref()))?;
        let requested_offset = match (&self.system, &self.port, request) {
            (Some(_), Some(port), _) => return Ok(Some(port.port_offset)),
            (Some(_), None, Some(request)) => request.port_offset.unwrap_or(0),
            _ => return Ok(None),
        };
        if requested_offset != self.port_offset && !self.apps.is_empty() {
            return Err(Error::new(
                ErrorKind::Busy,
                format_args!(
                    "--port-offset {requested_offset} conflicts with running programs that use \
                     --port-offset {}; use that value, or set RNIC_RUNTIME_DIR to get another RNIC",
                    self.port_offset
                ),
            ));
        }
        Ok(Some(requested_offset))
    }

    /// Gives `app` access. `port_offset` is the result of [`Self::check_request`].
    pub fn insert_app(&mut self, app: AppId, port_offset: u16) {
        self.apps.insert(app);
        self.port_offset = port_offset;
    }

    pub fn remove_app(&mut self, shards: &mut Shards, app: AppId) {
        self.close_datagrams(shards, app);
        self.apps.remove(&app);
    }

    /// Whether `app` may bind the kernel's ports and reach other machines.
    pub fn has_access(&self, app: AppId) -> bool {
        self.apps.contains(&app)
    }

    /// Whether a datagram from `source` may be delivered to `app`.
    pub fn is_reachable_from(&self, app: AppId, source: IpAddr) -> bool {
        self.system.is_none()
            || self.has_access(app)
            || source.is_loopback()
            || self.is_host_address(source)
    }

    /// The difference between the kernel's port numbers and the applications'.
    pub fn port_offset(&self) -> u16 {
        self.port_offset
    }

    /// The networks of `port.address`, to which a socket port is restricted if there are any.
    fn get_configured_networks(&self) -> &[IpNet] {
        self.port.as_ref().map_or(&[], |port| &port.address)
    }

    /// Returns the host's addresses that the RNIC uses, in the order of the GID table.
    pub fn list_addresses(&self) -> Vec<HostAddress> {
        let Some(assigned) = self.system.as_ref().map(|system| system.list_addresses()) else {
            return Vec::new();
        };
        let find_assigned = |&network: &IpNet| {
            let entry = (assigned.iter()).find(|entry| entry.network.addr() == network.addr())?;
            Some(HostAddress { network, ..*entry })
        };
        match self.get_configured_networks() {
            [] => assigned.to_vec(),
            networks => networks.iter().filter_map(find_assigned).collect(),
        }
    }

    /// Whether `ip` is in [`Self::list_addresses`].
    pub fn is_host_address(&self, ip: IpAddr) -> bool {
        !ip.is_loopback() && (self.list_addresses().iter()).any(|it| it.network.addr() == ip)
    }

    /// Returns the kernel addresses that a socket for the application's address `ip` must bind.
    pub fn list_bind_addresses(&self, ip: IpAddr) -> Vec<IpAddr> {
        match self.get_configured_networks() {
            networks @ [_, ..] if ip.is_unspecified() => (networks.iter().map(IpNet::addr))
                .filter(|address| ip.is_ipv6() || address.is_ipv4())
                .collect(),
            _ => vec![ip],
        }
    }

    /// Returns the source address for `remote`, or `None` if the RNIC's own link determines it.
    pub fn select_source(&self, app: AppId, remote: IpAddr) -> Option<Result<IpAddr, String>> {
        if self.is_host_address(remote) {
            return Some(Ok(remote));
        }
        let system = self.system.as_ref()?;
        if !self.has_access(app) || remote.is_loopback() {
            return None;
        }
        if remote.is_unspecified() || remote.is_multicast() {
            return Some(Err(RouteError::NotUnicast.to_string()));
        }
        let restrict_source = |routed: IpAddr| match self.get_configured_networks() {
            [] => Ok(routed),
            networks => (networks.iter().map(IpNet::addr))
                .filter(|address| address.is_ipv4() == remote.is_ipv4())
                .min_by_key(|&address| address != routed)
                .ok_or_else(|| RouteError::NoAddress.to_string()),
        };
        let routed = system.find_source(remote);
        Some(
            (routed.map_err(|error| format!("the kernel reports: {error}")))
                .and_then(restrict_source),
        )
    }

    /// Describes a failure to bind the kernel's `protocol` port for the application's `address`.
    pub fn describe_bind_error(
        &self,
        protocol: &str,
        address: SocketAddr,
        error: &io::Error,
    ) -> Error {
        let (ip, port) = (address.ip(), address.port().wrapping_add(self.port_offset));
        let setting = match self.port {
            Some(_) => "set port.port_offset",
            None => "pass --port-offset N to `rnic exec`",
        };
        let (kind, advice) = match error.kind() {
            io::ErrorKind::AddrInUse => (
                ErrorKind::AddressInUse,
                format!(
                    "RDMA shares the kernel's ports with this program's own sockets, other programs \
                     and other users. To move RDMA's ports, {setting}, with the same value on every host"
                ),
            ),
            io::ErrorKind::PermissionDenied => (
                ErrorKind::Denied,
                format!("To use a higher port, {setting}, with the same value on every host"),
            ),
            _ => (
                ErrorKind::System(error.raw_os_error().unwrap_or_default()),
                "`ip address` lists this host's addresses".into(),
            ),
        };
        let message = format_args!("cannot bind {protocol} port {port} of {ip}: {error}. {advice}");
        Error::new(kind, message)
    }
}
