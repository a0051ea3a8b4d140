//! `rnic stat`: prints a running RNIC's state, or its rates at an interval.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use rnic_api::raw::{ConnectionReport, QpReport, QpWait, Rnic, Statistics};
use serde::Serialize;

use crate::inspect::RnicSelector;
use crate::tables;

/// Without `--connections`, the connection table is omitted above this count.
const MAX_LISTED_CONNECTIONS: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON: one object, or one per line with --watch
    #[arg(long)]
    json: bool,
    /// List all connections and QPs, even if there are more than 20
    #[arg(long)]
    connections: bool,
    /// Print rates at this interval, until interrupted
    #[arg(long, value_name = "TIME", num_args = 0..=1, default_missing_value = "1s",
          value_parser = rnic_load::parse_positive_duration)]
    watch: Option<Duration>,
    /// Stop watching after this many intervals
    #[arg(long, value_name = "N", requires = "watch")]
    count: Option<usize>,
    #[command(flatten)]
    selector: RnicSelector,
}

#[derive(Serialize)]
struct JsonOutput<'a> {
    #[serde(flatten)]
    statistics: &'a Statistics,
    connections: &'a [ConnectionReport],
    queue_pairs: &'a [QpReport],
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (rnic, mut out) = (args.selector.attach()?, io::stdout());
    if let Some(interval) = args.watch {
        return print_rates(&rnic, interval, args.count.unwrap_or(usize::MAX), args.json);
    }
    let statistics = &get_statistics(&rnic)?;
    let count: u64 = statistics
        .shards
        .iter()
        .map(|shard| shard.connections)
        .sum();
    let queue_pairs = &rnic.queue_pairs()?;
    if args.json {
        let connections = &rnic.connections()?;
        writeln!(
            out,
            "{}",
            serde_json::to_string(&JsonOutput {
                statistics,
                connections,
                queue_pairs
            })?
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    if args.connections || count <= MAX_LISTED_CONNECTIONS as u64 {
        tables::write_statistics(&mut out, statistics)?;
        tables::write_connections(&mut out, &rnic.connections()?)?;
    } else {
        tables::write_statistics(&mut out, statistics)?;
        writeln!(out, "{count} connections; --connections lists them")?;
    }
    let count = queue_pairs.len();
    if args.connections || count <= MAX_LISTED_CONNECTIONS {
        tables::write_queue_pairs(&mut out, queue_pairs.iter())?;
    } else {
        let is_stalled = |qp: &&QpReport| qp.waiting_for.is_some_and(|it| it != QpWait::Response);
        let stalled = queue_pairs.iter().filter(is_stalled);
        tables::write_queue_pairs(&mut out, stalled.clone().take(MAX_LISTED_CONNECTIONS))?;
        let stalled_count = stalled.count();
        writeln!(
            out,
            "{count} QPs, {stalled_count} stalled; --connections lists them"
        )?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns the RNIC's statistics, without this process in the application list.
fn get_statistics(rnic: &Rnic) -> Result<Statistics> {
    let mut statistics = rnic.statistics()?;
    statistics.applications.retain(|app| app.id != rnic.app());
    Ok(statistics)
}

/// Returns the cumulative counters of `--watch`, summed over all shards.
fn sum_counters(statistics: &Statistics) -> [(&'static str, u64); 8] {
    let sum = |get_counter: &dyn Fn(&rnic_api::raw::ShardReport) -> u64| {
        statistics.shards.iter().map(get_counter).sum()
    };
    let link = |name| sum(&|shard| shard.link.get(name).copied().unwrap_or(0));
    [
        ("frames_in", link("received")),
        ("frames_out", link("sent")),
        (
            "messages_in",
            sum(&|shard| shard.engine.received.messages()),
        ),
        ("messages_out", sum(&|shard| shard.engine.sent.messages())),
        (
            "bytes_in",
            sum(&|shard| shard.engine.received.payload_bytes),
        ),
        ("bytes_out", sum(&|shard| shard.engine.sent.payload_bytes)),
        ("drops", sum(&|shard| shard.drops.values().sum())),
        ("resent", sum(&|shard| shard.retransmissions.values().sum())),
    ]
}

fn print_rates(rnic: &Rnic, interval: Duration, count: usize, json: bool) -> Result<ExitCode> {
    let (mut before, mut out) = (get_statistics(rnic)?, io::stdout());
    if !json {
        let header = sum_counters(&before).map(|(name, _)| format!("{:>15}", format!("{name}/s")));
        writeln!(out, "{}", header.concat())?;
    }
    for _ in 0..count {
        std::thread::sleep(interval);
        let after = get_statistics(rnic)?;
        let seconds = (after.uptime - before.uptime).as_secs_f64();
        let pairs = sum_counters(&after).into_iter().zip(sum_counters(&before));
        let rates = pairs
            .map(|((name, current), (_, previous))| (name, (current - previous) as f64 / seconds));
        if json {
            let rates = rates.map(|(name, rate)| (format!("{name}_per_second"), rate));
            writeln!(out, "{}", rates.collect::<serde_json::Value>())?;
        } else {
            writeln!(
                out,
                "{}",
                rates
                    .map(|(_, rate)| format!("{rate:>15.0}"))
                    .collect::<String>()
            )?;
        }
        before = after;
    }
    Ok(ExitCode::SUCCESS)
}
