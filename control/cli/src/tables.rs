//! Formats an RNIC's state as tables. Strings from applications and remote hosts are escaped.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use rnic_api::raw::{ConnectionReport, QpReport, ShardReport, Statistics};
use tabwriter::TabWriter;

/// Writes an aligned table from tab-separated `header` and `rows`, or nothing if `rows` is empty.
pub fn write_table(
    out: &mut impl Write,
    header: &str,
    rows: impl IntoIterator<Item = String>,
) -> io::Result<()> {
    let mut rows = rows.into_iter().peekable();
    if rows.peek().is_none() {
        return Ok(());
    }
    let mut table = TabWriter::new(out);
    writeln!(table, "{header}")?;
    rows.try_for_each(|row| writeln!(table, "{row}"))?;
    writeln!(table)?;
    table.flush()
}

pub fn format_optional(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn format_whole_seconds(time: Duration) -> impl Display {
    humantime::format_duration(Duration::from_secs(time.as_secs()))
}

pub fn write_statistics(out: &mut impl Write, statistics: &Statistics) -> io::Result<()> {
    let port = statistics
        .port
        .as_ref()
        .map_or("no external port".into(), |port| {
            if port.device.is_empty() {
                return format!("{} port", port.kind.escape_debug());
            }
            let state = if port.link_up { "up" } else { "down" };
            format!(
                "{} {:?}, MTU {}, link {state}",
                port.kind.escape_debug(),
                port.device,
                port.mtu
            )
        });
    writeln!(
        out,
        "Running for {}; {port}\n",
        format_whole_seconds(statistics.uptime)
    )?;

    let shards = statistics.shards.iter().map(|shard| {
        let (sent, received) = (shard.engine.sent, shard.engine.received);
        let busy = 100.0 * shard.busy_polls as f64 / shard.polls.max(1) as f64;
        format!(
            "{}\t{}\t{busy:.1}%\t{}\t{}\t{}\t{}",
            shard.index,
            shard.connections,
            received.messages(),
            sent.messages(),
            received.payload_bytes,
            sent.payload_bytes,
        )
    });
    write_table(
        out,
        "SHARD\tCONNECTIONS\tBUSY POLLS\tMESSAGES IN\tMESSAGES OUT\tBYTES IN\tBYTES OUT",
        shards,
    )?;

    let sum_counters = |get_counters: fn(&ShardReport) -> &BTreeMap<String, u64>| {
        let mut total = BTreeMap::<_, u64>::new();
        for (name, count) in statistics.shards.iter().flat_map(get_counters) {
            let sum = total.entry(name.clone()).or_default();
            *sum = sum.saturating_add(*count);
        }
        total
    };
    for (header, counters) in [
        (
            "PORT",
            statistics
                .port
                .as_ref()
                .map(|port| port.counters.clone())
                .unwrap_or_default(),
        ),
        ("LINK", sum_counters(|shard| &shard.link)),
        ("DROP REASON", sum_counters(|shard| &shard.drops)),
        (
            "RETRANSMISSION REASON",
            sum_counters(|shard| &shard.retransmissions),
        ),
        ("CLOSE REASON", sum_counters(|shard| &shard.endings)),
    ] {
        let counters = counters.into_iter().filter(|&(_, count)| count > 0);
        let rows = counters.map(|(name, count)| format!("{}\t{count}", name.escape_debug()));
        write_table(out, &format!("{header}\tCOUNT"), rows)?;
    }

    let applications = statistics.applications.iter().map(|app| {
        let listeners: Vec<_> = app.listeners.iter().map(ToString::to_string).collect();
        format!(
            "{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}",
            app.id,
            app.name.escape_debug(),
            app.pid,
            app.qps,
            app.cqs,
            app.regions,
            app.region_bytes,
            app.windows,
            listeners.join(" "),
        )
    });
    write_table(
        out,
        "APPLICATION\tNAME\tPID\tQPS\tCQS\tMRS\tREGISTERED BYTES\tMWS\tLISTENERS",
        applications,
    )?;

    let failures = statistics.failures.iter().map(|failure| {
        let ago = format_whole_seconds(statistics.uptime.saturating_sub(failure.at));
        let cause = failure.cause.replace(char::is_control, " ");
        format!(
            "{ago} ago\t{}\t{cause}, from {}",
            format_optional(failure.app),
            failure.remote
        )
    });
    write_table(out, "FAILED\tAPPLICATION\tCAUSE", failures)
}

pub fn write_connections(out: &mut impl Write, connections: &[ConnectionReport]) -> io::Result<()> {
    let rows = connections.iter().map(|connection| {
        format!(
            "{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{:.1?}",
            connection.local,
            connection.remote,
            connection.state.label(),
            format_optional(connection.app),
            format_optional(connection.qp),
            connection.bytes_sent,
            connection.bytes_received,
            connection.retransmissions,
            Duration::from_nanos(connection.rtt_ns),
        )
    });
    write_table(
        out,
        "LOCAL\tREMOTE\tSTATE\tAPPLICATION\tQP\tSENT\tRECEIVED\tRETRANSMISSIONS\tRTT",
        rows,
    )
}

pub fn write_queue_pairs<'a>(
    out: &mut impl Write,
    queue_pairs: impl Iterator<Item = &'a QpReport>,
) -> io::Result<()> {
    let rows = queue_pairs.map(|qp| {
        format!(
            "{}\t{}\t{:?}\t{}/{}\t{}/{}\t{}\t{}\t{}",
            qp.qp,
            qp.app,
            qp.state,
            qp.sends,
            qp.send_capacity,
            qp.receives,
            qp.receive_capacity,
            qp.send_cq_entries,
            qp.receive_cq_entries,
            format_optional(qp.waiting_for.map(|wait| wait.description())),
        )
    });
    let header = "QP\tAPPLICATION\tSTATE\tSENDS\tRECEIVES\tSEND CQ\tRECEIVE CQ\tWAITING FOR";
    write_table(out, header, rows)
}
