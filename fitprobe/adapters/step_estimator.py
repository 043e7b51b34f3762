"""Sizes a training step at any batch size, from a framework's static account and a few small trials."""

import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property

from msgspec.structs import replace

from fitprobe.collectors import malloc
from fitprobe.collectors.call_peak import measure_call_peak
from fitprobe.collectors.memory_limit import read_memory_limit
from fitprobe.tracefile.peak_records import HOST, Workload
from fitprobe.units import MB

Inputs = list[tuple[tuple[int, ...], str]]  # the shape of one sample, and the dtype or "" for the model's

MIN_BATCH_SIZE = 2  # batch normalization rejects a batch of 1
TRIAL_BYTES = 128 * MB  # enough for the error of a measurement to be a small part
MAX_TRIAL_COUNT, MAX_TRIAL_FACTOR = 3, 16
TRIAL_RUN_COUNT = 3  # the first warms up; the peak of the others varies with the order in which operations run
MAX_TRIAL_HEADROOM_FRACTION = 0.25


class StepEstimator(ABC):
    memory_space: str

    def __init__(self) -> None:
        self._get_account = cache(self.compute_account)
        self.warm_up_bytes = 0  # that the framework has allocated for good during the trial

    @abstractmethod
    def compute_account(self, batch_size: int) -> Workload:
        """Return the sizes that are known without running anything."""

    @abstractmethod
    def prepare_trial(self, batch_size: int) -> Callable[[], object]:
        """Return a function that runs a step on zeros to its end, and changes nothing of the model."""

    @abstractmethod
    def measure_existing_state_bytes(self) -> int:
        """Return the gradients and optimizer state that are allocated already."""

    def estimate_update_bytes(self) -> int:
        """Return the temporaries of an optimizer's update that is not part of the step's account."""
        return 0

    def estimate_fragmentation_bytes(self, batch_size: int, step_bytes: int) -> int:
        """Return the free memory between the blocks of a step whose account is `step_bytes`."""
        return 0

    def measure_trial(self, batch_size: int) -> int:
        """Return the bytes of a real step, or 0 where the account suffices."""
        if self.memory_space != HOST:
            return 0
        run_trial = self.prepare_trial(batch_size)
        run_trial()
        # Each run starts without free pages, which a small trial would leave more of than the real step.
        peaks = [measure_call_peak(run_trial) for _ in range(TRIAL_RUN_COUNT - 1)]
        malloc_bytes, resident_bytes = map(max, zip(*peaks, strict=True))
        # Some blocks are never touched, and free pages remain between the others.
        return int(min(malloc_bytes, resident_bytes) if malloc_bytes else resident_bytes)

    def measure_step(self, batch_size: int) -> Workload:
        with _preserve_random_state():
            workload = self._get_account(batch_size)
            fixed_bytes, sample_bytes = self._unaccounted_line
            fixed_bytes += self.estimate_fragmentation_bytes(batch_size, workload.step_bytes)
        step_bytes = workload.step_bytes + round(fixed_bytes + sample_bytes * batch_size)
        return replace(workload, batch_size=batch_size, step_bytes=step_bytes)

    @cached_property
    def _unaccounted_line(self) -> tuple[float, float]:
        """What trials need beyond the account, such as the buffers inside an operation: fixed, and for each sample.

        Each trial is sized from the previous one, so none needs much more than `TRIAL_BYTES` besides the gradients.
        """
        initial_bytes = malloc.read_malloc_usage()[0]
        max_bytes = MAX_TRIAL_HEADROOM_FRACTION * read_memory_limit().headroom
        size, trials = MIN_BATCH_SIZE, list[tuple[int, int]]()
        while len(trials) < MAX_TRIAL_COUNT:
            account = self._get_account(size)
            if account.step_bytes + account.weight_bytes > max_bytes or not (size_bytes := self.measure_trial(size)):
                break
            trials.append((size, size_bytes - account.step_bytes))
            batch_bytes = max(size_bytes - account.gradient_bytes, account.step_bytes - account.gradient_bytes, 1)
            if (len(trials) > 1 and 2 * batch_bytes >= TRIAL_BYTES) or 2 * size_bytes > max_bytes:
                break
            size = round(size * min(max(TRIAL_BYTES / batch_bytes, 2), MAX_TRIAL_FACTOR))
        malloc.release_free_pages()
        self.warm_up_bytes = max(0, malloc.read_malloc_usage()[0] - initial_bytes)
        (small_size, small_bytes), (large_size, large_bytes) = [(0, 0), (1, 0), *trials][-2:]
        sample_bytes = max(0, large_bytes - small_bytes) / (large_size - small_size)
        return max(0, large_bytes - sample_bytes * large_size), sample_bytes


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    """A model's own code may draw from the global generators."""
    state, numpy_random = random.getstate(), sys.modules.get("numpy.random")
    numpy_state = numpy_random.get_state() if numpy_random else None
    try:
        yield
    finally:
        random.setstate(state)
        if numpy_random:
            numpy_random.set_state(numpy_state)
