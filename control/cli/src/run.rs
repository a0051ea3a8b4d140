//! `rnic run`: the dataplane process.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use rnic_api::raw::{Node, Rnic};

use crate::{check, metrics, signals};

#[derive(clap::Args)]
pub struct Args {
    /// The configuration file [default: an RNIC for this user, with no external port]
    config: Option<PathBuf>,
    /// Run as the private dataplane of `rnic exec`, which exits after its last program
    #[arg(long, hide = true, conflicts_with = "config")]
    private: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    rnic_attach::raise_descriptor_limit();
    if args.private {
        // SAFETY: this process has not yet started a thread or opened a file.
        unsafe { rnic_attach::run_private() }?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut signals = signals::register_iterator()?;
    let config = args
        .config
        .as_deref()
        .map(check::load_config)
        .transpose()?
        .unwrap_or_default();
    let node = Node::open(&config)?;
    let target = config
        .target
        .as_ref()
        .map(|target| rnic_load::start_target(&Rnic::on(&node)?, target));
    let running = node.run(target.transpose()?.unwrap_or_default())?;
    let server = rnic_attach::serve(&node)?;
    if let Some(metrics) = &config.metrics {
        metrics::start_exporter(Rnic::on(&node)?, metrics.listen)?;
    }

    // The startup log precedes the ready line.
    rnic_os::log::flush();
    let (summary, socket) = (check::format_summary(&config), server.socket().display());
    // A closed stdout must not stop the dataplane.
    let _ = writeln!(
        io::stdout(),
        "rnic: ready: {summary}; programs attach at {socket}"
    );
    sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
    signals.forever().next();

    tracing::info!("closing connections");
    drop((server, running));
    Ok(ExitCode::SUCCESS)
}
