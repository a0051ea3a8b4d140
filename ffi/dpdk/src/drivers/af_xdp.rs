//! af_xdp: an AF_XDP socket on every queue of a kernel interface.

use std::ffi::CString;

use rnic_link::RxChecksum;

use crate::BURST_SIZE;
use crate::error::{Error, Parameter};
use crate::params::PortParams;
use crate::profile::{DriverProfile, LinkSource, MacFilter, MbufCounts, allocate_device_name};

pub(super) const DRIVER_NAME: &str = "net_af_xdp";
/// A veth peer with checksum offload leaves only the pseudo-header sum in the checksum field.
pub(super) const DEFAULT_RX_CHECKSUM: RxChecksum = RxChecksum::MayBePartial;

const DEFAULT_RING_SIZE: u16 = 2048;
/// The size of a UMEM chunk, each of which holds one RX mbuf.
const CHUNK_SIZE: usize = 4096;
/// A chunk without the mempool object header, `rte_mbuf` and the headroom.
const RX_BUFFER_SIZE: usize = CHUNK_SIZE - 64 - 128 - 128;
/// The driver posts this many mbufs to the fill ring, whatever the ring size.
const FILL_RING_SIZE: usize = 2048;

pub(super) fn create_profile(
    params: &PortParams,
    max_queues: usize,
) -> Result<DriverProfile, Error> {
    let queue_count = get_queue_count(&params.device, max_queues)?;
    let name = allocate_device_name(DRIVER_NAME);
    let base = DriverProfile::new(params, name, queue_count.min(32), DEFAULT_RING_SIZE);
    Ok(DriverProfile {
        // With busy polling, every empty poll would be a system call.
        device_string: format!(
            "{},iface={},queue_count={},busy_budget=0",
            base.name, params.device, base.queue_count
        ),
        rx_buffer_size: RX_BUFFER_SIZE,
        count_retained_mbufs,
        default_rx_checksum: DEFAULT_RX_CHECKSUM,
        mac_filter: MacFilter::KernelOwned,
        link_source: LinkSource::KernelCarrier,
        ..base
    })
}

/// Returns the number of bytes that each af_xdp queue locks in memory.
pub fn get_af_xdp_umem_size(params: &PortParams) -> usize {
    let ring_size = params.ring_size.unwrap_or(DEFAULT_RING_SIZE).into();
    (count_retained_mbufs(ring_size, ring_size).rx + BURST_SIZE) * CHUNK_SIZE
}

/// The driver copies frames to transmit into RX mbufs, and reclaims those in batches.
fn count_retained_mbufs(_rx_ring_size: usize, tx_ring_size: usize) -> MbufCounts {
    MbufCounts {
        rx: 2 * FILL_RING_SIZE + tx_ring_size,
        tx: 0,
    }
}

/// The port must bind every RX queue of `interface`: frames on any other would go to the kernel.
fn get_queue_count(interface: &str, max_queues: usize) -> Result<usize, Error> {
    let name = CString::new(interface).unwrap_or_default();
    // SAFETY: `name` is a C string.
    let queue_count = unsafe { rnic_dpdk_sys::rnic_af_xdp_get_queue_count(name.as_ptr()) } as usize;
    if queue_count > max_queues {
        let message = format!(
            "{interface} receives on {queue_count} queues, and af_xdp needs a shard for each; \
             add cores, or run `ethtool -L {interface} combined {max_queues}` (`rx {max_queues}` for a veth)"
        );
        return Err(Error::invalid(Parameter::Device, message));
    }
    Ok(queue_count)
}
