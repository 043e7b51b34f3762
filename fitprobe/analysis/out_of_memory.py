"""Describes the allocation that failed, and tells a leak from a step that is too large and from fragmentation."""

from dataclasses import replace

from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.peak_series import get_host_peak_bytes, get_usable_host_bytes
from fitprobe.analysis.results import FailureReason, FindingKind, OutOfMemory
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.peak_records import HOST, AllocationFailure, Peak, Stage, Workload
from fitprobe.tracefile.reader import Trace
from fitprobe.tracefile.steps import BoundaryKind
from fitprobe.trend import PART_COUNT
from fitprobe.units import format_bytes


def find_failure(trace: Trace, memory_limit: int | None) -> AllocationFailure | None:
    """Return the error that ended the job, or else the first that it caught. A kill is a failure on the host."""
    failures, end = trace.get_records(AllocationFailure), trace.end
    if not (end and end.out_of_memory) and not _is_killed_near_limit(trace, memory_limit):
        return next(iter(failures), None)
    if failures and end and not end.killed_by:
        return failures[-1]
    last_index = len(trace.samples) - 1
    if end and not end.killed_by:  # recorded before failures were, when only the sample of the error is known
        index = next((sample.index for sample in trace.samples if sample.is_at(BoundaryKind.OUT_OF_MEMORY)), last_index)
        devices = () if end.exception == "MemoryError" else trace.samples[index].devices
        return AllocationFailure(index, devices[0].name if devices else HOST)
    peak = next((peak for peak in reversed(trace.get_records(Peak)) if peak.memory_space == HOST), None)
    workload = next(iter(trace.get_records(Workload)), None)
    if workload and not trace.samples[-1].steps and not (peak and peak.stage):  # too soon for a peak of the step
        return AllocationFailure(last_index, HOST, 0, workload.location, Stage.STEP)
    return AllocationFailure(last_index, HOST, 0, peak.location if peak else None, peak.stage if peak else None)


def _is_killed_near_limit(trace: Trace, memory_limit: int | None) -> bool:
    """A kill leaves no reason in the trace without `fitprobe run`, or when a scheduler enforces the limit."""
    is_killed = trace.end.killed_by == "SIGKILL" if trace.end else not (trace.running or trace.corruption)
    min_bytes = (1 - THRESHOLDS.significant_fraction) * (memory_limit or get_usable_host_bytes(trace))
    return is_killed and get_host_peak_bytes(trace.samples[-1]) >= min_bytes


def exclude_first_step_growth(context: AnalysisContext, failure: AllocationFailure | None) -> AnalysisContext:
    """Drop the findings of a job that failed in its first steps: their growth is the activations of a step."""
    if not (failure and failure.stage) or context.trace.samples[-1].sum_step_counts() >= PART_COUNT:
        return context
    workloads = context.trace.get_records(Workload)
    if workloads and not any(workload.gradient_bytes or not workload.weight_bytes for workload in workloads):
        return context  # inference counts no steps, however long it runs
    return replace(
        context, findings=tuple(finding for finding in context.findings if finding.kind is FindingKind.ONE_OFF)
    )


def describe_failure(context: AnalysisContext, failure: AllocationFailure) -> OutOfMemory:
    trace, is_host = context.trace, failure.memory_space == HOST
    sample = trace.samples[failure.sample]
    device = next((device for device in sample.devices if device.name == failure.memory_space), None)
    used_bytes = get_host_peak_bytes(sample) if is_host else device.current if device else 0
    if device and not device.reserved:  # the failed step's buffers have been released
        used_bytes = device.peak
    reserved_bytes = device.reserved if device else 0
    leak_bytes = sum(
        finding.bytes - finding.device_bytes if is_host else finding.device_bytes
        for finding in context.findings
        if finding.kind is FindingKind.GROWTH
    )
    significant_bytes = THRESHOLDS.significant_fraction * max(used_bytes, reserved_bytes)
    # A step that has often fitted fails only because something else has grown.
    has_fitted = sample.sum_step_counts() >= PART_COUNT or not failure.requested_bytes
    if leak_bytes and (
        leak_bytes >= failure.requested_bytes
        if has_fitted
        else leak_bytes >= max(failure.requested_bytes, significant_bytes)
    ):
        reason = FailureReason.LEAK
    elif failure.requested_bytes and reserved_bytes - used_bytes >= max(failure.requested_bytes, significant_bytes):
        reason = FailureReason.FRAGMENTATION
    elif failure.stage or any(
        workload.step_bytes and workload.location == failure.location for workload in trace.get_records(Workload)
    ):
        reason = FailureReason.STEP
    else:
        reason = FailureReason.ALLOCATION
    return OutOfMemory(
        memory_space=failure.memory_space.lower(),
        reason=reason,
        requested_bytes=failure.requested_bytes or None,
        used_bytes=used_bytes,
        reserved_bytes=reserved_bytes or None,
        location=failure.location,
        is_caught=not (trace.end and trace.end.out_of_memory) and context.is_complete,
        is_inferred=not (trace.end and trace.end.out_of_memory) and failure not in trace.get_records(AllocationFailure),
    )


def summarize_failure(failure: OutOfMemory) -> str:
    space = "The host" if failure.memory_space == HOST else failure.memory_space
    request = f"{format_bytes(failure.requested_bytes)} were requested with " if failure.requested_bytes else ""
    reason = {
        FailureReason.LEAK: "A leak has filled it.",
        FailureReason.STEP: "One step needs too much.",
        FailureReason.ALLOCATION: "That was outside a training step.",
        FailureReason.FRAGMENTATION: f"It is fragmented: {format_bytes(failure.reserved_bytes or 0)} are reserved. "
        "Set PYTORCH_ALLOC_CONF=expandable_segments:True, or pad the inputs to a few shapes.",
    }[failure.reason]
    caught = " The job caught the error." if failure.is_caught else ""
    verb = "probably ran" if failure.is_inferred else "ran"
    return f"{space} {verb} out of memory: {request}{format_bytes(failure.used_bytes)} in use. {reason}{caught}"
