"""Finds unreachable reference cycles that the garbage collector has not yet freed."""

from collections.abc import Iterator

from fitprobe.analysis.claims import Claim
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.findings import build_retainer_claim
from fitprobe.analysis.results import Cause, FreedBy
from fitprobe.analysis.retainer_growth import RetainerGrowth
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.rules.stale_models import get_last_model_location
from fitprobe.tracefile.edges import Cycle, EdgeKind
from fitprobe.tracefile.schema import MemoryKind, ObjectRole, RootKind


def find_garbage_cycles(context: AnalysisContext) -> Iterator[Claim]:
    for growth in context.unclaimed:
        if growth.origin is not RootKind.GARBAGE:
            continue
        root = growth.retainer_path[0]
        has_models = growth.count_new_objects(ObjectRole.MODEL) > 0
        is_leak = _is_leak(growth, has_models)
        if not is_leak and growth.trend.growth_bytes < THRESHOLDS.min_one_off_bytes:
            continue
        if has_models and context.clear_session_collects is None:
            remedy = f"{_describe_cycle_fix(root.cycle)}; or call gc.collect() after each round."
        elif has_models:
            remedy = "A dropped model is a cycle: call keras.backend.clear_session() and gc.collect() after each round."
        else:
            remedy = f"{_describe_cycle_fix(root.cycle)}; or call gc.collect() at each step."
        yield build_retainer_claim(
            context,
            Cause.GARBAGE_CYCLES,
            growth,
            adjusted_trend=growth.trend.mark_growing(context.timeline) if is_leak else growth.trend.mark_bounded(),
            title="Unreachable models are not yet collected"
            if has_models
            else "Unreachable cycles are not yet collected",
            remedy=remedy,
            retainer=growth.path + ("" if has_models else growth.dominant_subpath),
            evidence=[
                f"the cycle is {root.cycle}" if root.cycle else "",
                "found from reference counts; nothing was collected",
            ],
            freed_by=FreedBy(True, context.clear_session_collects, False),
            **({"location": get_last_model_location(context)} if has_models else {}),
        )


def _describe_cycle_fix(cycle: Cycle | None) -> str:
    edges = [link.edge for link in cycle.links] if cycle else []
    if any(edge.name == "__traceback__" for edge in edges):
        return "An exception keeps its frames and their locals: store its text, not the exception"
    if edges and edges[0].kind is EdgeKind.CLOSURE_VARIABLE:
        return "A nested function that refers to itself keeps all that it closes over: move it to the top level"
    return "Break the cycle when you are done with it, or make the reference back a weakref"


def _is_leak(growth: RetainerGrowth, has_models: bool) -> bool:
    trend = growth.trend
    if (growth.retainer_path[0].is_user_type or growth.stored_at) and not has_models:
        # A full collection frees it, but comes at no fixed size: the collector counts objects and not bytes.
        return trend.growth_bytes >= (THRESHOLDS.min_leak_bytes if trend.is_sustained else THRESHOLDS.min_one_off_bytes)
    # A healthy sweep discards models and graphs too, so those are a leak only if their growth is sustained.
    is_of_sweep = has_models or growth.get_kind_fraction(MemoryKind.GRAPH, MemoryKind.VARIABLE) > 0
    return (trend.is_sustained or not is_of_sweep) and trend.growth_bytes >= THRESHOLDS.normal_garbage_bytes
