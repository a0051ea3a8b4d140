"""Results as Markdown and as JSON."""

import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from peers.model import Comparison, Metric
from peers.rounds import BestRun, Measurements, Result

Suites = Mapping[str, Sequence[Result]]


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, Linux {platform.release()}"


def format_number(value: float) -> str:
    """Format `value` with three significant digits."""
    for scale, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= scale * 0.9995:
            return f"{value / scale:.3g}{suffix}"
    return f"{value:.3g}"


def format_ratio(ratio: float) -> str:
    """Format `ratio` with two significant digits, one fewer than the values it is computed from."""
    return f"{float(f'{ratio:.2g}'):g}"


def format_target(comparison: Comparison) -> str:
    minimum, maximum = comparison.min_target, comparison.max_target
    unit = "x" if comparison.baselines else f" {comparison.metric.unit}"
    if minimum is not None and maximum is not None:
        return f"{minimum:g} to {maximum:g}{unit}"
    if minimum is not None:
        return f"≥ {minimum:g}{unit}"
    if maximum is None:
        return ""
    return f"≥ {format_ratio(1 / maximum)}x" if comparison.baselines else f"≤ {maximum:g}{unit}"


def _format_value(value: float, metric: Metric) -> str:
    if metric.unit == "µs" and value >= 1000:
        return f"{format_number(value / 1000)} ms"
    return f"{format_number(value)} {metric.unit}"


def _format_row(result: Result) -> str:
    comparison, median_round = result.comparison, result.median_round
    ours = baseline = ratio = ""
    if result.ours:
        value = median_round.ours if median_round else result.ours.value
        ours = _format_value(value, comparison.metric)
        ours += f", {result.ours.name}" * (len(comparison.ours) > 1)
    if result.baseline and median_round:
        baseline = _format_value(median_round.baseline, comparison.metric)
        baseline += f", {result.baseline.name}"
        min_ratio, max_ratio = format_ratio(min(result.ratios)), format_ratio(max(result.ratios))
        ratio = f"{format_ratio(median_round.ratio)}x ({min_ratio} to {max_ratio})"
    if result.verdict == "failed":
        ratio = f"{ratio} **a run failed**".strip()
    return f"| {comparison.title} | {ours} | {baseline} | {ratio} |"


def format_markdown(suites: Suites, measurements: Measurements, method: str) -> str:
    """Format the tables as docs/performance.md has them, then missed targets and failed runs."""
    tables: dict[str, list[Result]] = {}
    for name, results in suites.items():
        for result in results:
            tables.setdefault(result.comparison.table or name.capitalize(), []).append(result)

    lines = [
        method,
        "A row shows the round with the median ratio, and in parentheses the range of all rounds.",
        "A ratio above 1 means that rnic is better.",
    ]
    for heading, results in tables.items():
        lines += ["", f"### {heading}", "", "| Workload | rnic | Baseline | Ratio |"]
        lines += ["|---|---|---|---|", *map(_format_row, results)]
    missed = [
        f"- {heading}, {result.comparison.title}: expected {format_target(result.comparison)}"
        for heading, results in tables.items()
        for result in results
        if result.verdict == "missed"
    ]
    if missed:
        lines += ["", "### Missed targets", "", *missed]
    if measurements.failures:
        lines += ["", "### Failed runs", ""]
        lines += [f"    {failure}" for failure in measurements.failures.values()]
    return "\n".join(lines) + "\n"


def build_json(suites: Suites, measurements: Measurements, method: str) -> dict[str, object]:
    def serialize_run(best: BestRun | None) -> dict[str, object] | None:
        return {"name": best.name, "value": best.value} if best else None

    comparisons = [
        {
            "suite": name,
            "table": result.comparison.table,
            "title": result.comparison.title,
            "unit": result.comparison.metric.unit,
            "ours": serialize_run(result.ours),
            "beside": serialize_run(result.baseline),
            "ratios": result.ratios,
            "at_least": result.comparison.min_target,
            "at_most": result.comparison.max_target,
            "verdict": result.verdict,
        }
        for name, results in suites.items()
        for result in results
    ]
    runs = [
        {
            "name": run.implementation.name,
            "work": asdict(run.workload),
            "rounds": [
                {f"{metric.label} ({metric.unit})": value for metric, value in sample.items()}
                for sample in samples.values()
            ],
            "failure": measurements.failures.get(run),
        }
        for run, samples in measurements.samples.items()
    ]
    return {"method": method, "cells": comparisons, "runs": runs}
