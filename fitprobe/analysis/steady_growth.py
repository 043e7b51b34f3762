"""Sums all sustained growth, which is what a limit is compared with."""

from collections.abc import Sequence

from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.forecast import compute_steps_per_second
from fitprobe.analysis.results import Finding, FindingKind
from fitprobe.tracefile.schema import RootKind


def summarize_steady_growth(context: AnalysisContext, findings: Sequence[Finding]) -> tuple[str, int, int]:
    """Return the report's unit of step, the growth per such step, and the total, also of what is too small to find."""
    timeline = context.timeline
    growths = [
        (finding.step, float(finding.bytes_per_step), finding.bytes)
        for finding in findings
        if finding.kind is FindingKind.GROWTH
    ]
    step = growths[0][0] if growths else timeline.get_unit_name(timeline.unit)
    has_leak = bool(growths)
    growths += [
        (timeline.get_unit_name(growth.trend.unit), growth.trend.rate, growth.trend.growth_bytes)
        for growth in context.unclaimed
        if growth.trend.is_sustained and growth.origin is not RootKind.GARBAGE
    ]
    steps_per_second = compute_steps_per_second(context, step)
    rate = sum(
        rate * (compute_steps_per_second(context, unit) / steps_per_second if steps_per_second else 1)
        for unit, rate, _ in growths
    )
    total_bytes = sum(size_bytes for _, _, size_bytes in growths)
    # Growth under the minimum size may have led to no snapshot. It is averaged over the run, since a few noisy steps
    # at the end can have any slope.
    spaces = context.spaces
    measured_bytes = sum(
        max(0.0, growth.growth_bytes - context.sum_bounded_bytes(growth, on_device=on_device))
        for growth, on_device in spaces.list_own_growths()
        if growth.is_sustained
    )
    measured_bytes += spaces.workers.growth_bytes * spaces.workers.is_sustained
    if not has_leak and measured_bytes > total_bytes:
        step_count = timeline.get_step_counts(timeline.unit)[-1]
        return step, round(max(rate, measured_bytes / max(step_count, 1))), round(measured_bytes)
    return step, round(rate), total_bytes
