"""Finds memory that C or C++ code allocated and no Python object owns."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from fitprobe.analysis.claims import Claim
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.findings import build_growth_claim, describe_library
from fitprobe.analysis.growth import Growth
from fitprobe.analysis.results import Cause, Finding, FindingKind
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.edges import ANY_ITEM
from fitprobe.tracefile.labels import NativeFrame
from fitprobe.tracefile.schema import (
    Allocation,
    Buffer,
    MemoryKind,
    Model,
    RootKind,
    Window,
    format_paths,
    get_retainer_path,
)
from fitprobe.trend import PART_COUNT, TrendStatus
from fitprobe.units import format_bytes

_FRAMEWORK_NAMES = ("tensorflow", "tsl::")


def find_native_growth(context: AnalysisContext) -> Iterator[Claim]:
    user_allocation = find_user_native_allocation(context)
    top_allocation = user_allocation or next(
        iter(context.list_allocations("memray") or context.list_allocations("counters")), None
    )
    # This cause is found by subtraction, so the samples must show the growth too.
    trend, spaces = None, context.spaces
    if spaces.allocated.status is TrendStatus.GROWING:
        trend = _measure_sustained_growth(context, includes_mapped=False)
    if trend is None and spaces.mapped.status is TrendStatus.GROWING and user_allocation:
        trend = _measure_sustained_growth(context, includes_mapped=True)
    has_library = user_allocation is not None and user_allocation.native_frame is not None
    # With few, partial or incomplete snapshots, a Python object may own it after all.
    is_heap_covered = len(context.snapshots) >= PART_COUNT and context.snapshots[-1].is_full_heap
    if (context.has_incomplete_snapshot or not is_heap_covered) and not has_library:
        return
    if trend is None or context.is_measurement_error(trend, has_library=has_library):
        return
    location = top_allocation.location if top_allocation else None
    same_line = _list_same_line_allocations(context, top_allocation) if top_allocation else []
    library = next((allocation.library for allocation in same_line if allocation.library), None)
    frames = [str(allocation.native_frame) for allocation in same_line if allocation.native_frame]
    evidence = top_allocation and (
        f"{next(iter(frames), 'native code called from this line')} kept {format_bytes(top_allocation.bytes)} "
        "during a short window"
    )
    claim = build_growth_claim(
        context,
        Cause.NATIVE,
        trend,
        title="Native memory grows with no Python owner",
        remedy=(
            "Free, close or destroy what this call returns, or drop the Python objects that wrap it. If there is "
            "nothing to release, the leak is the library's: try another version, or call it in a short-lived process."
        ),
        evidence=[evidence or "", "the Python heap does not account for it"],
        is_native=True,
        site=" ".join([*frames, library.file if library else ""]).strip(),
        location=location,
        allocated_at=location,
        library=describe_library(library),
    )
    yield replace(claim, finding=_link_library_retainer(context, _link_handles(context, claim.finding)))


def _link_handles(context: AnalysisContext, finding: Finding) -> Finding:
    """Name the user's container that steadily gains objects of the library that allocates, if there is one."""
    if finding.library is None:
        return finding
    counts: dict[int, list[int]] = defaultdict(list)  # by retainer id
    for snapshot in context.snapshots:
        for index, retainer in enumerate(snapshot.retainers):
            is_handle = retainer.type_package == finding.library.name and retainer.origin is RootKind.USER
            if not is_handle or retainer.edge != ANY_ITEM:
                continue
            ancestors = get_retainer_path(snapshot.retainers, index)[:-1]
            if any(ancestor.defined_in or ancestor.type_package == retainer.type_package for ancestor in ancestors):
                continue
            counts[retainer.id].append(retainer.count)
            if np.count_nonzero(np.diff(counts[retainer.id]) > 0) >= PART_COUNT - 1 and not (
                retainer.kinds.keys() - {MemoryKind.OBJECT, MemoryKind.ARRAY}
            ):
                path = format_paths(snapshot.retainers)[index]
                finding = replace(
                    finding,
                    title=f"Retained {retainer.type} objects own native memory",
                    retainer=path,
                    location=retainer.stored_at or finding.allocated_at,
                    remedy=f"Close each {retainer.type} after use, and do not keep it in `{path[:-3]}`.",
                )
    return finding


def _link_library_retainer(context: AnalysisContext, finding: Finding) -> Finding:
    """Name the leaking container of the library that allocates, whose objects probably own the memory."""
    library_name = finding.library.name if finding.library and not finding.retainer else None
    for other in context.findings:
        if other.kind is FindingKind.GROWTH and other.retainer and other.library and other.library.name == library_name:
            has_storing_line = other.location not in (None, other.allocated_at)
            return replace(
                finding,
                title=f"Native memory of {library_name} grows along with a container of that library",
                retainer=other.retainer,
                location=other.location if has_storing_line else finding.location or other.location,
                remedy=other.remedy,
            )
    return finding


def find_user_native_allocation(context: AnalysisContext) -> Allocation | None:
    """Return the largest native allocation made by a line of user code and not by the framework."""
    memray_allocations = context.list_allocations("memray")
    for allocation in memray_allocations:
        if allocation.location and not _is_framework_frame(allocation.native_frame):
            return allocation
    # The counters attribute the framework's allocations to the line that calls it, so those lines are excluded.
    framework_call_lines = {
        (record.used_at.file, record.used_at.line) for record in context.trace.get_records(Model) if record.used_at
    }
    framework_call_lines |= {
        (record.iterated_at.file, record.iterated_at.line)
        for record in context.trace.get_records(Buffer)
        if record.iterated_at
    }
    counter_allocations = (
        allocation
        for allocation in context.list_allocations("counters")
        if allocation.location and _get_file_and_line(allocation) not in framework_call_lines
    )
    if (largest := next(counter_allocations, None)) is None:
        return None
    # memray misses some allocations that the counters measure, and then shows only the framework's per-step residue.
    conflicting = (
        allocation
        for allocation in memray_allocations
        if allocation.bytes >= THRESHOLDS.significant_fraction * largest.bytes
        or _get_file_and_line(allocation) == _get_file_and_line(largest)
    )
    return None if any(conflicting) else largest


def _is_framework_frame(frame: NativeFrame | None) -> bool:
    return frame is not None and (
        bool(frame.op) or any(name in frame.symbol or name in frame.library for name in _FRAMEWORK_NAMES)
    )


def _get_file_and_line(allocation: Allocation) -> tuple[str, int] | None:
    return (allocation.location.file, allocation.location.line) if allocation.location else None


def _list_same_line_allocations(context: AnalysisContext, top_allocation: Allocation) -> list[Allocation]:
    """Return memray's allocations on the line of `top_allocation` first: the counters record no native code."""
    same_line = [
        allocation
        for window in context.trace.get_records(Window)
        for allocation in window.allocations
        if allocation.location and _get_file_and_line(allocation) == _get_file_and_line(top_allocation)
        if allocation.bytes >= THRESHOLDS.negligible_fraction * min(top_allocation.bytes, window.growth_bytes)
    ]
    return sorted([top_allocation, *same_line], key=lambda allocation: allocation.native_frame is None)


def _measure_sustained_growth(context: AnalysisContext, *, includes_mapped: bool) -> Growth | None:
    trend = context.measure_native_growth(includes_mapped=includes_mapped)
    return trend if trend and trend.status is TrendStatus.GROWING else None
