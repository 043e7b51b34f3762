"""Divides the peak of a memory space among weights, gradients, optimizer state, activations, data and temporaries."""

from collections import Counter

import numpy as np

from fitprobe.analysis.peak_series import PeakSeries
from fitprobe.analysis.results import Breakdown, Cause
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.peak_records import Stage, Workload
from fitprobe.trend import OUTLIER_FACTOR, REPEAT_FACTOR

# The allocators' reserve is part of what is temporary, so it is absent here.
_CATEGORY_BY_CAUSE = {
    Cause.PYTHON_OBJECTS: "data",
    Cause.INPUT_COPIES: "data",
    Cause.DATA_PIPELINE: "data",
    Cause.EAGER_TENSORS: "activations",
    Cause.STORED_WEIGHTS: "weights",
    Cause.STALE_MODELS: "weights",
    Cause.RETRACING: "baseline",
    Cause.GARBAGE_CYCLES: "temporaries",
    Cause.NATIVE: "unexplained",
    Cause.UNATTRIBUTED: "unexplained",
}


def find_peak_stage(series: PeakSeries) -> Stage | None:
    """Return the stage of the step at the peak, or None if the peak is outside any step."""
    workload, record = series.workload, series.record
    if record and record.stage:
        return Stage.UPDATE if record.stage is Stage.STEP and _is_mostly_update(series) else record.stage
    if workload is None or workload.sample > series.index:
        return None
    # Without a stage, it is a step's peak if steps are known to need as much.
    step_sizes = [measure_transient_bytes(series, other.sample, other.bytes) for other in series.records if other.stage]
    step_bytes = max([workload.step_bytes * series.has_model(workload), *step_sizes])
    transient_bytes = series.bytes - series.measure_level(series.index, is_in_step=False) - series.reserve[series.index]
    return Stage.STEP if step_bytes and transient_bytes <= OUTLIER_FACTOR * step_bytes else None


def _is_mostly_update(series: PeakSeries) -> bool:
    """Return whether the optimizer's temporaries explain the peak of a step that shows no stages."""
    workload = series.workload
    if (
        workload is None
        or workload.step_bytes
        or OUTLIER_FACTOR**2 * workload.activation_bytes >= workload.update_bytes
    ):
        return False
    transient_bytes = measure_transient_bytes(series, series.index, series.bytes)
    return transient_bytes <= REPEAT_FACTOR * (workload.gradient_bytes + workload.update_bytes)


def measure_transient_bytes(series: PeakSeries, index: int, peak_bytes: float) -> float:
    """Return the part of a peak of the traced process that a step has allocated, and frees again."""
    children = series.context.trace.samples[index].children * series.is_host
    return max(0.0, peak_bytes + children - series.measure_level(index, is_in_step=True))


def divide_peak(series: PeakSeries, stage: Stage | None) -> Breakdown:
    """Give each category its known size for as long as bytes are left, what lasts before what is temporary."""
    workload, index = series.workload, series.index
    lasting, level = _sum_findings(series, index), series.measure_level(index, is_in_step=stage is not None)
    has_started = workload is not None and workload.sample <= index
    if workload and has_started and series.has_model(workload):
        lasting += _sum_model_state(workload, stage, has_stepped=any(end < index for end in series.step_end_indexes))
    if series.is_host:
        lasting["data"] += series.context.trace.samples[index].children + _measure_dataset(series, level, lasting)
    lasting["baseline" if series.is_host else "data"] += _measure_remainder(series, level - lasting.total())

    is_loading = not has_started and not series.context.trace.samples[index].steps
    sizes, remaining_bytes = Counter[str](), series.bytes
    temporary_category = {None: "temporaries", Stage.UPDATE: "optimizer"}.get(stage, "activations")
    if workload and not series.has_model(workload):  # the host of a step that runs on a device
        temporary_category = "temporaries"
    # What the baseline cannot hold is taken from the later categories, so it comes first.
    for category, size in (
        *sorted(lasting.items(), key=lambda item: item[0] != "baseline"),
        (temporary_category, series.bytes - level),
        ("data" if is_loading else "unexplained", series.bytes),
    ):
        granted_bytes = round(min(max(size, 0), remaining_bytes))
        sizes[category] += granted_bytes
        remaining_bytes -= granted_bytes
    return Breakdown(**sizes)


def _sum_model_state(workload: Workload, stage: Stage | None, *, has_stepped: bool) -> Counter[str]:
    """The optimizer creates its state in the first update, and a forward pass follows the release of gradients."""
    has_optimizer_state = has_stepped or stage not in (Stage.FORWARD, Stage.BACKWARD)
    has_gradients = stage is not Stage.FORWARD and (stage is not None or workload.keeps_gradients)
    return Counter(
        weights=workload.weight_bytes,
        gradients=workload.gradient_bytes * has_gradients,
        optimizer=workload.optimizer_bytes * has_optimizer_state,
    )


def _sum_findings(series: PeakSeries, index: int) -> Counter[str]:
    sizes, context = Counter[str](), series.context
    device_count = len(context.timeline.device_names)
    for finding in context.findings:
        if finding.cause in _CATEGORY_BY_CAUSE and finding.history and finding.bytes:
            device_fraction = finding.device_bytes / finding.bytes
            fraction = 1 - device_fraction if series.is_host else device_fraction / device_count
            size = np.interp(context.timeline.time[index], *np.transpose(finding.history))
            sizes[_CATEGORY_BY_CAUSE[finding.cause]] += round(size * fraction)
    return sizes


def _measure_dataset(series: PeakSeries, level: float, known: Counter[str]) -> int:
    """Return the other bytes that the user's variables hold, from the search before a step or from a snapshot."""
    index = series.index
    dataset_bytes = series.workload.dataset_bytes if series.workload else 0
    if snapshot := min(series.context.snapshots, key=lambda snapshot: abs(snapshot.sample - index), default=None):
        roots = [root for root in snapshot.retainers if root.parent < 0 and root.origin.is_user_reachable]
        # A snapshot during a step also has its activations, which `level` lacks.
        temporary_bytes = max(0, series.in_use[snapshot.sample] - level)
        held_bytes = sum(root.bytes - root.device_bytes for root in roots) - temporary_bytes - known.total()
        if held_bytes >= THRESHOLDS.min_leak_bytes:
            dataset_bytes = max(dataset_bytes, round(held_bytes))
    import_bytes = _measure_warm_up_growth(series, 0, min(index, series.workload.sample if series.workload else index))
    return round(max(0, min(dataset_bytes, level - import_bytes)))


def _measure_remainder(series: PeakSeries, max_bytes: float) -> int:
    """Return what is in use besides the known sizes once the job has warmed up. Later growth is unexplained."""
    workload, timeline = series.workload, series.context.timeline
    steady_index = series.find_steady_index(workload) if workload else timeline.warm_up_index
    if steady_index is None or steady_index >= series.index:
        return round(max(0, max_bytes))
    known = _sum_findings(series, steady_index)
    if workload and series.has_model(workload):
        known += _sum_model_state(workload, None, has_stepped=True)
    if series.is_host:
        known["data"] += timeline.samples[steady_index].children + (workload.dataset_bytes if workload else 0)
    remainder = (
        series.in_use[steady_index] - known.total() + _measure_warm_up_growth(series, steady_index, series.index)
    )
    return round(max(0, min(remainder, max_bytes)))


def _measure_warm_up_growth(series: PeakSeries, first_index: int, last_index: int) -> float:
    """Return the growth between two samples while something was imported or ran for the first time."""
    growth = series.in_use - series.context.timeline.subtract_warm_up(series.in_use)
    return max(0.0, float(growth[last_index] - growth[first_index]))
