//! The carrier of a kernel interface. The af_packet and af_xdp drivers always report a link.

use std::ffi::c_char;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

const ETHTOOL_GLINK: u32 = 0xa;

pub(crate) struct Carrier {
    /// Selects the network namespace of the ioctls. It is never bound or connected.
    socket: OwnedFd,
    interface_index: u32,
}

impl Carrier {
    pub fn open(interface: &str) -> io::Result<Self> {
        let socket = socket_with(
            AddressFamily::UNIX,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let interface_index = netdevice::name_to_index(&socket, interface)?;
        Ok(Self {
            socket,
            interface_index,
        })
    }

    /// False if the interface is down, has no carrier or was deleted. True if its driver cannot tell.
    pub fn is_present(&self) -> bool {
        let Ok(name) = netdevice::index_to_name(&self.socket, self.interface_index) else {
            return false;
        };
        // The `cmd` and `data` fields of `struct ethtool_value`.
        let mut value = [ETHTOOL_GLINK, 0];
        let mut request = libc::ifreq {
            ifr_name: std::array::from_fn(|index| {
                *name.as_bytes().get(index).unwrap_or(&0) as c_char
            }),
            ifr_ifru: libc::__c_anonymous_ifr_ifru {
                ifru_data: value.as_mut_ptr().cast(),
            },
        };
        // SAFETY: `request` holds a terminated name and points to `value`, which outlives the call.
        let status = unsafe {
            libc::ioctl(
                self.socket.as_raw_fd(),
                libc::SIOCETHTOOL as _,
                &raw mut request,
            )
        };
        status != 0 || value[1] != 0
    }
}
