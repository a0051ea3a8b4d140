//! The entry point of the safe API.

use std::path::Path;

use crate::{Result, raw};

/// An RNIC, with one protection domain for all of the program's buffers and connections.
#[derive(Clone)]
pub struct Rnic(pub(crate) raw::Pd);

impl Rnic {
    /// Embeds an RNIC if `RNIC_CONFIG` names a configuration, and otherwise attaches to the running one.
    pub fn open() -> Result<Self> {
        Self::over(&raw::Rnic::open()?)
    }

    /// Starts an RNIC in this process. It stops when all handles to it have been dropped.
    #[cfg(feature = "embedded")]
    pub fn embed(config: &crate::Config) -> Result<Self> {
        Self::over(&raw::Rnic::embed(config)?)
    }

    /// Attaches to the RNIC that serves at `socket`.
    pub fn attach(socket: &Path) -> Result<Self> {
        Self::over(&raw::Rnic::attach(socket)?)
    }

    /// Creates a new PD on `rnic`. The peers of one PD cannot access the memory of another.
    pub fn over(rnic: &raw::Rnic) -> Result<Self> {
        rnic.create_pd().map(Self)
    }

    /// Returns the [`raw`] handle of the same RNIC.
    pub fn raw(&self) -> raw::Rnic {
        self.0.rnic()
    }
}
