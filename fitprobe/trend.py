"""The one estimator that decides whether a series of sizes grows.

Releases that repeat are removed by taking the minimum of each period. The floor of the rest is, at each step, what is
never released again. The series grows if that floor rises at a comparable rate in each third of some window that ends
at the last step. Neither a constant nor the scale of the steps changes the result.
"""

from collections.abc import Callable
from enum import StrEnum
from functools import partial

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]

# Parts of a window. Two increases may be two step changes; the third makes a trend.
PART_COUNT = 3
# Equal parts of a window's rise. A plateau shows once it lasts longer than one of them took.
QUANTILE_COUNT = 8
# A rate or increment that differs from the typical one by this factor has another cause.
OUTLIER_FACTOR = 2.0
# Repetitions of the same thing, such as the teeth of a sawtooth, differ by up to this factor.
REPEAT_FACTOR = 1.25
# Standard errors by which a rise must exceed zero to be no random walk. Few parts and many windows make 3 too few.
MIN_STANDARD_ERRORS = 5.0


class TrendStatus(StrEnum):
    GROWING = "growing"
    BOUNDED = "bounded"  # it rose and stopped, or is released periodically
    FLAT = "flat"
    UNDETERMINED = "undetermined"


class Trend(Struct, frozen=True):
    """Sizes are in the unit of the series, and slopes are per step."""

    status: TrendStatus = TrendStatus.FLAT
    growth: float = 0.0  # of the growth that is sustained to the last step, also under the minimum; else 0
    slope: float = 0.0
    slope_interval: tuple[float, float] = (0.0, 0.0)  # the range of the slopes of the window's parts
    onset: float = 0.0  # the step at which the sustained growth began
    upper_bound: float = 0.0  # of the growth that may be continuing at the last step
    amplitude: float = 0.0  # of the releases that repeat


def estimate_trend(steps: ArrayLike, sizes: ArrayLike, min_growth: float) -> Trend:
    """Classify `sizes`, measured at the ascending `steps`. Growth under `min_growth` is not `GROWING`."""
    x, y = np.asarray(steps, float), np.asarray(sizes, float)
    is_last_of_step = np.diff(x, append=np.inf) > 0
    x, y = x[is_last_of_step], y[is_last_of_step]
    if len(y) < PART_COUNT:
        return Trend(TrendStatus.UNDETERMINED, upper_bound=float(y[-1] - y.min()) if len(y) else 0.0)
    y = y - y[0]
    amplitude, period = _measure_repeated_release(x, y)
    minima = _find_minima_and_medians(x, y, period)[0]
    measure = partial(_measure_minima, amplitude=amplitude, period=period)
    # The minimum of the period in which a one-off release falls would also hide that period's growth.
    trend = _measure_despite_release(x, y, measure) if period else measure(x, y)
    if period and not trend.growth:
        # A few long periods can be too few for a trend. Releases under one quantile of the rise need no removal.
        unfiltered_trend = _measure_minima(x, y, amplitude=amplitude, period=0)
        if unfiltered_trend.growth > QUANTILE_COUNT * amplitude:
            trend, minima = unfiltered_trend, np.arange(len(y))

    # What has risen since the last minimum is growth as far as it continues the slope, or exceeds any earlier tooth.
    last_rise = max(0.0, float(y[-1] - y[minima[-1]]))
    growth = trend.growth + min(last_rise, trend.slope * (x[-1] - x[minima[-1]]))
    upper_bound = max(growth, trend.upper_bound, last_rise - REPEAT_FACTOR * amplitude)
    if growth >= min_growth:
        status = TrendStatus.GROWING
    elif upper_bound >= min_growth:
        status = TrendStatus.UNDETERMINED
    else:
        status = TrendStatus.BOUNDED if y.max() >= min_growth else TrendStatus.FLAT
    return replace(trend, status=status, growth=float(growth), upper_bound=float(upper_bound), amplitude=amplitude)


def compute_floor(sizes: Floats) -> Floats:
    """Return, for each point, the smallest size from that point on."""
    return np.minimum.accumulate(sizes[::-1])[::-1]


def exceeds_random_walk(steps: Floats, sizes: Floats) -> bool:
    """Return whether the rises of equal parts of `steps` are too alike for their sum to be chance."""
    part_count = min(QUANTILE_COUNT, len(steps) - 1)
    if part_count < PART_COUNT:
        return False
    rises = np.diff(np.interp(np.linspace(steps[0], steps[-1], part_count + 1), steps, sizes))
    return bool(rises.sum() > MIN_STANDARD_ERRORS * rises.std(ddof=1) * np.sqrt(part_count))


def _find_releases(sizes: Floats) -> tuple[Indexes, Indexes]:
    """Return the first and the last index of each run of decreasing sizes."""
    transitions = np.flatnonzero(np.diff(np.diff(sizes) < 0, prepend=False, append=False))
    return transitions[::2], transitions[1::2]


def _measure_repeated_release(steps: Floats, sizes: Floats) -> tuple[float, float]:
    """Return the size of the largest release that repeats, and the steps in which one must occur to be seen."""
    peaks, troughs = _find_releases(sizes)
    drops = sizes[peaks] - sizes[troughs]
    ranked = np.sort(drops)[::-1][:PART_COUNT]
    repeated = ranked[1:][ranked[1:] * OUTLIER_FACTOR >= ranked[:-1]]
    if not repeated.size:
        return 0.0, 0.0
    is_large = drops * OUTLIER_FACTOR >= repeated[0]
    peaks, troughs, drops = peaks[is_large], troughs[is_large], drops[is_large]
    # A temporary takes no time to accumulate, so it needs no window as long as the interval between two of them.
    durations = []
    for previous_trough, peak, trough, drop in zip(troughs, peaks[1:], troughs[1:], drops[1:], strict=False):
        if drop > OUTLIER_FACTOR * repeated[0]:  # the one release that does not repeat
            continue
        lower = np.flatnonzero(sizes[previous_trough:peak] <= sizes[peak] - drop / OUTLIER_FACTOR)
        half_duration = steps[trough] - steps[previous_trough + (lower[-1] if lower.size else 0)]
        durations.append(min(steps[trough] - steps[previous_trough], OUTLIER_FACTOR**2 * half_duration))
    return float(repeated[0]), float(np.quantile(durations or [0], 1 - 1 / QUANTILE_COUNT, method="higher"))


def _find_minima_and_medians(steps: Floats, sizes: Floats, period: float) -> tuple[Indexes, Indexes]:
    """Return the indexes of the minimum and of the median of each period, counted back from the last step."""
    if not period:
        return np.arange(len(steps)), np.arange(len(steps))
    period_numbers = ((steps[-1] - steps) / period).astype(np.intp)
    order = np.lexsort((sizes, -period_numbers))
    starts = np.flatnonzero(np.diff(period_numbers[order], prepend=-1))
    return order[starts], order[starts + (np.diff(starts, append=len(order)) - 1) // 2]


def _measure_minima(steps: Floats, sizes: Floats, *, amplitude: float, period: float) -> Trend:
    minima, medians = _find_minima_and_medians(steps, sizes, period)
    trend = _measure_despite_release(steps[minima], sizes[minima], _measure_floor)
    # The minima of a curve that has levelled off lag by a period, and can go on rising when the rest no longer does.
    if period and trend.growth and not _measure_despite_release(steps[minima], sizes[medians], _measure_floor).growth:
        trend = Trend(upper_bound=trend.upper_bound)
    if trend.growth < _measure_noise(steps[minima], sizes[minima], trend, amplitude):
        return Trend(upper_bound=max(trend.upper_bound, trend.growth))
    return trend


def _measure_noise(steps: Floats, minima: Floats, trend: Trend, amplitude: float) -> float:
    """Return the growth that the minima could show by chance."""
    if np.count_nonzero(steps > trend.onset) <= PART_COUNT:  # too few to show their own scatter
        return amplitude / OUTLIER_FACTOR
    return OUTLIER_FACTOR * float(np.sort(np.maximum(-np.diff(minima), 0))[-2])


def _measure_despite_release(steps: Floats, sizes: Floats, measure: Callable[[Floats, Floats], Trend]) -> Trend:
    """One release hides all growth before it from the floor, so the series is also measured with it undone."""
    trend = measure(steps, sizes)
    peaks, troughs = _find_releases(sizes)
    if not peaks.size:
        return trend
    drops = sizes[peaks] - sizes[troughs]
    peak, trough, drop = peaks[drops.argmax()], troughs[drops.argmax()], drops.max()
    if np.count_nonzero(drops * OUTLIER_FACTOR >= drop) > 1 or _is_spike(sizes, peak, drop):
        return trend
    undone = sizes + drop * (np.arange(len(sizes)) >= trough)
    undone[peak:trough] = sizes[peak]
    undone_trend = measure(steps, undone)
    accumulated = undone_trend.slope * (steps[trough] - undone_trend.onset)
    if not accumulated / OUTLIER_FACTOR < drop < accumulated * REPEAT_FACTOR:
        return max(trend, undone_trend, key=lambda candidate: (candidate.growth, candidate.upper_bound))
    # It released this very growth, as the first tooth of a sawtooth does: a second tooth proves nothing.
    return trend if trend.growth > drop * REPEAT_FACTOR else Trend(upper_bound=undone_trend.growth)


def _is_spike(sizes: Floats, peak: int, drop: float) -> bool:
    """Return whether `drop` releases what one unusual step allocated. Undone, that temporary would become growth."""
    increments = np.diff(sizes, prepend=sizes[0])
    return bool(increments[peak] > max(drop / REPEAT_FACTOR, OUTLIER_FACTOR * np.median(increments[1:])))


def _measure_floor(steps: Floats, sizes: Floats) -> Trend:
    """Return the largest growth that any window shows, and the largest rise that is too short for a trend."""
    floor = compute_floor(sizes)
    edges = _list_windows(steps, PART_COUNT - 1)
    rises = np.diff(floor[edges])
    # The bound has a looser test than the trend, so that irregular growth is at least undetermined.
    is_even = (rises.min(axis=1) * OUTLIER_FACTOR**2 >= rises.max(axis=1)) & (rises.min(axis=1) > 0)
    recent_starts = (start for start in edges[is_even, 0] if _is_continuing(steps, _find_increases(floor, start)))
    upper_bound = float(floor[-1] - floor[next(recent_starts, max(0, len(floor) - 2))])

    floor = _remove_step_change(steps, floor)
    edges = _list_windows(steps, PART_COUNT)
    rises = np.diff(floor[edges])
    typical = np.sort(rises)[:, [PART_COUNT // 2]]
    # A part that rises much more also has a step change, or a cache that fills.
    counted = np.where(rises > REPEAT_FACTOR * OUTLIER_FACTOR * typical, typical, rises)
    totals = np.where((rises * OUTLIER_FACTOR >= typical).all(axis=1), counted.sum(axis=1), 0)
    for index in np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)]:
        if trend := _measure_window(steps, floor, edges[index], counted[index]):
            return replace(trend, upper_bound=upper_bound)
    return Trend(upper_bound=upper_bound)


def _remove_step_change(steps: Floats, floor: Floats) -> Floats:
    """Return `floor` with its largest increment reduced to the mean rate, if no other is like it in size or rate."""
    increments = np.diff(floor)
    # A window can begin after the first increment.
    if len(increments) <= PART_COUNT or not (index := int(increments.argmax())):
        return floor
    for values in (increments, increments / np.diff(steps)):
        if values[index] <= REPEAT_FACTOR * OUTLIER_FACTOR * np.delete(values, index).max():
            return floor
    typical_increment = (
        np.delete(increments, index).sum() / np.delete(np.diff(steps), index).sum() * np.diff(steps)[index]
    )
    return np.asarray(floor - (increments[index] - typical_increment) * (np.arange(len(floor)) > index))


def _measure_window(steps: Floats, floor: Floats, edges: Indexes, counted_rises: Floats) -> Trend | None:
    """Return the growth in a window, or None if it has stopped or a part has nothing but a step change."""
    rises = counted_rises.copy()
    outlier_parts = np.flatnonzero(counted_rises < np.diff(floor[edges]))
    for part in outlier_parts:
        increments = np.diff(floor[edges[part] : edges[part + 1] + 1])
        if len(increments) >= PART_COUNT:
            gradual_rise = increments.sum() - increments.max()
            if gradual_rise * OUTLIER_FACTOR < rises[part]:
                return None
            # A cache has filled by the last part; there, a faster rise is growth that speeds up.
            rises[part] = gradual_rise if part == PART_COUNT - 1 else min(gradual_rise, rises[part])
    slopes = rises / np.diff(steps[edges])
    slope = float(rises.sum() / np.ptp(steps[edges]))
    if outlier_parts.any() and outlier_parts[-1] < PART_COUNT - 1:  # the last part alone shows whether it goes on
        if not _is_continuing(steps, _find_increases(floor, edges[-2])):
            return None
    elif not outlier_parts.any():  # none after the first part, where it would dominate the quantiles
        increases = _find_increases(floor, edges[len(outlier_parts)])
        if not _is_continuing(steps, increases):
            return None
        if len(increases) > 1:  # so that growth in stairs is measured from and to the same phase of a stair
            slope = float(np.ptp(floor[increases]) / np.ptp(steps[increases]))
    interval = float(min(slope, slopes.min())), float(max(slope, slopes.max()))
    onset = max(steps[edges[0]], steps[-1] - rises.sum() / slope)
    return Trend(growth=float(rises.sum()), slope=slope, slope_interval=interval, onset=float(onset))


def _list_windows(steps: Floats, part_count: int) -> Indexes:
    """Return a row for each window that ends at the last step, longest first, with the indexes of its parts' edges."""
    ratio = 1 - 1 / QUANTILE_COUNT
    total_length, min_length = steps[-1] - steps[0], steps[-1] - steps[-2:][0]
    window_count = 1 + int(np.log(min_length / total_length) / np.log(ratio)) if min_length else 0
    lengths = total_length * ratio ** np.arange(window_count)
    positions = steps[-1] - np.outer(lengths, np.linspace(1, 0, part_count + 1))
    edges: Indexes = np.rint(np.interp(positions, steps, np.arange(len(steps)))).astype(np.intp)
    return edges[np.diff(edges).all(axis=1)]


def _find_increases(floor: Floats, first: int) -> Indexes:
    """Return the distinct indexes at which the floor passes the midpoints of the quantiles of its rise from `first`."""
    levels = floor[first] + (floor[-1] - floor[first]) * (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT
    return np.unique(np.searchsorted(floor, levels))


def _is_continuing(steps: Floats, increases: Indexes) -> bool:
    """Return whether the next increase is not yet overdue."""
    longest_interval = np.diff(steps[increases]).max(initial=0)
    return bool(steps[-1] - steps[increases[-1]] <= REPEAT_FACTOR * longest_interval)
