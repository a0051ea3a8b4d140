//! The interface between the poll loop and a workload.

use anyhow::Result;

use super::connector::Connector;
use super::meter::Meter;
use crate::report::ResourceUsage;

/// Starts a workload's operations and tracks their confirmation.
pub trait OperationSource {
    /// Polls the CQ, and returns whether there was any completion.
    fn poll(&mut self) -> Result<bool>;
    /// Confirms the operations that [`Self::poll`] completed, and starts those that are due.
    fn advance(&mut self, meter: &mut Meter, connector: &mut Connector) -> Result<()>;
    fn resource_usage(&self) -> ResourceUsage;
}
