"""Finds child processes that grow in size or in number."""

from collections.abc import Iterator

import numpy as np

from fitprobe.analysis.claims import Claim
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.findings import build_growth_claim, describe_contents, format_container_name
from fitprobe.analysis.growth import Growth, measure_series_growth
from fitprobe.analysis.memory_spaces import measure_worker_bytes
from fitprobe.analysis.phases import Phase
from fitprobe.analysis.results import Cause
from fitprobe.analysis.retainer_growth import RetainerGrowth
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.analysis.timeline import SECOND, Floats
from fitprobe.tracefile.edges import ANY_ITEM
from fitprobe.tracefile.schema import (
    MIN_SHARED_OBJECT_COUNT,
    MemoryKind,
    RootKind,
    Snapshot,
    Workers,
    get_retainer_path,
)
from fitprobe.tracefile.steps import Step
from fitprobe.trend import PART_COUNT, TrendStatus
from fitprobe.units import format_bytes, format_count


def find_worker_growth(context: AnalysisContext) -> Iterator[Claim]:
    timeline = context.timeline
    child_bytes, child_counts = (
        timeline.get_column(lambda sample: sample.children),
        timeline.get_column(lambda sample: sample.child_count),
    )
    if child_bytes.max() - child_bytes[0] < THRESHOLDS.min_leak_bytes:
        return
    peak_index = int(child_bytes.argmax())
    start_location = next(
        (record.location for record in reversed(context.trace.get_records(Workers)) if record.location), None
    )
    size_evidence = (
        f"{format_count(child_counts[peak_index], 'process')} with {format_bytes(child_bytes[peak_index])}, "
        "not counting inherited pages"
    )
    count_trend = measure_series_growth(timeline, context.phases, child_counts, min_growth=PART_COUNT)
    trend = measure_series_growth(timeline, context.phases, child_bytes)
    if count_trend.status is trend.status is TrendStatus.GROWING and count_trend.unit not in (Step.BATCH.value, SECOND):
        remedy = (
            "Start the pool once and reuse it, or end each process or pool with join(), terminate() or a with block."
        )
        yield build_growth_claim(
            context,
            Cause.WORKER_PROCESSES,
            trend,
            title="Worker processes accumulate",
            remedy=remedy,
            evidence=[size_evidence],
            location=start_location,
        )
        return
    trend = context.spaces.workers
    if trend.status is not TrendStatus.GROWING:
        trend = _measure_lifetime_growth(context, child_counts)
    if trend.status is not TrendStatus.GROWING:
        return
    worker_growth = _find_worker_retainer(context, trend)
    if worker_growth is None and (shared := _find_shared_container(context, trend, child_counts[peak_index])):
        yield build_growth_claim(
            context,
            Cause.WORKER_PROCESSES,
            trend,
            title="Forked workers copy the pages of the objects that they read",
            remedy=(
                f"Store {format_container_name(shared)} in one numpy array. Reading a Python object writes its "
                "reference count, which copies its page into the worker."
            ),
            evidence=[
                size_evidence,
                f"the parent has {format_count(shared.retainer.count, 'object')} there, "
                f"{format_bytes(shared.retainer.bytes)}, and no object in a worker has grown",
            ],
            retainer=shared.path,
            location=shared.stored_at or start_location,
        )
        return
    yield build_growth_claim(
        context,
        Cause.WORKER_PROCESSES,
        trend,
        title="Worker processes keep growing",
        remedy=(
            f"Each worker fills its own copy of {format_container_name(worker_growth)}: "
            "do not keep what it loads, or bound it."
            if worker_growth
            else "Keep nothing between batches in the workers, and hold large read-only data in numpy arrays rather "
            "than in many Python objects."
        ),
        evidence=[
            size_evidence,
            *(
                f"in one worker it {line}"
                for line in (describe_contents(worker_growth.retainer) if worker_growth else ())
            ),
        ],
        retainer=f"{worker_growth.path} in each worker" if worker_growth else None,
        location=(worker_growth and worker_growth.stored_at) or start_location,
    )


def _measure_lifetime_growth(context: AnalysisContext, child_counts: Floats) -> Growth:
    """Return the growth within one generation of workers. Keras restarts them, and their growth, at each epoch."""
    timeline = context.timeline
    child_bytes = measure_worker_bytes(context.trace, timeline)
    peak_index = int(child_bytes.argmax())
    is_low = (child_counts == 0) | (child_bytes < THRESHOLDS.negligible_fraction * child_bytes[peak_index])
    start_index = int(np.flatnonzero(is_low[:peak_index])[-1]) if is_low[:peak_index].any() else 0
    # The generation lasts until workers exit or lose most of their bytes. A smaller decrease is a temporary's.
    later_bytes, peak_bytes = child_bytes[peak_index:], child_bytes[peak_index]
    has_ended = np.logical_or.accumulate(
        (later_bytes < THRESHOLDS.majority_fraction * peak_bytes)
        | (child_counts[peak_index:] < child_counts[peak_index])
    )
    is_near_peak = later_bytes >= (1 - THRESHOLDS.negligible_fraction) * peak_bytes
    end_index = peak_index + int(np.flatnonzero(is_near_peak & ~has_ended)[-1])
    phases: list[Phase] = []
    for unit in timeline.units:
        ends = timeline.get_step_ends(unit)
        ends = ends[(ends > start_index) & (ends <= end_index)]
        if len(ends) > PART_COUNT and (unit != SECOND or not phases):
            phases.append(Phase(unit, start_index, ends, timeline.get_progress(unit)))
    min_bytes = THRESHOLDS.min_leak_bytes + child_counts[peak_index] * THRESHOLDS.worker_startup_bytes
    return measure_series_growth(timeline, phases or context.phases, child_bytes, min_bytes)


def _find_shared_container(context: AnalysisContext, trend: Growth, worker_count: float) -> RetainerGrowth | None:
    """Return the parent's container of small objects that could account for the pages that workers have copied."""
    copied_bytes = max(sample.copied_bytes for sample in context.timeline.samples)
    if copied_bytes < THRESHOLDS.majority_fraction * trend.measured_bytes:
        return None
    containers = [
        RetainerGrowth(get_retainer_path(snapshot.retainers, index), None, trend, retainer.stored_at, ())
        for snapshot in reversed(context.snapshots)
        for index, retainer in enumerate(snapshot.retainers)
        if retainer.count >= MIN_SHARED_OBJECT_COUNT and retainer.edge == ANY_ITEM and retainer.origin is RootKind.USER
        if retainer.kinds.get(MemoryKind.OBJECT, 0) * worker_count >= THRESHOLDS.majority_fraction * copied_bytes
    ]
    return next((growth for growth in containers if growth.stored_at), next(iter(containers), None))


def _find_worker_retainer(context: AnalysisContext, trend: Growth) -> RetainerGrowth | None:
    """Return the container that grew most between two snapshots of one worker."""
    first_snapshots: dict[int, Snapshot] = {}
    best: tuple[int, RetainerGrowth] | None = None
    for snapshot in (snapshot for snapshot in context.trace.get_records(Snapshot) if snapshot.worker_pid):
        baselines = {
            retainer.id: retainer for retainer in first_snapshots.setdefault(snapshot.worker_pid, snapshot).retainers
        }
        for index, retainer in enumerate(snapshot.retainers):
            baseline = baselines.get(retainer.id)
            growth_bytes = retainer.bytes - baseline.bytes if baseline and retainer.count > baseline.count else 0
            if growth_bytes > (1 + THRESHOLDS.negligible_fraction) * (
                best[0] if best else THRESHOLDS.significant_fraction * THRESHOLDS.min_leak_bytes
            ):
                best = (
                    growth_bytes,
                    RetainerGrowth(
                        get_retainer_path(snapshot.retainers, index), baseline, trend, retainer.stored_at, ()
                    ),
                )
    return best[1] if best else None
