//! The interface's identity on the network. It is constant after creation.

use crate::addresses::Addresses;
use crate::ethernet::L2Address;

/// The layer 2 address, MTU and IP addresses of the port.
pub struct Interface {
    pub l2_address: L2Address,
    pub mtu: u16,
    pub addresses: Addresses,
}
