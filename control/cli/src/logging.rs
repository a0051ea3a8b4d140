//! Logging to standard error, filtered by `RNIC_LOG`.

use anyhow::Context;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Sends this process's `tracing` events to standard error.
pub fn install_subscriber() -> anyhow::Result<()> {
    let directives = std::env::var("RNIC_LOG").ok().filter(|v| !v.is_empty());
    let filter: Targets = directives
        .as_deref()
        .unwrap_or("info")
        .parse()
        .context("RNIC_LOG: expected a level such as `debug`, or `warn,rnic_attach=debug`")?;
    let format_layer = tracing_subscriber::fmt::layer()
        .with_writer(|| rnic_os::log::Writer)
        .with_ansi(false)
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(format_layer)
        .with(filter)
        .init();
    Ok(())
}
