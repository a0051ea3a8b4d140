//! virtio-net, on PCI or as `virtio_user`.

use std::ffi::CStr;

use rnic_dpdk_sys as sys;

/// The driver frees transmitted mbufs once more than the queue's size minus this threshold are
/// complete. With the usual 256 entries that is almost at once, so few buffers circulate.
pub(crate) const TX_FREE_THRESHOLD: u16 = 252;

pub(crate) fn is_virtio(info: &sys::rte_eth_dev_info) -> bool {
    // SAFETY: ethdev sets `driver_name` to the name of a registered driver, a static C string.
    let name = unsafe { CStr::from_ptr(info.driver_name) };
    name.to_bytes().starts_with(b"net_virtio")
}
