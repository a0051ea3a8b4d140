//! The addressing of a datagram, independent of its encoding.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rnic_queues::QpId;
use serde::{Deserialize, Serialize};

/// The largest MTU of InfiniBand.
pub const MAX_PAYLOAD_LEN: usize = 4096;
/// The number of bytes that precede the payload in a receive buffer.
pub const GRH_LEN: usize = 40;
/// The general services interface (GSI), which carries management datagrams.
pub const GSI_QP: QpId = QpId(1);
/// The Q_Key of [`GSI_QP`].
pub const GSI_QKEY: u32 = 0x8001_0000;
/// The destination QP number of a multicast datagram.
pub const MULTICAST_QP: QpId = QpId(0xff_ffff);
/// The bit of a controlled Q_Key, which only a privileged application may use.
pub const CONTROLLED_QKEY: u32 = 1 << 31;

pub(crate) const DEFAULT_HOP_LIMIT: u8 = 64;
pub(crate) const IPPROTO_UDP: u8 = 17;

/// The fields of a datagram's IP header, BTH, DETH and immediate data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename = "DatagramHeader")]
pub struct Header {
    /// The source GID.
    pub source: IpAddr,
    /// The destination GID. A valid header's addresses have the same IP version.
    pub destination: IpAddr,
    /// The sending QP.
    pub source_qp: QpId,
    /// The receiving QP, or [`MULTICAST_QP`].
    pub destination_qp: QpId,
    /// The Q_Key, which must equal the receiving QP's.
    pub qkey: u32,
    /// The packet sequence number. A receiver ignores it.
    pub psn: u32,
    /// The immediate data.
    pub immediate: Option<u32>,
    /// The Solicited Event bit.
    pub is_solicited: bool,
    /// The IPv6 traffic class or IPv4 type of service.
    pub traffic_class: u8,
    /// The IPv6 hop limit or IPv4 time to live.
    pub hop_limit: u8,
    /// The IPv6 flow label. It also selects the UDP source port.
    pub flow_label: u32,
}

impl Header {
    /// Creates the header of a management datagram from QP 1 to `destination_qp`.
    pub fn for_mad(source: IpAddr, destination: IpAddr, destination_qp: QpId) -> Self {
        Self {
            source,
            destination,
            source_qp: GSI_QP,
            destination_qp,
            qkey: GSI_QKEY,
            psn: 0,
            immediate: None,
            is_solicited: false,
            traffic_class: 0,
            hop_limit: DEFAULT_HOP_LIMIT,
            flow_label: 0,
        }
    }

    /// Whether both addresses have the same IP version.
    #[inline]
    pub fn is_valid(&self) -> bool {
        self.source.is_ipv4() == self.destination.is_ipv4()
    }

    /// Returns the GRH, which is an IPv6 header. IPv4 addresses are mapped, as in the GID table.
    #[inline]
    pub fn to_grh(&self, udp_len: usize) -> [u8; GRH_LEN] {
        let first_word = 6 << 28 | u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff;
        let mut grh = [0; GRH_LEN];
        grh[..4].copy_from_slice(&first_word.to_be_bytes());
        grh[4..6].copy_from_slice(&(udp_len as u16).to_be_bytes());
        (grh[6], grh[7]) = (IPPROTO_UDP, self.hop_limit);
        grh[8..24].copy_from_slice(&to_gid(self.source));
        grh[24..].copy_from_slice(&to_gid(self.destination));
        grh
    }
}

#[inline(always)]
pub(crate) fn to_gid(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// The properties of the port that a UD QP depends on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortParams {
    /// The port's IP addresses, by source GID index. Empty if there is no port.
    pub addresses: Vec<IpAddr>,
    /// The kernel's addresses, which are local too if the RNIC has no DPDK port.
    pub host_addresses: Vec<IpAddr>,
    /// The maximum payload length in bytes: `active_mtu`.
    pub mtu: u32,
}

impl PortParams {
    /// `ip_mtu` is the maximum length of an IP packet on the port, if there is one.
    pub fn new(addresses: Vec<IpAddr>, ip_mtu: Option<usize>) -> Self {
        /// What Linux reserves for headers, so that both ends of a link report the same MTU.
        const HEADER_ALLOWANCE: usize = 96;
        let space = ip_mtu.map_or(MAX_PAYLOAD_LEN, |mtu| mtu.saturating_sub(HEADER_ALLOWANCE));
        let mtu = 1 << space.clamp(256, MAX_PAYLOAD_LEN).ilog2();
        Self {
            addresses,
            host_addresses: Vec::new(),
            mtu,
        }
    }

    /// Whether `address` is an address of the port or the host, or a loopback address.
    #[inline]
    pub fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback()
            || self.addresses.contains(&address)
            || self.host_addresses.contains(&address)
    }

    /// Returns the address at `index`, or else the first one with the IP version of `destination`,
    /// or else a loopback address.
    #[inline]
    pub(crate) fn select_source(&self, index: u8, destination: IpAddr) -> IpAddr {
        let mut candidates =
            (self.addresses.get(usize::from(index)).into_iter()).chain(&self.addresses);
        match candidates.find(|source| source.is_ipv4() == destination.is_ipv4()) {
            Some(&source) => source,
            None if destination.is_ipv4() => Ipv4Addr::LOCALHOST.into(),
            None => Ipv6Addr::LOCALHOST.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mtu_is_the_largest_that_fits_an_ip_packet() {
        let get_mtu = |ip_mtu| PortParams::new(Vec::new(), ip_mtu).mtu;
        let ip_mtus = [
            Some(576),
            Some(1500),
            Some(4191),
            Some(4192),
            Some(65000),
            None,
        ];
        assert_eq!(ip_mtus.map(get_mtu), [256, 1024, 2048, 4096, 4096, 4096]);
    }
}
