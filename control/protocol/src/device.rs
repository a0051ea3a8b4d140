//! What an application and an RNIC exchange when a session is opened.

use std::net::IpAddr;

use rnic_config::{Config, HostNetworkRequest, IpNet};
use rnic_queues::{DOORBELL_SLOTS, MAX_COMPLETIONS, MAX_DEPTH, MAX_INLINE, MAX_SGES};
use serde::{Deserialize, Serialize};

/// The heap bytes that reported counts assume for each QP, CQ or SRQ: a QP of 128 sends with 256
/// inline bytes and 128 receives, a CQ of 1,024 CQEs, or an SRQ of 256 WQEs. Each WQE has 8 SGEs.
const TYPICAL_QUEUE_BYTES: usize = 64 << 10;

/// An MR's mapping guard has a cache line, another for each shard, and two bits for each page.
const GUARD_LINE_BYTES: usize = 64;
const MR_BYTES_PER_GUARD_BYTE: u64 = 4 * 4096;

// Upper bounds on the heap bytes of one entry of each kind of ring.
const MAX_SEND_WQE_BYTES: usize = 64 + MAX_INLINE;
const MAX_RECEIVE_WQE_BYTES: usize = 16 + 16 * MAX_SGES;
const MAX_CQE_BYTES: usize = 32;

/// An application that opens a session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientInfo {
    /// The name shown in statistics.
    pub name: String,
    /// The process ID.
    pub pid: u32,
    /// Whether it runs as the RNIC's user, and so may inspect the RNIC and bind ports below 1024.
    pub is_owner: bool,
    /// Present if it was started with `--network host`.
    pub host_network: Option<HostNetworkRequest>,
    /// The application's limits.
    pub limits: Limits,
}

impl ClientInfo {
    /// Describes the calling process, as the RNIC's owner.
    pub fn for_current_process(limits: Limits) -> Self {
        let program = std::env::current_exe().unwrap_or_default();
        Self {
            name: program
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            pid: std::process::id(),
            is_owner: true,
            host_network: None,
            limits,
        }
    }
}

/// The constant attributes of an RNIC.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    /// The node GUID: the EUI-64 of the MAC address.
    pub guid: u64,
    /// The LID. It identifies the RNIC within its IPv4 subnet, or else only to its own applications.
    pub lid: u16,
    /// The LID of the RNIC's applications that differ from this one in `uses_host_network`.
    #[serde(default)]
    pub alternate_lid: Option<u16>,
    /// Whether the application uses the kernel's network. `addresses` are then the host's, as of the
    /// start of its session.
    #[serde(default)]
    pub uses_host_network: bool,
    /// The number of shards.
    pub shards: usize,
    /// The port's IP addresses. Loopback addresses are also usable.
    pub addresses: Vec<IpNet>,
    /// The maximum payload of a datagram in bytes (`active_mtu`).
    #[serde(default)]
    pub datagram_mtu: u32,
    /// The application's limits.
    pub limits: Limits,
}

impl Device {
    /// Returns the EUI-64 of `mac`.
    pub fn derive_guid([a, b, c, d, e, f]: [u8; 6]) -> u64 {
        u64::from_be_bytes([a ^ 2, b, c, 0xFF, 0xFE, d, e, f])
    }

    /// Derives a locally administered MAC address from `address`, so that neighbor caches remain valid
    /// across a restart.
    pub fn derive_mac(address: IpAddr) -> [u8; 6] {
        match address {
            IpAddr::V4(v4) => {
                let [a, b, c, d] = v4.octets();
                [0x02, 0x72, a, b, c, d]
            }
            IpAddr::V6(v6) => {
                let mut mac = [0x06, 0, 0, 0, 0, 0];
                for (index, octet) in v6.octets().into_iter().rev().enumerate() {
                    mac[5 - index % 5] ^= octet.rotate_left((index / 5) as u32 * 3);
                }
                mac
            }
        }
    }
}

/// The limits of one application. The counts and totals are quotas, which may be lowered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// The maximum number of PDs.
    pub pds: u32,
    /// The maximum number of MRs.
    pub regions: u32,
    /// The maximum number of MWs.
    pub windows: u32,
    /// The maximum number of CQs.
    pub cqs: u32,
    /// The maximum number of SRQs.
    pub srqs: u32,
    /// The maximum number of QPs.
    pub qps: u32,
    /// The maximum number of endpoints, including pending connection requests.
    pub endpoints: u32,
    /// The maximum total size of all MRs, and so of one MR, in bytes.
    pub region_size: u64,
    /// The maximum total size of all queues in bytes.
    pub queue_memory: usize,
    /// The maximum number of WQEs in a send or receive queue.
    pub queue_depth: u32,
    /// The maximum number of WQEs in an SRQ.
    pub srq_depth: u32,
    /// The maximum number of CQEs in a CQ.
    pub cq_depth: u32,
    /// The maximum number of SGEs in a work request.
    pub sges: u32,
    /// The maximum inline payload in bytes.
    pub inline: u32,
    /// The maximum message size in bytes.
    pub message_size: u32,
    /// The maximum IRD: inbound Reads and atomics on one connection.
    pub ird: u16,
    /// The maximum ORD: outstanding outbound Reads and atomics on one connection.
    pub ord: u16,
}

impl Limits {
    /// The highest limits that an RNIC with `config` supports.
    pub fn new(config: &Config) -> Self {
        Self {
            pds: 1 << 18,
            regions: 1 << 20,
            windows: 1 << 18,
            cqs: 1 << 19,
            srqs: 1 << 16,
            qps: DOORBELL_SLOTS,
            endpoints: 1 << 19,
            region_size: 1 << 47,
            queue_memory: 16 << 30,
            queue_depth: MAX_DEPTH,
            srq_depth: MAX_DEPTH,
            cq_depth: MAX_COMPLETIONS,
            sges: MAX_SGES as u32,
            inline: MAX_INLINE as u32,
            message_size: 1 << 31,
            ird: config.rdma.max_ird,
            ord: config.rdma.max_ord,
        }
    }

    /// Returns the size of a heap for the mapping guards of all MRs, with as much again for
    /// fragmentation.
    pub fn get_guard_heap_len(&self, shard_count: usize) -> usize {
        let line_bytes = self.regions as usize * (2 + shard_count) * GUARD_LINE_BYTES;
        2 * (line_bytes + (self.region_size / MR_BYTES_PER_GUARD_BYTE) as usize)
    }

    /// Lowers each limit to what a queue heap of `heap_len` bytes holds.
    ///
    /// The result is what the device reports. It is not enforced, because a heap holds more queues
    /// that are smaller than the 64 KiB that it assumes.
    pub fn fit_to_heap(self, heap_len: usize, shard_count: usize) -> Self {
        // An eighth is left for doorbells and objects of other kinds, such as the QPs' CQs.
        let usable_len = heap_len - heap_len / 8;
        let fit_count = |limit: u32, bytes| (limit as usize).min(usable_len / bytes) as u32;
        // Depths are rounded up to a power of two.
        let fit_depth = |limit, bytes| 1 << fit_count(limit, bytes).max(1).ilog2();
        Self {
            regions: fit_count(self.regions, (1 + shard_count) * GUARD_LINE_BYTES),
            region_size: (self.region_size).min(usable_len as u64 * MR_BYTES_PER_GUARD_BYTE),
            cqs: fit_count(self.cqs, TYPICAL_QUEUE_BYTES),
            srqs: fit_count(self.srqs, TYPICAL_QUEUE_BYTES),
            qps: fit_count(self.qps, TYPICAL_QUEUE_BYTES),
            queue_memory: heap_len,
            queue_depth: fit_depth(self.queue_depth, MAX_SEND_WQE_BYTES + MAX_RECEIVE_WQE_BYTES),
            srq_depth: fit_depth(self.srq_depth, MAX_RECEIVE_WQE_BYTES),
            cq_depth: fit_depth(self.cq_depth, MAX_CQE_BYTES),
            ..self
        }
    }
}
