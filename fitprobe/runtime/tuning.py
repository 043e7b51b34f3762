"""The tuning constants of the recording policies. Lock timeouts and memory limits are defined where they apply."""

from typing import NamedTuple

from fitprobe.units import KB, MB


class Tuning(NamedTuple):
    # Sizes and ratios, which alone decide the snapshots.
    min_growth_bytes: int = 6 * MB  # starts snapshots, early enough for `repeat_count` of them within a 16 MB leak
    large_growth_bytes: int = 32 * MB  # the same, for what healthy jobs also grow: free pages, and set-up before steps
    noise_bytes: int = 32 * KB  # the counters vary by this much between identical steps
    growth_ratio: float = 1.5  # of bytes or steps at successive snapshots, so the last covers two thirds of a leak
    repeat_count: int = 3  # observations that make a trend; two may be unrelated step changes
    outlier_ratio: int = 4  # a rate or size that differs from the usual one by this factor has another cause
    size_error_fraction: float = 0.15  # of the bytes that a snapshot measures; a smaller difference is no evidence
    warm_up_batch_count: int = 64  # twice the computations that JAX queues on the CPU
    # Times and counts, which limit optional work.
    overhead_fraction: float = 0.006  # of the elapsed time; leaves room for the hooks within an overhead of 1%
    overhead_base_seconds: float = 0.03  # in addition, so that a short job gets samples too
    min_poll_seconds: float = 0.004  # between polls within the budget; about ten times the cost of a sample
    min_timer_seconds: float = 0.05  # between timer calls, which take the GIL, and between polls over the budget
    max_timer_seconds: float = 0.5  # bounds the delay until new growth or a new child process is noticed
    backoff_fraction: float = 0.1  # of the time without change, between polls; makes their number logarithmic
    dense_sample_count: int = 300  # samples for which each call gets one, so that a job of few calls is complete
    max_tracer_seconds: float = 2.0  # caps a tracer window, in which the job can be ten times slower

    @property
    def resolution_bytes(self) -> int:
        """The change worth a sample: half of the growth between the first snapshots."""
        return self.min_growth_bytes // (2 * self.repeat_count)


TUNING = Tuning()
