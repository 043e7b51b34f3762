"""Builds the fields common to all findings, so that a rule supplies only those specific to its cause."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from fitprobe.analysis.claims import Claim
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.growth import Growth
from fitprobe.analysis.results import Cause, Finding, FindingKind, FreedBy, Library
from fitprobe.analysis.retainer_growth import RetainerGrowth
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.edges import ANY_ITEM, Edge, EdgeKind, format_path
from fitprobe.tracefile.fields import LibraryFile, Location
from fitprobe.tracefile.schema import MemoryKind, Retainer, RootKind
from fitprobe.tracefile.steps import Step
from fitprobe.units import format_bytes, format_count

# Their remedies change a container, which is impossible if it is a library's.
_CONTAINER_CAUSES = (Cause.PYTHON_OBJECTS, Cause.EAGER_TENSORS, Cause.STORED_WEIGHTS, Cause.STALE_MODELS)
_UNITS_WITHIN_FIT = (Step.EPOCH.value, Step.BATCH.value)


def build_growth_claim(
    context: AnalysisContext,
    cause: Cause,
    trend: Growth,
    *,
    title: str,
    remedy: str,
    evidence: Iterable[str] = (),
    is_native: bool = False,
    site: str = "",
    **extra_fields: Any,
) -> Claim:
    finding = Finding(
        cause=cause,
        kind=FindingKind.GROWTH if trend.is_sustained else FindingKind.ONE_OFF,
        title=title,
        bytes=trend.growth_bytes,
        bytes_per_step=round(trend.rate) if trend.is_sustained else 0,
        step=context.timeline.get_unit_name(trend.unit),
        onset_step=_compute_onset_step(context, trend),
        remedy=remedy,
        evidence=tuple(filter(None, evidence)),
        history=trend.history,
        **extra_fields,
    )
    # A process per round does not free memory that grows within one round.
    is_freed_by_process = (
        trend.is_sustained and trend.unit not in _UNITS_WITHIN_FIT and cause is not Cause.WORKER_PROCESSES
    )
    finding = replace(finding, freed_by=replace(finding.freed_by, process_per_round=is_freed_by_process))
    return Claim(finding, native_growth=trend if is_native else None, site=site)


def build_retainer_claim(
    context: AnalysisContext,
    cause: Cause,
    growth: RetainerGrowth,
    *,
    title: str,
    remedy: str,
    evidence: Iterable[str] = (),
    adjusted_trend: Growth | None = None,
    **overrides: Any,
) -> Claim:
    """Return the claim on `growth`. `adjusted_trend` replaces its trend, where a rule has more evidence."""
    trend, native_growth = context.measure_graph_growth(replace(growth, trend=adjusted_trend or growth.trend))
    allocated_at = _find_allocation_location(context, growth)
    fields: dict[str, Any] = {
        "retainer": growth.path,
        "also_held_by": growth.also_held_by,
        "location": growth.stored_at or allocated_at,
        "allocated_at": allocated_at,
        "device_bytes": round(trend.growth_bytes * growth.device_fraction),
        "bound_bytes": growth.bound_bytes,
        "freed_by": _predict_freed_by(growth),
        "library": (library := describe_library(growth.library)),
    }
    if any(edge.kind is EdgeKind.CACHE for edge in growth.visible_path[1]) and cause in _CONTAINER_CAUSES:
        remedy = (
            "The cache keeps every result: give it a small bound, as in functools.lru_cache(maxsize=8), or remove it."
        )
    if growth.origin is RootKind.NATIVE and not growth.visible_path[0] and cause in _CONTAINER_CAUSES:
        remedy = (
            "Native code keeps these objects, as it does for a hook or a callback that is never removed. "
            "No specific remedy is known: find the call that receives what this line allocates."
        )
    if library and cause in _CONTAINER_CAUSES:
        remedy = (
            f"{format_container_name(growth)} belongs to {library.name}, which adds to it in this call. No specific "
            f"remedy is known: look in the documentation of {library.name} for a way to release it, or to keep less."
        )
    evidence = [*evidence, *describe_contents(growth.final_retainer), _describe_container_length(context, growth)]
    claim = build_growth_claim(
        context, cause, trend, title=title, remedy=remedy, evidence=evidence, **fields | overrides
    )
    return Claim(claim.finding, (growth,), native_growth)


def describe_library(library: LibraryFile | None) -> Library | None:
    return Library(library.name, library.version, library.file) if library else None


def _predict_freed_by(growth: RetainerGrowth) -> FreedBy:
    """Nothing frees what a variable leads to. What a library's own state keeps depends on that library."""
    if growth.origin.is_user_reachable and growth.retainer_path[0].edge.kind is not EdgeKind.MODULE:
        return FreedBy(False, False, growth.is_under_model and not growth.also_held_by)
    return FreedBy(gc_collect=False)


def _compute_onset_step(context: AnalysisContext, trend: Growth) -> int:
    if not trend.is_sustained:
        return 0
    last_step = np.interp(trend.history[-1][0], context.timeline.time, context.timeline.get_progress(trend.unit))
    return max(0, round(last_step - trend.growth_bytes / trend.rate))


def describe_contents(retainer: Retainer) -> Iterator[str]:
    for content in retainer.contents:
        yield f"holds {content.count:,} x {content.label}, {format_bytes(content.bytes)}"


def format_container_name(growth: RetainerGrowth) -> str:
    """Return the name to use in a remedy: `saved` for `train() local saved[*]`."""
    owner_type, edges = growth.visible_path
    if edges[0].kind is EdgeKind.LOCAL:
        edges = (Edge(EdgeKind.GLOBAL, edges[0].name), *edges[1:])
    return f"`{owner_type}{format_path(edges[:-1] if edges[-1] == ANY_ITEM else edges)}`"


def _describe_container_length(context: AnalysisContext, growth: RetainerGrowth) -> str:
    if growth.new_item_count < 1 or growth.retainer.count < 2 or len(growth.retainer_path) < 2:
        return ""
    container, progress = growth.retainer_path[-2], context.timeline.get_progress(growth.trend.unit)
    entry_rate = growth.new_item_count / max(progress[growth.trend.peak_index] - progress[growth.trend.first_index], 1)
    capacity_text = f"; it is full at {container.capacity:,}, with {format_bytes(growth.bound_bytes)}" * bool(
        container.capacity
    )
    entries_text, unit_name = (
        format_count(growth.final_retainer.count, "entry", "entries"),
        context.timeline.get_unit_name(growth.trend.unit),
    )
    return f"{container.type} of {entries_text}, gaining {float(f'{entry_rate:.2g}'):,g} per {unit_name}{capacity_text}"


def _find_allocation_location(context: AnalysisContext, growth: RetainerGrowth) -> Location | None:
    """Return the line that allocated the objects of `growth`, or None if the traced allocations may be unrelated.

    They are related if the tracer targeted this retainer's type, or if this retainer has the largest growth.
    """
    largest = max(context.retainer_growths, key=lambda other: other.trend.growth_bytes)
    is_largest = growth.retainer.id == largest.retainer.id
    # tracemalloc does not see the buffer of a tensor, which the counters do.
    is_tensor = growth.get_kind_fraction(MemoryKind.TENSOR, MemoryKind.WEIGHT_TENSOR) > THRESHOLDS.majority_fraction
    if is_largest and is_tensor and not growth.device_fraction and (counted := context.list_allocations("counters")):
        return counted[0].location
    allocations = context.list_allocations("tracemalloc")
    same_type_allocation = next(
        (allocation for allocation in allocations if allocation.made_type == growth.retainer.type), None
    )
    if same_type_allocation and growth.origin is not RootKind.GARBAGE:
        return same_type_allocation.location
    return allocations[0].location if allocations and is_largest else None
