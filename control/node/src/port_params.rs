//! Converts a validated `[port]` section to `rnic-dpdk`'s parameters, and its errors back to keys.

use rnic_config::{Error, PortConfig, PortKind, Role};
use rnic_dpdk::{MemifRole, Parameter, PortKind as DpdkKind, PortParams};
use rnic_protocol::Device;

pub(crate) fn create_port_params(config: &PortConfig) -> PortParams {
    let generated_mac = Device::derive_mac(config.address[0].addr());
    let kind = match config.kind {
        PortKind::Memif if config.role == Some(Role::Server) => DpdkKind::Memif(MemifRole::Server),
        PortKind::Memif => DpdkKind::Memif(MemifRole::Client),
        PortKind::AfPacket => DpdkKind::AfPacket,
        PortKind::AfXdp => DpdkKind::AfXdp,
        PortKind::Tap => {
            // The two sides of the tap need different addresses.
            let mut kernel_mac = generated_mac;
            kernel_mac[0] |= 0x08;
            DpdkKind::Tap { kernel_mac }
        }
        PortKind::Pci => DpdkKind::Pci,
        PortKind::Vdev => DpdkKind::Vdev,
        PortKind::Socket => unreachable!("`open_port` rejects a socket port"),
    };
    let uses_generated_mac = matches!(config.kind, PortKind::Memif | PortKind::Tap);
    PortParams {
        kind,
        device: match config.kind {
            PortKind::Pci => config.pci_address(),
            _ => config.device.clone(),
        },
        // Validation limits `mtu` and `ring_size` to 16 bits.
        mtu: config.mtu as u16,
        ring_size: config.ring_size.map(|size| size as u16),
        mac: (config.mac.map(|mac| mac.0)).or(uses_generated_mac.then_some(generated_mac)),
        receives_multicast: config.address.iter().any(|net| net.addr().is_ipv6()),
        buffer_count: config.buffers,
        uses_hugepages: config.uses_hugepages(),
        uses_offloads: config.offloads,
        prints_dpdk_log: config.dpdk_log,
    }
}

/// Returns the parameters for `kernel_tap`, if it is set. The kernel's side gets `port_mac`.
pub(crate) fn create_kernel_tap_params(
    config: &PortConfig,
    port_mac: [u8; 6],
) -> Option<PortParams> {
    Some(PortParams {
        kind: DpdkKind::Tap {
            kernel_mac: port_mac,
        },
        ..create_port_params(&config.kernel_port()?)
    })
}

pub(crate) fn convert_error(error: rnic_dpdk::Error) -> Error {
    match error {
        rnic_dpdk::Error::InvalidParameter { parameter, message } => {
            let key = match parameter {
                Parameter::Kind => "port.kind",
                Parameter::Device => "port.device",
                Parameter::BufferCount => "port.buffers",
                Parameter::Hugepages => "port.hugepages",
            };
            Error::at(key, message)
        }
        rnic_dpdk::Error::Dpdk { .. } => Error::new(format!(
            "{error} (set port.dpdk_log = true for its whole log)"
        )),
        _ => Error::new(error.to_string()),
    }
}
