//! The RNIC's log on standard error. It has warnings, or the levels that `RNIC_LOG` selects.

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::call::log_once;

pub fn start() {
    let directives = std::env::var("RNIC_LOG")
        .ok()
        .filter(|value| !value.is_empty());
    let parsed = directives.and_then(|directives| {
        let parsed = directives.parse::<Targets>();
        parsed
            .map_err(|why| log_once(format_args!("RNIC_LOG: {why}")))
            .ok()
    });
    let filter = parsed.unwrap_or_else(|| Targets::new().with_default(Level::WARN));
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(|| rnic_os::log::Writer)
        .with_ansi(false)
        .log_internal_errors(false);
    // This library has its own copy of `tracing`, so a program's subscriber is not touched.
    let _ = tracing_subscriber::registry()
        .with(layer.with_filter(filter))
        .try_init();
}
