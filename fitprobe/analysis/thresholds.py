"""Every tuning constant of the analysis and the rules. Those of the trend estimator are in `fitprobe.trend`."""

from dataclasses import dataclass

from fitprobe.units import KB, MB


@dataclass(frozen=True)
class Thresholds:
    # The one minimum size of a leak, whatever its cause. Libraries' own caches gain a few megabytes in any job.
    min_leak_bytes: int = 16 * MB
    # Memory that is allocated once is worth a finding only when it is about as large as a small dataset.
    min_one_off_bytes: int = 50 * MB
    # A retainer or a ledger entry under this size is within the error of a snapshot.
    min_tracked_bytes: int = 500 * KB
    # A tracer sees this much of any line's bookkeeping.
    min_allocation_bytes: int = 32 * KB

    # The free pages of a healthy sweep grow to this size before they level off.
    normal_reserve_bytes: int = 80 * MB
    # Those of a healthy job rise evenly for fewer steps than this.
    reserve_warm_up_steps: int = 8
    # Discarded models are cycles, and reach this size between two full collections in a healthy sweep.
    normal_garbage_bytes: int = 100 * MB
    # The pages that a forked worker copies as it starts.
    worker_startup_bytes: int = 12 * MB
    # The most that a dictionary or set needs for one entry.
    entry_overhead_bytes: int = 100
    # Keras traces a function for new variables, for the last batch and for each mode.
    normal_graph_count: int = 4

    # Fractions of a growth: what decides its kind, what changes its diagnosis, and what is within its error.
    majority_fraction: float = 0.5
    significant_fraction: float = 0.25
    negligible_fraction: float = 0.05

    # The factors by which the estimate of a graph's size, and the guess at an executable's, may be wrong.
    graph_error_factor: float = 4.0
    executable_error_factor: float = 30.0

    # A shorter fit among several is mostly warm-up, and is judged together with the others.
    min_fit_epochs: int = 5
    # Batches are sampled only now and then, so it takes this many to measure a few.
    min_batch_count: int = 50
    # Less work than this that counts no steps is set-up or saving.
    min_timed_seconds: float = 5.0
    # Of one core. A job that uses less only waits: even a loop that wakes ten times a second uses more.
    idle_cpu_fraction: float = 0.0002


THRESHOLDS = Thresholds()
