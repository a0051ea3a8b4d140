//! The addresses of the kernel's interfaces, in the order of the GID table.

use std::fs;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::libc;
use nix::net::if_::{InterfaceFlags, if_nametoindex};
use nix::sys::socket::SockaddrStorage;
use parking_lot::Mutex;
use rnic_config::IpNet;
use rnic_control::HostAddress;
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

/// The MTU of an interface whose own cannot be read.
const DEFAULT_MTU: usize = 1500;

/// The list of addresses, which is read again after the kernel has reported a change.
#[derive(Default)]
pub(super) struct AddressCache(Mutex<Option<(OwnedFd, Arc<[HostAddress]>)>>);

impl AddressCache {
    pub fn get_current(&self) -> Arc<[HostAddress]> {
        let mut cache = self.0.lock();
        if let Some((monitor, addresses)) = &*cache
            && rustix::io::read(monitor, &mut [0; 1]) == Err(Errno::AGAIN)
        {
            return addresses.clone();
        }
        // A new monitor has no earlier notifications. It precedes the read, so that none is missed.
        let monitor = open_monitor();
        let addresses = read_addresses();
        *cache = monitor.ok().zip(addresses.clone().ok());
        addresses.unwrap_or_default()
    }
}

/// Returns a socket that becomes readable when a link, an address or a route changes.
fn open_monitor() -> rustix::io::Result<OwnedFd> {
    let groups = libc::RTMGRP_LINK
        | libc::RTMGRP_IPV4_IFADDR
        | libc::RTMGRP_IPV4_ROUTE
        | libc::RTMGRP_IPV6_IFADDR
        | libc::RTMGRP_IPV6_ROUTE;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
    Ok(socket)
}

pub(crate) fn to_ip_address(address: &SockaddrStorage) -> Option<IpAddr> {
    let ipv4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
    ipv4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

fn read_addresses() -> nix::Result<Arc<[HostAddress]>> {
    let read_table = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}"));
    let [ipv4_routes, ipv6_routes] = ["route", "ipv6_route"].map(read_table);
    let default_interface = find_default_interface(
        &ipv4_routes.unwrap_or_default(),
        &ipv6_routes.unwrap_or_default(),
    );
    let rank_entry = |entry: InterfaceAddress| {
        let ip = to_ip_address(entry.address.as_ref()?)?;
        let network = IpNet::with_netmask(ip, to_ip_address(entry.netmask.as_ref()?)?).ok()?;
        // An IPv4 label has the form `eth0:1`.
        let interface = entry.interface_name.split(':').next()?;
        // A GID has no scope ID, which an IPv6 link-local address needs.
        let is_usable = entry.flags.contains(InterfaceFlags::IFF_UP)
            && !ip.is_loopback()
            && !matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local());
        is_usable.then_some(())?;
        let rank = (
            matches!(ip, IpAddr::V4(v4) if v4.is_link_local()),
            default_interface.as_deref() != Some(interface),
            entry.flags.contains(InterfaceFlags::IFF_LOOPBACK),
            !entry.flags.contains(InterfaceFlags::IFF_RUNNING),
            ip.is_ipv6(),
        );
        let address = HostAddress {
            network,
            interface_index: if_nametoindex(interface).ok()?,
            mtu: read_mtu(interface).unwrap_or(DEFAULT_MTU),
        };
        Some((rank, address))
    };
    let mut entries: Vec<_> = getifaddrs()?.filter_map(rank_entry).collect();
    entries.sort_by_key(|&(rank, _)| rank);
    Ok(entries.into_iter().map(|(_, address)| address).collect())
}

/// Returns the interface of the default route with the lowest metric, preferring IPv4. The
/// arguments have the formats of `/proc/net/route` and `/proc/net/ipv6_route`.
fn find_default_interface(ipv4_routes: &str, ipv6_routes: &str) -> Option<String> {
    let routes = (ipv4_routes.lines().chain(ipv6_routes.lines())).filter_map(|line| {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [interface, _, _, _, _, _, metric, "00000000", _, _, _] => {
                Some((4, metric.parse().ok()?, interface))
            }
            [_, "00", _, _, _, metric, _, _, _, interface] => {
                Some((6, u32::from_str_radix(metric, 16).ok()?, interface))
            }
            _ => None,
        }
    });
    // An unreachable route has one of these names.
    let (.., interface) = routes
        .filter(|route| !["lo", "*"].contains(&route.2))
        .min()?;
    Some(interface.into())
}

fn read_mtu(interface: &str) -> Option<usize> {
    let flags = SocketFlags::CLOEXEC;
    let socket =
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None).ok()?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_mtu: 0 },
    };
    let name = &mut request.ifr_name[..libc::IFNAMSIZ - 1];
    (name.iter_mut().zip(interface.bytes())).for_each(|(field, byte)| *field = byte as _);
    // SAFETY: `SIOCGIFMTU` takes an `ifreq` with a terminated name, and `ifru_mtu` is initialized.
    unsafe {
        let status = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU, &raw mut request);
        (status == 0).then_some(request.ifr_ifru.ifru_mtu as usize)
    }
}
