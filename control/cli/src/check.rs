//! `rnic check`: validates a configuration and the host as `rnic run` does, without starting an
//! RNIC.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use rnic_config::Config;

#[derive(clap::Args)]
pub struct Args {
    /// The configuration file
    config: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = load_config(&args.config)?;
    let (file, summary) = (args.config.display(), format_summary(&config));
    writeln!(io::stdout(), "{file}: ok: {summary}")?;
    Ok(ExitCode::SUCCESS)
}

/// Loads `file`, and checks that this host meets its requirements.
pub fn load_config(file: &Path) -> anyhow::Result<Config> {
    let config = Config::load(file)?;
    rnic_node::check_host(&config)?;
    Ok(config)
}

/// Summarizes the port, the shards and the target of `config` in one line.
pub fn format_summary(config: &Config) -> String {
    let mut parts = vec![match &config.port {
        Some(port) if config.has_socket_port() => {
            let addresses: Vec<_> = port.address.iter().map(ToString::to_string).collect();
            match addresses[..] {
                [] => "the kernel's sockets, at all of the host's addresses".to_owned(),
                _ => format!("the kernel's sockets, at {}", addresses.join(" and ")),
            }
        }
        Some(port) => {
            let addresses: Vec<_> = port.address.iter().map(ToString::to_string).collect();
            let (kind, device, mtu) = (port.kind, &port.device, port.mtu);
            format!("{kind} {device:?}, {}, MTU {mtu}", addresses.join(" and "))
        }
        None => "no external port".to_owned(),
    }];
    parts.push(match config.dataplane.cores.as_slice() {
        [] => "one unpinned shard".to_owned(),
        [core] => format!("one shard on core {core}"),
        cores => format!("shards on cores {cores:?}"),
    });
    if let Some(target) = &config.target {
        parts.push(format!("target on port {}", target.port));
    }
    parts.join(", ")
}
