//! Runs the model test over a range of seeds, and reports those that fail.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;

/// Checks random workloads against the reference model
#[derive(Parser)]
struct Args {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1)]
    count: u64,
    /// Stop after this many seconds
    #[arg(long)]
    seconds: Option<u64>,
}

/// The run stops after this many failed seeds.
const MAX_FAILURES: usize = 10;

fn main() -> ExitCode {
    let (args, start) = (Args::parse(), Instant::now());
    let has_time = |_: &u64| {
        args.seconds
            .is_none_or(|it| start.elapsed() < Duration::from_secs(it))
    };
    let (mut totals_by_fault, mut failures) = (BTreeMap::<_, [u64; 3]>::new(), 0);
    for seed in (args.seed..args.seed.saturating_add(args.count)).take_while(has_time) {
        match std::panic::catch_unwind(|| rnic_sim::model::run(seed)) {
            Ok(summary) => {
                let llp = if summary.uses_rings { "ring" } else { "TCP" };
                let [seeds, completed, failed] =
                    totals_by_fault.entry((llp, summary.fault)).or_default();
                *seeds += 1;
                *completed += summary.completed;
                *failed += summary.failed_flows as u64;
            }
            Err(_) => {
                eprintln!("FAILED; replay it with: cargo run -p rnic-sim -- --seed {seed}");
                failures += 1;
            }
        }
        if failures == MAX_FAILURES {
            break;
        }
    }
    for ((llp, fault), [seeds, completed, failed]) in totals_by_fault {
        println!(
            "{llp:<6}{fault:<16}{seeds:>8} seeds{completed:>10} work requests{failed:>8} flows flushed"
        );
    }
    ExitCode::from(u8::from(failures > 0))
}
