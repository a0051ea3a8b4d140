"""Parsers for the output of each benchmark program."""

import csv
import json
import re
from statistics import harmonic_mean
from typing import Any

from peers.model import MIB, Metric, Sample, Workload


def parse_load(text: str) -> Sample:
    """The JSON of `rnic load`, which the raw port's program and `kernel-tcp` print too."""
    report = json.loads(text)
    rates = {Metric.RATE: report["ops_per_second"], Metric.BANDWIDTH: report["gbit_per_second"]}
    return rates | parse_latency(report)


def parse_latency(report: dict[str, Any]) -> Sample:
    found = report.get("latency_ns") or {}
    keys = {Metric.MEDIAN: "p50", Metric.P99: "p99", Metric.P999: "p999"}
    return {metric: found[key] / 1e3 for metric, key in keys.items() if key in found}


def parse_sockperf(text: str) -> Sample:
    """Parse the percentiles of a run with `--full-rtt`."""
    found = dict(re.findall(r"percentile (\d+\.\d+) = +([\d.]+)", text))
    ranks = {Metric.MEDIAN: "50.000", Metric.P99: "99.000", Metric.P999: "99.900"}
    return {metric: float(found[rank]) for metric, rank in ranks.items()}


def parse_iperf3(text: str) -> Sample:
    """Parse the bandwidth measured at the receiver."""
    return {Metric.BANDWIDTH: json.loads(text)["end"]["sum_received"]["bits_per_second"] / 1e9}


def _convert_bandwidth(mib_per_second: str, workload: Workload) -> Sample:
    """UCX and perftest also print a message rate, but with too few digits for large messages."""
    return workload.build_rate_sample(float(mib_per_second) * MIB / workload.size)


def parse_ucx(text: str, workload: Workload, test: str, percentile: Metric) -> Sample:
    """Parse the last CSV line. The `_lat` tests print half a round trip."""
    row = text.split()[-1].split(",")
    round_trip = float(row[1]) * (2 if test.endswith("_lat") else 1)
    return {percentile: round_trip} if workload.ping_pong else _convert_bandwidth(row[-3], workload)


def parse_fi_pingpong(text: str) -> Sample:
    """It prints only the mean of half a round trip, so the mean is used as the median."""
    return {Metric.MEDIAN: 2 * float(text.split()[-2])}


def parse_perftest(text: str, workload: Workload) -> Sample:
    """Parse the row after the header. Sends and Writes print half a round trip."""
    row = text.split("#bytes")[1].splitlines()[1].split()
    if not workload.ping_pong:
        return _convert_bandwidth(row[3], workload)
    scale = 2 if workload.op in ("send", "write") else 1
    return {Metric.MEDIAN: float(row[4]) * scale, Metric.P99: float(row[7]) * scale}


def parse_operation_count(text: str) -> Sample:
    """Parse the JSON of a program in `benches/programs`, whose operations are sequential."""
    report = json.loads(text)
    rate = report["ops"] / report["seconds"]
    return {Metric.RATE: rate, Metric.MEAN: 1e6 / rate}


def parse_valkey(text: str, workload: Workload) -> Sample:
    """Parse `valkey-benchmark --csv`. The rate is that of equally many SETs and GETs."""
    rates = {row[0]: row[1] for row in csv.reader(text.splitlines()) if len(row) > 1}
    rate = harmonic_mean([float(rates["SET"]), float(rates["GET"])])
    if rate == 0:
        raise ValueError("valkey-benchmark completed no SET or no GET")
    return workload.build_rate_sample(rate)


def parse_received_bytes(text: str) -> int:
    """Parse the payload bytes that all shards have received from `rnic stat --json`."""
    shards = json.loads(text)["shards"]
    return sum(shard["engine"]["received"]["payload_bytes"] for shard in shards)


def parse_tcp_segment_count(text: str) -> int:
    """Parse the number of TCP segments sent from /proc/net/snmp."""
    names, values = (line.split() for line in text.splitlines() if line.startswith("Tcp:"))
    return int(values[names.index("OutSegs")])
