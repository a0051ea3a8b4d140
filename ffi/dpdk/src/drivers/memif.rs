//! memif: rings in memory shared with one other process, negotiated over a Unix socket.
//!
//! The port's thread runs the driver's control channel: see `shim/drivers/memif.c`, whose state is
//! local to that thread. The driver transmits small frames, and `transfer` moves all others. With a
//! peer that has several memory regions, the driver moves every frame.

mod queue;
mod ring;
mod socket;
mod transfer;

use std::os::fd::RawFd;

use rnic_dpdk_sys as sys;

pub(crate) use self::queue::MemifQueue;
pub use self::socket::MemifSocket;
use crate::eal::ControlLock;
use crate::error::Error;
use crate::ethdev::EthDevice;
use crate::params::{MemifRole, PortParams};
use crate::profile::{
    DriverProfile, MAX_CACHED_BYTES, allocate_device_name, get_frame_buffer_size,
};

pub(super) const DRIVER_NAME: &str = "net_memif";

/// The control channel of a memif port. Only the thread that probes the device may use it.
#[derive(Default)]
pub(crate) struct MemifControl {
    /// `None` if a vdev device string names the socket.
    socket: Option<MemifSocket>,
}

impl MemifControl {
    /// Opens the socket's directory and, for a server, removes a stale socket file.
    pub(super) fn open(
        params: &PortParams,
        max_queues: usize,
        role: MemifRole,
    ) -> Result<(Self, DriverProfile), Error> {
        let socket = MemifSocket::open(&params.device)?;
        if role == MemifRole::Server {
            socket.remove_stale_file()?;
        }
        let profile = create_profile(params, max_queues, role, &socket);
        Ok((
            Self {
                socket: Some(socket),
            },
            profile,
        ))
    }

    /// Sets the number of rings that a server advertises in each direction.
    pub(super) fn set_queue_count(&self, queue_count: u16) {
        // SAFETY: the function only writes a thread-local variable.
        unsafe { sys::rnic_memif_set_queue_count(queue_count) }
    }

    /// Returns the number of queues that both ends have. Valid while the link is up.
    pub(super) fn get_queue_count(&self) -> u16 {
        // SAFETY: the function only reads thread-local variables.
        unsafe { sys::rnic_memif_get_queue_count() }
    }

    /// Returns the listening and connected sockets, which stay open until the driver next runs.
    pub(super) fn get_sockets(&self) -> Vec<RawFd> {
        let mut sockets = [0; sys::RNIC_MEMIF_MAX_SOCKETS as usize];
        // SAFETY: the shim writes at most `RNIC_MEMIF_MAX_SOCKETS` entries.
        let count = unsafe { sys::rnic_memif_get_sockets(sockets.as_mut_ptr()) };
        sockets[..count as usize].to_vec()
    }

    /// Runs the driver's callback for a readable socket.
    ///
    /// # Safety
    ///
    /// No queue is in the driver, since the callback may unmap the rings.
    pub(super) unsafe fn handle_socket(&self, socket: RawFd, _: &ControlLock) {
        // SAFETY: the caller has excluded the queues, and holds the control lock.
        unsafe { sys::rnic_memif_handle_socket(socket) }
    }

    /// Makes one connection attempt if this is a client without a server.
    pub(super) fn reconnect(&mut self, device: EthDevice, control: &ControlLock) {
        // A server always has its listening socket.
        if self.get_sockets().is_empty() {
            self.socket
                .iter_mut()
                .for_each(MemifSocket::reopen_directory);
            device.stop(control);
            let _ = device.start(control);
        }
    }

    /// Closes the sockets that the driver leaves open after `rte_eth_dev_close`.
    pub(super) fn close_sockets(&self) {
        // SAFETY: the shim closes only descriptors that are still registered on this thread.
        unsafe { sys::rnic_memif_close_sockets() }
    }
}

fn create_profile(
    params: &PortParams,
    max_queues: usize,
    role: MemifRole,
    socket: &MemifSocket,
) -> DriverProfile {
    // Each frame must fit in one slot: a frame that spans two leaves a descriptor flag set, which
    // corrupts later frames.
    let slot_size = get_frame_buffer_size(params.mtu);
    let default_ring_size = (1 << (MAX_CACHED_BYTES / slot_size).ilog2()).clamp(64, 256);
    let name = allocate_device_name(DRIVER_NAME);
    let base = DriverProfile::new(params, name, max_queues, default_ring_size);
    let role = match role {
        MemifRole::Server => "server",
        MemifRole::Client => "client",
    };
    DriverProfile {
        device_string: format!(
            "{},role={role},socket={},socket-abstract=no,bsize={slot_size},rsize={}",
            base.name,
            socket.format_short_path(),
            base.ring_size.ilog2(),
        ),
        ..base
    }
}
