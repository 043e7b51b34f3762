"""Extrapolates one measured batch size to the largest that fits in a limit."""

import math

from fitprobe.analysis.peak_breakdown import find_peak_stage, measure_transient_bytes
from fitprobe.analysis.peak_series import PeakSeries
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.peak_records import HEAP_FRAGMENTATION_FACTOR, MAX_HEAP_BLOCK_BYTES, Stage, Workload
from fitprobe.trend import OUTLIER_FACTOR, REPEAT_FACTOR

# The advised size must fit and 1.25 times as many must not, so it is the middle of that range.
TARGET_FRACTION = REPEAT_FACTOR**-0.5


def compute_max_batch_size(series: PeakSeries, limit_bytes: int) -> int | None:
    """Return the largest batch size that fits with a margin, 0 if none does, and None if the trace cannot tell."""
    workload = series.training_workload
    if workload is None or not workload.batch_size or not series.has_model(workload):
        return None
    gradient_bytes, steady_index = workload.gradient_bytes, series.find_steady_index(workload)
    if steady_index is None:
        fixed_bytes = (
            series.in_use[workload.sample] + gradient_bytes + workload.optimizer_bytes * workload.keeps_gradients
        )
    else:
        fixed_bytes = series.in_use[steady_index] + gradient_bytes * (not workload.keeps_gradients)
    # These peaks do not depend on the batch size.
    other_peaks = [
        record.bytes for record in series.records if record.stage is Stage.UPDATE or record.sample < workload.sample
    ]
    is_hidden_by_update = bool(workload.update_bytes) and find_peak_stage(series) is Stage.UPDATE
    if max([fixed_bytes, *other_peaks, series.bytes * is_hidden_by_update]) >= limit_bytes:
        return 0
    if is_hidden_by_update:
        return None
    batch_bytes = _measure_batch_bytes(series, workload, steady_index)
    if series.is_host and workload.keeps_gradients and steady_index is not None:
        # A saved tensor can be partly untouched, as the workspace of an LSTM is. The level between steps varies.
        levels = [series.in_use[index] for index in series.step_end_indexes if index > workload.sample]
        batch_bytes = min(batch_bytes, series.bytes - min([fixed_bytes, *levels]))
    if batch_bytes < THRESHOLDS.min_tracked_bytes:
        return None
    size = (limit_bytes - fixed_bytes) / batch_bytes * workload.batch_size
    if series.is_host and workload.typical_tensor_bytes:
        tensor_bytes = workload.typical_tensor_bytes * size / workload.batch_size
        size /= HEAP_FRAGMENTATION_FACTOR if tensor_bytes < MAX_HEAP_BLOCK_BYTES else 1
    return max(int(size >= 1), math.floor(size * TARGET_FRACTION))


def _measure_batch_bytes(series: PeakSeries, workload: Workload, steady_index: int | None) -> float:
    """Return the part of a step's peak that is proportional to its batch size, or 0 if that is unknown.

    Resident memory comes last: allocators round up and keep pages, so it is not linear in the batch size.
    """
    samples, is_torch = series.context.trace.samples, workload.keeps_gradients
    gradient_bytes = workload.gradient_bytes * (not is_torch)  # otherwise they are part of the level between steps
    if steady_index is None:
        if workload.step_bytes:
            return max(workload.step_bytes - workload.gradient_bytes, workload.activation_bytes)
        return _bound_torch_step(workload, 0) if is_torch else 0
    steady_sample = samples[steady_index]
    if workload.step_bytes:  # XLA's account omits the buffers inside an operation on the CPU
        measured_bytes = series.bytes - series.in_use[steady_index] if find_peak_stage(series) else 0
        return max(workload.step_bytes, min(measured_bytes, OUTLIER_FACTOR * workload.step_bytes)) - gradient_bytes
    step_records = [
        record
        for record in series.records
        if record.stage not in (None, Stage.UPDATE) and record.sample >= workload.sample
    ]
    if series.is_host and workload.malloc_step_bytes and step_records:
        # Some blocks are never touched, and free pages remain between the others.
        resident_bytes = max(measure_transient_bytes(series, record.sample, record.bytes) for record in step_records)
        if find_peak_stage(series) not in (None, Stage.UPDATE):  # the records omit a peak's last small rise
            resident_bytes = max(resident_bytes, measure_transient_bytes(series, series.index, series.bytes))
        step_bytes = min(workload.malloc_step_bytes / (1 if is_torch else TARGET_FRACTION), resident_bytes)
        return max(step_bytes - gradient_bytes, workload.activation_bytes * is_torch)
    if series.is_host and not is_torch and steady_sample.pool_peak > samples[workload.sample].pool_peak:
        return max(
            steady_sample.pool_peak - steady_sample.pool - gradient_bytes, workload.activation_bytes / OUTLIER_FACTOR
        )
    sizes = [
        measure_transient_bytes(series, record.sample, record.bytes)
        for record in step_records
        if record.sample <= steady_index
    ]
    if is_torch:
        # The level after an earlier step can be higher than the steady one, to which this size is added.
        sizes += [
            record.bytes - series.in_use[steady_index] for record in step_records if record.sample <= steady_index
        ]
        return _bound_torch_step(workload, max(sizes, default=0))
    return max(max(sizes) - gradient_bytes, workload.activation_bytes) if sizes else 0


def _bound_torch_step(workload: Workload, measured_bytes: float) -> float:
    """The backward pass adds to the saved tensors a few temporaries of the largest size."""
    if not workload.activation_bytes:
        return 0
    max_bytes = workload.activation_bytes + OUTLIER_FACTOR**2 * max((size for _, size in workload.parts), default=0)
    return min(max(measured_bytes, workload.activation_bytes), max_bytes) if measured_bytes else max_bytes
