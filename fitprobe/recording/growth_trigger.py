"""The growth tests during recording. They take constant time and memory, and read only steps and bytes."""

from collections import deque

from fitprobe.runtime.tuning import TUNING
from fitprobe.tracefile.schema import Sample, estimate_block_excess

MAX_NET_INCREASES = 1000  # the latest ones, among which `NetGrowth` finds the largest


class HighWaterMark:
    """The maximum of a counter. A past peak expires, so that it does not hide later growth."""

    def __init__(self) -> None:
        self._high_bytes: int | None = None
        self._expired_bytes: int | None = None
        self._expiry_count = TUNING.repeat_count
        self._low_count = self._max_low_bytes = 0  # of the consecutive values that are well below the mark

    def observe_value(self, value_bytes: int) -> int:
        """Return the bytes by which `value_bytes` raises the mark."""
        if self._high_bytes is None:
            self._high_bytes = value_bytes
        increase_bytes = value_bytes - self._high_bytes
        if increase_bytes > -TUNING.min_growth_bytes:
            self._low_count = 0
        else:
            self._max_low_bytes = max(self._max_low_bytes, value_bytes) if self._low_count else value_bytes
            self._low_count += 1
            if self._low_count == self._expiry_count:
                self._expired_bytes = self._high_bytes
                self._high_bytes, self._low_count = self._max_low_bytes, 0
        if self._expired_bytes is not None and value_bytes > self._expired_bytes - TUNING.min_growth_bytes:
            # The peak has recurred. Without a longer expiry, a sawtooth would count as growth indefinitely.
            self._expired_bytes, self._expiry_count = None, TUNING.outlier_ratio * self._expiry_count
        if increase_bytes < TUNING.noise_bytes:
            return 0
        self._high_bytes = value_bytes
        return increase_bytes


class NetGrowth:
    """The increases of memory in use that no decrease has undone. Unlike a high-water mark, it omits temporaries."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self._increases: deque[int] = deque(maxlen=MAX_NET_INCREASES)
        self._previous_sample: Sample | None = None

    @property
    def repeated_bytes(self) -> int:
        """The total without its largest increase, which may be a step change or a temporary that is still alive."""
        return self.total_bytes - max(self._increases, default=0)

    def observe_sample(self, sample: Sample, *, is_warm_up: bool = False) -> None:
        previous, self._previous_sample = self._previous_sample or sample, sample
        change_bytes = sample.live - previous.live + estimate_block_excess(previous, sample)
        if is_warm_up and change_bytes > 0:
            return
        self.total_bytes = max(0, self.total_bytes + change_bytes)
        while change_bytes < 0 and self._increases:  # a decrease undoes the latest increases first
            change_bytes += self._increases.pop()
        if change_bytes > 0:
            self._increases.append(change_bytes)


class GrowthTrigger:
    """Decides when the growth of one counter needs a snapshot.

    A series of snapshots starts with `repeat_count` close ones, and continues geometrically in bytes or steps. An
    abrupt slowdown starts a new series, so that a small leak after a large cache is measured at its own scale.
    """

    def __init__(self, threshold_bytes: int) -> None:
        self.pending_bytes = 0  # since the last snapshot
        self._threshold_bytes = threshold_bytes
        self._mark = HighWaterMark()
        self._step = self._snapshot_step = self._max_increase_bytes = 0
        self._has_started = False
        self._ratio = TUNING.growth_ratio
        self._series_step = self._series_bytes = self._series_snapshot_count = 0
        # The rate is measured over segments of half of `threshold_bytes`.
        self._segment_step = self._segment_bytes = self._slowdown_step_count = 0
        self._previous_rate = 0.0
        self._sustained_rates = 0.0, 0.0  # at the ends of the last two

    def observe_value(self, step: int, value_bytes: int, *, is_warm_up: bool = False) -> int:
        """Return the growth that `value_bytes` adds. An increase during warm-up is not growth."""
        self._step, increase_bytes = step, self._mark.observe_value(value_bytes)
        if is_warm_up or not increase_bytes:
            return 0
        self.pending_bytes += increase_bytes
        self._max_increase_bytes = max(self._max_increase_bytes, increase_bytes)
        self._segment_bytes += increase_bytes
        if self._segment_bytes >= self._threshold_bytes / 2:
            self._end_segment()
        return increase_bytes

    def is_due(self, *, is_last: bool = False) -> bool:
        """With `is_last`, what has grown may be freed before the next value, so less growth suffices."""
        pending_bytes = self.pending_bytes
        if not self._has_started:
            threshold_bytes = self._threshold_bytes if self._step else TUNING.large_growth_bytes
            is_repeated = pending_bytes - self._max_increase_bytes >= threshold_bytes / 2
            return pending_bytes >= threshold_bytes and is_repeated
        close_bytes = self._threshold_bytes / TUNING.repeat_count
        if self._series_snapshot_count < TUNING.repeat_count:
            return pending_bytes >= (close_bytes / 2 if is_last else close_bytes)
        if is_last:
            return pending_bytes >= max(close_bytes, self._series_bytes * (self._ratio - 1) / TUNING.repeat_count)
        is_stale_in_bytes = self._series_bytes + pending_bytes >= self._ratio * self._series_bytes
        snapshot_age = self._snapshot_step - self._series_step
        is_stale_in_steps = self._step - self._series_step > self._ratio * snapshot_age
        return pending_bytes >= self._threshold_bytes and (is_stale_in_bytes or is_stale_in_steps)

    def record_snapshot(self, *, has_scope_expanded: bool = False, is_expensive: bool = False) -> None:
        """Reset the pending growth. A snapshot of a larger scope has no earlier one to be compared with."""
        if self.pending_bytes >= TUNING.min_growth_bytes / TUNING.repeat_count:
            self._has_started = True
            # Growth that precedes a slowdown belongs to the previous series.
            is_first_after_slowdown = self._series_step and not self._series_snapshot_count
            self._series_bytes += 0 if is_first_after_slowdown else self.pending_bytes
            self._series_snapshot_count += 1
        if has_scope_expanded or is_expensive:
            self._ratio = TUNING.growth_ratio**2  # such snapshots cost several times more
        if has_scope_expanded:
            self._series_snapshot_count = min(1, self._series_snapshot_count)
        self._snapshot_step, self.pending_bytes, self._max_increase_bytes = self._step, 0, 0

    def _end_segment(self) -> None:
        step_count = self._step - self._segment_step
        rate = self._segment_bytes / max(1, step_count)
        # One slow segment may be a pause between bursts; it counts only if it took most of the series.
        has_slowed = max(rate, self._previous_rate) * TUNING.outlier_ratio < self._sustained_rates[0]
        has_paused = 2 * step_count > self._step - self._series_step
        # Each slowdown must be twice as long as the previous one, or the series could restart indefinitely.
        is_longest = step_count > 2 * self._slowdown_step_count
        if (
            (has_slowed or has_paused)
            and is_longest
            and self._series_bytes > TUNING.outlier_ratio * self._segment_bytes
        ):
            self._slowdown_step_count = step_count
            self._series_step, self._series_bytes, self._series_snapshot_count = self._step, 0, 0
        # One fast segment may be a burst, such as the pages that a snapshot leaves, unless it is most of the series.
        is_dominant = 2 * self._segment_bytes > self._series_bytes
        self._sustained_rates = self._sustained_rates[-1], rate if is_dominant else min(rate, self._previous_rate)
        self._segment_step, self._segment_bytes, self._previous_rate = self._step, 0, rate
