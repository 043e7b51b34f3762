"""Compares the measured ratios with the speed targets."""

from collections.abc import Iterator, Sequence
from statistics import mean, median

from benchmarks.options import Options
from benchmarks.runs import Comparison
from benchmarks.section import Section, Target, format_spread, format_table
from benchmarks.tools import BASELINE, TOOLS
from benchmarks.workloads import WORKLOADS

LONG_JOB_SECONDS = 60
MIN_PEER_OVERHEAD = 0.02  # a smaller one is within the noise
MEMORY_FRACTION, MEMORY_BYTES = 0.1, 30e6  # tracing may add the larger of the two to the peak


def list_overhead_targets(comparisons: list[Comparison], options: Options) -> Iterator[Target]:
    """Yield the targets that apply to each job. A healthy job has one for its time only if it is long."""
    healthy_overheads = []
    for comparison in comparisons:
        name, series = comparison.workload, comparison.series
        is_long = options.get_seconds(name) >= LONG_JOB_SECONDS
        if not (pairs := series["fitprobe"].pairs if "fitprobe" in series else []):
            continue
        overheads = [pair.wall_added for pair in pairs]
        if WORKLOADS[name].has_leak:
            yield Target(f"{name}: wall time added", overheads, 0.03 if is_long else 0.15)
        elif is_long:
            yield Target(f"{name}: wall time added", overheads, WORKLOADS[name].max_overhead)
            healthy_overheads.append(median(overheads))
            peer_overheads = [
                median(pair.wall_added for pair in peer.pairs)
                for tool, peer in series.items()
                if peer.pairs and tool != BASELINE and TOOLS[tool].package != "fitprobe"
            ]
            if min(peer_overheads, default=0) > MIN_PEER_OVERHEAD:
                yield Target(f"{name}: the same, against half the cheapest peer", overheads, min(peer_overheads) / 2)
        if WORKLOADS[name].framework != "numpy":  # without a framework, the heap is nearly empty
            pauses = [pair.traced.timing.pause_seconds / pair.bare.timing.collection_seconds for pair in pairs]
            yield Target(f"{name}: longest pause, of one `gc.collect()`", pauses, 1.0)
        yield Target(
            f"{name}: peak memory added",
            [pair.traced.peak_bytes / pair.bare.peak_bytes - 1 for pair in pairs],
            max(MEMORY_FRACTION, MEMORY_BYTES / pairs[0].bare.peak_bytes),
        )
    if healthy_overheads:
        yield Target("Mean of healthy jobs: wall time added", [mean(healthy_overheads)], 0.01)


def render_targets(targets: Sequence[Target]) -> Section:
    rows = (
        [target.measure, format_spread(target.values, ".1%"), f"{target.limit:.1%}", "" if target.is_met else "missed"]
        for target in targets
    )
    table = format_table(["Measure", "Measured", "At most", "Result"], rows)
    return Section(f"## Targets\n\n{table}", targets, not all(target.is_met for target in targets))
