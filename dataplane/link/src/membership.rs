//! Multicast membership reports: IGMPv2 (RFC 2236) and MLDv1 (RFC 2710). Switches that snoop them
//! forward a group's frames to the port.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::checksum::Checksum;
use crate::ip::{ICMPV6, IPV6_HEADER_LEN};
use crate::route::Route;
use crate::transmitter::Transmitter;

const IGMP: u8 = 2;
const IGMP_V2_REPORT: u8 = 0x16;
const MLD_V1_REPORT: u8 = 131;

impl Transmitter {
    /// Reports membership of `group`, if the port has an address of its IP version.
    pub fn send_membership_report(&mut self, group: IpAddr) {
        let addresses = || self.interface().addresses.port_addresses();
        let packet = match (
            group,
            addresses().find(|local| local.is_ipv4() == group.is_ipv4()),
        ) {
            (IpAddr::V4(group), Some(IpAddr::V4(local))) => build_igmp_report(local, group),
            (IpAddr::V6(group), Some(_)) => {
                // RFC 3590 §4: the source is link-local, or else unspecified.
                let link_local = addresses().find_map(|local| match local {
                    IpAddr::V6(local) if local.is_unicast_link_local() => Some(local),
                    _ => None,
                });
                build_mld_report(link_local.unwrap_or(Ipv6Addr::UNSPECIFIED), group)
            }
            _ => return,
        };
        let route = Route::to_group(self.interface(), group);
        self.send_ip(&route, packet.len(), |buffer| {
            buffer.copy_from_slice(&packet)
        });
    }
}

fn build_igmp_report(local: Ipv4Addr, group: Ipv4Addr) -> Vec<u8> {
    const ROUTER_ALERT: [u8; 4] = [0x94, 4, 0, 0];
    // The total length is 32, and the time to live 1.
    let fixed_fields = [0x46, 0xc0, 0, 32, 0, 0, 0x40, 0, 1, IGMP, 0, 0];
    let mut header = [
        &fixed_fields[..],
        &local.octets(),
        &group.octets(),
        &ROUTER_ALERT,
    ]
    .concat();
    let mut report = [[IGMP_V2_REPORT, 0, 0, 0], group.octets()].concat();
    for (bytes, offset) in [(&mut header, 10), (&mut report, 2)] {
        let field = Checksum::default().add_bytes(bytes).to_field();
        bytes[offset..offset + 2].copy_from_slice(&field);
    }
    [header, report].concat()
}

fn build_mld_report(local: Ipv6Addr, group: Ipv6Addr) -> Vec<u8> {
    /// A hop-by-hop header with the router alert option and padding.
    const HOP_BY_HOP: [u8; 8] = [ICMPV6, 0, 5, 2, 0, 0, 1, 0];
    // The payload length is 32, and the hop limit 1.
    let header = [
        &[0x60, 0, 0, 0, 0, 32, 0, 1][..],
        &local.octets(),
        &group.octets(),
    ]
    .concat();
    let mut report = [&[MLD_V1_REPORT, 0, 0, 0, 0, 0, 0, 0][..], &group.octets()].concat();
    let pseudo_header = (Checksum::default().add_bytes(&header[8..IPV6_HEADER_LEN]))
        .add_word(ICMPV6.into())
        .add_word(report.len() as u16);
    let field = pseudo_header.add_bytes(&report).to_field();
    report[2..4].copy_from_slice(&field);
    [&header[..], &HOP_BY_HOP, &report].concat()
}
