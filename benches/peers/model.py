"""The data model: metrics, workloads, implementations, runs and comparisons."""

from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from peers.testbed import Testbed

KIB = 1 << 10
MIB = 1 << 20
#: On a path with a delay, a measurement omits this much of slow start.
DELAY_WARMUP_SECONDS = 1


class Metric(Enum):
    """A label, a unit and whether higher is better. Latency is a whole round trip."""

    MEDIAN = ("median", "µs", False)
    P99 = ("p99", "µs", False)
    P999 = ("p99.9", "µs", False)
    MEAN = ("mean", "µs", False)
    RATE = ("rate", "op/s", True)
    BANDWIDTH = ("bandwidth", "Gb/s", True)
    SHARE = ("share of the bandwidth", "%", True)
    RESIDENT = ("RSS per connection", "KiB", False)
    DRIFT = ("RSS growth per connection", "B", False)
    STARTUP = ("startup", "ms", False)
    LISTING = ("time per connection", "µs", False)
    REGISTRATION = ("registration", "µs", False)

    def __init__(self, label: str, unit: str, higher_is_better: bool) -> None:
        self.label = label
        self.unit = unit
        self.higher_is_better = higher_is_better


Sample = dict[Metric, float]


@dataclass(frozen=True)
class Workload:
    """Traffic parameters. Sends are echoed at depth 1, and one-way at greater depths."""

    op: str = "send"
    size: int = 64
    depth: int = 1
    connections: int = 1
    mtu: int = 1500
    #: The fraction of frames dropped, in each direction.
    loss: float = 0.0
    #: The round-trip time that the path adds.
    delay_ms: int = 0
    #: Additional idle connections, and whether each first transfers 1 MiB each way.
    idle: int = 0
    exercise_idle: bool = False
    #: Whether one more connection streams 64 KiB messages, which are not counted.
    bulk: bool = False
    #: Whether each operation has a new connection.
    reconnect: bool = False
    #: The size of the memory that operations access, and their misalignment, in bytes.
    working_set: int = 0
    offset: int = 0
    #: The minimum duration for a stable measurement.
    seconds: float = 0.0

    @property
    def ping_pong(self) -> bool:
        return self.depth == 1

    def get_duration(self, testbed: Testbed) -> float:
        return max(self.seconds, testbed.seconds)

    def estimate_iterations(self, testbed: Testbed, microseconds_each: float) -> int:
        """Convert the duration to an iteration count, for programs with no duration option."""
        each = microseconds_each * 1e-6 + self.size / 2e9 * (2 if self.ping_pong else 1)
        return max(8, round(self.get_duration(testbed) / each))

    def build_rate_sample(self, per_second: float) -> Sample:
        return {Metric.RATE: per_second, Metric.BANDWIDTH: per_second * self.size * 8e-9}


class Implementation(Protocol):
    """A pair of programs with their settings. Equal values share their runs."""

    @property
    def name(self) -> str: ...

    def measure(self, testbed: Testbed, workload: Workload) -> Sample: ...


@dataclass(frozen=True)
class Run:
    implementation: Implementation
    workload: Workload


@dataclass(frozen=True)
class Comparison:
    """Compares the best run of `ours` with the best run of `baselines`.

    `min_target` is the minimum factor by which rnic should be better, and `max_target` the maximum
    factor by which it may be worse. Without `baselines`, the target bounds the value itself.
    """

    title: str
    metric: Metric
    ours: tuple[Run, ...]
    baselines: tuple[Run, ...] = ()
    min_target: float | None = None
    max_target: float | None = None
    #: The heading of the table that has this row. The default is the suite's name.
    table: str = ""
