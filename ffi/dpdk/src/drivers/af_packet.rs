//! af_packet: a packet socket for each queue, on an interface that the kernel keeps.
//!
//! The driver creates the sockets and receives. Transmission bypasses it, to use the kernel's
//! checksum and segmentation offloads: see `shim/drivers/af_packet.c`.

use std::os::fd::RawFd;

use rnic_dpdk_sys as sys;
use rnic_link::RxChecksum;

use crate::params::PortParams;
use crate::profile::{DriverProfile, L2_HEADER_LEN, LinkSource, MacFilter, allocate_device_name};

pub(super) const DRIVER_NAME: &str = "net_af_packet";
/// A veth peer with checksum offload leaves only the pseudo-header sum in the checksum field.
pub(super) const DEFAULT_RX_CHECKSUM: RxChecksum = RxChecksum::MayBePartial;

/// A veth peer sends up to 64 KiB in one frame. This is the largest ring slot for which a block
/// fills whole pages and a frame still fits in an mbuf.
const SLOT_SIZE: usize = 511 * 128;
const SLOTS_PER_BLOCK: usize = 32;
/// A slot without its `tpacket2_hdr`.
pub(super) const RX_BUFFER_SIZE: usize = SLOT_SIZE - 32;
/// A packet of this size still fits in a slot of an af_packet peer.
const MAX_TSO_SIZE: usize = SLOT_SIZE - 128;

pub(super) fn create_profile(params: &PortParams, max_queues: usize) -> DriverProfile {
    let name = allocate_device_name(DRIVER_NAME);
    let base = DriverProfile::new(params, name, max_queues.min(8), 256);
    let max_tso_size = if params.uses_offloads {
        MAX_TSO_SIZE
    } else {
        0
    };
    DriverProfile {
        device_string: format!(
            "{},iface={},qpairs={},framesz={SLOT_SIZE},blocksz={},framecnt={}",
            base.name,
            params.device,
            base.queue_count,
            SLOT_SIZE * SLOTS_PER_BLOCK,
            base.ring_size,
        ),
        rx_buffer_size: RX_BUFFER_SIZE,
        tx_buffer_size: base.tx_buffer_size.max(max_tso_size + L2_HEADER_LEN),
        max_tso_size,
        default_rx_checksum: DEFAULT_RX_CHECKSUM,
        mac_filter: MacFilter::KernelOwned,
        link_source: LinkSource::KernelCarrier,
        ..base
    }
}

/// The socket of one queue. The driver owns it, and closes it with the device.
pub(crate) struct PacketSocket(pub(super) RawFd);

impl PacketSocket {
    /// Sends and frees a prefix of `mbufs`, and returns its length and how many of its frames the
    /// kernel rejected. `tail` replaces the last bytes of the last frame.
    ///
    /// # Safety
    ///
    /// The device is open. The caller owns `mbufs`, of which there are at most `u16::MAX`, and has
    /// exclusive use of their pool. The last frame is at least as long as `tail`.
    #[inline]
    pub(super) unsafe fn send(&self, mbufs: &mut [*mut sys::rte_mbuf], tail: &[u8]) -> (u16, u16) {
        let tail = sys::iovec {
            iov_base: tail.as_ptr().cast_mut().cast(),
            iov_len: tail.len(),
        };
        let (count, mut error_count) = (mbufs.len() as u16, 0);
        // SAFETY: the caller guarantees the socket and the mbufs, and `tail` is only read.
        let consumed_count = unsafe {
            sys::rnic_af_packet_send(self.0, mbufs.as_mut_ptr(), count, tail, &mut error_count)
        };
        (consumed_count, error_count)
    }

    /// Returns the frames dropped on a full RX ring since the previous call.
    pub(super) fn take_drop_count(&self) -> usize {
        // SAFETY: the function only calls getsockopt, with its own buffer.
        unsafe { sys::rnic_af_packet_take_drop_count(self.0) as usize }
    }
}
