//! The parameters of [`Port::open`](crate::Port::open).

/// Selects the DPDK driver, and the meaning of [`PortParams::device`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortKind {
    /// Shared memory to one other process. `device` is the path of the control socket.
    Memif(MemifRole),
    /// A packet socket. `device` is an existing interface.
    AfPacket,
    /// An AF_XDP socket. `device` is an existing interface.
    AfXdp,
    /// A new tap interface named `device`.
    Tap {
        /// The MAC address of the kernel's side of the interface.
        kernel_mac: [u8; 6],
    },
    /// A NIC bound to vfio-pci or uio. `device` is its address, such as `0000:3b:00.0`.
    Pci,
    /// Any virtual device. `device` is a DPDK device string.
    Vdev,
}

/// The end of a memif link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemifRole {
    /// Listens on the control socket.
    Server,
    /// Connects to the control socket, and retries until a server accepts.
    Client,
}

/// Describes the port to open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortParams {
    /// The driver.
    pub kind: PortKind,
    /// Identifies the device, in the form that `kind` specifies.
    pub device: String,
    /// The maximum size of an IP packet.
    pub mtu: u16,
    /// The MAC address to receive on. `None` selects the device's own.
    pub mac: Option<[u8; 6]>,
    /// Whether to receive all multicast frames, as IPv6 neighbor discovery requires.
    pub receives_multicast: bool,
    /// Descriptors in each RX and TX ring: a power of two. `None` selects the driver's default.
    pub ring_size: Option<u16>,
    /// mbufs for each queue, RX and TX together. `None` derives the count from the ring sizes.
    pub buffer_count: Option<usize>,
    /// Whether mbufs are allocated from hugepages.
    pub uses_hugepages: bool,
    /// Whether to enable the checksum and segmentation offloads that the device supports.
    pub uses_offloads: bool,
    /// Whether to copy DPDK's log to standard error.
    pub prints_dpdk_log: bool,
}
