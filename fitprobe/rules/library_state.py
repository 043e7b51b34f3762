"""Attributes growth to a way of using a library that is known to accumulate native memory."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from fitprobe.analysis.claims import Claim
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.findings import build_growth_claim, describe_library
from fitprobe.analysis.growth import Growth
from fitprobe.analysis.results import Cause
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.rules.native import find_user_native_allocation
from fitprobe.tracefile.fields import LibraryFile
from fitprobe.tracefile.schema import LibraryState, MemoryKind, RootKind, StateKind
from fitprobe.trend import TrendStatus
from fitprobe.units import format_bytes, format_count

_CAUSES_AND_TITLES = {
    StateKind.MODEL_LOADS: (Cause.STALE_MODELS, "Each load of a model leaves memory allocated"),
    StateKind.GRAPH_EXTENSION: (Cause.RETRACING, "The graph gains operations between its runs"),
    StateKind.VARIABLE_SHAPES: (Cause.RETRACING, "XLA compiles for each new input shape"),
    StateKind.PROFILER: (Cause.NATIVE, "The profiler's event buffer keeps growing"),
}


def find_repeated_loads(context: AnalysisContext) -> Iterator[Claim]:
    """Claim the growth during the loads, with the graphs that dropped models leave as garbage."""
    total = context.spaces.allocated
    is_kept_by_user = context.list_leaking_retainers(lambda growth: growth.origin is RootKind.USER)
    if total.status is not TrendStatus.GROWING or is_kept_by_user:
        return
    if state := _find_explaining_state(context, StateKind.MODEL_LOADS, total):
        graphs = [growth for growth in context.unclaimed if growth.get_kind_fraction(MemoryKind.GRAPH)]
        yield replace(_build_state_claim(context, state, total), retainer_growths=tuple(graphs))


def find_library_state_growth(context: AnalysisContext) -> Iterator[Claim]:
    trend = context.measure_native_growth()
    if trend is None or trend.status is not TrendStatus.GROWING or context.is_measurement_error(trend):
        return
    allocation = find_user_native_allocation(context)
    for kind in (StateKind.GRAPH_EXTENSION, StateKind.VARIABLE_SHAPES, StateKind.PROFILER):
        state = _find_explaining_state(context, kind, trend)
        # A line that allocates outside this library is better evidence.
        if state and (allocation is None or _is_same_library(state, allocation.library)):
            yield _build_state_claim(context, state, trend)
            return


def _is_same_library(state: LibraryState, library: LibraryFile | None) -> bool:
    if library is None:  # an operator has no Python function, and the profiler records each of them
        return state.kind is StateKind.PROFILER
    return state.library is not None and library.name in (state.library.name, "keras")


def _find_explaining_state(context: AnalysisContext, kind: StateKind, trend: Growth) -> LibraryState | None:
    """Return the last active record of `kind`, if that state lasted during `trend` and is large enough for it."""
    records = [record for record in context.trace.get_records(LibraryState) if record.kind is kind]
    is_active = np.zeros(context.timeline.last_index + 1, bool)
    for record in records:
        is_active[record.sample :] = record.is_active
    if is_active[trend.first_index : trend.peak_index + 1].mean() < THRESHOLDS.majority_fraction:
        return None
    state = next(record for record in reversed(records) if record.is_active)
    is_large = state.bytes is None or state.bytes * THRESHOLDS.graph_error_factor >= trend.measured_bytes
    return state if is_large else None


def _build_state_claim(context: AnalysisContext, state: LibraryState, trend: Growth) -> Claim:
    cause, title = _CAUSES_AND_TITLES[state.kind]
    evidence = {
        StateKind.MODEL_LOADS: f"{format_count(state.count, 'load')} allocated {format_bytes(state.bytes or 0)}",
        StateKind.GRAPH_EXTENSION: f"at least {format_count(state.count, 'operation')} added after its first run",
        StateKind.VARIABLE_SHAPES: f"`{state.name}` has jit_compile set, and an input dimension that varies",
        StateKind.PROFILER: "the profiler was recording while native memory grew",
    }[state.kind]
    return build_growth_claim(
        context,
        cause,
        trend,
        title=title,
        remedy="",
        evidence=[evidence],
        is_native=True,
        site=state.kind.value,
        location=state.location,
        library=describe_library(state.library),
    )
