//! Dispatches to the code that is specific to a DPDK driver.
//!
//! Each driver's module builds a [`DriverProfile`], which is all that most drivers need. [`Driver`]
//! and [`DriverQueue`] have a variant for each that also needs code while the port is open.

mod af_packet;
mod af_xdp;
mod memif;
mod pci;
mod tap;
mod vdev;
mod vhost;
pub(crate) mod virtio;

use std::os::fd::RawFd;

use rnic_dpdk_sys as sys;

use self::af_packet::PacketSocket;
pub use self::af_xdp::get_af_xdp_umem_size;
pub use self::memif::MemifSocket;
use self::memif::{MemifControl, MemifQueue};
use crate::eal::ControlLock;
use crate::error::Error;
use crate::ethdev::EthDevice;
use crate::params::{PortKind, PortParams};
use crate::profile::DriverProfile;
use crate::queue_lock::QueueGuard;

/// A port's driver-specific control state. Only the port's thread uses it.
pub(crate) enum Driver {
    Generic,
    AfPacket,
    Memif(MemifControl),
    Vhost,
}

impl Driver {
    pub fn open(params: &PortParams, max_queues: usize) -> Result<(Self, DriverProfile), Error> {
        let profile = match params.kind {
            PortKind::Memif(role) => {
                let (memif, profile) = MemifControl::open(params, max_queues, role)?;
                return Ok((Self::Memif(memif), profile));
            }
            PortKind::AfPacket => af_packet::create_profile(params, max_queues),
            PortKind::AfXdp => af_xdp::create_profile(params, max_queues)?,
            PortKind::Tap { kernel_mac } => tap::create_profile(params, max_queues, kernel_mac),
            PortKind::Pci => pci::create_profile(params, max_queues),
            PortKind::Vdev => vdev::create_profile(params, max_queues),
        };
        // A vdev string may name any driver.
        let driver = match &profile.name {
            name if name.starts_with(memif::DRIVER_NAME) => Self::Memif(MemifControl::default()),
            name if name.starts_with(af_packet::DRIVER_NAME) => Self::AfPacket,
            name if name.starts_with(vhost::DRIVER_NAME) => Self::Vhost,
            _ => Self::Generic,
        };
        Ok((driver, profile))
    }

    /// Call after all `queue_count` queues have been set up.
    pub fn create_queue(&self, index: u16, queue_count: u16) -> Result<DriverQueue, Error> {
        // SAFETY: the function only reads thread-local variables.
        let fd = unsafe { sys::rnic_get_queue_fd(index.into(), queue_count.into()) };
        Ok(match (self, (fd >= 0).then_some(fd)) {
            (Self::Memif(_), _) => DriverQueue::Memif(MemifQueue::new()?),
            (Self::AfPacket, Some(fd)) => DriverQueue::AfPacket(PacketSocket(fd)),
            (Self::Vhost, _) => DriverQueue::Vhost,
            (_, readiness_fd) => DriverQueue::Generic { readiness_fd },
        })
    }

    /// Starts the device for the first time.
    pub fn start(
        &self,
        device: EthDevice,
        queue_count: u16,
        control: &ControlLock,
    ) -> Result<(), Error> {
        let Self::Memif(memif) = self else {
            return device.start(control);
        };
        memif.set_queue_count(queue_count);
        // A client fails to start until there is a server. `handle_timeout` retries.
        let _ = device.start(control);
        Ok(())
    }

    /// Returns descriptors that report every link change. Without any, the link must be polled.
    pub fn get_control_fds(&self) -> Vec<RawFd> {
        match self {
            Self::Memif(memif) => memif.get_sockets(),
            _ => Vec::new(),
        }
    }

    /// Handles a readable descriptor from [`Self::get_control_fds`].
    ///
    /// # Safety
    ///
    /// No queue is in the driver, or enters it before the link state is updated.
    pub unsafe fn handle_control_fd(&self, fd: RawFd, control: &ControlLock) {
        if let Self::Memif(memif) = self {
            // SAFETY: the caller has excluded the queues.
            unsafe { memif.handle_socket(fd, control) }
        }
    }

    /// Call periodically while there are no control descriptors.
    pub fn handle_timeout(&mut self, device: EthDevice, control: &ControlLock) {
        if let Self::Memif(memif) = self {
            memif.reconnect(device, control);
        }
    }

    /// Returns how many of the `queue_count` configured queues reach the peer of an up link.
    pub fn get_usable_queue_count(&self, queue_count: u16) -> u16 {
        match self {
            Self::Memif(memif) => memif.get_queue_count().min(queue_count),
            _ => queue_count,
        }
    }

    /// Closes and removes the device, which no queue may use again.
    pub fn close(&self, device: EthDevice, control: &ControlLock) {
        device.remove(control, || {
            if let Self::Memif(memif) = self {
                memif.close_sockets();
            }
        });
    }
}

/// A queue's driver-specific state. Each `guard` argument comes from `PortAccess::enter`.
pub(crate) enum DriverQueue {
    Generic {
        /// The driver's own descriptor, which is readable while frames are pending.
        readiness_fd: Option<RawFd>,
    },
    AfPacket(PacketSocket),
    Memif(MemifQueue),
    Vhost,
}

impl DriverQueue {
    pub fn get_readiness_fd(&self) -> Option<RawFd> {
        match self {
            Self::Generic { readiness_fd } => *readiness_fd,
            Self::AfPacket(socket) => Some(socket.0),
            Self::Memif(queue) => Some(queue.get_readiness_fd()),
            Self::Vhost => None,
        }
    }

    /// Call on the port's thread when the link goes up or down, while port access is paused.
    /// `ring_index` is the queue's index if the queue is usable.
    pub fn handle_link_change(&self, ring_index: Option<u16>) {
        if let Self::Memif(queue) = self {
            queue.set_rings(ring_index);
        }
    }

    /// Enables the RX interrupt until the next [`Self::finish_rx`].
    pub fn enable_interrupt(&self, guard: &QueueGuard) {
        if let Self::Memif(queue) = self {
            queue.enable_interrupt(guard);
        }
    }

    /// Receives one burst without ethdev, if the queue can. Returns the number of frames. `on_frame`
    /// gets `None` for a frame that is longer than `scratch`.
    #[inline]
    pub fn try_receive_in_place(
        &self,
        (is_interrupt_enabled, guard): (bool, &QueueGuard),
        scratch: &mut [u8],
        on_frame: impl FnMut(Option<&mut [u8]>),
    ) -> Option<usize> {
        match self {
            Self::Memif(queue) => queue.try_receive(is_interrupt_enabled, guard, scratch, on_frame),
            _ => None,
        }
    }

    /// Whether [`Self::transmit_in_place`] can send any frame.
    #[inline]
    pub fn can_transmit_in_place(&self) -> bool {
        matches!(self, Self::Memif(_))
    }

    /// Has `build` write up to `count` frames straight into the ring, and return their lengths of at
    /// most `max_len`. Returns the number of frames.
    #[inline]
    pub fn transmit_in_place(
        &self,
        guard: &QueueGuard,
        (count, max_len): (usize, usize),
        build: impl FnMut(&mut [u8]) -> usize,
    ) -> usize {
        match self {
            Self::Memif(queue) => queue.transmit(guard, count, max_len, build),
            _ => 0,
        }
    }

    /// Whether a port with TSO can segment a packet of this IP version for its current peer.
    #[inline]
    pub fn accepts_tso(&self, device: EthDevice, is_ipv6: bool) -> bool {
        !matches!(self, Self::Vhost) || vhost::accepts_tso(device, is_ipv6)
    }

    /// Call before an RX burst. Returns false if the burst should be skipped.
    #[inline]
    pub fn prepare_rx(&self, is_interrupt_enabled: bool, guard: &QueueGuard) -> bool {
        match self {
            Self::Memif(queue) => queue.prepare_rx(is_interrupt_enabled, guard),
            _ => true,
        }
    }

    /// Call after an RX burst.
    #[inline]
    pub fn finish_rx(&self, is_interrupt_enabled: bool, guard: &QueueGuard) {
        if let Self::Memif(queue) = self {
            queue.finish_rx(is_interrupt_enabled, guard);
        }
    }

    /// Prefetches the destination of the frame with this sequence number since the link came up.
    #[inline]
    pub fn prefetch_tx_slot(&self, sequence: u16, len: usize) {
        if let Self::Memif(queue) = self {
            queue.prefetch_tx_slot(sequence, len);
        }
    }

    /// Whether [`Self::transmit`] accepts a nonempty `tail`.
    #[inline]
    pub fn supports_external_tail(&self) -> bool {
        matches!(self, Self::AfPacket(_))
    }

    /// Passes a prefix of `mbufs` to the driver, which takes ownership of it. Returns its length,
    /// and how many of its frames failed. `tail` replaces the last bytes of the last frame.
    ///
    /// # Safety
    ///
    /// The caller has entered `queue` of `device`. It owns `mbufs`, of which there are at most
    /// `u16::MAX`, and has exclusive use of their pool. The last frame is at least as long as `tail`.
    #[inline]
    pub unsafe fn transmit(
        &self,
        device: EthDevice,
        queue: u16,
        mbufs: &mut [*mut sys::rte_mbuf],
        tail: &[u8],
    ) -> (u16, u16) {
        // SAFETY: the caller guarantees the queue and the mbufs. memif, the only driver whose
        // queues are shared between pools, frees the mbufs within this call.
        unsafe {
            match self {
                Self::AfPacket(socket) => socket.send(mbufs, tail),
                _ => (
                    sys::rnic_tx_burst(device.0, queue, mbufs.as_mut_ptr(), mbufs.len() as u16),
                    0,
                ),
            }
        }
    }

    /// Returns the RX drops since the previous call that ethdev's statistics omit.
    pub fn take_drop_count(&self) -> usize {
        match self {
            Self::AfPacket(socket) => socket.take_drop_count(),
            _ => 0,
        }
    }
}
