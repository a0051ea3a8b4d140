//! `[attach]`: the socket through which applications use `rnic run`, and their quotas.

use std::path::PathBuf;

use serde::Deserialize;

use crate::Error;
use crate::value::{self, check_range};

/// The `[attach]` section.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AttachConfig {
    /// The socket's path. Defaults to the user's socket, or to the system-wide one if `group` is
    /// set.
    pub socket: Option<PathBuf>,
    /// The name or GID of a group whose members may also attach.
    pub group: Option<String>,
    /// The maximum number of attached applications.
    pub max_applications: usize,
    /// The maximum number of QPs for each application. Also limits its other queues and its
    /// endpoints.
    pub max_queue_pairs: u32,
    /// The maximum number of MRs for each application. Also limits its MWs and its PDs.
    pub max_regions: u32,
    /// The maximum bytes of registered memory for each application.
    #[serde(deserialize_with = "value::deserialize_size")]
    pub max_registered: usize,
    /// The maximum bytes of queue memory for each application.
    #[serde(deserialize_with = "value::deserialize_size")]
    pub max_queue_memory: usize,
}

impl Default for AttachConfig {
    fn default() -> Self {
        Self {
            socket: None,
            group: None,
            max_applications: 256,
            max_queue_pairs: 65_536,
            max_regions: 131_072,
            max_registered: 256 << 30,
            max_queue_memory: 8 << 30,
        }
    }
}

impl AttachConfig {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_range("attach.max_applications", self.max_applications, 1..=4096)?;
        check_range("attach.max_queue_pairs", self.max_queue_pairs, 1..=1 << 18)?;
        check_range("attach.max_regions", self.max_regions, 1..=1 << 20)?;
        check_range("attach.max_registered", self.max_registered, 1..=1 << 46)?;
        check_range(
            "attach.max_queue_memory",
            self.max_queue_memory,
            4 << 20..=16 << 30,
        )
    }
}
