//! LIDs, for programs that exchange no GID. An RNIC's LID encodes the low bits of its first IPv4
//! address, so that the other RNICs of its subnet can decode the address.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;

use rnic_config::IpNet;

use crate::Device;

const ADDRESS_BIT_COUNT: u32 = 15;
const ADDRESS_MASK: u32 = (1 << ADDRESS_BIT_COUNT) - 1;

/// A hash of the other bits. It makes a LID from another network unlikely to decode within this one.
fn get_network_key(address: Ipv4Addr) -> u32 {
    (address.to_bits() >> ADDRESS_BIT_COUNT).wrapping_mul(0x9e37_79b9) >> (32 - ADDRESS_BIT_COUNT)
}

fn find_first_ipv4(networks: &[IpNet]) -> Option<(Ipv4Addr, &IpNet)> {
    networks.iter().find_map(|network| match network.addr() {
        IpAddr::V4(address) => Some((address, network)),
        IpAddr::V6(_) => None,
    })
}

impl Device {
    /// The unicast LIDs that encode no address, for an RNIC without IPv4.
    pub const PRIVATE_LIDS: Range<u16> = 0x8001..0xc000;

    /// Returns the LID of an RNIC with these port addresses, if any is IPv4.
    pub fn derive_lid(networks: &[IpNet]) -> Option<u16> {
        let (address, _) = find_first_ipv4(networks)?;
        Some(((address.to_bits() ^ get_network_key(address)) & ADDRESS_MASK) as u16 + 1)
    }

    /// Returns the address that `lid` encodes, if it is in the subnet of this RNIC's own.
    pub fn resolve_lid(&self, lid: u16) -> Option<IpAddr> {
        resolve_lid(&self.addresses, lid)
    }
}

fn resolve_lid(networks: &[IpNet], lid: u16) -> Option<IpAddr> {
    let (local, network) = find_first_ipv4(networks)?;
    let bits = u32::from(lid)
        .checked_sub(1)
        .filter(|&bits| bits <= ADDRESS_MASK)?;
    let address =
        Ipv4Addr::from_bits(local.to_bits() & !ADDRESS_MASK | bits ^ get_network_key(local));
    Some(address.into()).filter(|address: &IpAddr| network.contains(address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lid_resolves_only_within_its_subnet() {
        let networks = ["2001:db8::1/64", "192.0.2.1/25"].map(|text| text.parse().unwrap());
        let resolve_peer = |text: &str| {
            let lid = Device::derive_lid(&[text.parse().unwrap()]).unwrap();
            resolve_lid(&networks, lid).map(|address| address.to_string())
        };
        assert_eq!(resolve_peer("192.0.2.77/25").unwrap(), "192.0.2.77");
        assert_eq!(
            ["192.0.2.200/25", "198.18.2.77/25"].map(resolve_peer),
            [None, None]
        );
        assert!(
            Device::PRIVATE_LIDS
                .chain([0])
                .all(|lid| resolve_lid(&networks, lid).is_none())
        );
    }
}
