//! `rnic load`: runs the load generator on an embedded RNIC, or attached to a running one.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use core_affinity::CoreId;
use rnic_api::raw::{Node, Rnic, Running};
use rnic_config::Config;
use rnic_load::{Generator, Host, Options, Report, TABLE_HEADER};

use crate::{check, signals};

#[derive(clap::Args)]
pub struct Args {
    /// Configuration file of an embedded RNIC [default: attach to the running RNIC]
    config: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    /// Pin the generator to this core [default: the shard's core, if there is only one]
    #[arg(long, value_name = "N")]
    core: Option<usize>,
    /// Print one line of JSON for each size
    #[arg(long)]
    json: bool,
    /// Write the latencies to this file as an HdrHistogram interval log
    #[arg(long, value_name = "FILE")]
    hdr_log: Option<PathBuf>,
    /// Write an SVG plot of latency by percentile to this file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let options = &args.options;
    let sizes = options.list_sizes();
    Generator::validate_options(options)?;
    for warning in options.list_ignored_flags() {
        tracing::warn!("{warning}");
    }
    let config = args.config.as_deref().map(check::load_config).transpose()?;
    let hdr_log = args.hdr_log.as_deref().map(open_output).transpose()?;
    let plot = args.plot.as_deref().map(open_output).transpose()?;

    let (mut host, _shards) = create_host(config.as_ref(), args.core)?;
    let stop = host.stop.clone();
    let mut generator = Generator::start(&mut host, options)?;
    let mut reports: Vec<Report> = Vec::new();
    let result = sizes.iter().try_for_each(|&size| {
        if !reports.is_empty() && stop.load(Relaxed) {
            return Ok(());
        }
        let mut report = generator.measure(size)?;
        let mut out = io::stdout();
        match (args.json, sizes.len(), reports.len()) {
            (true, ..) => writeln!(out, "{}", report.to_json()),
            (false, 1, _) => write!(out, "{report}"),
            (false, _, 0) => writeln!(out, "{TABLE_HEADER}\n{}", report.format_row()),
            (false, ..) => writeln!(out, "{}", report.format_row()),
        }?;
        let error = report.error.take();
        reports.push(report);
        error.map_or(Ok(()), Err)
    });

    if let Some(output) = hdr_log.filter(|_| !reports.is_empty()) {
        output.replace(&rnic_load::encode_interval_log(&reports)?)?;
    }
    if let Some(output) = plot.filter(|_| !reports.is_empty()) {
        output.replace(rnic_load::render_plot(&reports)?.as_bytes())?;
    }
    result.map(|()| ExitCode::SUCCESS)
}

/// Opens the RNIC. A single shard runs on the calling thread, so that the process uses one core.
/// Several shards get their own threads, which run until the returned `Running` is dropped.
pub fn create_host(
    config: Option<&Config>,
    core: Option<usize>,
) -> Result<(Host, Option<Running>)> {
    let stop = signals::register_stop_flag()?;
    let cores = config.map_or(&[][..], |config| &config.dataplane.cores);
    let start_target = |rnic: &Rnic| {
        let target = config.and_then(|config| config.target.as_ref());
        target.map_or(Ok(Vec::new()), |target| {
            rnic_load::start_target(rnic, target)
        })
    };
    let (rnic, poll_callbacks, running, core) = match config {
        Some(config) if cores.len() > 1 => {
            let node = Node::open(config)?;
            let running = node.run(start_target(&Rnic::on(&node)?)?)?;
            pin_current_thread(core)?;
            (Rnic::on(&node)?, Vec::new(), Some(running), core)
        }
        _ => {
            // Pin before opening the RNIC, so that its threads inherit the affinity.
            pin_current_thread(cores.first().copied())?;
            let rnic = config.map_or_else(Rnic::open, Rnic::embed)?;
            pin_current_thread(core)?;
            let poll_callbacks = start_target(&rnic)?;
            (rnic, poll_callbacks, None, core.or(cores.first().copied()))
        }
    };
    let shares_cpu = core.is_none();
    Ok((
        Host {
            rnic,
            poll_callbacks,
            shares_cpu,
            stop,
        },
        running,
    ))
}

fn pin_current_thread(core: Option<usize>) -> Result<()> {
    if let Some(id) = core {
        let pinned =
            id < rustix::thread::CpuSet::MAX_CPU && core_affinity::set_for_current(CoreId { id });
        ensure!(
            pinned,
            "cannot set CPU affinity to core {id}: it is offline or outside this process's cpuset"
        );
    }
    Ok(())
}

/// An output file. It is checked for write access before the run, but its contents are replaced
/// only when there is a result.
struct OutputFile<'a>(&'a Path);

fn open_output(path: &Path) -> Result<OutputFile<'_>> {
    let opened = File::options().append(true).create(true).open(path);
    opened.with_context(|| format!("cannot write {}", path.display()))?;
    Ok(OutputFile(path))
}

impl OutputFile<'_> {
    fn replace(&self, contents: &[u8]) -> Result<()> {
        std::fs::write(self.0, contents)
            .with_context(|| format!("cannot write {}", self.0.display()))
    }
}
