"""Tests of the ratio computation and of the output parsers."""

import json
import unittest
from pathlib import Path

from peers import parsers, report
from peers.kernel import Libfabric, Sockperf
from peers.model import MIB, Comparison, Metric, Run, Workload
from peers.rnic import Load
from peers.rounds import Measurements, evaluate_comparison
from peers.suites import SUITES, SuiteOptions

RNIC, SLOW, FAST = (
    Run(implementation, Workload()) for implementation in (Load(), Libfabric(), Sockperf())
)


def make_measurements(metric: Metric) -> Measurements:
    measurements = Measurements()
    for run, values in ((RNIC, [1, 2, 4]), (SLOW, [9, 30, 30]), (FAST, [10, 10, 12])):
        measurements.samples[run] = {index: {metric: v} for index, v in enumerate(values)}
    return measurements


class RatioTests(unittest.TestCase):
    def test_ratio_is_per_round_against_best_baseline(self) -> None:
        comparison = Comparison("", Metric.MEDIAN, (RNIC,), (SLOW, FAST), min_target=6)
        result = evaluate_comparison(comparison, make_measurements(Metric.MEDIAN))
        self.assertEqual((result.ratios, result.verdict), ([10, 5, 3], "missed"))

    def test_max_target_bounds_factor_by_which_rnic_is_worse(self) -> None:
        for max_target, verdict in ((10, "met"), (8, "missed")):
            comparison = Comparison("", Metric.RATE, (RNIC,), (SLOW, FAST), max_target=max_target)
            result = evaluate_comparison(comparison, make_measurements(Metric.RATE))
            self.assertEqual((result.ratios, result.verdict), ([1 / 9, 2 / 30, 4 / 30], verdict))

    def test_printed_ratio_is_quotient_of_printed_values(self) -> None:
        # Each side's median is from another round than the median ratio, with 3 rounds and with 4.
        ours, baseline = [20, 36, 35, 21], [13, 12, 17, 7.5]
        cases = (
            (Metric.BANDWIDTH, 3, None, "35 Gb/s | 17 Gb/s, sockperf | 2.1x (1.5 to 3)"),
            (Metric.BANDWIDTH, 4, None, "35 Gb/s | 17 Gb/s, sockperf | 2.1x (1.5 to 3)"),
            (Metric.BANDWIDTH, 3, 1.2, "35 Gb/s | 17 Gb/s, sockperf | 2.1x (1.5 to 3)"),
            (Metric.MEDIAN, 3, None, "35 µs | 17 µs, sockperf | 0.49x (0.33 to 0.65)"),
            (Metric.MEDIAN, 4, None, "21 µs | 7.5 µs, sockperf | 0.36x (0.33 to 0.65)"),
        )
        for metric, round_count, max_target, expected in cases:
            measurements = Measurements()
            for run, values in ((RNIC, ours), (FAST, baseline)):
                measurements.samples[run] = {i: {metric: values[i]} for i in range(round_count)}
            comparison = Comparison("row", metric, (RNIC,), (FAST,), max_target=max_target)
            result = evaluate_comparison(comparison, measurements)
            text = report.format_markdown({"suite": [result]}, measurements, "")
            self.assertIn(f"| row | {expected} |", text)

    def test_failed_baseline_fails_comparison(self) -> None:
        measurements = make_measurements(Metric.MEDIAN)
        measurements.samples[FAST], measurements.failures[FAST] = {}, "exited with status 1"
        result = evaluate_comparison(
            Comparison("", Metric.MEDIAN, (RNIC,), (SLOW, FAST), min_target=2), measurements
        )
        self.assertEqual(result.verdict, "failed")
        self.assertIn(
            "exited with status 1", report.format_markdown({"suite": [result]}, measurements, "")
        )


class RoundTripParsingTests(unittest.TestCase):
    def test_ucx_latency_is_doubled_except_for_reads(self) -> None:
        text = "iterations,50.0_percentile_lat,avg_lat\n20000,5.5,19.8,19.8,3.07,3.07,50302,50302\n"
        for test, round_trip in (("tag_lat", 11), ("ucp_get", 5.5)):
            self.assertEqual(
                parsers.parse_ucx(text, Workload(), test, Metric.P99), {Metric.P99: round_trip}
            )

    def test_perftest_latency_is_doubled_except_for_reads(self) -> None:
        text = " #bytes #iterations t_min[usec]\n 64 1000 1.0 9.0 1.5 1.6 0.1 2.5 8.0\n------\n"
        for op, median, p99 in (("send", 3, 5), ("write", 3, 5), ("read", 1.5, 2.5)):
            expected = {Metric.MEDIAN: median, Metric.P99: p99}
            self.assertEqual(parsers.parse_perftest(text, Workload(op)), expected)

    def test_libfabric_latency_is_doubled(self) -> None:
        text = "MB/sec    usec/xfer   Mxfers/sec\n64 10k =10k 1.2m 0.08s 16.41 3.90 0.26\n"
        self.assertEqual(parsers.parse_fi_pingpong(text), {Metric.MEDIAN: 7.8})


class RateParsingTests(unittest.TestCase):
    def test_large_message_rate_is_computed_from_bandwidth(self) -> None:
        workload = Workload("write", 64 * MIB, 2)
        perftest = " #bytes #iterations BW peak[MB/sec]\n 67108864 12 0.00 800.00 0.000013\n----\n"
        ucx = "iterations,50.0_percentile_lat,avg_lat\n15,79000,80000,80000,790.00,800.00,12,13\n"
        for sample in (
            parsers.parse_perftest(perftest, workload),
            parsers.parse_ucx(ucx, workload, "tag_bw", Metric.MEDIAN),
        ):
            self.assertEqual(sample[Metric.RATE], 12.5)
            self.assertAlmostEqual(sample[Metric.BANDWIDTH], 6.7108864)

    def test_operation_count_gives_rate_and_mean(self) -> None:
        sample = parsers.parse_operation_count('{"ops": 2000, "seconds": 0.500000000}\n')
        self.assertEqual(sample, {Metric.RATE: 4000, Metric.MEAN: 250})

    def test_valkey_rate_is_harmonic_mean_of_set_and_get(self) -> None:
        text = '"test","rps","avg_latency_ms"\n"SET","30000.00","0.03"\n"GET","60000.00","0.01"\n'
        self.assertAlmostEqual(parsers.parse_valkey(text, Workload())[Metric.RATE], 40000)

    def test_valkey_output_without_completed_get_is_rejected(self) -> None:
        with self.assertRaises(LookupError):
            parsers.parse_valkey('"test","rps"\n"SET","30000.00"\n', Workload())
        with self.assertRaises(ValueError):
            parsers.parse_valkey('"SET","30000.00"\n"GET","0.00"\n', Workload())

    def test_received_bytes_are_summed_over_shards(self) -> None:
        shards = [{"engine": {"received": {"payload_bytes": count}}} for count in (64, 128)]
        self.assertEqual(parsers.parse_received_bytes(json.dumps({"shards": shards})), 192)

    def test_tcp_segment_count_is_selected_by_column_name(self) -> None:
        text = (
            "Ip: Forwarding\nIp: 2\nTcp: InSegs OutSegs RetransSegs\nTcp: 70 81 3\nUdp: NoPorts\n"
        )
        self.assertEqual(parsers.parse_tcp_segment_count(text), 81)


class SuiteTests(unittest.TestCase):
    def test_valkey_comparisons_need_directory(self) -> None:
        for directory, expected_count in ((None, 0), (Path("valkey"), 3)):
            comparisons = SUITES["headline"](SuiteOptions(1, directory))
            self.assertEqual(sum("Valkey" in c.title for c in comparisons), expected_count)

    def test_private_comparisons_have_targets(self) -> None:
        comparisons = SUITES["headline"](SuiteOptions(1, Path("valkey")))
        targets = [report.format_target(c) for c in comparisons if c.table == "Private RNIC"]
        self.assertTrue(targets and all(targets), targets)

    def test_headline_has_table_for_each_mode(self) -> None:
        measurements = Measurements()
        results = [
            evaluate_comparison(c, measurements) for c in SUITES["headline"](SuiteOptions(1))
        ]
        lines = report.format_markdown({"headline": results}, measurements, "").splitlines()
        headings = [line for line in lines if line.startswith("#")]
        expected = ["### Private RNIC", "### Attached", "### Host network", "### Embedded"]
        self.assertEqual(headings, expected)

    def test_titles_are_unique_within_table(self) -> None:
        options = SuiteOptions(1, Path("valkey"))
        comparisons = {comparison for suite in SUITES.values() for comparison in suite(options)}
        titles = [(comparison.table, comparison.title) for comparison in comparisons]
        self.assertEqual([title for title in titles if titles.count(title) > 1], [])
