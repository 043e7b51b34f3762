"""Counts Keras batches at a cost of one addition each.

A batch evicts the CPU caches, so that even reading the clock after each would add 1% to fast batches.
"""

from fitprobe.adapters.call_tracker import CallTracker
from fitprobe.tracefile.steps import Step


class PhaseCounter:
    """The batches of fit, evaluate or predict. The batch hook increments `ended_count`."""

    def __init__(self) -> None:
        self.ended_count = self.processed_count = 0
        self.batches_per_call = 1


class BatchCounter:
    def __init__(self, calls: CallTracker) -> None:
        self.phase_counters = {phase: PhaseCounter() for phase in (Step.FIT, Step.EVALUATE, Step.PREDICT)}
        self._calls = calls
        self._batch_count = 0

    def set_batches_per_call(self, count: int) -> None:
        for counter in self.phase_counters.values():
            counter.batches_per_call = count

    def update_count(self) -> int:
        """Return the batch count, excluding validation and predictions made by callbacks.

        It must be called whenever a call begins or ends, since the running calls determine which phases count.
        """
        running_phases = {call.step for call in self._calls.by_thread.copy().values()} - {None}
        for phase, counter in self.phase_counters.items():
            new_count, counter.processed_count = counter.ended_count - counter.processed_count, counter.ended_count
            self._batch_count += new_count if not running_phases or phase in running_phases else 0
        return self._batch_count

    @property
    def ended_count(self) -> int:
        """The batches of all phases, including those that `update_count` excludes."""
        return sum(counter.ended_count for counter in self.phase_counters.values())
