//! The kernel's network, for a port of kind `socket` and for `rnic exec --network host`.

mod addresses;
mod udp;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::RawFd;
use std::sync::Arc;

use rnic_config::{Error, PortConfig};
use rnic_control::{HostAddress, HostSystem};
use rnic_shard::{DatagramHeader, DatagramSocket, UdpEnvelope};

use addresses::AddressCache;
pub(crate) use addresses::to_ip_address;
use udp::UdpSockets;

/// The system calls that the control plane and the gateway need. It binds nothing on its own.
pub(crate) struct KernelNetwork {
    addresses: AddressCache,
    udp: UdpSockets,
}

impl KernelNetwork {
    pub fn new() -> io::Result<Arc<Self>> {
        let (addresses, udp) = (AddressCache::default(), UdpSockets::new()?);
        Ok(Arc::new(Self { addresses, udp }))
    }
}

impl HostSystem for KernelNetwork {
    fn list_addresses(&self) -> Arc<[HostAddress]> {
        self.addresses.get_current()
    }

    fn find_source(&self, remote: IpAddr) -> io::Result<IpAddr> {
        let socket = UdpSocket::bind((get_wildcard_address(remote), 0))?;
        socket.connect((remote, rnic_link::ROCE_PORT))?;
        Ok(socket.local_addr()?.ip())
    }

    fn open_udp(&self, addresses: &[IpAddr], port_offset: u16) -> Result<(), (IpAddr, io::Error)> {
        self.udp.open(addresses, port_offset)
    }

    fn join_group(&self, group: IpAddr, interface_index: u32) -> io::Result<()> {
        self.udp.join_group(group, interface_index)
    }

    fn leave_group(&self, group: IpAddr) {
        self.udp.leave_group(group);
    }
}

impl DatagramSocket for KernelNetwork {
    fn send(&self, header: &DatagramHeader, payload: &[u8]) -> io::Result<()> {
        // A multicast datagram leaves on the interface of its source address.
        let find_interface = || {
            let addresses = self.addresses.get_current();
            let entry = (addresses.iter()).find(|entry| entry.network.addr() == header.source);
            entry.map(|entry| entry.interface_index)
        };
        let interface_index = header.destination.is_multicast().then(find_interface);
        (self.udp).send(header, interface_index.flatten().unwrap_or(0), payload)
    }

    fn receive(&self, buffer: &mut [u8]) -> Option<(UdpEnvelope, usize)> {
        self.udp.receive(buffer)
    }

    fn release(&self) {
        self.udp.release();
    }

    fn readiness_fd(&self) -> RawFd {
        self.udp.readiness_fd()
    }
}

/// Returns the unspecified address with the IP version of `ip`.
fn get_wildcard_address(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

/// Fails unless the kernel has each address of the socket port `port`.
pub(crate) fn check_addresses(port: &PortConfig) -> Result<(), Error> {
    let assigned = AddressCache::default().get_current();
    let is_assigned = |ip| assigned.iter().any(|entry| entry.network.addr() == ip);
    match (port.address.iter()).find(|network| !is_assigned(network.addr())) {
        Some(network) => Err(Error::at(
            "port.address",
            format!(
                "{} is link-local, or no interface that is up has it; a socket port needs \
                 addresses that `ip address` lists, or none to use them all",
                network.addr()
            ),
        )),
        None => Ok(()),
    }
}
