//! Safe types for DPDK ports and their queues.
//!
//! [`Port::open`] initializes DPDK on first use. It returns a [`Port`], which reports the device's
//! state, and the queues as an `rnic_link::Port`.
//!
//! Each port has one thread that sets up, monitors and closes the device. Any thread may poll a
//! queue. The device is closed when the port and all of its queues have been dropped.
//!
//! Code that is specific to a DPDK driver is in `drivers/`, one module for each.

mod access;
mod carrier;
mod counters;
mod drivers;
mod eal;
mod error;
mod ethdev;
mod event;
mod gather;
mod handle;
mod log;
mod params;
mod pool;
mod port;
mod port_buffer;
mod profile;
mod queue_lock;
mod receive;
mod setup;
mod supervisor;
mod transmit;

pub use counters::Counters;
pub use drivers::{MemifSocket, get_af_xdp_umem_size};
pub use error::{Error, Parameter};
pub use event::PortEvent;
pub use params::{MemifRole, PortKind, PortParams};
pub use port::Port;

/// The maximum number of frames in one RX burst, and the number that triggers a TX burst.
const BURST_SIZE: usize = 32;
