//! `rnic demo`: a target and the load generator, as two pinned processes on a memif link.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use clap::{Args as _, FromArgMatches};
use rnic_load::{Generator, Options};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use crate::{check, load};

/// The latency cases. Each prints a full report with a histogram.
const LATENCY_CASES: [&str; 3] = [
    "--op send --verify",
    "--op write --verify",
    "--op read --verify",
];
/// The throughput cases, one table row each. Verification lowers throughput, so each case has a
/// verified run and then a timed one.
const THROUGHPUT_CASES: [&str; 4] = [
    "--op write --depth 128",
    "--op send --size 64KiB --depth 16",
    "--op write --size 64KiB --depth 16",
    "--op read --size 64KiB --depth 16",
];

#[derive(clap::Args)]
pub struct Args {
    /// Measurement time for each case
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = rnic_load::parse_positive_duration)]
    duration: std::time::Duration,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let directory = tempfile::Builder::new().prefix("rnic-demo-").tempdir()?;
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    // On one core, each busy-polling process would wait for the other's time slice to end.
    let (server_cores, client_cores, placement) = match cores[..] {
        [.., first, second] => (
            vec![first.id],
            vec![second.id],
            format!("on cores {} and {}", first.id, second.id),
        ),
        _ => (vec![], vec![], "sharing one core, which is slow".to_owned()),
    };
    let write_config = |role, host, cores: &[usize], extra_settings| {
        let file = directory.path().join(format!("{role}.toml"));
        let text = format!(
            "[port]\nkind = 'memif'\ndevice = 'link.sock'\nrole = '{role}'\n\
             address = '192.0.2.{host}/24'\n[dataplane]\ncores = {cores:?}\n{extra_settings}"
        );
        std::fs::write(&file, text).map(|()| file)
    };
    let _target = TargetProcess::start(&write_config("server", 1, &server_cores, "[target]")?)?;
    let config = check::load_config(&write_config("client", 2, &client_cores, "")?)?;
    let (mut host, _) = load::create_host(Some(&config), None)?;
    let stop = host.stop.clone();

    let mut out = io::stdout();
    writeln!(
        out,
        "iWARP (RDMAP, DDP, MPA with CRC, TCP/IPv4, Ethernet) on a DPDK memif port, MTU 1500,"
    )?;
    writeln!(out, "between two processes {placement}.\n")?;
    let mut measure = |case: &str, duration: std::time::Duration| {
        let options = parse_options(&format!("{case} --duration {}", duration.as_secs_f64()))?;
        let mut report = Generator::start(&mut host, &options)?.measure(options.list_sizes()[0])?;
        ensure!(!stop.load(Relaxed), "interrupted");
        report.error.take().map_or(Ok(report), Err)
    };
    for case in LATENCY_CASES {
        writeln!(out, "{}", measure(case, args.duration)?)?;
    }
    writeln!(
        out,
        "Throughput, each measured after a run that verified every byte\n"
    )?;
    writeln!(out, "{}", rnic_load::TABLE_HEADER)?;
    for case in THROUGHPUT_CASES {
        measure(
            &format!("{case} --verify --warmup 0"),
            args.duration.div_f64(4.0),
        )?;
        let report = measure(case, args.duration)?;
        writeln!(out, "{}", report.format_row())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Parses `arguments` as the options of `rnic load`.
fn parse_options(arguments: &str) -> Result<Options> {
    let argv = ["load", "--to", "192.0.2.1:7471"]
        .into_iter()
        .chain(arguments.split(' '));
    let matches = Options::augment_args(clap::Command::new("load")).try_get_matches_from(argv)?;
    Ok(Options::from_arg_matches(&matches)?)
}

/// The target's `rnic run` process. It is terminated on drop, or when this process dies.
struct TargetProcess(Child);

impl TargetProcess {
    fn start(config: &Path) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .arg("run")
            .arg(config)
            .stdin(Stdio::null())
            .stdout(Stdio::piped());
        // A separate socket keeps other programs from attaching to the target. A separate process
        // group keeps Ctrl-C from stopping it before the generator has disconnected.
        command
            .env("RNIC_SOCKET", config.with_file_name("rnic.sock"))
            .process_group(0);
        command.env(
            "RNIC_LOG",
            std::env::var_os("RNIC_LOG").unwrap_or("warn".into()),
        );
        // SAFETY: the closure is async-signal-safe: it makes one system call and does not allocate.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        let mut target = Self(command.spawn().context("cannot start the target")?);
        let mut line = String::new();
        BufReader::new(
            target
                .0
                .stdout
                .take()
                .context("the target's stdout is not piped")?,
        )
        .read_line(&mut line)?;
        ensure!(line.contains("ready"), "the target did not start");
        Ok(target)
    }
}

impl Drop for TargetProcess {
    fn drop(&mut self) {
        // This fails if the process has already exited.
        let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}
