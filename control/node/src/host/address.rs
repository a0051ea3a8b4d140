//! Detects a port address that the kernel's network stack also answers for.

use std::net::IpAddr;

use nix::ifaddrs::getifaddrs;
use rnic_config::{Error, PortConfig, PortKind};

use crate::socket_port::to_ip_address;

/// Fails if an address of `port` is assigned to a kernel interface and the kernel receives the
/// port's frames. The kernel would answer ARP for it and reset the RNIC's connections.
pub(super) fn check_conflicts(port: &PortConfig) -> Result<(), Error> {
    // On the other kinds the kernel receives none of the frames.
    if !matches!(port.kind, PortKind::AfPacket | PortKind::Tap) {
        return Ok(());
    }
    // Where netlink is forbidden there is nothing to compare with.
    for entry in getifaddrs().into_iter().flatten() {
        // An IPv4 label has the form `eth0:1`.
        let interface = entry.interface_name.split(':').next().unwrap_or_default();
        if let Some(address) = entry.address.as_ref().and_then(to_ip_address)
            && is_conflict(port, interface, address)
        {
            let message = format!(
                "the kernel has {address} on {interface}, and on a port of kind {} it would answer that address's traffic; \
                 choose an address that `ip address` does not list",
                port.kind
            );
            return Err(Error::at("port.address", message));
        }
    }
    Ok(())
}

/// Linux accepts a packet for any local address on any interface, with these exceptions.
fn is_conflict(port: &PortConfig, interface: &str, address: IpAddr) -> bool {
    let is_port_device = interface == port.device;
    let is_kernel_tap = port.kernel_tap.as_deref() == Some(interface);
    let is_on_other_link = match port.vlan {
        // The device's own addresses belong to the untagged network.
        Some(_) => is_port_device,
        None => !is_port_device && matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()),
    };
    port.address.iter().any(|net| net.addr() == address) && !is_kernel_tap && !is_on_other_link
}
