//! A report as text: totals, a percentile table and a histogram.

use std::fmt;

use hdrhistogram::Histogram;

use super::{PERCENTILES, Report};
use crate::units::format_nanoseconds;

/// The column headers for [`Report::format_row`].
pub const TABLE_HEADER: &str = "                                      ops/s     Gb/s        p50        p99      p99.9        max";

const BAR_WIDTH: f64 = 44.0;
const BUCKET_COUNT: i32 = 10;

impl Report {
    /// Formats the operation, size and depth.
    pub(super) fn format_title(&self) -> String {
        self.workload.format_title()
    }

    /// Formats the report as one table row.
    pub fn format_row(&self) -> String {
        let format_quantile =
            |quantile| format_nanoseconds(self.latency.value_at_quantile(quantile) as f64);
        format!(
            "{:32}{:>11.0} {:>8.3} {:>10} {:>10} {:>10} {:>10}",
            self.format_title(),
            self.ops_per_second(),
            self.gbit_per_second(),
            format_quantile(0.5),
            format_quantile(0.99),
            format_quantile(0.999),
            format_quantile(1.0),
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (title, connections) = (self.format_title(), self.connections);
        let plural = if connections == 1 { "" } else { "s" };
        let confirmation = self.workload.confirmation_method();
        writeln!(
            f,
            "{title}, {connections} connection{plural}, confirmed by {confirmation}"
        )?;
        let status = match (&self.error, self.workload.verify) {
            (Some(_), _) => "FAILED",
            (None, true) => "0 errors, every byte verified",
            (None, false) => "0 errors",
        };
        writeln!(
            f,
            "  {} operations in {:.2} s: {:.0} ops/s, {:.3} Gb/s, {status}",
            self.ops(),
            self.elapsed.as_secs_f64(),
            self.ops_per_second(),
            self.gbit_per_second(),
        )?;
        if let Some(rate) = self.rate.filter(|_| self.unsent_count > 0) {
            let unsent_count = self.unsent_count;
            writeln!(
                f,
                "  {unsent_count} more were due at {rate} ops/s and were not started"
            )?;
        }
        if self.latency.is_empty() {
            return Ok(());
        }
        write!(f, "\n{:12}", "")?;
        for (_, header, _) in PERCENTILES {
            write!(f, "{header:>9}")?;
        }
        writeln!(f)?;
        write_percentile_row(f, "round trip", &self.latency)?;
        if let Some(probe) = &self.probe {
            write_percentile_row(f, "probe", probe)?;
        }
        writeln!(f)?;
        write_histogram(f, &self.latency)
    }
}

fn write_percentile_row(
    f: &mut fmt::Formatter<'_>,
    name: &str,
    latency: &Histogram<u64>,
) -> fmt::Result {
    write!(f, "  {name:10}")?;
    for (.., quantile) in PERCENTILES {
        write!(
            f,
            "{:>9}",
            format_nanoseconds(latency.value_at_quantile(quantile) as f64)
        )?;
    }
    writeln!(f)
}

/// Writes logarithmic buckets up to the 99.9th percentile, and one bucket for the tail.
fn write_histogram(f: &mut fmt::Formatter<'_>, latency: &Histogram<u64>) -> fmt::Result {
    let min_latency = latency.min().max(1) as f64;
    let ratio = latency.value_at_quantile(0.999) as f64 / min_latency;
    let upper_bound =
        |row| (min_latency * ratio.powf(f64::from(row) / f64::from(BUCKET_COUNT))).round() as u64;
    let mut upper_bounds: Vec<_> = (1..=BUCKET_COUNT)
        .map(|row| latency.highest_equivalent(upper_bound(row)))
        .collect();
    upper_bounds.push(latency.max());
    upper_bounds.dedup();

    let mut previous_total = 0;
    let mut count_up_to = |upper_bound| {
        let total = latency.count_between(0, upper_bound);
        total - std::mem::replace(&mut previous_total, total)
    };
    let rows: Vec<_> = upper_bounds
        .into_iter()
        .map(|upper_bound| (upper_bound, count_up_to(upper_bound)))
        .collect();
    let max_count = rows.iter().map(|&(_, count)| count).max().unwrap_or(1) as f64;
    for (upper_bound, count) in rows {
        let percentage = 100.0 * count as f64 / latency.len() as f64;
        let bar = "#".repeat((BAR_WIDTH * count as f64 / max_count).ceil() as usize);
        writeln!(
            f,
            "  <= {:>8} {percentage:6.2}% |{bar}",
            format_nanoseconds(upper_bound as f64)
        )?;
    }
    Ok(())
}
