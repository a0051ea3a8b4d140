//! The listening addresses.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// The ID of a listener. The control plane allocates it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ListenerId(pub u32);

struct Listener {
    id: ListenerId,
    ip: IpAddr,
    v6_only: bool,
}

impl Listener {
    fn matches(&self, ip: IpAddr) -> bool {
        match self.ip {
            IpAddr::V4(any) if any.is_unspecified() => ip.is_ipv4(),
            IpAddr::V6(any) if any.is_unspecified() => ip.is_ipv6() || !self.v6_only,
            bound_ip => bound_ip == ip,
        }
    }
}

/// Maps local addresses to listeners.
#[derive(Default)]
pub struct Listeners {
    by_port: HashMap<u16, Vec<Listener>>,
    ports: HashMap<ListenerId, u16>,
}

impl Listeners {
    /// Adds a listener. With `v6_only`, the address `::` excludes IPv4.
    pub fn add(&mut self, id: ListenerId, address: SocketAddr, v6_only: bool) {
        let ip = address.ip().to_canonical();
        let port_listeners = self.by_port.entry(address.port()).or_default();
        port_listeners.push(Listener { id, ip, v6_only });
        self.ports.insert(id, address.port());
    }

    /// Removes a listener, if it exists.
    pub fn remove(&mut self, id: ListenerId) {
        if let Some(port) = self.ports.remove(&id)
            && let Some(port_listeners) = self.by_port.get_mut(&port)
        {
            port_listeners.retain(|listener| listener.id != id);
            if port_listeners.is_empty() {
                self.by_port.remove(&port);
            }
        }
    }

    /// Returns the listener for `local`. An exact address match takes precedence over a wildcard.
    pub fn find(&self, local: SocketAddr) -> Option<ListenerId> {
        let port_listeners = self.by_port.get(&local.port())?.iter();
        port_listeners
            .filter(|listener| listener.matches(local.ip()))
            .min_by_key(|listener| listener.ip.is_unspecified())
            .map(|listener| listener.id)
    }

    pub(crate) fn has_port(&self, port: u16) -> bool {
        self.by_port.contains_key(&port)
    }
}
