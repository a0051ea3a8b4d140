"""A bar chart of the ratios to the baselines, with their ranges and targets."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median_low

import matplotlib
from matplotlib.figure import Figure

from peers.report import format_ratio
from peers.rounds import Result

_COLORS = {"met": "#2b7bba", "missed": "#e08a2e", "failed": "#999999"}


def draw_ratios(results: Sequence[Result], path: Path) -> None:
    shown = [result for result in results if result.ratios and result.comparison.min_target]
    if not shown:
        return
    figure = Figure(figsize=(11, 1.1 + 0.3 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(shown):
        ratio, min_ratio, max_ratio = (
            median_low(result.ratios),
            min(result.ratios),
            max(result.ratios),
        )
        axes.barh(row, ratio - 1, left=1, height=0.6, color=_COLORS[result.verdict])
        axes.plot([min_ratio, max_ratio], [row, row], color="black", linewidth=1)
        axes.plot(result.comparison.min_target, row, "|", color="#b00020", markersize=14, mew=2)
        axes.annotate(
            f"{format_ratio(ratio)}x",
            (1, row),
            xycoords=("axes fraction", "data"),
            xytext=(6, 0),
            textcoords="offset points",
            va="center",
        )
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}x")
    axes.xaxis.set_minor_formatter(lambda *_: "")
    axes.set_xlabel("Times better than the baseline (red: target; black: spread of the rounds)")
    axes.set_yticks(range(len(shown)), [result.comparison.title for result in shown])
    axes.set_ylim(len(shown) - 0.5, -0.5)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", which="both", alpha=0.2)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rnic"}):
        figure.savefig(path, metadata={"Date": None})
