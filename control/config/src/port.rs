//! `[port]`: the device and its addresses.

use std::fmt;
use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use serde::Deserialize;

use crate::value::{self, check_range};
use crate::{Error, MacAddress};

/// The kernel's sockets, or a DPDK driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PortKind {
    /// Shared memory to one other process, negotiated over a Unix socket.
    Memif,
    /// An AF_XDP socket on a kernel interface.
    AfXdp,
    /// A packet socket on a kernel interface.
    AfPacket,
    /// A new tap interface, whose other side is the kernel.
    Tap,
    /// A NIC that is bound to vfio-pci or uio.
    Pci,
    /// Any other DPDK device string.
    Vdev,
    /// The kernel's TCP and UDP, at the host's own addresses. It uses no DPDK device.
    Socket,
}

impl fmt::Display for PortKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Memif => "memif",
            Self::AfXdp => "af_xdp",
            Self::AfPacket => "af_packet",
            Self::Tap => "tap",
            Self::Pci => "pci",
            Self::Vdev => "vdev",
            Self::Socket => "socket",
        })
    }
}

/// The role on a memif link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Listens on the socket.
    Server,
    /// Connects to the socket, and retries until a server accepts.
    Client,
}

/// The `[port]` section.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PortConfig {
    /// The driver.
    pub kind: PortKind,
    /// A socket path, an interface name, a PCI address or a DPDK device string. Empty for a socket port.
    #[serde(default)]
    pub device: String,
    /// Required for memif, and invalid for other kinds.
    pub role: Option<Role>,
    /// The RNIC's IP addresses with their prefix lengths. Only a socket port may have none, and
    /// then uses all of the host's.
    #[serde(default, deserialize_with = "value::deserialize_list")]
    pub address: Vec<IpNet>,
    /// Default routers: at most one for IPv4 and one for IPv6.
    #[serde(default, deserialize_with = "value::deserialize_list")]
    pub gateway: Vec<IpAddr>,
    /// The maximum size of an IP packet.
    #[serde(default = "default_mtu")]
    pub mtu: usize,
    /// Defaults to the device's address. For memif and tap, it is derived from the first IP
    /// address.
    pub mac: Option<MacAddress>,
    /// The 802.1Q VLAN ID.
    pub vlan: Option<u16>,
    /// Descriptors in each RX and TX ring. The default depends on `kind`.
    pub ring_size: Option<usize>,
    /// mbufs for each queue. The default is derived from the ring sizes.
    pub buffers: Option<usize>,
    /// See [`Self::uses_hugepages`].
    pub hugepages: Option<bool>,
    /// Whether to use the checksum and segmentation offloads that the device supports.
    #[serde(default = "default_offloads")]
    pub offloads: bool,
    /// The name of a tap interface to create, which passes traffic that the RNIC does not handle to
    /// the kernel.
    pub kernel_tap: Option<String>,
    /// Whether to copy DPDK's log to standard error.
    #[serde(default)]
    pub dpdk_log: bool,
    /// The number that a socket port adds to each port number that it passes to the kernel.
    #[serde(default)]
    pub port_offset: u16,
}

fn default_mtu() -> usize {
    1500
}

fn default_offloads() -> bool {
    true
}

impl PortConfig {
    /// The minimum value of `buffers`: one burst in each direction.
    pub const MIN_BUFFERS: usize = 64;
    /// The maximum length of a memif socket's file name. The directory's path has no limit.
    pub const MAX_SOCKET_NAME: usize = 80;
    /// The maximum value of `port_offset`. It leaves ports 4791 and 4792 in range.
    pub const MAX_PORT_OFFSET: u16 = 60_000;

    /// Creates a port with the default for every optional key.
    pub fn new(kind: PortKind, device: impl Into<String>, address: IpNet) -> Self {
        Self {
            kind,
            device: device.into(),
            address: vec![address],
            ..Self::socket()
        }
    }

    /// Creates a socket port that uses all of the host's addresses.
    pub fn socket() -> Self {
        Self {
            kind: PortKind::Socket,
            device: String::new(),
            role: None,
            address: Vec::new(),
            gateway: Vec::new(),
            mtu: default_mtu(),
            mac: None,
            vlan: None,
            ring_size: None,
            buffers: None,
            hugepages: None,
            offloads: default_offloads(),
            kernel_tap: None,
            dpdk_log: false,
            port_offset: 0,
        }
    }

    /// Creates one end of a memif link.
    pub fn memif(socket: impl AsRef<Path>, role: Role, address: IpNet) -> Self {
        let device = socket.as_ref().to_string_lossy();
        Self {
            role: Some(role),
            ..Self::new(PortKind::Memif, device, address)
        }
    }

    /// Returns the configuration of the `kernel_tap` interface, if that is set.
    pub fn kernel_port(&self) -> Option<Self> {
        Some(Self {
            mtu: self.mtu,
            hugepages: Some(self.uses_hugepages()),
            dpdk_log: self.dpdk_log,
            ..Self::new(
                PortKind::Tap,
                self.kernel_tap.clone()?,
                *self.address.first()?,
            )
        })
    }

    /// Returns `hugepages`, which defaults to true only for a PCI port.
    pub fn uses_hugepages(&self) -> bool {
        self.hugepages.unwrap_or(self.kind == PortKind::Pci)
    }

    /// Returns `device` in sysfs format: lowercase, with the PCI domain.
    pub fn pci_address(&self) -> String {
        let address = self.device.to_ascii_lowercase();
        if address.matches(':').count() == 1 {
            format!("0000:{address}")
        } else {
            address
        }
    }

    /// Checks every value against its limits.
    pub fn validate(&self) -> Result<(), Error> {
        if self.kind == PortKind::Socket {
            return self.validate_socket_port();
        }
        for (key, is_missing) in [
            ("device", self.device.is_empty()),
            ("address", self.address.is_empty()),
        ] {
            if is_missing {
                return Err(Error::at("port", format!("missing key `{key}`")));
            }
        }
        if self.port_offset != 0 {
            let message = format!("only a socket port has an offset, not {}", self.kind);
            return Err(Error::at("port.port_offset", message));
        }
        self.validate_device()?;
        match (self.kind, self.role) {
            (PortKind::Memif, None) => Err(Error::at(
                "port.role",
                r#"a memif port needs "server" or "client""#,
            )),
            (PortKind::Memif, Some(_)) | (_, None) => Ok(()),
            (kind, Some(_)) => Err(Error::at(
                "port.role",
                format!("only memif has a role, not {kind}"),
            )),
        }?;
        self.validate_addresses()?;
        self.validate_gateways()?;
        check_range("port.mtu", self.mtu, self.mtu_range())?;
        self.validate_kernel_tap()?;
        if let Some(vlan) = self.vlan {
            check_range("port.vlan", vlan, 1..=4094)?;
        }
        if let Some(size) = self.ring_size
            && !(size.is_power_of_two() && (64..=16384).contains(&size))
        {
            let message = format!("expected a power of two from 64 to 16384, found {size}");
            return Err(Error::at("port.ring_size", message));
        }
        if let Some(buffers) = self.buffers {
            check_range("port.buffers", buffers, Self::MIN_BUFFERS..=65536)?;
        }
        Ok(())
    }

    fn validate_socket_port(&self) -> Result<(), Error> {
        let dpdk_keys = [
            ("port.device", !self.device.is_empty()),
            ("port.role", self.role.is_some()),
            ("port.gateway", !self.gateway.is_empty()),
            ("port.mtu", self.mtu != default_mtu()),
            ("port.mac", self.mac.is_some()),
            ("port.vlan", self.vlan.is_some()),
            ("port.ring_size", self.ring_size.is_some()),
            ("port.buffers", self.buffers.is_some()),
            ("port.hugepages", self.uses_hugepages()),
            ("port.offloads", self.offloads != default_offloads()),
            ("port.kernel_tap", self.kernel_tap.is_some()),
            ("port.dpdk_log", self.dpdk_log),
        ];
        if let Some((key, _)) = dpdk_keys.into_iter().find(|&(_, is_set)| is_set) {
            let message =
                "does not apply to a socket port, which uses the kernel's interfaces and routes";
            return Err(Error::at(key, message));
        }
        check_range(
            "port.port_offset",
            self.port_offset,
            0..=Self::MAX_PORT_OFFSET,
        )?;
        match self.address[..] {
            [] => Ok(()),
            _ => self.validate_addresses(),
        }
    }

    fn validate_kernel_tap(&self) -> Result<(), Error> {
        let result = self.kernel_port().as_ref().map_or(Ok(()), Self::validate);
        result.map_err(|error| match error.key.as_deref() {
            Some(key @ "port.mtu") => Error::at(key, format!("with kernel_tap, {}", error.message)),
            _ => error.with_key("port.kernel_tap"),
        })
    }

    pub(crate) fn resolve_socket_path(&mut self, directory: &Path) -> Result<(), Error> {
        if self.kind == PortKind::Memif {
            let path = directory.join(&self.device).into_os_string().into_string();
            self.device = path.map_err(|path| {
                Error::at(
                    "port.device",
                    format!("expected a path in UTF-8, found {path:?}"),
                )
            })?;
        }
        Ok(())
    }

    fn mtu_range(&self) -> std::ops::RangeInclusive<usize> {
        // RFC 8200 §5 and RFC 791 §3.1.
        let min = if self.address.iter().any(|net| net.addr().is_ipv6()) {
            1280
        } else {
            576
        };
        let max = match self.kind {
            PortKind::Memif | PortKind::Vdev | PortKind::Socket => 65000,
            PortKind::AfPacket | PortKind::Pci => 9600,
            // The limit of DPDK's tap driver.
            PortKind::Tap => 1500,
            // An AF_XDP frame shares one page with the driver's headroom.
            PortKind::AfXdp => 3000,
        };
        min..=max
    }

    fn validate_device(&self) -> Result<(), Error> {
        let device = self.device.as_str();
        // DPDK would parse commas, brackets and equals signs as further device arguments.
        let is_valid_name = |name: &str, max_len| {
            (1..=max_len).contains(&name.len())
                && !matches!(name, "." | "..")
                && !name.contains([',', '=', '[', ']', '/'])
        };
        let (is_valid, expected) = match self.kind {
            PortKind::Memif => (
                is_valid_name(
                    device.rsplit('/').next().unwrap_or(device),
                    Self::MAX_SOCKET_NAME,
                ) && !device.starts_with('~'),
                "a socket's path with no leading `~`, whose file name has at most 80 bytes and none of `,=[]`",
            ),
            PortKind::AfXdp | PortKind::AfPacket | PortKind::Tap => (
                is_valid_name(device, 15) && !device.contains([' ', '%', ':']),
                "an interface name of at most 15 bytes",
            ),
            PortKind::Pci => (
                is_pci_address(&self.pci_address()),
                r#"a PCI address, such as "0000:3b:00.0""#,
            ),
            PortKind::Socket => (device.is_empty(), "no device"),
            PortKind::Vdev => (
                !device.is_empty(),
                r#"a DPDK device string, such as "net_null0,size=64""#,
            ),
        };
        if is_valid && !device.contains(char::is_control) {
            return Ok(());
        }
        Err(Error::at(
            "port.device",
            format!("expected {expected}, found {device:?}"),
        ))
    }

    fn validate_addresses(&self) -> Result<(), Error> {
        check_range("port.address", self.address.len(), 1..=16).map_err(|error| Error {
            message: format!("number of addresses: {}", error.message),
            ..error
        })?;
        for (index, net) in self.address.iter().enumerate() {
            let address = net.addr();
            // RFC 3021: a network of one or two addresses has no broadcast address.
            let is_network_or_broadcast = matches!(net, IpNet::V4(v4) if v4.prefix_len() < 31)
                && [net.network(), net.broadcast()].contains(&address);
            let reason = if !is_unicast(address) || is_network_or_broadcast {
                "is not a unicast host address"
            } else if self.address[..index]
                .iter()
                .any(|other| other.addr() == address)
            {
                "is listed twice"
            } else {
                continue;
            };
            return Err(Error::at("port.address", format!("{net} {reason}")));
        }
        Ok(())
    }

    fn validate_gateways(&self) -> Result<(), Error> {
        for (index, gateway) in self.gateway.iter().enumerate() {
            let is_same_family = |other: &IpAddr| other.is_ipv4() == gateway.is_ipv4();
            let is_link_local = matches!(gateway, IpAddr::V6(v6) if v6.is_unicast_link_local());
            let is_on_link =
                |net: &IpNet| net.contains(gateway) || is_link_local && is_same_family(&net.addr());
            let reason = if self.gateway[..index].iter().any(is_same_family) {
                "is a second gateway; expected at most one for IPv4 and one for IPv6"
            } else if self.address.iter().any(|net| net.addr() == *gateway) {
                "is in port.address; expected a router's address"
            } else if !is_unicast(*gateway) || !self.address.iter().any(is_on_link) {
                "is not on-link; expected a host in one of the networks of port.address"
            } else {
                continue;
            };
            return Err(Error::at("port.gateway", format!("{gateway} {reason}")));
        }
        Ok(())
    }
}

fn is_unicast(address: IpAddr) -> bool {
    !(address.is_unspecified() || address.is_multicast() || address.is_loopback())
}

fn is_pci_address(address: &str) -> bool {
    let pattern: String = address
        .chars()
        .map(|c| if c.is_ascii_hexdigit() { '0' } else { c })
        .collect();
    matches!(pattern.as_str(), "0000:00:00.0" | "00000:00:00.0")
}
