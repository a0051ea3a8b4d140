//! The network layer: Ethernet, ARP and NDP, IP, checksums, and flow steering between shards. It
//! runs on any port that implements [`DeviceRx`] and [`DeviceTx`].
//!
//! [`create_links`] creates a [`Link`] for each shard. In each poll iteration the shard calls
//! [`Link::receive`], sends through the [`Transmitter`] on routes that pass [`Transmitter::check_route`],
//! and then calls [`Transmitter::flush`]. The link itself answers ARP, neighbor solicitations and
//! ICMP echo requests.

#![deny(unsafe_code)]

mod addresses;
mod capture;
pub mod checksum;
mod counters;
mod device;
mod discovery;
mod egress;
mod ethernet;
mod exception_path;
mod faults;
mod gro;
mod gso;
mod handoff;
mod icmp;
mod interface;
mod ip;
mod link;
mod membership;
mod neighbors;
mod params;
mod receive;
mod route;
mod steering;
#[cfg(feature = "testing")]
pub mod testing;
mod transmitter;

pub use addresses::{Addresses, RouteError};
pub use capture::{Capture, CapturedFrame};
pub use counters::{Counters, DropCause};
pub use device::{
    Device, DeviceRx, DeviceTx, Port, PortCapabilities, Rss, RxChecksum, TcpOffload, TxBuffer,
    TxFrame, stage_frames,
};
pub use link::{Link, create_links};
pub use params::{FaultParams, LinkParams, ROCE_PORT};
pub use receive::Packet;
pub use route::{Route, RouteStatus};
pub use transmitter::Transmitter;
