//! The result of one measurement, and its output formats.

mod log;
mod plot;
mod text;

use std::time::{Duration, SystemTime};

use hdrhistogram::Histogram;
use serde_json::{Value, json};

pub use self::log::encode_interval_log;
pub use self::plot::render_plot;
pub use self::text::TABLE_HEADER;
use crate::workload::Workload;

/// The result of one measurement. `Display` gives the full text form.
#[derive(Debug)]
pub struct Report {
    pub(crate) workload: Workload,
    /// The number of established connections: active, idle and the probe's.
    pub(crate) connections: usize,
    pub(crate) rate: Option<f64>,
    pub(crate) resource_usage: ResourceUsage,
    pub(crate) started: SystemTime,
    /// The time from the first post to the last confirmation.
    pub(crate) elapsed: Duration,
    /// One value in nanoseconds for each confirmed operation.
    pub(crate) latency: Histogram<u64>,
    pub(crate) probe: Option<Histogram<u64>>,
    /// The number of operations that `rate` scheduled but that never started.
    pub(crate) unsent_count: u64,
    /// The error that ended the measurement early.
    pub error: Option<anyhow::Error>,
}

/// The setup time and the memory of a measurement.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ResourceUsage {
    /// The time taken to establish all connections.
    pub setup_time: Duration,
    /// The time taken to register the buffers.
    pub registration_time: Duration,
    /// The peak resident set size of this process.
    pub max_rss_kib: u64,
}

impl Report {
    fn ops(&self) -> u64 {
        self.latency.len()
    }

    fn ops_per_second(&self) -> f64 {
        self.ops() as f64 / self.elapsed.as_secs_f64().max(1e-9)
    }

    fn gbit_per_second(&self) -> f64 {
        self.ops_per_second() * self.workload.size as f64 * 8e-9
    }

    /// Returns the report as one JSON object.
    pub fn to_json(&self) -> Value {
        let workload = &self.workload;
        let mut object = json!({
            "op": workload.op.to_string(),
            "size": workload.size,
            "depth": workload.depth,
            "connections": self.connections,
            "confirmed_by": workload.confirmation_method(),
            "verified": workload.verify && self.error.is_none(),
            "ops": self.ops(),
            "seconds": self.elapsed.as_secs_f64(),
            "ops_per_second": self.ops_per_second(),
            "gbit_per_second": self.gbit_per_second(),
            "errors": u8::from(self.error.is_some()),
            "latency_ns": percentiles_to_json(&self.latency),
            "setup_seconds": self.resource_usage.setup_time.as_secs_f64(),
            "register_seconds": self.resource_usage.registration_time.as_secs_f64(),
            "max_rss_kib": self.resource_usage.max_rss_kib,
        });
        if let Some(rate) = self.rate {
            object["rate"] = json!(rate);
            object["unsent"] = json!(self.unsent_count);
        }
        if let Some(probe) = &self.probe {
            object["probe"] =
                json!({ "ops": probe.len(), "latency_ns": percentiles_to_json(probe) });
        }
        if let Some(error) = &self.error {
            object["error"] = json!(format!("{error:#}"));
        }
        object
    }
}

/// The reported percentiles: JSON key, column header and quantile.
const PERCENTILES: [(&str, &str, f64); 7] = [
    ("min", "min", 0.0),
    ("p50", "p50", 0.5),
    ("p90", "p90", 0.9),
    ("p99", "p99", 0.99),
    ("p999", "p99.9", 0.999),
    ("p9999", "p99.99", 0.9999),
    ("max", "max", 1.0),
];

fn percentiles_to_json(latency: &Histogram<u64>) -> Value {
    let field = |(key, _, quantile)| (key, latency.value_at_quantile(quantile));
    let mean = ("mean", latency.mean().round() as u64);
    PERCENTILES.into_iter().map(field).chain([mean]).collect()
}

#[cfg(test)]
mod tests;
