//! tap: a new kernel interface, whose peer is the kernel's network stack.

use crate::params::PortParams;
use crate::profile::{DriverProfile, LinkSource, MbufCounts, allocate_device_name};

pub(super) const DRIVER_NAME: &str = "net_tap";

pub(super) fn create_profile(
    params: &PortParams,
    max_queues: usize,
    kernel_mac: [u8; 6],
) -> DriverProfile {
    let name = allocate_device_name(DRIVER_NAME);
    let kernel_mac = kernel_mac.map(|octet| format!("{octet:02x}")).join(":");
    DriverProfile {
        device_string: format!("{name},iface={},mac={kernel_mac}", params.device),
        count_retained_mbufs: |rx_ring_size, _| MbufCounts {
            rx: rx_ring_size,
            tx: 0,
        },
        // The driver reports a down link once the interface moves to another network namespace.
        link_source: LinkSource::AlwaysUp,
        ..DriverProfile::new(params, name, max_queues.min(16), 64)
    }
}
