"""Executes every run once per round, and computes each ratio within a round."""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from peers.model import Comparison, Metric, Run, Sample
from peers.testbed import RunError, Testbed


@dataclass
class Measurements:
    #: For each run, its samples by round.
    samples: dict[Run, dict[int, Sample]] = field(default_factory=lambda: defaultdict(dict))
    failures: dict[Run, str] = field(default_factory=dict)

    def get_series(self, run: Run, metric: Metric) -> dict[int, float]:
        return {
            index: sample[metric] for index, sample in self.samples[run].items() if metric in sample
        }


@dataclass(frozen=True)
class BestRun:
    """The best implementation on one side of a comparison, and its values by round."""

    name: str
    series: dict[int, float]

    @property
    def value(self) -> float:
        return median(self.series.values())


@dataclass(frozen=True)
class Round:
    """The values of both sides in one round."""

    ours: float
    baseline: float
    #: The factor by which rnic is better.
    ratio: float


@dataclass(frozen=True)
class Result:
    comparison: Comparison
    ours: BestRun | None
    baseline: BestRun | None
    #: Whether a run failed that might have changed the verdict.
    incomplete: bool

    @property
    def rounds(self) -> list[Round]:
        """The rounds in which both sides have a nonzero value."""
        if not (self.ours and self.baseline):
            return []
        ours, baseline = self.ours.series, self.baseline.series
        pairs = [(ours[index], baseline[index]) for index in ours if index in baseline]
        higher_is_better = self.comparison.metric.higher_is_better
        return [Round(a, b, a / b if higher_is_better else b / a) for a, b in pairs if a and b]

    @property
    def ratios(self) -> list[float]:
        return [round_.ratio for round_ in self.rounds]

    @property
    def median_round(self) -> Round | None:
        """The round with the median ratio; of two, the one that is worse for rnic.

        Reports take both values from this round. Each side's own median may be from a different
        round, so the quotient of those medians is not the median ratio.
        """
        ordered = sorted(self.rounds, key=lambda round_: round_.ratio)
        return ordered[(len(ordered) - 1) // 2] if ordered else None

    @property
    def verdict(self) -> str:
        comparison, median_round = self.comparison, self.median_round
        if self.incomplete or not self.ours or (comparison.baselines and not median_round):
            return "failed"
        if comparison.min_target is not None:
            value = median_round.ratio if median_round else self.ours.value
            max_value = math.inf if comparison.max_target is None else comparison.max_target
            return "met" if comparison.min_target <= value <= max_value else "missed"
        if comparison.max_target is not None:
            value = 1 / median_round.ratio if median_round else self.ours.value
            return "met" if value <= comparison.max_target else "missed"
        return ""


def list_unique_runs(comparisons: Sequence[Comparison]) -> list[Run]:
    """Deduplicate the runs. Each stays adjacent to those of its first comparison."""
    return list(
        dict.fromkeys(
            run for comparison in comparisons for run in comparison.ours + comparison.baselines
        )
    )


def run_rounds(testbed: Testbed, comparisons: Sequence[Comparison], rounds: int) -> Measurements:
    """On SIGINT, return the samples collected so far. A failed run is not repeated."""
    measurements, runs = Measurements(), list_unique_runs(comparisons)
    try:
        for index in range(rounds):
            print(f"round {index + 1} of {rounds}: {len(runs)} runs", file=sys.stderr)
            for run in runs:
                if run in measurements.failures:
                    continue
                try:
                    with testbed.isolate_run():
                        measurements.samples[run][index] = run.implementation.measure(
                            testbed, run.workload
                        )
                except (RunError, LookupError, ValueError) as error:
                    cause = str(error) if isinstance(error, RunError) else f"bad output: {error!r}"
                    measurements.failures[run] = f"{run.implementation.name}: {cause}"
                    print(measurements.failures[run], file=sys.stderr)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
    return measurements


def evaluate_comparison(comparison: Comparison, measurements: Measurements) -> Result:
    def select_best(runs: Sequence[Run]) -> BestRun | None:
        best_runs = [
            BestRun(run.implementation.name, measurements.get_series(run, comparison.metric))
            for run in runs
        ]
        choose = max if comparison.metric.higher_is_better else min
        return choose(
            (best_run for best_run in best_runs if best_run.series),
            key=lambda s: s.value,
            default=None,
        )

    incomplete = any(run in measurements.failures for run in comparison.ours + comparison.baselines)
    return Result(
        comparison, select_best(comparison.ours), select_best(comparison.baselines), incomplete
    )
