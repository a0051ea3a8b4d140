//! The result of opening a session.

use rnic_queues::{AppId, BlockLayout, DoorbellLayout};
use rnic_shard::ShardParams;
use rnic_shard::socket::SocketParams;
use serde::{Deserialize, Serialize};

use crate::device::{Device, Limits};

/// What an application needs before its first request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionInfo {
    /// The application's ID.
    pub app: AppId,
    /// The device attributes, with this application's limits.
    pub device: Device,
    /// The application's doorbell for each shard.
    pub doorbells: Vec<DoorbellLayout>,
    /// Present if the application runs a local shard.
    pub local_shard: Option<LocalShardInfo>,
}

/// What a program needs to run its local shard. That shard's index is the number of the RNIC's
/// shards, and its doorbell is the last in [`SessionInfo::doorbells`](crate::SessionInfo).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalShardInfo {
    /// The shard's parameters.
    pub params: ShardParams,
    /// Present if the shard also runs the program's connections on the kernel's TCP.
    pub sockets: Option<SocketParams>,
    /// The quotas that the program applies to its MRs and MWs.
    pub quotas: Limits,
    /// Where it publishes the shard's message counters.
    pub counters: BlockLayout,
    /// Where it publishes [`MemoryRegistry::get_usage`](crate::MemoryRegistry::get_usage).
    pub memory_usage: BlockLayout,
    /// Its [`AtomicLock`](rnic_queues::AtomicLock).
    pub atomic_lock: BlockLayout,
}
