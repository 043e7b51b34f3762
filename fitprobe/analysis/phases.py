"""Divides a job into phases: runs of steps of one kind, which may nest or alternate."""

import numpy as np
from msgspec import Struct

from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.analysis.timeline import SECOND, TRAINING_UNITS, Floats, Timeline
from fitprobe.tracefile.steps import Step
from fitprobe.trend import OUTLIER_FACTOR, PART_COUNT, Indexes, Trend, TrendStatus

MAX_FIT_PHASES = 20  # the longest fits; each phase costs one estimate for each retainer
_OUTER_UNITS = tuple(step.value for step in (Step.MARK, Step.TRIAL, Step.REQUEST, Step.FIT, Step.MODEL_LOAD))


class OuterSteps(Struct, frozen=True):
    """The trials or epochs that the steps of a phase span. What each of them frees is no growth."""

    series_indexes: tuple[Indexes, ...]  # the samples of each series in which a lasting rise would show

    def measure_lasting_rise(self, sizes: Floats) -> float:
        return float(sum(sizes[indexes[-1]] - sizes[indexes].min() for indexes in self.series_indexes))


class Phase(Struct, frozen=True):
    unit: str
    start_index: int  # of the sample before its first step
    ends: Indexes  # of the samples at which its steps ended
    progress: Floats  # in its steps, at every sample
    step_starts: Indexes | None = None  # for marks that alternate with others: the previous mark of each step
    precedes_training: bool = False
    overlaps_training: bool = False
    outer_steps: OuterSteps | None = None

    def qualify_trend(self, trend: Trend, sizes: Floats, min_growth: float) -> Trend:
        """Return `trend`, less growth that belongs to another phase."""
        if self.overlaps_training:  # the training goes on, so its own phase decides
            return Trend(TrendStatus.FLAT)
        if self.step_starts is not None and trend.growth:
            is_growing = self.progress[self.ends] > trend.onset
            changes = (sizes[self.ends] - sizes[self.step_starts])[is_growing]
            if (changes.sum() - changes.min(initial=0)) * OUTLIER_FACTOR < trend.growth:  # without one release
                return Trend(TrendStatus.FLAT)
        if self.precedes_training:  # it may be collecting the data to train on
            status = TrendStatus.UNDETERMINED if trend.upper_bound >= min_growth else TrendStatus.FLAT
            return Trend(status, upper_bound=trend.upper_bound)
        if self.outer_steps is not None:
            lasting_bytes = self.outer_steps.measure_lasting_rise(sizes)
            if lasting_bytes * OUTLIER_FACTOR < max(trend.growth, trend.upper_bound):
                status = TrendStatus.UNDETERMINED if lasting_bytes >= min_growth else TrendStatus.BOUNDED
                return Trend(status, upper_bound=lasting_bytes, amplitude=trend.amplitude)
        return trend


def list_phases(timeline: Timeline) -> list[Phase]:
    """Return the phases that have enough steps for a trend, coarsest first; else the best one that is too short."""
    phases = [build_phase(timeline, unit, timeline.get_step_ends(unit)) for unit in timeline.units if unit != SECOND]
    phases += _list_fit_phases(timeline)
    long_phases = [phase for phase in phases if phase and len(phase.ends) >= PART_COUNT]
    last_step_index = max((int(phase.ends[-1]) for phase in long_phases), default=0)
    if not long_phases or np.ptp(timeline.get_step_counts(SECOND)[last_step_index:]) >= THRESHOLDS.min_timed_seconds:
        times = timeline.get_step_ends(SECOND)
        warm_up_index = max(last_step_index, timeline.warm_up_index)
        long_phases += filter(None, [build_phase(timeline, SECOND, times[times > warm_up_index], warm_up_index)])
    short_phases = [phase for phase in phases if phase and 1 < len(phase.ends) < PART_COUNT]
    return [*long_phases, *short_phases] or [Phase(SECOND, 0, np.array([timeline.last_index]), timeline.job_seconds)]


def build_phase(timeline: Timeline, unit: str, ends: Indexes, start_index: int = 0) -> Phase | None:
    if not ends.size:
        return None
    # The last steps may first be counted after their loop has returned and its locals have been freed.
    is_counted_late = not timeline.is_step_boundary(ends[-1], unit)
    if len(ends) > 1 and is_counted_late and timeline.live[ends[-1]] < timeline.live[ends[-2]]:
        ends = ends[:-1]
    step_starts, precedes_training, overlaps_training = None, False, False
    if timeline.is_named_mark(unit):
        mark_ends = np.append(0, timeline.get_step_ends(Step.MARK.value))
        step_starts = mark_ends[np.searchsorted(mark_ends, ends) - 1]
    elif unit not in (*_OUTER_UNITS, Step.BATCH.value, *TRAINING_UNITS):
        counts = np.sum([timeline.get_step_counts(training_unit) for training_unit in TRAINING_UNITS], axis=0)
        if counts[-1] - counts[ends[-1]] >= PART_COUNT:
            overlaps_training = counts[ends[-1]] > counts[ends[0]]
            precedes_training = not overlaps_training
    progress = timeline.get_progress(unit)
    outer_steps = _find_sweep(timeline, ends) or (_find_epochs(timeline, ends) if unit == Step.BATCH.value else None)
    return Phase(unit, start_index, ends, progress, step_starts, precedes_training, overlaps_training, outer_steps)


def _find_epochs(timeline: Timeline, batch_ends: Indexes) -> OuterSteps | None:
    """Return None unless enough epochs contain the batches. A batch may end while others are still queued."""
    epoch_ends = timeline.get_step_ends(Step.EPOCH.value)
    return OuterSteps((epoch_ends,)) if len(epoch_ends) >= PART_COUNT and epoch_ends[-1] >= batch_ends[-1] else None


def _find_sweep(timeline: Timeline, ends: Indexes) -> OuterSteps | None:
    """Return None unless `ends` span enough trials for a trend, one of which has enough samples.

    A lasting rise shows between the trials or within the last. The rest is freed by each, as a larger model is.
    """
    trial_ends = timeline.get_step_ends(Step.TRIAL.value)
    if np.count_nonzero((trial_ends > ends[0]) & (trial_ends < ends[-1])) < PART_COUNT:
        return None
    inner_ends = np.setdiff1d(ends, trial_ends)
    trials = np.split(inner_ends, np.searchsorted(inner_ends, trial_ends))
    # The first step of a trial is warm-up, and a busy machine can leave too few samples of the others.
    return next((OuterSteps((trial_ends, steps[1:])) for steps in reversed(trials) if len(steps) >= PART_COUNT), None)


def _list_fit_phases(timeline: Timeline) -> list[Phase | None]:
    """Return the epochs of each of several fits, since a fit can grow throughout whatever a later one does."""
    ends, fit_counts = timeline.get_step_ends(Step.EPOCH.value), timeline.get_step_counts(Step.FIT.value)
    fits = np.split(ends, np.flatnonzero(np.diff(fit_counts[ends])) + 1)
    longest = sorted((fit for fit in fits if THRESHOLDS.min_fit_epochs <= len(fit) < len(ends)), key=len)[
        -MAX_FIT_PHASES:
    ]
    starts = [int(np.searchsorted(fit_counts, fit_counts[fit[0]])) for fit in longest]
    return [build_phase(timeline, Step.EPOCH.value, fit, start) for fit, start in zip(longest, starts, strict=True)]
