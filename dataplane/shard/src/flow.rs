//! The addresses that identify a connection.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, SocketAddr};

/// A connection's 4-tuple.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Flow {
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

impl Flow {
    /// Converts IPv4-mapped addresses to IPv4, and clears IPv6 scope IDs and flow labels, so that
    /// the result equals the flow of a received packet.
    pub fn new(local: SocketAddr, remote: SocketAddr) -> Self {
        let normalize = |addr: SocketAddr| SocketAddr::new(addr.ip().to_canonical(), addr.port());
        Self {
            local: normalize(local),
            remote: normalize(remote),
        }
    }

    /// Returns the flow of the peer's endpoint.
    pub fn to_reversed(self) -> Self {
        Self {
            local: self.remote,
            remote: self.local,
        }
    }
}

impl Hash for Flow {
    /// Hashes the remote address and both ports, which a peer controls. An IPv4 flow is one `u64`.
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let ports = u64::from(self.local.port()) << 16 | u64::from(self.remote.port());
        match self.remote.ip() {
            IpAddr::V4(ip) => state.write_u64(ports << 32 | u64::from(ip.to_bits())),
            IpAddr::V6(ip) => (ip.to_bits(), ports).hash(state),
        }
    }
}
