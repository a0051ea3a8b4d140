//! PCI NICs. The linked NIC drivers share one profile.

use crate::BURST_SIZE;
use crate::params::PortParams;
use crate::profile::{DriverProfile, L2_HEADER_LEN, MacFilter, MbufCounts};

/// NICs size their buffer checks to include the frame check sequence and a second VLAN tag.
const FCS_AND_VLAN_TAG_LEN: usize = 8;

pub(super) fn create_profile(params: &PortParams, max_queues: usize) -> DriverProfile {
    let base = DriverProfile::new(params, params.device.clone(), max_queues, 1024);
    DriverProfile {
        has_numa_node: true,
        ..apply_nic_settings(base, params)
    }
}

/// Adapts `base` to a device that accesses mbufs by DMA and retains them in its rings.
pub(super) fn apply_nic_settings(base: DriverProfile, params: &PortParams) -> DriverProfile {
    let max_frame_len = usize::from(params.mtu) + L2_HEADER_LEN + FCS_AND_VLAN_TAG_LEN;
    DriverProfile {
        ethdev_mtu: params.mtu,
        rx_buffer_size: max_frame_len.next_multiple_of(1024),
        // Vector RX paths allocate refill mbufs in batches, ahead of the ring.
        count_retained_mbufs: |rx_ring_size, tx_ring_size| MbufCounts {
            rx: rx_ring_size + 4 * BURST_SIZE,
            tx: tx_ring_size,
        },
        uses_dma: true,
        uses_ethdev_offloads: true,
        mac_filter: MacFilter::Programmable,
        ..base
    }
}
