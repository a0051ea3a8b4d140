//! `rnic exec`: executes a program with the verbs library preloaded.

mod faults;
mod library;
mod middleware;
mod recorder;
mod runtime_file;
mod sanitizers;
mod summary;
mod supervisor;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{self, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::Context;
use rnic_config::{Config, HostNetworkRequest};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Network {
    /// The kernel's TCP and UDP, at this host's own addresses
    Host,
}

#[derive(clap::Args)]
pub struct Args {
    /// Embed an RNIC with this configuration in the program. Without it, the program attaches to
    /// the running dataplane, and a private one is started if there is none
    #[arg(long, value_name = "CONFIG")]
    config: Option<PathBuf>,
    /// Let the program reach other machines, and be reached by them [default: only this machine,
    /// unless the RNIC has a port]
    #[arg(long)]
    network: Option<Network>,
    /// Add N to each TCP and UDP port number that RDMA uses. Every host needs the same value
    #[arg(long, value_name = "N", requires = "network")]
    port_offset: Option<u16>,
    /// Reject what an iWARP adapter would reject, and log the reason. Implies --iwarp
    #[arg(long)]
    strict: bool,
    /// Report the device as iWARP. perftest and libfabric need this if the peer is not rnic
    #[arg(long)]
    iwarp: bool,
    /// Report the device as RoCE, which is the default
    #[arg(long, conflicts_with_all = ["strict", "iwarp"])]
    roce: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
    #[command(flatten)]
    supervisor: supervisor::SupervisorArgs,
    #[command(flatten)]
    faults: faults::FaultArgs,
}

/// The program replaces this process, unless a flag needs it as a supervisor.
pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    // Unlike `env::current_exe`, this needs no /proc.
    let rnic = fs::canonicalize(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()))
        .context("cannot get the path of the rnic executable")?;
    let (program, arguments) = args.command.split_first().context("no program")?;
    let mut command = Command::new(program);
    command.args(arguments);

    let mut preload = library::find_library(&rnic)?.into_os_string();
    // Existing entries stay first, because sanitizers require that.
    if let Some(mut existing) = env::var_os("LD_PRELOAD") {
        existing.push(":");
        existing.push(preload);
        preload = existing;
    }
    command.env("LD_PRELOAD", preload);
    for (name, is_enabled) in [("RNIC_STRICT", args.strict), ("RNIC_IWARP", args.iwarp)] {
        if is_enabled {
            command.env(name, "1");
        } else if args.roce {
            command.env_remove(name);
        }
    }

    command.envs(middleware::list_missing_variables());
    command.envs(sanitizers::list_variables());
    command.envs(args.faults.to_variable());

    let mut host_network = HostNetworkRequest::from_environment()?;
    if let Some(Network::Host) = args.network {
        let port_offset = args.port_offset;
        let request = host_network.insert(HostNetworkRequest { port_offset });
        request.check_port(None)?;
        command.env(HostNetworkRequest::NETWORK_VARIABLE, "host");
        match port_offset {
            Some(offset) => {
                command.env(HostNetworkRequest::PORT_OFFSET_VARIABLE, offset.to_string())
            }
            None => command.env_remove(HostNetworkRequest::PORT_OFFSET_VARIABLE),
        };
    }

    let config = (args.config).or_else(|| env::var_os("RNIC_CONFIG").map(PathBuf::from));
    // The program inherits this descriptor, which keeps a private dataplane running until it attaches.
    let dataplane = match config {
        Some(file) => {
            Config::load_with_request(&file, host_network)?;
            command.env("RNIC_CONFIG", path::absolute(file)?);
            None
        }
        None => {
            let connection = rnic_attach::ensure_dataplane(&rnic)?;
            command.envs([rnic_attach::describe_inherited_socket(connection.as_fd())?]);
            Some(connection)
        }
    };

    let error = if args.supervisor.is_enabled() {
        let socket = (dataplane
            .as_ref()
            .map(|_| rnic_attach::find_running_socket()))
        .transpose()?;
        match supervisor::supervise(&args.supervisor, command, socket.as_deref())? {
            Ok(status) => return Ok(status),
            Err(error) => error,
        }
    } else {
        command.exec()
    };
    writeln!(io::stderr(), "rnic: cannot run {program:?}: {error}")?;
    // The exit statuses that a shell uses.
    Ok(ExitCode::from(match error.kind() {
        io::ErrorKind::NotFound => 127,
        _ => 126,
    }))
}
