//! The flags that select the running RNIC to inspect.

use std::path::PathBuf;

use anyhow::Result;
use rnic_api::raw::Rnic;

#[derive(clap::Args)]
pub struct RnicSelector {
    /// Select the RNIC that runs in the process with this PID [default: the RNIC that programs
    /// attach to]
    #[arg(long, conflicts_with = "socket")]
    pid: Option<u32>,
    /// Select the RNIC that listens on this socket
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

impl RnicSelector {
    pub fn attach(self) -> Result<Rnic> {
        let socket = self
            .socket
            .map_or_else(|| rnic_attach::find_socket_to_inspect(self.pid), Ok)?;
        Ok(Rnic::attach_to_inspect(&socket)?)
    }
}
