//! `[dataplane]`: the shards and their cores.

use serde::Deserialize;

use crate::Error;
use crate::value::check_range;

/// The behavior of a shard that has no work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Idle {
    /// Keeps polling, for the lowest latency.
    Spin,
    /// Blocks until there is work.
    Sleep,
}

/// The `[dataplane]` section.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DataplaneConfig {
    /// The core of each shard. If empty, there is one unpinned shard.
    pub cores: Vec<usize>,
    /// See [`Self::idle_mode`].
    pub idle: Option<Idle>,
    /// The maximum number of concurrent connections on each shard.
    pub max_connections: usize,
}

impl Default for DataplaneConfig {
    fn default() -> Self {
        Self {
            cores: Vec::new(),
            idle: None,
            max_connections: 131_072,
        }
    }
}

impl DataplaneConfig {
    /// The maximum number of shards.
    pub const MAX_SHARDS: usize = 64;

    /// The number of shards.
    pub fn shards(&self) -> usize {
        self.cores.len().max(1)
    }

    /// Returns `idle`, which defaults to `Spin` for pinned shards and to `Sleep` for an unpinned
    /// one.
    pub fn idle_mode(&self) -> Idle {
        self.idle.unwrap_or(if self.cores.is_empty() {
            Idle::Sleep
        } else {
            Idle::Spin
        })
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let (count, max) = (self.cores.len(), Self::MAX_SHARDS);
        if count > max {
            let message = format!("expected at most {max} cores, found {count}");
            return Err(Error::at("dataplane.cores", message));
        }
        for (index, core) in self.cores.iter().enumerate() {
            if self.cores[..index].contains(core) {
                let message = format!("core {core} is listed twice; expected one for each shard");
                return Err(Error::at("dataplane.cores", message));
            }
        }
        check_range(
            "dataplane.max_connections",
            self.max_connections,
            1..=1 << 22,
        )
    }
}
