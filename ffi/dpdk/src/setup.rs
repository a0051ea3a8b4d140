//! Configures and starts a probed device. The steps are the same for every driver.

use std::ptr;

use rnic_dpdk_sys as sys;
use rnic_link::{Rss, RxChecksum};

use crate::access::QueueState;
use crate::drivers::{Driver, virtio};
use crate::eal::ControlLock;
use crate::error::{Error, check_status};
use crate::ethdev::EthDevice;
use crate::gather::{GatherPools, MAX_CHAIN_LEN};
use crate::params::PortParams;
use crate::pool::Pool;
use crate::profile::{DriverProfile, L2_HEADER_LEN, MAX_MBUF_DATA_LEN};

/// `SOCKET_ID_ANY`.
const ANY_NUMA_NODE: i32 = -1;
/// A packet of this size still fits in one mbuf of a vhost peer.
const MAX_TSO_SIZE: usize = MAX_MBUF_DATA_LEN - L2_HEADER_LEN;
/// The length of a frame that holds the largest IPv6 packet.
const MAX_LRO_FRAME_LEN: usize = L2_HEADER_LEN + 40 + u16::MAX as usize;

/// The properties of a configured port, which never change.
pub(crate) struct PortInfo {
    pub device: EthDevice,
    pub mac: [u8; 6],
    /// Whether the port enabled promiscuous mode, and so must disable it on close.
    pub is_promiscuous: bool,
    pub rss: Option<Rss>,
    pub numa_node: Option<usize>,
    pub has_tcp_checksum_offload: bool,
    pub has_ip_checksum_offload: bool,
    pub max_tso_size: usize,
    /// Longer received frames are dropped.
    pub max_rx_frame_len: usize,
    pub default_rx_checksum: RxChecksum,
    pub tx_buffer_size: usize,
    pub max_staged_frames: usize,
}

/// Configures and starts `device`, and appends each queue's state to `queue_states`. Those own the
/// pools, so the caller must keep them until the device is removed, even on failure.
pub(crate) fn set_up_device(
    device: EthDevice,
    driver: &Driver,
    params: &PortParams,
    profile: &DriverProfile,
    queue_states: &mut Vec<QueueState>,
    control: &ControlLock,
) -> Result<PortInfo, Error> {
    let (port_id, info) = (device.0, device.get_info(control)?);
    let max_queues = info.max_rx_queues.min(info.max_tx_queues);
    let queue_count = profile.queue_count.min(max_queues).max(1);
    let uses_offloads = profile.uses_ethdev_offloads && params.uses_offloads;
    let is_virtio = virtio::is_virtio(&info);
    let mut offloads = sys::rnic_offloads {
        rx_checksum: uses_offloads,
        tx_checksum: uses_offloads,
        rss: profile.uses_ethdev_offloads,
        // A NIC's LRO holds segments back on a timer, so the link's GRO merges them instead.
        lro: is_virtio,
        gather: usize::from(info.tx_desc_lim.nb_seg_max) >= MAX_CHAIN_LEN,
        tso: true,
        tx_ip_checksum: true,
    };
    let (mut rx_size, mut tx_size) = (profile.ring_size, profile.ring_size);
    // SAFETY: the pointers refer to locals, and the device is stopped.
    let device_node = unsafe {
        check_status(
            sys::rnic_configure_port(port_id, queue_count, profile.ethdev_mtu, &mut offloads),
            &format!(
                "configure {queue_count} queue(s) with an MTU of {}",
                params.mtu
            ),
        )?;
        let status = sys::rte_eth_dev_adjust_nb_rx_tx_desc(port_id, &mut rx_size, &mut tx_size);
        check_status(status, "size the rings")?;
        sys::rte_eth_dev_socket_id(port_id)
    };
    let sizes = profile.compute_pool_sizes(params.buffer_count, rx_size, tx_size)?;
    // Without hugepages, DPDK has a single heap for all NUMA nodes.
    let node = if params.uses_hugepages {
        device_node
    } else {
        ANY_NUMA_NODE
    };
    for queue in 0..queue_count {
        let rx_pool = Pool::new(
            sizes.mbufs.rx,
            profile.rx_buffer_size,
            node,
            profile.uses_dma,
        )?;
        let tx_pool = Pool::new(
            sizes.mbufs.tx,
            profile.tx_buffer_size,
            node,
            profile.uses_dma,
        )?;
        let (pool, node) = (rx_pool.as_ptr(), node as u32);
        queue_states.push(QueueState::new(rx_pool, tx_pool));
        // SAFETY: the caller keeps `queue_states`, and so `pool`, until the device is removed.
        unsafe {
            let status =
                sys::rte_eth_rx_queue_setup(port_id, queue, rx_size, node, ptr::null(), pool);
            check_status(status, "set up a receive queue")?;
            let threshold = if is_virtio {
                virtio::TX_FREE_THRESHOLD
            } else {
                0
            };
            let status = sys::rnic_set_up_tx_queue(port_id, queue, tx_size, node, threshold);
            check_status(status, "set up a transmit queue")?;
        }
    }
    for (queue, state) in (0..).zip(&mut *queue_states) {
        state.driver = driver.create_queue(queue, queue_count)?;
    }
    driver.start(device, queue_count, control)?;
    let has_tso = offloads.tso || offloads.gather && profile.has_unreported_tso;
    // Last, because a queue works without them if memory is short.
    for state in queue_states.iter_mut().filter(|_| has_tso) {
        state.gather_pools = GatherPools::new(tx_size, node);
    }
    let (mac, is_promiscuous) = device.set_rx_filter(
        profile.mac_filter,
        params.mac,
        params.receives_multicast,
        control,
    )?;
    Ok(PortInfo {
        device,
        mac,
        is_promiscuous,
        rss: offloads
            .rss
            .then(|| device.get_rss(&info, control))
            .flatten(),
        numa_node: device_node
            .try_into()
            .ok()
            .filter(|_| profile.has_numa_node),
        has_tcp_checksum_offload: offloads.tx_checksum || profile.max_tso_size > 0,
        has_ip_checksum_offload: offloads.tx_ip_checksum,
        max_tso_size: if has_tso {
            MAX_TSO_SIZE
        } else {
            profile.max_tso_size
        },
        max_rx_frame_len: match offloads.lro || profile.rx_buffer_size == MAX_MBUF_DATA_LEN {
            true => MAX_LRO_FRAME_LEN,
            false => profile.rx_buffer_size,
        },
        default_rx_checksum: profile.default_rx_checksum,
        tx_buffer_size: profile.tx_buffer_size,
        max_staged_frames: sizes.max_staged_frames,
    })
}
