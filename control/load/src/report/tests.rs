use clap::{Args, Command, FromArgMatches};
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};

use super::*;
use crate::Options;

/// Creates a report of 1,000-byte Writes over 2 s, with one operation for each latency.
fn create_report(latencies: impl IntoIterator<Item = u64>) -> Report {
    let line = "load --to 192.0.2.1:7471 --op write".split(' ');
    let matches = Options::augment_args(Command::new("load")).get_matches_from(line);
    let options = Options::from_arg_matches(&matches).unwrap();
    let mut latency = Histogram::new(3).unwrap();
    latencies.into_iter().for_each(|value| latency += value);
    Report {
        workload: Workload::new(&options, 1000).unwrap(),
        connections: 1,
        rate: None,
        resource_usage: ResourceUsage::default(),
        started: SystemTime::now(),
        elapsed: Duration::from_secs(2),
        latency,
        probe: None,
        unsent_count: 0,
        error: None,
    }
}

#[test]
fn json_has_rates_and_percentiles() {
    let json = create_report(1..=1000).to_json();
    assert_eq!(json["ops"], 1000);
    assert_eq!(json["ops_per_second"], 500.0);
    assert!((json["gbit_per_second"].as_f64().unwrap() - 0.004).abs() < 1e-12);
    let get_latency = |key: &str| json["latency_ns"][key].as_u64().unwrap();
    assert_eq!(
        ["p50", "p99", "p999", "max"].map(get_latency),
        [500, 990, 999, 1000]
    );
}

#[test]
fn histogram_rows_sum_to_100_percent() {
    for latencies in [
        vec![5_000],
        vec![0, 0, 1],
        (900..90_000).step_by(7).collect(),
    ] {
        let text = create_report(latencies).to_string();
        let percentages = text
            .split_whitespace()
            .filter_map(|word| word.strip_suffix('%'));
        let total: f64 = percentages
            .map(|percentage| percentage.parse::<f64>().unwrap())
            .sum();
        assert!((total - 100.0).abs() < 0.1, "{text}");
    }
}

#[test]
fn empty_report_can_be_formatted() {
    let reports = [create_report([])];
    assert_eq!(reports[0].to_json()["ops_per_second"], 0.0);
    assert!(reports[0].to_string().contains("0 operations"));
    assert!(
        render_plot(&reports)
            .unwrap()
            .trim_end()
            .ends_with("</svg>")
    );
}

#[test]
fn log_has_one_interval_per_report() {
    let log = encode_interval_log(&[create_report([10]), create_report([1, 2000])]).unwrap();
    let maxima = IntervalLogIterator::new(&log).filter_map(|entry| match entry.unwrap() {
        LogEntry::Interval(interval) => Some(interval.max()),
        _ => None,
    });
    assert_eq!(maxima.collect::<Vec<_>>(), [10.0, 2000.0]);
}
