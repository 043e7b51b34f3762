"""The number of completed steps of each kind, which every sample stores."""

from fitprobe.adapters.batch_counter import BatchCounter
from fitprobe.adapters.call_tracker import CallTracker
from fitprobe.runtime.step_count import StepCount
from fitprobe.tracefile.steps import BATCH_DEFINITIONS, STEP_IDS, Step


class StepCounter:
    """Hooks increment `counts` and `batches` directly, since a method call for each step would be measurable."""

    def __init__(self) -> None:
        self.calls = CallTracker()
        self.counts = {step: StepCount() for step in Step}  # that of `Step.BATCH` stays 0; `batches` has that count
        self.batches = BatchCounter(self.calls)
        self.mark_counts: dict[int, int] = {}  # by step id
        self._polled_total = 0

    def get_counts(self) -> dict[int, int]:
        """Return the counts by step id, without those that are 0."""
        totals = {step: counter.count for step, counter in self.counts.items()}
        totals[Step.BATCH] = self.batches.update_count()
        counts = {STEP_IDS[step]: count for step, count in totals.items() if count}
        for step, counter in self.batches.phase_counters.items():
            if counter.processed_count:
                counts[BATCH_DEFINITIONS[step].id] = counter.processed_count
        return counts | self.mark_counts

    def poll_progress(self) -> bool:
        """Return whether any step or batch has ended since the previous call."""
        total = self.batches.ended_count + sum(counter.count for counter in self.counts.values())
        previous_total, self._polled_total = self._polled_total, total
        return total != previous_total

    def increment_count(self, step: Step) -> int:
        """Count a step, and return its number."""
        self.counts[step].count += 1
        return self.counts[step].count

    def reset_limits(self) -> None:
        """Make the hooks report their next step."""
        for counter in self.counts.values():
            counter.limit = 0
