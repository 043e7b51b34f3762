"""Finds memory that was freed but not returned to the operating system."""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from fitprobe.analysis.claims import Claim, scale_finding
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.findings import build_growth_claim
from fitprobe.analysis.growth import build_one_off_growth
from fitprobe.analysis.ledger import find_peak_sample_index
from fitprobe.analysis.native_memory import measure_free_resident_bytes
from fitprobe.analysis.results import Cause, Finding, FindingKind
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.fields import Location
from fitprobe.tracefile.schema import RootKind
from fitprobe.trend import REPEAT_FACTOR, Floats, TrendStatus, exceeds_random_walk
from fitprobe.units import format_bytes


def find_allocator_growth(context: AnalysisContext) -> Iterator[Claim]:
    timeline = context.timeline
    malloc_free_bytes, pool_free_bytes = measure_free_resident_bytes(timeline)
    reserve = malloc_free_bytes + pool_free_bytes
    # Every leak leaves free space between its blocks; that is a ledger entry, not a separate cause.
    min_bytes = max(THRESHOLDS.normal_reserve_bytes, sum(finding.bytes for finding in context.findings))
    trend = context.spaces.reserve
    if _find_pinning_leak(context):
        return
    # Pages that move between malloc's counters are no growth, so the process must have gained them too.
    footprint = timeline.footprint[trend.first_index : trend.peak_index + 1]
    if trend.is_sustained and min(trend.measured_bytes, REPEAT_FACTOR * (footprint[-1] - footprint.min())) >= min_bytes:
        if not _is_fragmenting(context, reserve):
            return  # the verdict is inconclusive if `normal_reserve_bytes` are still held
        peak_index = trend.peak_index
    elif reserve[peak_index := find_peak_sample_index(context)] >= REPEAT_FACTOR * min_bytes and not context.findings:
        trend = build_one_off_growth(timeline, reserve, peak_index)
    else:
        return
    if malloc_free_bytes[peak_index] >= pool_free_bytes[peak_index]:
        remedy = (
            "Call ctypes.CDLL(None).malloc_trim(0) after each round, or set MALLOC_MMAP_THRESHOLD_ below the size of "
            "the blocks; better, copy what you keep so that it does not lie between blocks that you free."
        )
        evidence = (
            f"malloc holds {format_bytes(malloc_free_bytes[peak_index])} of free pages, "
            "which malloc_trim(0) would release"
        )
        location = _find_pinning_location(context)
    else:
        remedy = (
            "Keep tensor shapes fixed, or set TF_ENABLE_ONEDNN_OPTS=0 so that tensors come from malloc and not a pool."
        )
        evidence = (
            f"TensorFlow's pool holds {format_bytes(pool_free_bytes[peak_index])} that no tensor uses; it never shrinks"
        )
        location = None
    yield build_growth_claim(
        context,
        Cause.ALLOCATOR,
        trend,
        title="The allocator does not return freed memory",
        remedy=remedy,
        evidence=[evidence],
        location=location,
        free_page_bytes=trend.growth_bytes,
    )


def include_pinned_pages(context: AnalysisContext) -> tuple[Finding, ...]:
    """Return the findings, with the free pages that grow along with a native leak added to it.

    A native leak has no object to measure, so its size is what it costs the process.
    """
    reserve, findings, largest = context.spaces.reserve, context.findings, _find_pinning_leak(context)
    if largest is None or any(finding.free_page_bytes for finding in findings):
        return findings
    enlarged = replace(
        scale_finding(largest, 1 + reserve.growth_bytes / largest.bytes),
        free_page_bytes=reserve.growth_bytes,
        evidence=(*largest.evidence, f"{format_bytes(reserve.growth_bytes)} of it are free pages between its blocks"),
    )
    return tuple(enlarged if finding is largest else finding for finding in findings)


def _find_pinning_leak(context: AnalysisContext) -> Finding | None:
    """Return the native leak that free pages grow along with, unless they outgrow it and objects accumulate too."""
    reserve = context.spaces.reserve
    largest = max(context.findings, key=lambda finding: finding.bytes - finding.device_bytes, default=None)
    if (
        largest is None
        or largest.cause not in (Cause.NATIVE, Cause.RETRACING)
        or largest.kind is not FindingKind.GROWTH
        or reserve.status is not TrendStatus.GROWING
    ):
        return None
    has_other_blocks = len(context.findings) > 1 or _has_growing_user_retainer(context)
    return None if reserve.growth_bytes > largest.bytes and has_other_blocks else largest


def _is_fragmenting(context: AnalysisContext, reserve: Floats) -> bool:
    """Return whether `reserve` grows by more than chance.

    A step's aligned temporaries often do not fit the space that the previous ones left. The free pages of a healthy job
    therefore gain one temporary in each of its first steps, and then move by whole temporaries at random.
    """
    trend = context.spaces.reserve
    ends = context.timeline.get_step_ends(trend.unit)
    ends = ends[(ends >= trend.first_index) & (ends <= trend.peak_index)]
    steps = context.timeline.get_progress(trend.unit)[ends]
    has_pinning_blocks = bool(context.findings) or _has_growing_user_retainer(context)
    return exceeds_random_walk(steps, reserve[ends]) and (
        has_pinning_blocks or steps[-1] - steps[0] >= THRESHOLDS.reserve_warm_up_steps
    )


def _has_growing_user_retainer(context: AnalysisContext) -> bool:
    return any(growth.trend.is_sustained and growth.origin is RootKind.USER for growth in context.unclaimed)


def _find_pinning_location(context: AnalysisContext) -> Location | None:
    """Return a line that stores objects: a few live blocks among many freed ones stop malloc from trimming its heap."""
    growing_locations = (growth.stored_at for growth in context.unclaimed if growth.trend.is_sustained)
    # Retainers that are too small to have a trend can also pin pages.
    other_locations = (
        retainer.stored_at for snapshot in reversed(context.snapshots) for retainer in snapshot.retainers
    )
    return next(filter(None, itertools.chain(growing_locations, other_locations)), None)
