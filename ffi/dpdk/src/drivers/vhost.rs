//! vhost-user: the device end of a virtio link to a VM or to a `virtio_user` port.
//!
//! The driver copies each packet between an mbuf and the peer's buffers. A TSO packet stays whole in
//! both directions, although ethdev reports neither TSO nor LRO.

use rnic_dpdk_sys as sys;

use crate::ethdev::EthDevice;
use crate::params::PortParams;
use crate::profile::{DriverProfile, MAX_MBUF_DATA_LEN, MbufCounts};

pub(super) const DRIVER_NAME: &str = "net_vhost";

pub(super) fn adjust_profile(profile: &mut DriverProfile, params: &PortParams) {
    profile.rx_buffer_size = MAX_MBUF_DATA_LEN;
    profile.count_retained_mbufs = |_, _| MbufCounts::default();
    profile.has_unreported_tso = params.uses_offloads;
}

/// Whether the current peer has negotiated the reception of TSO packets of this IP version.
pub(super) fn accepts_tso(device: EthDevice, is_ipv6: bool) -> bool {
    // SAFETY: the function only reads the state of the port, and fails for an unknown one.
    unsafe { sys::rnic_vhost_accepts_tso(device.0, is_ipv6) }
}
