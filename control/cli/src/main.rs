//! The `rnic` command. Each subcommand is a module with its `Args` and a `run`.

mod capture;
mod check;
mod demo;
mod exec;
mod inspect;
mod load;
mod logging;
mod manual;
mod metrics;
mod panics;
mod pcap;
mod query;
mod run;
mod signals;
mod stat;
mod tables;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// An RDMA network card in software: iWARP over DPDK
#[derive(Parser)]
#[command(name = "rnic", version, after_long_help = ENVIRONMENT)]
enum Command {
    /// Run verified RDMA traffic between two pinned processes, and print latency histograms
    Demo(demo::Args),
    /// Run the dataplane until SIGINT or SIGTERM
    Run(run::Args),
    /// Validate a configuration file, and check that this host meets its requirements
    Check(check::Args),
    /// Generate load on a target, and report throughput and latency
    Load(Box<load::Args>),
    /// Run a libibverbs or librdmacm program on rnic
    Exec(exec::Args),
    /// Show a running RNIC's port, shards, applications, connections and failures
    Stat(stat::Args),
    /// Write a running RNIC's frames to a pcap file
    Capture(capture::Args),
    /// Read a remote RNIC's state over the data network
    Query(query::Args),
    /// Print a shell's completion script
    Completions(manual::CompletionsArgs),
    /// Write the manual pages
    #[command(hide = true)]
    Man(manual::ManArgs),
}

const ENVIRONMENT: &str = "\
Environment:
  RNIC_LOG          Filter for the log on standard error: a level, or warn,rnic_attach=debug [default: info]
  RNIC_SOCKET       The socket of the running dataplane
  RNIC_RUNTIME_DIR  The directory for this user's sockets";

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        logging::install_subscriber()?;
        match self {
            Self::Demo(args) => demo::run(args),
            Self::Run(args) => run::run(args),
            Self::Check(args) => check::run(args),
            Self::Load(args) => load::run(*args),
            Self::Exec(args) => exec::run(args),
            Self::Stat(args) => stat::run(args),
            Self::Capture(args) => capture::run(args),
            Self::Query(args) => query::run(args),
            Self::Completions(args) => manual::print_completions(args),
            Self::Man(args) => manual::write_man_pages(args),
        }
    }
}

fn main() -> ExitCode {
    panics::install_hook();
    Command::parse().run().unwrap_or_else(|error| {
        // A reader that closes the pipe early, such as `head`, is not an error.
        let kind = error.downcast_ref().map(io::Error::kind);
        if kind == Some(io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        rnic_os::log::flush();
        let _ = writeln!(io::stderr(), "rnic: {error:#}");
        ExitCode::FAILURE
    })
}
