//! `rnic capture`: writes a running RNIC's frames to a pcap file.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::inspect::RnicSelector;
use crate::pcap::PcapFile;
use crate::signals;

#[derive(clap::Args)]
pub struct Args {
    /// Output file, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    write: PathBuf,
    /// Stop after this many frames
    #[arg(short, long, value_name = "N")]
    count: Option<usize>,
    /// Stop after this duration
    #[arg(long, value_name = "TIME", value_parser = rnic_load::parse_positive_duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    selector: RnicSelector,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let stop = signals::register_stop_flag()?;
    let mut capture = args.selector.attach()?.capture()?;
    let mut file = PcapFile::create(&args.write)?;
    writeln!(io::stderr(), "capturing")?;

    let (start, max_count) = (Instant::now(), args.count.unwrap_or(usize::MAX));
    let mut is_last_iteration = false;
    while !is_last_iteration && file.frame_count() < max_count {
        // After a stop request, one more iteration drains the queued frames.
        is_last_iteration =
            stop.load(Relaxed) || args.duration.is_some_and(|limit| start.elapsed() >= limit);
        let mut frames = capture.next(Duration::from_millis(100))?;
        frames.truncate(max_count - file.frame_count());
        file.write_frames(&frames)?;
    }
    writeln!(io::stderr(), "{}", file.format_counts(capture.lost()))?;
    Ok(ExitCode::SUCCESS)
}
