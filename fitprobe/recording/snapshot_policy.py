"""Decides, from steps and bytes alone, when a snapshot is due. A growing job takes a logarithmic number."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from fitprobe.recording.fit_warm_up import FitWarmUp
from fitprobe.recording.growth_trigger import GrowthTrigger, NetGrowth
from fitprobe.runtime.tuning import TUNING
from fitprobe.tracefile.schema import BYTES_PER_BLOCK, Sample
from fitprobe.tracefile.steps import END_BOUNDARY, Step


class GrowthStats(NamedTuple):
    net_bytes: int  # since the warm-up
    repeated_bytes: int  # the same, without its largest increase
    typical_bytes: int  # about the growth of one recent step
    is_at_epoch_ends: bool  # nearly all growth occurs there
    is_warm_up: bool


class SnapshotPolicy:
    def __init__(
        self, is_in_training_stage: Callable[[], bool] = lambda: False, headroom_bytes: float = math.inf
    ) -> None:
        self._is_in_training_stage, self.fit_warm_up = is_in_training_stage, FitWarmUp(headroom_bytes)
        self._live = GrowthTrigger(TUNING.min_growth_bytes)  # malloc, Python's allocator, pools and devices
        self._mapped = GrowthTrigger(TUNING.min_growth_bytes)  # resident and not free, so it includes `mmap`
        self._resident = GrowthTrigger(TUNING.large_growth_bytes)  # includes fragmentation
        self._triggers = self._live, self._mapped, self._resident
        self._net_growth = NetGrowth()
        self._epoch_count = 0
        self._step_growth_bytes = self._max_increase_bytes = 0  # since the last boundary or snapshot
        self._has_snapshot_after_step = self._has_single_full_snapshot = False
        self._first_sample: Sample | None = None
        # The bytes of each, and whether it was at the end of an epoch.
        self._large_increases: deque[tuple[int, bool]] = deque(maxlen=2 * TUNING.repeat_count)

    @property
    def growth_stats(self) -> GrowthStats:
        # The median is weighted by bytes, since most increases are small and uninformative.
        sizes = sorted(size for size, _ in self._large_increases)
        cumulative_sizes = zip(sizes, itertools.accumulate(sizes), strict=True)
        typical_bytes = next((size for size, cumulative in cumulative_sizes if 2 * cumulative >= sum(sizes)), 0)
        epoch_end_bytes = sum(size for size, is_at_epoch_end in self._large_increases if is_at_epoch_end)
        is_at_epoch_ends = epoch_end_bytes > TUNING.outlier_ratio * (sum(sizes) - epoch_end_bytes)
        net_growth = self._net_growth
        return GrowthStats(
            net_growth.total_bytes,
            net_growth.repeated_bytes,
            typical_bytes,
            is_at_epoch_ends,
            self.fit_warm_up.is_active,
        )

    def update_triggers(self, sample: Sample) -> int:
        """Return the growth up to `sample`, without attributing it to a step."""
        resident_bytes, step = sample.resident - sample.profiler_bytes, sample.sum_step_counts()
        live_increase = self._live.observe_value(step, sample.live, is_warm_up=sample.warming)
        self._mapped.observe_value(step, resident_bytes - sample.malloc_free, is_warm_up=sample.warming)
        return max(live_increase, self._resident.observe_value(step, resident_bytes, is_warm_up=sample.warming))

    def observe_sample(self, sample: Sample) -> int:
        """Return the bytes by which `sample` exceeds the high-water marks."""
        epoch_count = sample.get_step_count(Step.EPOCH)
        has_epoch_ended, self._epoch_count = epoch_count > self._epoch_count, epoch_count
        self._first_sample = self._first_sample or sample
        is_in_first_step = not sample.steps and self._is_in_training_stage()
        self.fit_warm_up.observe_sample(sample)
        is_warm_up = sample.warming or is_in_first_step or self.fit_warm_up.is_active
        self._net_growth.observe_sample(sample, is_warm_up=is_warm_up)
        increase_bytes = self.update_triggers(sample)
        largest_bytes = max(self._large_increases, default=(0,))[0]
        if increase_bytes > min(largest_bytes / TUNING.outlier_ratio**2, TUNING.resolution_bytes):
            self._large_increases.append((increase_bytes, has_epoch_ended))
        self._step_growth_bytes += increase_bytes
        self._max_increase_bytes = max(self._max_increase_bytes, increase_bytes)
        if sample.boundary:
            self._step_growth_bytes = self._max_increase_bytes = 0
        return increase_bytes

    def observe_net_growth(self, sample: Sample) -> None:
        """Count a sample that is not comparable with those of the steps. A release undoes its growth."""
        self.fit_warm_up.observe_sample(sample)
        self._net_growth.observe_sample(sample)

    def is_due(self, sample: Sample, *, is_last: bool = False) -> bool:
        """Return whether `sample` gets a snapshot. With `is_last`, objects may be freed before the next sample."""
        is_repeated = self._step_growth_bytes - self._max_increase_bytes >= TUNING.resolution_bytes
        if not (sample.boundary or is_repeated) and bool(sample.steps):
            return False  # one increase inside a step may be a temporary
        if is_last and self._has_single_full_snapshot:  # it shows growth only in comparison with another
            return True
        return any(trigger.is_due(is_last=is_last) for trigger in self._triggers) or self._may_copy_input(sample)

    def record_snapshot(self, sample: Sample, *, has_scope_expanded: bool = False) -> None:
        self._has_snapshot_after_step |= bool(sample.steps)
        self._has_single_full_snapshot = has_scope_expanded
        self._step_growth_bytes = self._max_increase_bytes = 0
        # A snapshot's time is proportional to the number of objects, not to their bytes.
        new_block_count = sample.blocks - (self._first_sample or sample).blocks
        is_expensive = BYTES_PER_BLOCK * new_block_count > TUNING.large_growth_bytes
        for trigger in self._triggers:
            trigger.record_snapshot(has_scope_expanded=has_scope_expanded, is_expensive=is_expensive)

    def _may_copy_input(self, sample: Sample) -> bool:
        """Detect a large one-off allocation. It is not growth, but one cheap snapshot shows if it copies the input."""
        first = self._first_sample
        if self._has_snapshot_after_step or first is None or not sample.boundary or sample.boundary == END_BOUNDARY:
            return False
        growth_bytes = min(sample.live - first.live, sample.footprint - first.footprint)
        return growth_bytes >= 2 * TUNING.large_growth_bytes and bool(sample.steps) and not sample.warming
