"""A trace's samples as columns, with the job's progress in each unit of step."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.reader import Trace
from fitprobe.tracefile.schema import Sample
from fitprobe.tracefile.steps import BUILT_IN_DEFINITIONS, STEP_IDS, Step, StepPhase, get_step_name
from fitprobe.trend import OUTLIER_FACTOR, PART_COUNT, REPEAT_FACTOR

Floats = NDArray[np.float64]

MIN_POOL_REGION_BYTES = 2**22
MAX_MARK_UNITS = 12  # the most frequent names; each costs one estimate for each retainer

SECOND = "second"
UNITS = [*(step.value for step in Step), SECOND]
# A fit is omitted: it contains the others, and the validation too.
TRAINING_UNITS = tuple(
    step.value
    for step, step_id in STEP_IDS.items()
    if BUILT_IN_DEFINITIONS[step_id].phase is StepPhase.TRAINING and step is not Step.FIT
)


class Timeline:
    def __init__(self, trace: Trace) -> None:
        self.samples = samples = trace.samples
        self._definitions = trace.step_definitions
        self.last_index = len(samples) - 1
        self.time = np.maximum.accumulate(self.get_column(lambda sample: sample.time))
        self.footprint = self.get_column(lambda sample: sample.footprint)
        self.pool_regions = self._estimate_pool_regions()
        self.live = self.get_column(lambda sample: sample.live) - self.pool_regions
        # Elapsed time without the profiler's overhead.
        self.job_seconds = np.maximum.accumulate(self.time - self.get_column(lambda sample: sample.overhead_seconds))
        marks = [mark for mark in self._definitions.values() if mark.is_named_mark and mark.id in samples[-1].steps]
        marks.sort(key=lambda mark: -samples[-1].steps[mark.id])
        self._only_mark_name = marks[0].name if len(marks) == 1 else None
        self._marks_by_unit = {
            f"mark {mark.name}": mark for mark in reversed(marks[:MAX_MARK_UNITS] if len(marks) > 1 else ())
        }
        step_ids = {unit: mark.id for unit, mark in self._marks_by_unit.items()}
        step_ids |= {step.value: step_id for step, step_id in STEP_IDS.items()}
        self._counts = {unit: self._count_steps(step_id) for unit, step_id in step_ids.items()}
        self._is_warming = self.get_column(lambda sample: sample.warming).astype(bool)
        # A second is a step only while the job works: imports and first compilations are warm-up.
        self._counts[SECOND] = self.subtract_warm_up(self._measure_working_seconds())
        self._boundary_indexes = np.flatnonzero(
            [bool(sample.boundary) or not index for index, sample in enumerate(samples)]
        )
        self._progress: dict[str, Floats] = {}
        self.device_names = list(dict.fromkeys(device.name for sample in samples for device in sample.devices))

    @property
    def units(self) -> list[str]:
        """Coarsest first. A job with several mark names has a unit for each, before the unit of all marks."""
        return list(self._counts)

    def is_named_mark(self, unit: str) -> bool:
        return unit in self._marks_by_unit

    def subtract_warm_up(self, series: Floats) -> Floats:
        """Return `series` without its changes while something was imported or ran for the first time."""
        changes: Floats = np.where(self._is_warming, 0, np.diff(series, prepend=series[0]))
        return np.asarray(series[0] + np.cumsum(changes), float)

    def _measure_working_seconds(self) -> Floats:
        """Return `job_seconds` without the intervals in which the job only waits, and has no child that may work."""
        cpu_seconds = self.get_column(lambda sample: sample.cpu_seconds)
        intervals = np.diff(self.job_seconds)
        may_be_idle = (
            (cpu_seconds[1:] > 0)
            & (self.get_column(lambda sample: sample.child_count)[1:] == 0)
            & (np.abs(np.diff(self.live)) < THRESHOLDS.min_allocation_bytes)
        )
        is_idle = may_be_idle & (np.diff(cpu_seconds) < THRESHOLDS.idle_cpu_fraction * intervals)
        return np.cumsum(np.append(self.job_seconds[0], np.where(is_idle, 0, intervals)))

    def get_device_bytes(self, name: str) -> Floats:
        return self.get_column(lambda sample: sum(device.current for device in sample.devices if device.name == name))

    def is_step_boundary(self, sample_index: int, unit: str) -> bool:
        """Return whether the sample was taken by the hook of a step with the name of `unit`."""
        return get_step_name(self.samples[sample_index].boundary, self._definitions) == self.get_unit_name(unit)

    def _count_steps(self, step_id: int) -> Floats:
        return np.maximum.accumulate(np.array([sample.steps.get(step_id, 0) for sample in self.samples], float))

    def get_column(self, get_value: Callable[[Sample], float]) -> Floats:
        return np.fromiter(map(get_value, self.samples), float, len(self.samples))

    def _estimate_pool_regions(self) -> Floats:
        """Return the cumulative bytes that TensorFlow's pool has allocated from malloc, at each sample.

        malloc counts them as in use even when they are free in the pool. No counter reports them, but each region is a
        power of two and larger than the previous one.
        """
        regions, previous_size = np.zeros(len(self.samples)), MIN_POOL_REGION_BYTES / 2
        malloc_increases = np.diff(self.get_column(lambda sample: sample.malloc_used - sample.profiler_malloc_bytes))
        for index in np.flatnonzero(REPEAT_FACTOR * malloc_increases >= MIN_POOL_REGION_BYTES).tolist():
            old, new = self.samples[index : index + 2]
            is_untouched = (
                new.resident - new.profiler_bytes - (old.resident - old.profiler_bytes) < malloc_increases[index] / 2
            )
            size = 2 ** math.floor(math.log2(REPEAT_FACTOR * malloc_increases[index]))
            is_plausible_size = old.pool_peak / 2 <= size <= 2 * OUTLIER_FACTOR * new.pool_peak
            if (is_untouched or new.pool_peak > old.pool_peak) and is_plausible_size and size > previous_size:
                # Several regions can be allocated between two samples; their sum is then nearly twice the last.
                regions[index + 1] = (
                    min(malloc_increases[index], 2 * size)
                    if size > 2 * previous_size and new.pool_peak > size
                    else size
                )
                previous_size = size
        return np.cumsum(regions)

    def get_step_counts(self, unit: str) -> Floats:
        """Return the number of completed steps at each sample."""
        return self._counts[unit]

    def get_step_ends(self, unit: str) -> NDArray[np.intp]:
        """Return the indexes of the samples at which a step of `unit` had just completed.

        Boundary samples are preferred: at a periodic sample the job may be in the middle of other work, or freeing its
        memory.
        """
        indexes = self._boundary_indexes
        if mark := self._marks_by_unit.get(unit):  # at another name's boundary, that step's allocations would count
            indexes = indexes[(self._boundary_step_ids[indexes] == mark.id) | (indexes == 0)]
        boundary_ends = indexes[_find_change_indexes(self._counts[unit][indexes])]
        return (
            boundary_ends
            if boundary_ends.size and unit not in (Step.BATCH.value, SECOND)
            else _find_change_indexes(self._counts[unit])
        )

    @cached_property
    def mapped(self) -> Floats:
        """The resident bytes of the traced process outside its allocators, apart from a constant."""
        return self.footprint - self.live - self.get_column(lambda sample: sample.children + sample.malloc_free)

    @cached_property
    def _boundary_step_ids(self) -> Floats:
        return self.get_column(lambda sample: sample.boundary.step_id if sample.boundary else -1)

    def get_progress(self, unit: str) -> Floats:
        """Return the number of completed steps at each sample, with the current step as a fraction."""
        if unit not in self._progress:
            change_indexes = np.concatenate([[0], _find_change_indexes(self._counts[unit])])
            counts = self._counts[unit]
            self._progress[unit] = np.clip(
                np.interp(self.job_seconds, self.job_seconds[change_indexes], counts[change_indexes]),
                counts,
                counts + 1,
            )
            self._progress[unit][change_indexes] = counts[change_indexes]  # also where no time passed between two
        return self._progress[unit]

    def get_unit_name(self, unit: str) -> str:
        """Return the name that users know `unit` by. A custom loop may name its marks "epoch", for example."""
        name = self._marks_by_unit[unit].name if unit in self._marks_by_unit else unit
        if unit == Step.MARK.value:
            name = self._only_mark_name or name
        if name == unit or name not in UNITS or not self._counts[name][-1]:
            return name
        # The name is taken, unless the marks count the same steps as the built-in hook.
        return name if abs(self._counts[name][-1] - self._counts[unit][-1]) <= 1 else Step.MARK.value

    def find_unit(self, name: str) -> str:
        """Return the unit of the step called `name`."""
        if name in UNITS and self._counts[name][-1]:
            return name
        return next((unit for unit, mark in self._marks_by_unit.items() if mark.name == name), Step.MARK.value)

    @cached_property
    def unit(self) -> str:
        """The coarsest unit with enough steps to show a trend."""
        totals = {unit: self._counts[unit][-1] - self._counts[unit][0] for unit in UNITS[:-1]}
        return next(
            (unit for min_steps in (PART_COUNT, 1) for unit, total in totals.items() if total >= min_steps), SECOND
        )

    @cached_property
    def warm_up_index(self) -> int:
        """The index of the first sample after the first step. Growth up to that sample is warm-up."""
        return 0 if self.unit == SECOND else int(self.get_step_ends(self.unit)[0])


def _find_change_indexes(counts: Floats) -> NDArray[np.intp]:
    return np.flatnonzero(np.diff(counts, prepend=counts[0]))
