//! The port boundary: the traits and types that a DPDK port or the simulator implements.

use std::ops::DerefMut;
use std::os::fd::RawFd;

/// The maximum number of frames that one poll iteration takes from one source.
pub(crate) const BURST_SIZE: usize = 32;

/// The port's checksum status for a received frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RxChecksum {
    /// The device verified the TCP or UDP checksum and reported no IP header checksum error. The
    /// checksum field itself may be partial or stale.
    Verified,
    /// The device did not verify the checksums.
    Unchecked,
    /// Not verified, and a sender on this host may have left a partial checksum: the pseudo-header
    /// sum alone.
    MayBePartial,
    /// The device reported an invalid TCP, UDP or IP header checksum.
    Bad,
}

/// A request for TCP checksum offload and optionally TSO. The IPv4 header checksum is already
/// filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpOffload {
    /// The length of the Ethernet header, including any VLAN tag.
    pub l2_len: u8,
    /// The length of the IP header.
    pub l3_len: u8,
    /// Whether the packet is IPv6.
    pub ipv6: bool,
    /// The TSO segment payload size in bytes, or 0 for no segmentation.
    pub segment_size: u16,
}

/// Describes a frame that was written into a reserved transmit buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TxFrame {
    /// The frame's length. At most the reserved length, plus that of any tail.
    pub len: usize,
    /// Allowed only if [`PortCapabilities::tcp_checksum_offload`].
    pub offload: Option<TcpOffload>,
}

impl TxFrame {
    /// Describes `frame`, whose checksums are complete.
    pub(crate) fn without_offload(frame: &[u8]) -> Self {
        Self {
            len: frame.len(),
            offload: None,
        }
    }
}

/// A port's RSS configuration. A TCP flow goes to queue `table[toeplitz(key, flow) % table.len()]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rss {
    /// The Toeplitz key.
    pub key: Vec<u8>,
    /// The redirection table.
    pub table: Vec<u16>,
}

/// A receive queue of a port.
pub trait DeviceRx: Send {
    /// Receives one burst, calls `on_packet` for each frame, and returns the number of frames.
    fn receive(&mut self, on_packet: &mut dyn FnMut(&mut [u8], RxChecksum)) -> usize;

    /// A descriptor that becomes readable when a frame arrives after [`Self::prepare_to_sleep`].
    fn readiness_fd(&self) -> Option<RawFd> {
        None
    }

    /// Enables the readiness descriptor until the next `receive`. Called before each sleep.
    fn prepare_to_sleep(&mut self) {}
}

/// Memory that a port transmits in place. Its initial contents are unspecified. After a drop, the
/// port reuses it only when no frame refers to it.
pub trait TxBuffer: DerefMut<Target = [u8]> + Send {}

/// A transmit queue of a port.
pub trait DeviceTx: Send {
    /// The number of frames that the queue is guaranteed to accept now.
    fn count_free_slots(&mut self) -> usize;

    /// Reserves a buffer of `len` bytes for the next frame, or returns `None` if none is available.
    /// The buffer holds stale data.
    fn reserve_buffer(&mut self, len: usize) -> Option<&mut [u8]>;

    /// Stages the reserved buffer for transmission. An uncommitted buffer is reused by the next
    /// reservation.
    fn commit(&mut self, frame: TxFrame);

    /// Like [`Self::commit`], for a frame that consists of the reserved buffer and then `tail`.
    /// Returns false, and sends nothing, if the port cannot gather or segment this frame now.
    ///
    /// A `tail` within a [`TxBuffer`] is not copied, so the port may read it after this call.
    fn commit_with_tail(&mut self, _frame: TxFrame, _tail: &[u8]) -> bool {
        false
    }

    /// Returns a buffer of at least 65,520 bytes, if the port has any that are free.
    fn allocate_buffer(&mut self) -> Option<Box<dyn TxBuffer>> {
        None
    }

    /// Calls `build` with a buffer of `max_len` bytes for each of `count` frames, until the queue is
    /// full. Returns the number of calls.
    fn send_frames(
        &mut self,
        count: usize,
        max_len: usize,
        build: &mut dyn FnMut(&mut [u8]) -> TxFrame,
    ) -> usize {
        stage_frames(self, count, max_len, build)
    }

    /// Transmits the staged frames. Returns true if some remain and another call is needed.
    fn flush(&mut self) -> bool;

    /// The number of link-up transitions so far, or `None` while the link is down.
    fn link_up_count(&self) -> Option<u32> {
        Some(0)
    }
}

/// Implements [`DeviceTx::send_frames`] with a reservation and a commit for each frame.
#[inline]
pub fn stage_frames(
    queue: &mut (impl DeviceTx + ?Sized),
    count: usize,
    max_len: usize,
    build: &mut dyn FnMut(&mut [u8]) -> TxFrame,
) -> usize {
    for index in 0..count {
        let Some(frame) = queue.reserve_buffer(max_len).map(&mut *build) else {
            return index;
        };
        queue.commit(frame);
    }
    count
}

/// A receive queue and a transmit queue.
pub struct Device {
    /// The receive queue.
    pub rx: Box<dyn DeviceRx>,
    /// The transmit queue.
    pub tx: Box<dyn DeviceTx>,
}

impl Device {
    /// Pairs `rx` with `tx`.
    pub fn new(rx: impl DeviceRx + 'static, tx: impl DeviceTx + 'static) -> Self {
        Self {
            rx: Box::new(rx),
            tx: Box::new(tx),
        }
    }
}

/// What a port supports. The network layer depends on these values, never on the driver's identity.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortCapabilities {
    /// The port's RSS configuration, if its choice of receive queue is predictable.
    pub rss: Option<Rss>,
    /// Whether the port computes the TCP checksums of transmitted frames.
    pub tcp_checksum_offload: bool,
    /// The maximum length of an IP packet that the port segments (TSO), or 0 if it has no TSO.
    /// Ignored without `tcp_checksum_offload`.
    pub max_tso_packet_len: usize,
    /// Whether the port's only peer is trusted and its transmit queue N feeds receive queue N. Both
    /// ends then use the same fixed flow hash key, so frames arrive on the shard that owns their
    /// flow. Otherwise the key is secret, so that a peer cannot direct all flows to one shard.
    pub has_trusted_peer: bool,
}

/// An open port.
pub struct Port {
    /// The port's MAC address.
    pub mac: [u8; 6],
    /// The offloads and properties that all of its queues share.
    pub capabilities: PortCapabilities,
    /// At least one queue pair, and at most one for each shard. A shard without one transmits
    /// through another shard.
    pub queues: Vec<Device>,
    /// The exception path: a tap with the same addresses, which carries the traffic that the RNIC
    /// does not handle to and from the kernel.
    pub kernel: Option<Device>,
}
