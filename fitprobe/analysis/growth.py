"""Applies the trend estimator to each phase of a job, for series that every sample or only snapshots measure."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike

from fitprobe.analysis.phases import Phase
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.analysis.timeline import SECOND, Floats, Timeline
from fitprobe.tracefile.steps import BoundaryKind
from fitprobe.trend import (
    OUTLIER_FACTOR,
    QUANTILE_COUNT,
    REPEAT_FACTOR,
    Indexes,
    Trend,
    TrendStatus,
    compute_floor,
    estimate_trend,
)

MAX_HISTORY_POINTS = 60

History = tuple[tuple[float, int], ...]  # seconds, and the growth by then


class Growth(Struct, frozen=True):
    """The growth of one series, in the phase that shows it best."""

    status: TrendStatus
    growth_bytes: int  # since the trace began
    rate: float  # bytes per step; 0 unless the growth is sustained to the end of the phase
    unit: str
    first_index: int  # the samples between which the growth was measured
    peak_index: int
    measured_bytes: int  # the part of `growth_bytes` between those samples
    history: History
    upper_bound_bytes: int = 0  # of the growth that may be continuing at the end of any phase
    amplitude_bytes: int = 0  # of the releases that repeat

    @property
    def is_sustained(self) -> bool:
        """Whether it continues to the end of its phase, even if it is under the minimum size."""
        return self.rate > 0

    def scale_bytes(self, factor: float) -> "Growth":
        return replace(
            self,
            growth_bytes=round(self.growth_bytes * factor),
            rate=self.rate * factor,
            measured_bytes=round(self.measured_bytes * factor),
            history=tuple((time, round(size * factor)) for time, size in self.history),
        )

    def mark_bounded(self) -> "Growth":
        return replace(self, status=TrendStatus.BOUNDED, rate=0.0)

    def mark_growing(self, timeline: Timeline) -> "Growth":
        """Return it with its mean rate, for growth that other evidence than its series shows to continue."""
        step_count = np.ptp(timeline.get_progress(self.unit)[[self.first_index, self.peak_index]])
        return replace(self, status=TrendStatus.GROWING, rate=self.rate or self.measured_bytes / max(step_count, 1))


def measure_series_growth(
    timeline: Timeline, phases: Sequence[Phase], series: Floats, min_growth: float = THRESHOLDS.min_leak_bytes
) -> Growth:
    """Return the sustained growth of a series that every sample measures. The first step of a phase is warm-up."""

    def get_points(phase: Phase) -> tuple[Indexes, Floats]:
        # Steps have a first one that is warm-up; seconds have not.
        return phase.ends, timeline.subtract_warm_up(series) if phase.unit == SECOND else series

    phase, trend, upper_bound = _select_phase(phases, get_points, min_growth)
    series = get_points(phase)[1]
    progress, last_index = timeline.get_progress(phase.unit), int(phase.ends[-1])
    first_index = int(phase.ends[max(0, int(np.searchsorted(progress[phase.ends], trend.onset, "right")) - 1)])
    # Growth that runs from the first measurement also took place in the step that ended there.
    warm_up_growth = 0.0
    if first_index == phase.ends[0]:
        warm_up_steps = progress[first_index] - progress[phase.start_index]
        warm_up_growth = np.clip(series[first_index] - series[phase.start_index], 0, trend.slope * warm_up_steps)
    total = trend.growth + warm_up_growth
    sizes = np.interp(progress, [progress[last_index] - total / (trend.slope or 1), progress[last_index]], [0, total])
    return Growth(
        trend.status,
        round(total),
        trend.slope,
        phase.unit,
        first_index,
        last_index,
        round(trend.growth),
        _build_history(timeline, sizes, last_index),
        round(upper_bound),
        round(trend.amplitude),
    )


def measure_snapshot_growth(
    timeline: Timeline,
    phases: Sequence[Phase],
    sample_indexes: ArrayLike,
    sizes: ArrayLike,
    *,
    reference: Floats,
    max_prior_bytes: float | None = None,
    released_index: int | None = None,
) -> Growth | None:
    """Return the growth of something that only the snapshots at `sample_indexes` measured, or None if it has none.

    `reference` has a value at every sample and includes it, so it shows what happened around the snapshots.
    `max_prior_bytes` limits its growth before the first of them. At the sample `released_index` it no longer existed.
    """
    indexes, measured = np.asarray(sample_indexes, np.intp), np.asarray(sizes, float)
    if len(indexes) < 2 or (rise := measured.max() - measured[0]) <= 0:
        return None
    top = int(measured.argmax())
    estimates: dict[int, Floats] = {}

    def estimate_sizes(phase: Phase) -> tuple[Indexes, Floats]:
        dense, last_known = _interpolate_sizes(timeline, phase, indexes, measured, reference, max_prior_bytes)
        if released_index is not None:
            dense[released_index:] = 0
        estimates[id(phase)] = dense
        points = np.append(phase.start_index, phase.ends)
        if released_index is not None and timeline.samples[released_index].is_at(BoundaryKind.END):
            points = points[points < released_index]  # the last steps were counted after their loop had returned
        return points[: np.searchsorted(points, last_known) + 1], dense

    phase, trend, upper_bound = _select_phase(phases, estimate_sizes, THRESHOLDS.min_leak_bytes)
    dense = estimates[id(phase)]
    first = int(np.flatnonzero(measured[:top] <= measured[0])[-1])
    total = max(dense.max() - dense[0], rise)
    is_mostly_sustained = trend.growth * OUTLIER_FACTOR >= total
    return Growth(
        trend.status,
        round(total),
        trend.slope if trend.status is TrendStatus.GROWING or is_mostly_sustained else 0.0,
        phase.unit,
        int(indexes[first]),
        int(indexes[top]),
        round(measured[top] - measured[first]),
        _build_history(timeline, dense - dense[0], max(int(dense.argmax()), int(indexes[top]))),
        round(upper_bound),
    )


def build_one_off_growth(timeline: Timeline, series: Floats, peak_index: int) -> Growth:
    """Return the growth of memory that was allocated once and is largest at the sample `peak_index`."""
    size = round(series[peak_index])
    history = _build_history(timeline, np.minimum(series, size), peak_index)
    return Growth(TrendStatus.BOUNDED, size, 0.0, timeline.unit, 0, peak_index, size, history)


def measure_largest_drop(sizes: Floats) -> float:
    """Return the most by which a size is under an earlier one."""
    return float(np.max(np.maximum.accumulate(sizes) - sizes))


def has_shrunk(sizes: Floats) -> bool:
    """Return whether some size is notably smaller than an earlier one."""
    return bool(measure_largest_drop(sizes) > THRESHOLDS.negligible_fraction * np.ptp(sizes))


def _select_phase(
    phases: Sequence[Phase], get_points: Callable[[Phase], tuple[Indexes, Floats]], min_growth: float
) -> tuple[Phase, Trend, float]:
    """Return the coarsest phase that shows most of the growth, its trend, and the largest bound of any phase."""
    results = []
    for phase in phases:
        indexes, sizes = get_points(phase)
        trend = estimate_trend(phase.progress[indexes], sizes[indexes], min_growth)
        results.append((phase, phase.qualify_trend(trend, sizes, min_growth)))
    statuses = {trend.status for _, trend in results}
    largest = max(trend.growth for _, trend in results)
    phase, trend = next(
        (phase, trend)
        for phase, trend in results
        if trend.growth * REPEAT_FACTOR >= largest
        and (trend.status is TrendStatus.GROWING or TrendStatus.GROWING not in statuses)
    )
    upper_bound = max(trend.upper_bound for _, trend in results)
    if trend.status is not TrendStatus.GROWING and upper_bound >= min_growth:
        trend = replace(trend, status=TrendStatus.UNDETERMINED)
    return phase, trend, upper_bound


def _interpolate_sizes(
    timeline: Timeline, phase: Phase, indexes: Indexes, sizes: Floats, reference: Floats, max_prior_bytes: float | None
) -> tuple[Floats, int]:
    """Return an estimate of the size at every sample, and the index of the last sample at which that has evidence.

    Where the growth of `reference` is mostly this growth, the size follows its floor; elsewhere it grows evenly.
    """
    progress, dense = phase.progress, np.full(len(reference), sizes[-1])
    growing_steps = total_rise = reference_rise = other_rate = previous_rate = 0.0
    # The largest release of other memory between the snapshots.
    tooth_bytes = 0.0 if has_shrunk(sizes) else measure_largest_drop(reference[indexes[0] : indexes[-1] + 1])
    for start, end, old, new in zip(indexes, indexes[1:], sizes, sizes[1:], strict=False):
        steps = progress[start : end + 1] - progress[start]
        fraction = steps / steps[-1] if steps[-1] else (np.arange(len(steps)) == len(steps) - 1).astype(float)
        # Two intervals at one rate show even growth, which the floor of a larger sawtooth would turn into stairs.
        has_same_rate = math.isclose((new - old) / max(steps[-1], 1), previous_rate, rel_tol=1 / QUANTILE_COUNT)
        is_even = has_same_rate and 0 < new - old < tooth_bytes
        if new > old:
            floor = compute_floor(reference[start : end + 1])
            rise = floor - floor[0]
            growing_steps, total_rise = growing_steps + steps[-1], total_rise + new - old
            reference_rise += rise[-1]
            # Neither a temporary that was alive at the snapshot nor one step change is other growth.
            lasting_rise = reference[end : max(end, min(2 * end - start, phase.ends[-1])) + 1].min() - floor[0]
            lasting_rise = min(lasting_rise, rise[-1] - np.diff(rise).max(initial=0))
            other_rate = max(0.0, lasting_rise - (new - old) * OUTLIER_FACTOR) / max(steps[-1], 1)
            if (new - old) / OUTLIER_FACTOR <= rise[-1] <= (new - old) * OUTLIER_FACTOR and not is_even:
                shape = compute_floor(rise - max(0.0, rise[-1] - (new - old)) * fraction)
                fraction = (shape - shape[0]) / (shape[-1] - shape[0])
        dense[start : end + 1] = old + (new - old) * fraction
        previous_rate = (new - old) / steps[-1] if steps[-1] else previous_rate
    rate = total_rise / growing_steps if growing_steps else 0.0

    first, last, last_step_index = int(indexes[0]), int(indexes[-1]), int(phase.ends[-1])
    prior_steps = progress[first] - progress[: first + 1]
    # Growth that begins after a flat interval did not take place before the first snapshot.
    prior_bytes = 0.0
    if sizes[1] > sizes[0] or sizes[0] <= rate * prior_steps[0]:
        prior_bytes = _estimate_prior_bytes(sizes[0], rate, prior_steps[0], reference[: first + 1], max_prior_bytes)
    prior_span = min(prior_steps[0], prior_bytes / rate) if rate else 0.0
    dense[: first + 1] = sizes[0] - prior_bytes * (np.minimum(prior_steps / prior_span, 1) if prior_span else 0)

    if last >= last_step_index or reference_rise * OUTLIER_FACTOR < total_rise:  # other changes hide it in `reference`
        return dense, last
    if sizes[-1] > sizes[-2]:
        # What else grew in the last interval is taken to go on, so that its growth is not given to this size.
        steps = progress[last : last_step_index + 1] - progress[last]
        floor = compute_floor(reference[last : last_step_index + 1] - other_rate * steps)
        if has_shrunk(sizes):  # a later release may be its own, and refilling is no growth
            floor = np.maximum(floor, reference[last])
        dense[last : last_step_index + 1] += (floor - floor[0]) * min(1.0, rate * steps[-1] / (np.ptp(floor) or 1))
        dense[last_step_index:] = dense[last_step_index]
    # After even growth, a short remainder within the teeth of a larger sawtooth cannot show that it has stopped.
    expected_bytes = previous_rate * np.ptp(progress[[last, last_step_index]])
    later_tooth_bytes = measure_largest_drop(reference[last : last_step_index + 1])
    is_hidden = is_even and expected_bytes < min(later_tooth_bytes, THRESHOLDS.significant_fraction * total_rise)
    return dense, last if is_hidden else last_step_index


def _estimate_prior_bytes(size: float, rate: float, step_count: float, reference: Floats, limit: float | None) -> float:
    """Return the growth before the first snapshot. Some of `size` may be older than the trace."""
    if limit is not None:
        return max(0.0, min(limit, rate * step_count))
    increases = float(np.diff(reference).clip(min=0).sum())  # not the net growth: other memory may have been freed
    is_all_new = size <= REPEAT_FACTOR * min(REPEAT_FACTOR * rate * (step_count + 1), increases)
    return size if is_all_new else min(size, rate * step_count, increases)


def _build_history(timeline: Timeline, sizes: Floats, last_index: int) -> History:
    indexes = np.unique(np.linspace(0, last_index, MAX_HISTORY_POINTS).round().astype(int))
    return tuple((float(timeline.time[index]), max(0, round(float(sizes[index])))) for index in indexes)
