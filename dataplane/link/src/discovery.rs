//! ARP (RFC 826) and IPv6 neighbor discovery (RFC 4861): requests, replies and announcements.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, Icmpv6Packet, Icmpv6Repr, IpProtocol,
    Ipv6Packet, Ipv6Repr, NdiscNeighborFlags, NdiscRepr, RawHardwareAddress,
};

use crate::counters::DropCause;
use crate::egress::Egress;
use crate::ethernet::{self, BROADCAST, Mac};
use crate::handoff::NeighborUpdate;
use crate::interface::Interface;
use crate::ip::{IPV6_HEADER_LEN, IpPacket};
use crate::neighbors::NeighborTable;

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xFF02, 0, 0, 0, 0, 0, 0, 1);
/// RFC 4861 §7.1: a packet with this hop limit has not been forwarded by a router.
const HOP_LIMIT: u8 = 255;

/// Runs ARP and neighbor discovery on one shard's neighbor table.
pub struct Discovery<'a> {
    interface: &'a Interface,
    neighbors: &'a mut NeighborTable,
    egress: &'a mut Egress,
    /// The source MAC address of the frame being handled.
    rx_source_mac: Mac,
}

impl<'a> Discovery<'a> {
    #[inline]
    pub fn new(
        interface: &'a Interface,
        neighbors: &'a mut NeighborTable,
        egress: &'a mut Egress,
        rx_source_mac: Mac,
    ) -> Self {
        Self {
            interface,
            neighbors,
            egress,
            rx_source_mac,
        }
    }

    /// Restarts every pending resolution. Call it when the link comes up.
    pub fn retry_pending_now(&mut self) {
        self.neighbors.retry_pending_now(self.egress.now());
    }

    /// Applies an update that another shard received.
    pub fn apply_update(
        &mut self,
        NeighborUpdate {
            ip,
            mac,
            is_targeted_at_us,
        }: NeighborUpdate,
    ) {
        self.neighbors
            .update_entry(self.egress.now(), ip, mac, is_targeted_at_us);
    }

    /// Sends an ARP request or a neighbor solicitation for each entry whose retry is due.
    #[cold]
    pub fn send_due_requests(&mut self) {
        let (link_up, mut cursor) = (self.egress.link_up_count().is_some(), 0);
        while let Some(neighbor) = self.neighbors.poll(self.egress.now(), link_up, &mut cursor) {
            match (self.interface.addresses.select_source(neighbor), neighbor) {
                (Ok(IpAddr::V4(local_ip)), IpAddr::V4(remote_ip)) => {
                    self.send_arp(ArpOperation::Request, local_ip, remote_ip, None);
                }
                (Ok(IpAddr::V6(local_ip)), IpAddr::V6(target_addr)) => {
                    let lladdr = Some(RawHardwareAddress::from_bytes(
                        &self.interface.l2_address.mac,
                    ));
                    let solicitation = NdiscRepr::NeighborSolicit {
                        target_addr,
                        lladdr,
                    };
                    let group = to_solicited_node_address(target_addr);
                    self.send_ndisc(local_ip, group, to_multicast_mac(group), solicitation);
                }
                _ => {}
            }
        }
    }

    /// Sends a gratuitous ARP or an unsolicited advertisement for each address of the port (RFC
    /// 5227 §2.3, RFC 4861 §7.2.6).
    pub fn announce_addresses(&mut self) {
        for index in 0.. {
            let address = self.interface.addresses.port_addresses().nth(index);
            match address {
                Some(IpAddr::V4(local_ip)) => {
                    self.send_arp(ArpOperation::Request, local_ip, local_ip, None)
                }
                Some(IpAddr::V6(local_ip)) => self.send_advertisement(local_ip, None),
                None => break,
            }
        }
    }

    pub fn handle_arp(&mut self, packet: &[u8]) -> Result<(), DropCause> {
        let Ok(ArpRepr::EthernetIpv4 {
            operation,
            source_hardware_addr: EthernetAddress(mac),
            source_protocol_addr: source,
            target_protocol_addr: target,
            ..
        }) = ArpRepr::parse(&ArpPacket::new_unchecked(packet))
        else {
            return Err(DropCause::Malformed);
        };
        let is_targeted_at_us = self.interface.addresses.is_port_address(target.into());
        if !is_targeted_at_us && source != target {
            return Err(DropCause::OtherAddress);
        }
        // RFC 5227 §2.1.1: an ARP probe has an unspecified source address.
        if !source.is_unspecified() {
            self.learn_neighbor(source.into(), mac, is_targeted_at_us)?;
        }
        if is_targeted_at_us && operation == ArpOperation::Request {
            self.send_arp(ArpOperation::Reply, target, source, Some(mac));
        }
        Ok(())
    }

    /// Handles a neighbor solicitation or advertisement whose checksum has been verified.
    pub fn handle_ndisc(&mut self, ip: &IpPacket) -> Result<(), DropCause> {
        let packet = Icmpv6Packet::new_checked(ip.payload()).map_err(|_| DropCause::Malformed)?;
        if ip.hop_limit() != HOP_LIMIT || packet.msg_code() != 0 {
            return Err(DropCause::Malformed);
        }
        let parse_mac = |option: Option<RawHardwareAddress>| Mac::try_from(option?.as_bytes()).ok();
        match (NdiscRepr::parse(&packet), ip.source()) {
            (
                Ok(NdiscRepr::NeighborSolicit {
                    target_addr,
                    lladdr,
                }),
                IpAddr::V6(source),
            ) => {
                if !self.interface.addresses.is_port_address(target_addr.into()) {
                    return Err(DropCause::OtherAddress);
                }
                // RFC 4862 §5.4.3: duplicate address detection uses an unspecified source address.
                let solicitor = (!source.is_unspecified())
                    .then(|| (source, parse_mac(lladdr).unwrap_or(self.rx_source_mac)));
                if let Some((source, mac)) = solicitor {
                    self.learn_neighbor(source.into(), mac, true)?;
                }
                self.send_advertisement(target_addr, solicitor);
                Ok(())
            }
            (
                Ok(NdiscRepr::NeighborAdvert {
                    target_addr,
                    lladdr,
                    ..
                }),
                _,
            ) => {
                let mac = parse_mac(lladdr).unwrap_or(self.rx_source_mac);
                self.learn_neighbor(target_addr.into(), mac, false)
            }
            _ => Err(DropCause::Malformed),
        }
    }

    fn learn_neighbor(
        &mut self,
        ip: IpAddr,
        mac: Mac,
        is_targeted_at_us: bool,
    ) -> Result<(), DropCause> {
        if !self.interface.addresses.is_valid_source(ip) || ethernet::is_multicast(mac) {
            return Err(DropCause::ImpossibleSource);
        }
        let update = NeighborUpdate {
            ip,
            mac,
            is_targeted_at_us,
        };
        self.apply_update(update);
        self.egress.handoff_mut().broadcast_neighbor_update(update);
        Ok(())
    }

    fn send_arp(
        &mut self,
        operation: ArpOperation,
        local_ip: Ipv4Addr,
        remote_ip: Ipv4Addr,
        mac: Option<Mac>,
    ) {
        let arp = ArpRepr::EthernetIpv4 {
            operation,
            source_hardware_addr: EthernetAddress(self.interface.l2_address.mac),
            source_protocol_addr: local_ip,
            target_hardware_addr: EthernetAddress(mac.unwrap_or_default()),
            target_protocol_addr: remote_ip,
        };
        let header = self
            .interface
            .l2_address
            .header(mac.unwrap_or(BROADCAST), ethernet::ARP);
        self.egress
            .send_packet(false, &header, arp.buffer_len(), |buffer| {
                arp.emit(&mut ArpPacket::new_unchecked(buffer));
            });
    }

    fn send_advertisement(&mut self, local_ip: Ipv6Addr, solicitor: Option<(Ipv6Addr, Mac)>) {
        let mut flags = NdiscNeighborFlags::OVERRIDE;
        flags.set(NdiscNeighborFlags::SOLICITED, solicitor.is_some());
        let advertisement = NdiscRepr::NeighborAdvert {
            flags,
            target_addr: local_ip,
            lladdr: Some(RawHardwareAddress::from_bytes(
                &self.interface.l2_address.mac,
            )),
        };
        let (to, mac) = solicitor.unwrap_or((ALL_NODES, to_multicast_mac(ALL_NODES)));
        self.send_ndisc(local_ip, to, mac, advertisement);
    }

    fn send_ndisc(&mut self, from: Ipv6Addr, to: Ipv6Addr, mac: Mac, message: NdiscRepr) {
        let message = Icmpv6Repr::Ndisc(message);
        let ip = Ipv6Repr {
            src_addr: from,
            dst_addr: to,
            next_header: IpProtocol::Icmpv6,
            payload_len: message.buffer_len(),
            hop_limit: HOP_LIMIT,
        };
        let header = self.interface.l2_address.header(mac, ethernet::IPV6);
        self.egress
            .send_packet(false, &header, IPV6_HEADER_LEN + ip.payload_len, |buffer| {
                ip.emit(&mut Ipv6Packet::new_unchecked(&mut *buffer));
                let mut packet = Icmpv6Packet::new_unchecked(&mut buffer[IPV6_HEADER_LEN..]);
                message.emit(&from, &to, &mut packet, &ChecksumCapabilities::default());
            });
    }
}

/// RFC 4291 §2.7.1.
fn to_solicited_node_address(ip: Ipv6Addr) -> Ipv6Addr {
    let prefix = Ipv6Addr::new(0xFF02, 0, 0, 0, 0, 1, 0xFF00, 0);
    Ipv6Addr::from_bits(prefix.to_bits() | ip.to_bits() & 0xFF_FFFF)
}

/// RFC 2464 §7.
fn to_multicast_mac(group: Ipv6Addr) -> Mac {
    let [.., a, b, c, d] = group.octets();
    [0x33, 0x33, a, b, c, d]
}
