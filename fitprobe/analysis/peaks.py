"""Builds the report's entry for the peak of each memory space, with the changes that would lower it."""

import math
from collections.abc import Iterator

from fitprobe.analysis.batch_size import compute_max_batch_size
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.peak_breakdown import divide_peak, find_peak_stage
from fitprobe.analysis.peak_series import PeakSeries, get_usable_host_bytes
from fitprobe.analysis.results import Breakdown, MemoryPeak, OutOfMemory, PeakPart, PeakRemedy
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.peak_records import HOST, Workload


def list_peaks(
    context: AnalysisContext, failure: OutOfMemory | None, memory_limit: int | None
) -> tuple[MemoryPeak, ...]:
    """`memory_limit` replaces the limit of the spaces in which the model runs, or of the host if there is no model."""
    all_series = [PeakSeries(context, name) for name in (HOST, *context.timeline.device_names)]
    model_spaces = [series for series in all_series if series.has_model(series.training_workload)] or all_series[:1]
    return tuple(
        _build_peak(series, failure, memory_limit if series in model_spaces else None) for series in all_series
    )


def _build_peak(series: PeakSeries, failure: OutOfMemory | None, memory_limit: int | None) -> MemoryPeak:
    stage, workload, record = find_peak_stage(series), series.training_workload, series.record
    breakdown, has_model = divide_peak(series, stage), series.has_model(workload)
    failure = failure if failure and failure.memory_space == series.name.lower() else None
    limit_bytes, usable_bytes = (memory_limit, memory_limit) if memory_limit else _find_limit(series, failure)
    max_batch_size = compute_max_batch_size(series, usable_bytes) if usable_bytes else None
    if (
        failure
        and (failure.is_inferred or not memory_limit)
        and workload
        and (max_batch_size or 0) >= workload.batch_size
    ):
        max_batch_size = None  # the step that failed was not like those that were measured
    location = record.location if record else None
    if stage and series.workload and not (record and record.stage):
        location = series.workload.location or location  # an asynchronous step ends at some later line
    return MemoryPeak(
        memory_space=series.name.lower(),
        bytes=series.bytes,
        limit_bytes=limit_bytes,
        is_limit_given=memory_limit is not None,
        location=location or (failure.location if failure else None),
        stage=stage,
        breakdown=breakdown,
        batch_size=workload.batch_size or None if workload else None,
        max_batch_size=max_batch_size,
        parts=tuple(PeakPart(*part) for part in workload.parts) if workload and has_model else (),
        remedies=list_remedies(breakdown, workload if has_model else None),
    )


def _find_limit(series: PeakSeries, failure: OutOfMemory | None) -> tuple[int | None, int | None]:
    """Return the limit, and the part of it that other processes had left to the job."""
    trace = series.context.trace
    if series.is_host:
        return trace.start.limit, get_usable_host_bytes(trace)
    limits = (device.limit for sample in trace.samples for device in sample.devices if device.name == series.name)
    limit_bytes = max(limits, default=0) or None
    if limit_bytes and failure and failure.reserved_bytes and failure.requested_bytes:
        # Another process may have taken memory since the limit was read.
        limit_bytes = min(limit_bytes, failure.reserved_bytes + failure.requested_bytes)
    return limit_bytes, limit_bytes or (series.bytes if failure else None)  # its peak is known to fit


def list_remedies(breakdown: Breakdown, workload: Workload | None) -> tuple[PeakRemedy, ...]:
    """Return the changes that would save a notable part of the peak, largest first."""
    min_bytes = max(THRESHOLDS.min_leak_bytes, THRESHOLDS.negligible_fraction * breakdown.total_bytes)
    remedies = (
        PeakRemedy(text, round(size)) for text, size in _iterate_savings(breakdown, workload) if size >= min_bytes
    )
    return tuple(sorted(remedies, key=lambda remedy: -remedy.saved_bytes))


def _iterate_savings(breakdown: Breakdown, workload: Workload | None) -> Iterator[tuple[str, float]]:
    yield "stream the data from disk, or store it in a smaller dtype", breakdown.data
    yield "process the arrays at this line in chunks, in place or in a smaller dtype", breakdown.temporaries
    if workload is None:
        return
    if workload.batch_size > 1:
        text = "accumulate gradients over two half batches" if workload.gradient_bytes else "halve the batch size"
        yield text, breakdown.activations / 2
    if not workload.is_low_precision:
        yield "use mixed precision", breakdown.activations / 2
    if workload.gradient_bytes and workload.part_count:
        # The ends of about sqrt(n) segments are kept, and one segment of that many layers is recomputed at a time.
        yield "checkpoint the activations", breakdown.activations * (1 - 2 / math.sqrt(workload.part_count))
    yield "use an optimizer with no state of the weights' size, such as Adafactor or plain SGD", breakdown.optimizer
