//! Flow steering: maps each TCP flow to the shard that owns it.

use std::net::{IpAddr, SocketAddr};

use crate::device::Rss;
use crate::ip::IpPacket;

/// The length of the longest hash input: two IPv6 addresses and two ports.
const MAX_TUPLE_LEN: usize = 36;

pub struct Steering {
    shard_count: usize,
    key: [u64; 4],
    rss: Option<Toeplitz>,
}

impl Steering {
    /// Uses `rss` only if its highest queue index is `shard_count - 1`.
    pub fn new(shard_count: usize, rss: Option<&Rss>, key: [u64; 4]) -> Self {
        let matches_shards = |rss: &&Rss| {
            rss.table.iter().max().map(|&last| usize::from(last) + 1) == Some(shard_count)
        };
        Self {
            shard_count,
            key,
            rss: rss.filter(matches_shards).map(Toeplitz::new),
        }
    }

    /// Returns the shard that owns a TCP segment from the port.
    #[inline(always)]
    pub fn steer_packet(&self, ip: &IpPacket) -> usize {
        let (remote, local) = ip.endpoints();
        self.steer_remote_flow(local, remote)
    }

    /// Returns the shard that owns a flow through the port.
    #[inline(always)]
    pub fn steer_remote_flow(&self, local: SocketAddr, remote: SocketAddr) -> usize {
        match &self.rss {
            Some(rss) => rss.select_queue(remote, local),
            None => self.steer_local_flow(local, remote),
        }
    }

    /// Returns the shard that the software hash selects. The hash is symmetric, so one shard owns
    /// both ends of a loopback connection.
    #[inline(always)]
    pub fn steer_local_flow(&self, first: SocketAddr, second: SocketAddr) -> usize {
        let [a, b, c, d] = self.key;
        let hash_endpoint = |endpoint: SocketAddr| {
            let address = match endpoint.ip() {
                IpAddr::V4(v4) => v4.to_bits().into(),
                IpAddr::V6(v6) => mix((v6.to_bits() >> 64) as u64 ^ a, v6.to_bits() as u64 ^ b),
            };
            mix(address ^ c, u64::from(endpoint.port()) ^ d)
        };
        let hash = mix(
            hash_endpoint(first).wrapping_add(hash_endpoint(second)),
            a | 1,
        );
        ((u128::from(hash) * self.shard_count as u128) >> 64) as usize
    }
}

#[inline]
fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    product as u64 ^ (product >> 64) as u64
}

/// The port's RSS hash. It is linear, so each input byte's contribution comes from a lookup table.
struct Toeplitz {
    byte_hashes: Vec<[u32; 256]>,
    table: Vec<u16>,
}

impl Toeplitz {
    fn new(rss: &Rss) -> Self {
        let hash_bytes_at = |position: usize| {
            let byte = |offset: usize| rss.key.get(position + offset).copied().unwrap_or(0);
            let window = u64::from_be_bytes(std::array::from_fn(byte));
            std::array::from_fn(|value| {
                let set = (0..8).filter(|bit| value & (0x80 >> bit) != 0);
                set.fold(0, |hash, bit| hash ^ (window << bit >> 32) as u32)
            })
        };
        Self {
            byte_hashes: (0..MAX_TUPLE_LEN).map(hash_bytes_at).collect(),
            table: rss.table.clone(),
        }
    }

    fn hash(&self, source: SocketAddr, destination: SocketAddr) -> u32 {
        let (mut hash, mut byte_hashes) = (0, self.byte_hashes.iter());
        let mut add = |bytes: &[u8]| {
            for (&byte, byte_hashes) in bytes.iter().zip(&mut byte_hashes) {
                hash ^= byte_hashes[usize::from(byte)];
            }
        };
        for endpoint in [source, destination] {
            match endpoint.ip() {
                IpAddr::V4(v4) => add(&v4.octets()),
                IpAddr::V6(v6) => add(&v6.octets()),
            }
        }
        add(&source.port().to_be_bytes());
        add(&destination.port().to_be_bytes());
        hash
    }

    fn select_queue(&self, source: SocketAddr, destination: SocketAddr) -> usize {
        let entry = self.hash(source, destination) % self.table.len() as u32;
        self.table[entry as usize].into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The key and two flows of Microsoft's "Verifying the RSS Hash Calculation".
    #[test]
    fn toeplitz_matches_published_vectors() {
        let key = [
            0x6d5a56da255b0ec2_u64,
            0x4167253d43a38fb0,
            0xd0ca2bcbae7b30b4,
            0x77cb2da38030f20c,
            0x6a42b73bbeac01fa,
        ];
        let rss = Toeplitz::new(&Rss {
            key: key.map(u64::to_be_bytes).concat(),
            table: vec![0],
        });
        let hash = |from: &str, to: &str| rss.hash(from.parse().unwrap(), to.parse().unwrap());
        assert_eq!(hash("66.9.149.187:2794", "161.142.100.80:1766"), 0x51ccc178);
        assert_eq!(
            hash("[3ffe:2501:200:1fff::7]:2794", "[3ffe:2501:200:3::1]:1766"),
            0x40207d3d
        );
    }
}
