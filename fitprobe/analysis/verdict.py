"""Determines the verdict (leak, clean, inconclusive or out-of-memory), and describes how the job ended."""

from collections.abc import Sequence

from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.out_of_memory import summarize_failure
from fitprobe.analysis.results import Cause, FailureReason, Finding, FindingKind, OutOfMemory, Verdict
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.analysis.timeline import SECOND
from fitprobe.tracefile.steps import Step
from fitprobe.trend import PART_COUNT
from fitprobe.units import format_bytes, format_count

MIN_STEPS_BY_UNIT = {Step.BATCH.value: THRESHOLDS.min_batch_count, SECOND: THRESHOLDS.min_timed_seconds}


def measure_upper_bound(context: AnalysisContext) -> int:
    """Return the most that may still be growing in any memory space, apart from what is known to be no leak."""
    spaces = context.spaces
    bounds = [
        growth.upper_bound_bytes - context.sum_bounded_bytes(growth, on_device=on_device)
        for growth, on_device in spaces.list_own_growths()
    ]
    steady_bytes = sum(growth.trend.growth_bytes for growth in context.unclaimed if growth.trend.is_sustained)
    is_reserve_reported = any(finding.cause is Cause.ALLOCATOR for finding in context.findings)
    if spaces.reserve.upper_bound_bytes >= THRESHOLDS.normal_reserve_bytes and not is_reserve_reported:
        bounds.append(spaces.reserve.upper_bound_bytes)
    return round(max(0, *bounds, spaces.workers.upper_bound_bytes, min(steady_bytes, THRESHOLDS.min_leak_bytes - 1)))


def determine_verdict(
    context: AnalysisContext, findings: Sequence[Finding], upper_bound_bytes: int, failure: OutOfMemory | None
) -> tuple[Verdict, str]:
    timeline, end = context.timeline, context.trace.end

    def count_steps(unit: str) -> tuple[float, str]:
        step_count = timeline.get_step_counts(unit)[-1] - timeline.get_step_counts(unit)[0]
        return step_count, format_count(step_count, timeline.get_unit_name(unit))

    step_count, steps_text = count_steps(timeline.unit)
    growing_findings = [finding for finding in findings if finding.kind is FindingKind.GROWTH]
    # An error that the job has survived does not outrank a leak.
    if failure and failure.reason is not FailureReason.LEAK and not (failure.is_caught and growing_findings):
        return Verdict.OUT_OF_MEMORY, summarize_failure(failure)
    if growing_findings:
        if (unit := timeline.find_unit(growing_findings[0].step)) not in MIN_STEPS_BY_UNIT:
            steps_text = count_steps(unit)[1]
        growth_text = format_bytes(sum(finding.bytes for finding in growing_findings))
        return Verdict.LEAK, f"{growth_text} gained over {steps_text}, and still growing."
    if step_count < MIN_STEPS_BY_UNIT.get(timeline.unit, PART_COUNT):
        return Verdict.INCONCLUSIVE, f"The run was too short to tell growth from warm-up: {steps_text}."
    if upper_bound_bytes >= THRESHOLDS.min_leak_bytes:
        return (
            Verdict.INCONCLUSIVE,
            f"Up to {format_bytes(upper_bound_bytes)} may still be growing at the end of a phase. "
            f"A run of twice the {steps_text} would tell.",
        )
    # The minimum size of a leak applies to a whole job, and an attached trace has only a part of one.
    is_negligible = upper_bound_bytes < THRESHOLDS.negligible_fraction * THRESHOLDS.min_leak_bytes
    is_growing = context.spaces.allocated.is_sustained or any(growth.trend.is_sustained for growth in context.unclaimed)
    if context.trace.start.is_attached and is_growing and not is_negligible:
        return (
            Verdict.INCONCLUSIVE,
            f"Memory kept growing over {steps_text}, by up to {format_bytes(upper_bound_bytes)}. "
            f"Attach until it has gained {format_bytes(THRESHOLDS.min_leak_bytes)}.",
        )
    if (end and end.exception) or not (context.is_complete or context.trace.running):
        return Verdict.INCONCLUSIVE, f"Nothing kept growing over {steps_text}, but the job did not run to its end."
    return Verdict.CLEAN, f"Nothing keeps growing over {steps_text}: at most {format_bytes(upper_bound_bytes)} in all."


def describe_ending(context: AnalysisContext) -> str:
    end = context.trace.end
    if end is None:
        return (
            "The job is still running."
            if context.trace.running
            else "The job did not finish: it was killed, or it crashed."
        )
    if end.killed_by:
        reason = ", for lack of memory" if end.out_of_memory else ""
        return f"The job did not finish: it was killed by {end.killed_by}{reason}."
    return f"The job ended with {end.exception}." if end.exception else ""
