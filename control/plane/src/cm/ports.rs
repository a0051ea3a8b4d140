//! The local addresses and ports that endpoints are bound to.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use rand::RngExt;
use rnic_link::Addresses;
use rnic_protocol::{BY_HAND_PORT, Error, ErrorKind, Result};
use rnic_queues::AppId;

use super::context::CmContext;

/// The ephemeral ports, in order of preference. The lower range is left to servers while possible.
const EPHEMERAL_RANGES: [RangeInclusive<u16>; 2] = [32768..=u16::MAX, 1024..=32767];

/// Maps each bound port and address to its `v6_only` flag.
#[derive(Default)]
pub(super) struct PortTable(BTreeMap<(u16, IpAddr), bool>);

impl PortTable {
    /// Checks and reserves the address that `app` has requested. Port 0 selects an ephemeral port.
    pub fn bind(
        &mut self,
        cx: &mut CmContext,
        addresses: &Addresses,
        app: AppId,
        requested: SocketAddr,
        v6_only: bool,
    ) -> Result<SocketAddr> {
        let ip = requested.ip().to_canonical();
        if !ip.is_unspecified() && !addresses.is_local(ip) {
            let advice = match cx.host.is_host_address(ip) {
                true if cx.host.has_access(app) => None,
                true => Some("; to bind it, start the program with `rnic exec --network host`"),
                false => Some(""),
            };
            if let Some(advice) = advice {
                let message = format_args!("{ip} is not an address of this RNIC{advice}");
                return Err(Error::new(ErrorKind::AddressNotAvailable, message));
            }
        }
        let address = match requested.port() {
            0 => self.find_ephemeral(ip, cx.ids.rng().random()),
            port @ 1..1024 if !cx.objects.get_app(app)?.is_owner() => {
                let message = format_args!(
                    "cannot bind to port {port}: only the user who runs the RNIC may bind a port below 1024"
                );
                return Err(Error::new(ErrorKind::Denied, message));
            }
            port => {
                Some(SocketAddr::new(ip, port)).filter(|&address| self.is_free(address, v6_only))
            }
        };
        let address = address.ok_or_else(|| {
            Error::new(
                ErrorKind::AddressInUse,
                format_args!("{requested} is in use"),
            )
        })?;
        self.reserve(address, v6_only);
        Ok(address)
    }

    fn is_free(&self, address: SocketAddr, v6_only: bool) -> bool {
        let (port, ip) = (address.port(), address.ip());
        let (first, last) = (
            Ipv4Addr::UNSPECIFIED.into(),
            Ipv6Addr::from_bits(u128::MAX).into(),
        );
        let covers = |wildcard: IpAddr, v6_only: bool, ip: IpAddr| {
            wildcard == ip
                || wildcard.is_unspecified()
                    && (wildcard.is_ipv6() == ip.is_ipv6() || wildcard.is_ipv6() && !v6_only)
        };
        let mut bindings = self.0.range((port, first)..=(port, last));
        port != BY_HAND_PORT
            && !bindings.any(|(&(_, bound), &bound_v6_only)| {
                covers(bound, bound_v6_only, ip) || covers(ip, v6_only, bound)
            })
    }

    /// Finds a free ephemeral port on `ip`. `random` selects the offset at which the search starts.
    fn find_ephemeral(&self, ip: IpAddr, random: u16) -> Option<SocketAddr> {
        let ports = EPHEMERAL_RANGES.into_iter().flat_map(|range| {
            let start = range.start() + random % range.len() as u16;
            (start..=*range.end()).chain(*range.start()..start)
        });
        ports
            .map(|port| SocketAddr::new(ip, port))
            .find(|&address| self.is_free(address, false))
    }

    fn reserve(&mut self, address: SocketAddr, v6_only: bool) {
        self.0.insert((address.port(), address.ip()), v6_only);
    }

    pub fn is_v6_only(&self, address: SocketAddr) -> bool {
        self.0.get(&(address.port(), address.ip())) == Some(&true)
    }

    pub fn release(&mut self, address: SocketAddr) {
        self.0.remove(&(address.port(), address.ip()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcard_address_conflicts_with_covered_addresses() {
        for (bound, requested, expected) in [
            ("0.0.0.0:7", "192.0.2.1:7", false),
            ("192.0.2.1:7", "[::]:7", false),
            ("0.0.0.0:7", "[2001:db8::1]:7", true),
            ("192.0.2.1:7", "127.0.0.1:7", true),
            ("[::]:7", "[::]:8", true),
        ] {
            let mut ports = PortTable::default();
            ports.reserve(bound.parse().unwrap(), false);
            assert_eq!(
                ports.is_free(requested.parse().unwrap(), false),
                expected,
                "binding {requested} while {bound} is bound"
            );
        }
    }
}
