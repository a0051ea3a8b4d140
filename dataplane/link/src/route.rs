//! A cached route to one destination. Each connection holds one.

use std::net::IpAddr;
use std::time::Duration;

use crate::ethernet::{self, Header, L2Address, Mac};
use crate::interface::Interface;
use crate::neighbors::{self, LookupResult, NeighborTable};

/// The MTU of loopback routes.
const LOOPBACK_MTU: u16 = 65_000;

/// Whether frames can be sent on a route now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteStatus {
    /// At least one frame can be sent.
    Ready,
    /// The transmit queue is full. Retry in a later poll iteration.
    Full,
    /// The next hop is being resolved. Retry when [`crate::Transmitter::route_epoch`] changes.
    Resolving,
    /// Resolution of the next hop timed out. Never returned for a route that has been usable.
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum NextHop {
    Local,
    /// The header has no destination MAC address yet.
    Unresolved(IpAddr),
    Resolved(IpAddr),
    /// The MAC address is a multicast group's, or the source of a packet from a peer with no route.
    Fixed,
}

/// A cached Ethernet header and the state that determines its validity.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    header: Header,
    next_hop: NextHop,
    mtu: u16,
    /// The header is valid until this time, while the neighbor table's epoch equals `epoch`.
    valid_until: Duration,
    epoch: u32,
}

impl Route {
    /// The maximum length of an IP packet on this route.
    #[inline]
    pub fn mtu(&self) -> usize {
        self.mtu.into()
    }

    /// Whether this is a loopback route.
    #[inline]
    pub fn is_local(&self) -> bool {
        matches!(self.next_hop, NextHop::Local)
    }

    #[inline]
    pub(crate) fn header(&self) -> &Header {
        &self.header
    }

    #[inline]
    pub(crate) fn is_usable(&self) -> bool {
        !matches!(self.next_hop, NextHop::Unresolved(_))
    }

    /// Creates a loopback route to `remote`, which need not be an address of the port.
    pub fn local(remote: IpAddr) -> Self {
        Self {
            header: L2Address::default().header([0; 6], ethernet::get_ether_type(remote)),
            next_hop: NextHop::Local,
            mtu: LOOPBACK_MTU,
            valid_until: Duration::MAX,
            epoch: 0,
        }
    }

    pub(crate) fn via_next_hop(interface: &Interface, next_hop: IpAddr) -> Self {
        Self {
            header: interface
                .l2_address
                .header([0; 6], ethernet::get_ether_type(next_hop)),
            next_hop: NextHop::Unresolved(next_hop),
            mtu: interface.mtu,
            valid_until: Duration::ZERO,
            epoch: 0,
        }
    }

    /// The route to a multicast `group` on the port (RFC 1112 §6.4, RFC 2464 §7).
    pub(crate) fn to_group(interface: &Interface, group: IpAddr) -> Self {
        let mut route = Self::via_next_hop(interface, group);
        route.header.set_destination(match group {
            IpAddr::V4(group) => {
                let [_, a, b, c] = group.octets();
                [0x01, 0x00, 0x5e, a & 0x7f, b, c]
            }
            IpAddr::V6(group) => {
                let [.., a, b, c, d] = group.octets();
                [0x33, 0x33, a, b, c, d]
            }
        });
        route.next_hop = NextHop::Fixed;
        route
    }

    /// Resolves the route with `mac`, the source of a received packet, so that a reply to an
    /// unknown host needs no neighbor entry.
    pub(crate) fn with_reply_mac(
        mut self,
        now: Duration,
        mac: Mac,
        next_hop: Option<IpAddr>,
    ) -> Self {
        self.header.set_destination(mac);
        self.next_hop = next_hop.map_or(NextHop::Fixed, NextHop::Resolved);
        self.valid_until = now + neighbors::REACHABLE_TIME;
        self
    }

    #[inline]
    pub(crate) fn is_current(&self, now: Duration, neighbors: &NeighborTable) -> bool {
        self.epoch == neighbors.epoch() && now < self.valid_until
    }

    /// Updates the header from `table`. Fails if the next hop is unresolved or unreachable.
    #[cold]
    pub(crate) fn refresh(
        &mut self,
        now: Duration,
        table: &mut NeighborTable,
    ) -> Result<(), RouteStatus> {
        self.epoch = table.epoch();
        match self.next_hop {
            NextHop::Local | NextHop::Fixed => self.valid_until = Duration::MAX,
            NextHop::Unresolved(ip) => match table.look_up(now, ip, neighbors::REVALIDATE_TIME) {
                LookupResult::Resolved(mac, valid_until) => {
                    self.header.set_destination(mac);
                    (self.next_hop, self.valid_until) = (NextHop::Resolved(ip), valid_until);
                }
                LookupResult::Resolving => return Err(RouteStatus::Resolving),
                LookupResult::Unreachable => return Err(RouteStatus::Unreachable),
            },
            NextHop::Resolved(ip) if now < self.valid_until => {
                let confirmed_since = self.valid_until.saturating_sub(neighbors::REACHABLE_TIME);
                if let Some(mac) = table.get_mac_confirmed_since(ip, confirmed_since) {
                    self.header.set_destination(mac);
                }
            }
            NextHop::Resolved(ip) => match table.look_up(now, ip, neighbors::REACHABLE_TIME) {
                LookupResult::Resolved(mac, valid_until) => {
                    self.header.set_destination(mac);
                    self.valid_until = valid_until;
                }
                // Keep the cached MAC address. TCP's timeouts detect a dead peer.
                LookupResult::Resolving | LookupResult::Unreachable => {
                    self.valid_until = now + neighbors::REVALIDATE_TIME
                }
            },
        }
        Ok(())
    }
}
