"""Renders the results of the overhead benchmark as Markdown."""

from statistics import mean, median

from benchmarks.options import Options
from benchmarks.runs import Comparison
from benchmarks.section import format_spread, format_table
from benchmarks.tools import BASELINE
from benchmarks.workloads import EPOCHS, WORKLOADS

DETAIL_COLUMNS = ["Tool", "Wall time", "Wall time added", "CPU time added", "Own time", "Peak memory added", "Verdict"]


def render_tables(comparisons: list[Comparison], skipped: list[str], options: Options) -> str:
    parts = [
        "## Wall time added",
        f"Jobs of about {options.seconds:g} s, or {options.leak_seconds:g} s if they leak, "
        "each in a new process paired with the same job without a tool, "
        f"so the row `{BASELINE}` shows the noise. "
        f"Repeats: {options.repeats}, and {options.peer_repeats} of the other tools. "
        "Figures are medians, with the range in brackets. CPU time and memory include child processes. "
        "Own time is the fraction of the job spent in fitprobe, including its imports, tracers and report.",
        _format_summary(comparisons, options.cap),
    ]
    if skipped:
        parts.append(f"Skipped, not installed: {', '.join(skipped)}.")
    for comparison in comparisons:
        workload = WORKLOADS[comparison.workload]
        parts += [
            f"### {comparison.workload}",
            f"{workload.description}: {EPOCHS} x {comparison.size:,} {workload.unit}.",
            format_table(
                DETAIL_COLUMNS, (_format_detail_row(comparison, tool, options.cap) for tool in comparison.series)
            ),
        ]
    return "\n\n".join(parts)


def _format_summary(comparisons: list[Comparison], cap: float) -> str:
    healthy = [comparison for comparison in comparisons if not WORKLOADS[comparison.workload].has_leak]
    rows = []
    for tool in dict.fromkeys(tool for comparison in comparisons for tool in comparison.series):
        cells = [
            _get_missing_reason(comparison, tool, cap) or f"{median(_list_wall_overheads(comparison, tool)):+.1%}"
            for comparison in comparisons
        ]
        is_complete = healthy and not any(_get_missing_reason(comparison, tool, cap) for comparison in healthy)
        mean_cell = (
            f"{mean(median(_list_wall_overheads(comparison, tool)) for comparison in healthy):+.1%}"
            if is_complete
            else ""
        )
        rows.append([tool, *cells, mean_cell])
    return format_table(["Tool", *(comparison.workload for comparison in comparisons), "Mean of healthy jobs"], rows)


def _format_detail_row(comparison: Comparison, tool: str, cap: float) -> list[str]:
    if reason := _get_missing_reason(comparison, tool, cap):
        return [tool, reason]
    pairs = comparison.series[tool].pairs
    timings = [pair.traced.timing for pair in pairs]
    profiler_fractions = [
        timing.own_seconds / timing.wall_seconds for timing in timings if timing.own_seconds is not None
    ]
    return [
        tool,
        format_spread([timing.wall_seconds for timing in timings], ".1f", " s"),
        format_spread(_list_wall_overheads(comparison, tool), "+.1%"),
        format_spread([pair.cpu_added for pair in pairs], "+.1%"),
        format_spread(profiler_fractions, ".2%") if profiler_fractions else "",
        format_spread([(pair.traced.peak_bytes - pair.bare.peak_bytes) / 1e6 for pair in pairs], "+.0f", " MB"),
        ", ".join(sorted({timing.verdict for timing in timings if timing.verdict})),
    ]


def _get_missing_reason(comparison: Comparison, tool: str, cap: float) -> str | None:
    """Return why `tool` has no measurements, or None if it has some."""
    if (series := comparison.series.get(tool)) is None:
        return "not run"
    if series.overran:
        return f"over {cap:g}x"
    return "crashed" if series.crash else None


def _list_wall_overheads(comparison: Comparison, tool: str) -> list[float]:
    return [pair.wall_added for pair in comparison.series[tool].pairs]
