"""The warm-up of a job's first fit, in which thread pools, prefetch buffers and JAX's queue of steps fill."""

import math

from fitprobe.runtime.tuning import TUNING
from fitprobe.tracefile.schema import Sample
from fitprobe.tracefile.steps import BoundaryKind, Step


class FitWarmUp:
    """Native growth in it looks like a leak, and a diagnosis costs seconds. A real leak goes on after it."""

    def __init__(self, headroom_bytes: float = math.inf) -> None:
        self.is_active = False
        self._max_growth_bytes, self._max_footprint = headroom_bytes / TUNING.outlier_ratio, 0.0

    def begin_fit(self, sample: Sample, epoch_count: int) -> None:
        """A fit has a warm-up only if its other epochs suffice for a diagnosis."""
        self.is_active = epoch_count > TUNING.repeat_count + 1 and not sample.steps
        self._max_footprint = sample.footprint + self._max_growth_bytes

    def observe_sample(self, sample: Sample) -> None:
        """End it with the first epoch, after a number of batches, or when the job may not survive it."""
        self.is_active &= (
            not (sample.get_step_count(Step.EPOCH) or sample.is_at(BoundaryKind.END))
            and sample.get_step_count(Step.BATCH) <= TUNING.warm_up_batch_count
            and sample.footprint < self._max_footprint
        )
