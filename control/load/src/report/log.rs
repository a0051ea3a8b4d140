//! Reports as an HdrHistogram interval log.

use anyhow::Result;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use super::Report;

/// Encodes one interval for each report, in nanoseconds. HdrHistogram tools read untagged intervals
/// by default, so only the intervals of a sweep or a probe are tagged.
pub fn encode_interval_log(reports: &[Report]) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    let Some(start) = reports.first().map(|report| report.started) else {
        return Ok(out);
    };
    let mut serializer = V2DeflateSerializer::new();
    let mut log = IntervalLogWriterBuilder::new()
        .add_comment("rnic load: round trips in nanoseconds")
        .with_start_time(start)
        .with_base_time(start)
        .begin_log_with(&mut out, &mut serializer)?;
    for report in reports {
        let offset = report.started.duration_since(start).unwrap_or_default();
        let name = format!("{}-{}", report.workload.op, report.workload.size);
        let tag = Tag::new(&name).filter(|_| reports.len() > 1);
        log.write_histogram(&report.latency, offset, report.elapsed, tag)?;
        if let Some(probe) = &report.probe {
            let name = format!("{name}-probe");
            log.write_histogram(probe, offset, report.elapsed, Tag::new(&name))?;
        }
    }
    Ok(out)
}
