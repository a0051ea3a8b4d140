//! Local IP addresses, source address selection and next-hop lookup.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::params::LinkParams;

/// The reason that a route lookup failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum RouteError {
    /// The RNIC has no port.
    #[error(
        "this RNIC has no [port]; to reach other machines, start the program with `rnic exec --network host`"
    )]
    NoPort,
    /// No local address has the destination's IP version.
    #[error("port.address has no address of the same IP version")]
    NoAddress,
    /// The destination is off-link, and there is no gateway.
    #[error(
        "the destination is outside the networks of port.address, and there is no port.gateway of its IP version"
    )]
    NoGateway,
    /// The destination is an unspecified, multicast or broadcast address.
    #[error("the destination is not a unicast address")]
    NotUnicast,
    /// The source is not a local address from which the destination is reachable.
    #[error("the source is not an address of this RNIC with a route to the destination")]
    InvalidSource,
}

/// The port's IP addresses and gateways.
#[derive(Clone, Debug)]
pub struct Addresses {
    networks: Vec<IpNet>,
    gateways: Vec<IpAddr>,
    /// The addresses of `networks`, stored contiguously for the per-frame destination check.
    v4: Vec<Ipv4Addr>,
    v6: Vec<Ipv6Addr>,
}

impl Addresses {
    /// Takes the addresses and gateways from `params`.
    pub fn new(params: &LinkParams) -> Self {
        let networks = params.addresses.clone();
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        for net in &networks {
            match net {
                IpNet::V4(net) => v4.push(net.addr()),
                IpNet::V6(net) => v6.push(net.addr()),
            }
        }
        Self {
            v4,
            v6,
            gateways: params.gateways.clone(),
            networks,
        }
    }

    /// Whether `ip` is an address of the port or a loopback address.
    #[inline]
    pub fn is_local(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.is_port_address(ip)
    }

    /// Selects the source address for packets to `remote`.
    pub fn select_source(&self, remote: IpAddr) -> Result<IpAddr, RouteError> {
        match remote {
            IpAddr::V4(v4) if v4.is_loopback() => Ok(Ipv4Addr::LOCALHOST.into()),
            _ if self.is_local(remote) => Ok(remote),
            _ => {
                let next_hop = self.find_next_hop(remote)?;
                let local = self
                    .port_addresses()
                    .filter(|ip| ip.is_ipv4() == remote.is_ipv4());
                // RFC 6724 §5: prefer the destination's scope, then the next hop's network.
                let rank = |&ip: &IpAddr| {
                    let contains_next_hop =
                        |net: &IpNet| net.addr() == ip && net.contains(&next_hop);
                    let other_scope = is_link_local(ip) != is_link_local(remote);
                    (other_scope, !self.networks.iter().any(contains_next_hop))
                };
                local.min_by_key(rank).ok_or(RouteError::NoAddress)
            }
        }
    }

    pub(crate) fn port_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.networks.iter().map(IpNet::addr)
    }

    #[inline(always)]
    #[expect(
        clippy::manual_contains,
        reason = "`contains` is slower on slices this short"
    )]
    pub(crate) fn is_port_address(&self, ip: IpAddr) -> bool {
        match ip {
            IpAddr::V4(ip) => self.v4.iter().any(|&local| local == ip),
            IpAddr::V6(ip) => self.v6.iter().any(|&local| local == ip),
        }
    }

    /// Whether `ip` is a valid source address for a frame from the port (RFC 1122 §3.2.1.3).
    #[inline(always)]
    pub(crate) fn is_valid_source(&self, ip: IpAddr) -> bool {
        match ip {
            IpAddr::V4(v4) => {
                // Reject 0.0.0.0/8, loopback, multicast, broadcast and local addresses.
                let first_octet = v4.to_bits() >> 24;
                !matches!(first_octet, 0 | 127 | 224..=239 | 255)
                    && !self.is_port_address(v4.into())
            }
            IpAddr::V6(v6) => is_unicast(ip) && v6.to_ipv4_mapped().is_none() && !self.is_local(ip),
        }
    }

    /// Returns `remote` if it is on-link, otherwise the gateway for its IP version.
    pub(crate) fn find_next_hop(&self, remote: IpAddr) -> Result<IpAddr, RouteError> {
        let same_family = |ip: &IpAddr| ip.is_ipv4() == remote.is_ipv4();
        let is_broadcast_of = |net: &IpNet| {
            matches!(net, IpNet::V4(v4) if v4.prefix_len() < 31) && net.broadcast() == remote
        };
        if !is_unicast(remote) || self.networks.iter().any(is_broadcast_of) {
            Err(RouteError::NotUnicast)
        } else if self.networks.is_empty() {
            Err(RouteError::NoPort)
        } else if !self.port_addresses().any(|ip| same_family(&ip)) {
            Err(RouteError::NoAddress)
        } else if is_link_local(remote) || self.networks.iter().any(|net| net.contains(&remote)) {
            Ok(remote)
        } else {
            let gateway = self.gateways.iter().copied().find(same_family);
            gateway.ok_or(RouteError::NoGateway)
        }
    }
}

#[inline(always)]
fn is_unicast(ip: IpAddr) -> bool {
    !(ip.is_unspecified() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST)
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local())
}
