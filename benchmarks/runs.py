"""The raw results of the overhead benchmark."""

from dataclasses import dataclass, field

from benchmarks.timing import Timing


@dataclass(frozen=True)
class Run:
    timing: Timing
    peak_bytes: int


@dataclass(frozen=True)
class Pair:
    """Two concurrent runs of one job: without a tool and with it."""

    bare: Run
    traced: Run

    @property
    def wall_added(self) -> float:
        return self.traced.timing.wall_seconds / self.bare.timing.wall_seconds - 1

    @property
    def cpu_added(self) -> float:
        return self.traced.timing.cpu_seconds / self.bare.timing.cpu_seconds - 1


@dataclass
class Series:
    """The repeats of one workload under one tool. The first that overruns or crashes ends the series."""

    pairs: list[Pair] = field(default_factory=list)
    overran: bool = False
    crash: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.overran or self.crash is not None


@dataclass(frozen=True)
class Comparison:
    """One workload under every tool."""

    workload: str
    size: int
    series: dict[str, Series]
