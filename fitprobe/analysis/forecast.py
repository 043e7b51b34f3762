"""Predicts when steady growth will reach the memory limit."""

from collections.abc import Sequence
from typing import NamedTuple

from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.results import Cause, Finding, FindingKind, Forecast
from fitprobe.analysis.timeline import SECOND
from fitprobe.trend import TrendStatus
from fitprobe.units import format_duration

MAX_FORECAST_SECONDS = 365 * 86_400
ADDRESS_SPACE_SOURCES = ("RLIMIT_AS", "RLIMIT_DATA")


class _Limit(NamedTuple):
    limit_bytes: int
    source: str
    headroom_bytes: int


def compute_steps_per_second(context: AnalysisContext, step: str) -> float:
    """Return the rate of `step`, excluding the first step, which is slow."""
    timeline = context.timeline
    unit = timeline.find_unit(step)
    end_indexes, step_counts = timeline.get_step_ends(unit), timeline.get_step_counts(unit)
    if len(end_indexes) < 2 or timeline.job_seconds[end_indexes[-1]] <= timeline.job_seconds[end_indexes[0]]:
        return 0.0
    return float(
        (step_counts[end_indexes[-1]] - step_counts[end_indexes[0]])
        / (timeline.job_seconds[end_indexes[-1]] - timeline.job_seconds[end_indexes[0]])
    )


def build_forecast(context: AnalysisContext, findings: Sequence[Finding], growth_bytes: int) -> Forecast | None:
    """Return the forecast of the memory space that runs out first."""
    growing = [finding for finding in findings if finding.kind is FindingKind.GROWTH]
    forecasts = [_forecast_host(context, growing, growth_bytes)]
    for name, growth in context.spaces.devices.items():
        devices = context.trace.samples[growth.peak_index].devices
        device = next((device for device in devices if device.name == name and device.limit), None)
        causes = [finding for finding in growing if finding.device_bytes]
        if device and growth.status is TrendStatus.GROWING and _list_unbounded(causes, device.limit):
            step = context.timeline.get_unit_name(growth.unit)
            bytes_per_second = growth.rate * compute_steps_per_second(context, step)
            # The job fails when the peak of a step no longer fits.
            limit = _Limit(device.limit, name, device.limit - max(device.current, device.peak))
            forecasts.append(_extrapolate_growth(context, limit, step, bytes_per_second))
    return min(filter(None, forecasts), key=lambda forecast: forecast.in_seconds, default=None)


def _list_unbounded(findings: list[Finding], headroom_bytes: int) -> list[Finding]:
    """A bounded container that fits in memory cannot exhaust it."""
    return [finding for finding in findings if not 0 < finding.bound_bytes < headroom_bytes]


def _forecast_host(context: AnalysisContext, findings: list[Finding], growth_bytes: int) -> Forecast | None:
    start = context.trace.start
    findings = _list_unbounded(findings, start.headroom)
    if start.limit_source in ADDRESS_SPACE_SOURCES:
        # A resource limit applies to each process separately.
        findings = [finding for finding in findings if finding.cause is not Cause.WORKER_PROCESSES]
        growth_bytes = _estimate_address_space_growth(context)
    bytes_per_second = sum(
        finding.bytes_per_step
        * (1 - finding.device_bytes / max(finding.bytes, 1))
        * compute_steps_per_second(context, finding.step)
        for finding in findings
    )
    reserve = context.spaces.reserve
    has_free_pages = any(finding.free_page_bytes for finding in findings)
    if bytes_per_second and reserve.status is TrendStatus.GROWING and not has_free_pages:  # the leak pins them
        bytes_per_second += reserve.rate * compute_steps_per_second(
            context, context.timeline.get_unit_name(reserve.unit)
        )
    limit = _Limit(start.limit, start.limit_source, start.headroom - growth_bytes)
    return _extrapolate_growth(context, limit, findings[0].step, bytes_per_second) if findings else None


def _extrapolate_growth(context: AnalysisContext, limit: _Limit, step: str, bytes_per_second: float) -> Forecast | None:
    if bytes_per_second <= 0 or (seconds := max(0, limit.headroom_bytes) / bytes_per_second) > MAX_FORECAST_SECONDS:
        return None
    step_count = context.timeline.get_step_counts(context.timeline.find_unit(step))[-1]
    at_step = round(step_count + seconds * compute_steps_per_second(context, step))
    step_text = "" if step == SECOND else f" near {step} {at_step:,},"
    text = f"out of memory{step_text} in about {format_duration(seconds)}"
    if limit.source in ADDRESS_SPACE_SOURCES:
        text += ", or sooner: the limit also counts address space that is reserved and not used"
    return Forecast(limit.limit_bytes, limit.source, step, at_step, seconds, text)


def _estimate_address_space_growth(context: AnalysisContext) -> int:
    """Return the growth that samples show. They omit libraries, thread stacks and other reserved address space."""
    first, last = context.trace.samples[0], context.trace.samples[-1]
    return max(last.resident - first.resident, last.malloc_used - first.malloc_used)
