//! The settings that a driver's module chooses for a port before the device is probed.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rnic_link::RxChecksum;

use crate::BURST_SIZE;
use crate::error::{Error, Parameter};
use crate::params::PortParams;

/// The length of an Ethernet header with a VLAN tag.
pub(crate) const L2_HEADER_LEN: usize = 18;
/// The maximum data length of an mbuf with the default headroom.
pub(crate) const MAX_MBUF_DATA_LEN: usize =
    (u16::MAX as u32 - rnic_dpdk_sys::RTE_PKTMBUF_HEADROOM) as usize;
/// The default maximum size of the frames in one ring or staging queue. More would not stay cached.
pub(crate) const MAX_CACHED_BYTES: usize = 2 << 20;
/// The default maximum number of frames that wait for a slot in the TX ring.
const MAX_STAGED_FRAMES: usize = 256;

/// How a device is made to receive frames for a MAC address other than its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MacFilter {
    /// The device delivers every frame.
    None,
    /// The address belongs to a kernel interface, so only promiscuous mode can be used.
    KernelOwned,
    /// The address can be replaced. Promiscuous mode is the fallback.
    Programmable,
}

/// What determines whether the link is up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LinkSource {
    Driver,
    /// The driver, and the carrier of the kernel interface `PortParams::device`.
    KernelCarrier,
    AlwaysUp,
}

/// A number of mbufs for each direction of one queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct MbufCounts {
    pub rx: usize,
    pub tx: usize,
}

/// The sizes of one queue's pools.
pub(crate) struct PoolSizes {
    pub mbufs: MbufCounts,
    /// The TX mbufs that remain available however many the driver retains.
    pub max_staged_frames: usize,
}

pub(crate) struct DriverProfile {
    /// The device's name in DPDK.
    pub name: String,
    /// The argument of `rte_dev_probe`.
    pub device_string: String,
    pub queue_count: u16,
    pub ring_size: u16,
    /// The MTU given to ethdev. Software drivers reject more than 1500, yet carry larger frames.
    pub ethdev_mtu: u16,
    pub rx_buffer_size: usize,
    pub tx_buffer_size: usize,
    /// Returns the mbufs that the driver may retain, given the RX and TX ring sizes.
    pub count_retained_mbufs: fn(usize, usize) -> MbufCounts,
    /// The maximum size of an IP packet that the port segments without ethdev, or zero.
    pub max_tso_size: usize,
    /// Whether the driver accepts TSO packets although ethdev does not report the offload.
    pub has_unreported_tso: bool,
    /// Whether a device may access the mbufs by DMA.
    pub uses_dma: bool,
    /// Whether to enable the offloads and RSS that ethdev reports.
    pub uses_ethdev_offloads: bool,
    /// The checksum status of a received frame for which the driver reports none.
    pub default_rx_checksum: RxChecksum,
    pub mac_filter: MacFilter,
    pub link_source: LinkSource,
    /// Whether the NUMA node that ethdev reports is that of a physical device.
    pub has_numa_node: bool,
}

impl DriverProfile {
    /// Returns the defaults of a software driver, which copies frames and retains no mbufs.
    pub fn new(
        params: &PortParams,
        name: String,
        queue_count: usize,
        default_ring_size: u16,
    ) -> Self {
        Self {
            device_string: name.clone(),
            name,
            queue_count: queue_count.clamp(1, rnic_dpdk_sys::RNIC_MAX_QUEUES as usize) as u16,
            ring_size: params.ring_size.unwrap_or(default_ring_size),
            ethdev_mtu: params.mtu.min(1500),
            rx_buffer_size: get_frame_buffer_size(params.mtu),
            tx_buffer_size: get_frame_buffer_size(params.mtu),
            count_retained_mbufs: |_, _| MbufCounts::default(),
            max_tso_size: 0,
            has_unreported_tso: false,
            uses_dma: false,
            uses_ethdev_offloads: false,
            default_rx_checksum: RxChecksum::Unchecked,
            mac_filter: MacFilter::None,
            link_source: LinkSource::Driver,
            has_numa_node: false,
        }
    }

    /// Divides `buffer_count` between RX and TX, given the ring sizes that the driver accepted.
    ///
    /// Each direction gets what the driver retains plus at least one burst, so a sender never
    /// waits for an mbuf that only further transmission would free.
    pub fn compute_pool_sizes(
        &self,
        buffer_count: Option<usize>,
        rx_ring_size: u16,
        tx_ring_size: u16,
    ) -> Result<PoolSizes, Error> {
        let retained = (self.count_retained_mbufs)(rx_ring_size.into(), tx_ring_size.into());
        let rx = retained.rx + BURST_SIZE;
        let reserved = rx + retained.tx;
        let default_staged =
            (MAX_CACHED_BYTES / self.tx_buffer_size).clamp(BURST_SIZE, MAX_STAGED_FRAMES);
        let total = buffer_count.unwrap_or(reserved + default_staged);
        let min_total = reserved + BURST_SIZE;
        if total < min_total {
            let message = format!(
                "expected at least {min_total} for this kind of port with a ring_size of {}, found {total}",
                self.ring_size
            );
            return Err(Error::invalid(Parameter::BufferCount, message));
        }
        Ok(PoolSizes {
            mbufs: MbufCounts { rx, tx: total - rx },
            max_staged_frames: total - reserved,
        })
    }
}

/// Returns the size of the largest frame at `mtu`, rounded up to whole cache lines.
pub(crate) fn get_frame_buffer_size(mtu: u16) -> usize {
    (usize::from(mtu) + L2_HEADER_LEN).next_multiple_of(64)
}

/// Returns a new device name. DPDK selects the driver by the name's prefix, `driver_name`.
pub(crate) fn allocate_device_name(driver_name: &str) -> String {
    static NEXT_INDEX: AtomicUsize = AtomicUsize::new(0);
    format!("{driver_name}_rnic{}", NEXT_INDEX.fetch_add(1, Relaxed))
}
