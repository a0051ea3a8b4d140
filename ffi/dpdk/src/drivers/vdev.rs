//! A virtual device given by its DPDK device string. It is configured like a NIC.

use super::{af_packet, af_xdp, pci, tap, vhost};
use crate::params::PortParams;
use crate::profile::DriverProfile;

pub(super) fn create_profile(params: &PortParams, max_queues: usize) -> DriverProfile {
    let name = params.device.split(',').next().unwrap_or_default();
    let base = DriverProfile::new(params, name.to_owned(), max_queues, 256);
    let mut profile = pci::apply_nic_settings(base, params);
    profile.device_string = params.device.clone();
    profile.rx_buffer_size = profile
        .rx_buffer_size
        .clamp(2048, af_packet::RX_BUFFER_SIZE);
    if name.starts_with(af_packet::DRIVER_NAME) {
        profile.default_rx_checksum = af_packet::DEFAULT_RX_CHECKSUM;
    } else if name.starts_with(af_xdp::DRIVER_NAME) {
        profile.default_rx_checksum = af_xdp::DEFAULT_RX_CHECKSUM;
    } else if name.starts_with(tap::DRIVER_NAME) {
        // The driver implements the offloads that it reports in software.
        profile.uses_ethdev_offloads = false;
    } else if name.starts_with(vhost::DRIVER_NAME) {
        vhost::adjust_profile(&mut profile, params);
    }
    profile
}
