//! The parameters of the network layer. The caller validates them.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

/// RoCEv2's UDP port.
pub const ROCE_PORT: u16 = 4791;

/// The parameters that all links of one RNIC share.
#[derive(Clone, Debug, PartialEq)]
pub struct LinkParams {
    /// The number of links to create, from 1 to 64.
    pub shard_count: usize,
    /// The port's IP addresses with their prefix lengths. Empty if there is no port.
    pub addresses: Vec<IpNet>,
    /// Default gateways: at most one for each IP version.
    pub gateways: Vec<IpAddr>,
    /// The port's MTU: the maximum length of an IP packet.
    pub mtu: usize,
    /// The 802.1Q VLAN ID of received and transmitted frames.
    pub vlan: Option<u16>,
    /// Whether UDP datagrams to [`ROCE_PORT`] are delivered.
    pub accepts_datagrams: bool,
    /// Fault injection on received frames.
    pub faults: Option<FaultParams>,
}

impl Default for LinkParams {
    /// One shard with loopback addresses only.
    fn default() -> Self {
        Self {
            shard_count: 1,
            addresses: Vec::new(),
            gateways: Vec::new(),
            mtu: 1500,
            vlan: None,
            accepts_datagrams: false,
            faults: None,
        }
    }
}

/// The faults to inject into received frames. Probabilities range from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FaultParams {
    /// The seed of the random generator that selects frames.
    pub seed: u64,
    /// The probability that a frame is dropped.
    pub drop: f64,
    /// The probability that a frame is delayed past later frames.
    pub reorder: f64,
    /// The probability that a frame is delivered twice.
    pub duplicate: f64,
    /// The probability that one bit of a frame is flipped.
    pub corrupt: f64,
    /// The delay added to every frame.
    pub delay: Duration,
}
