"""Finds models, optimizers and graphs that stay alive after their round."""

from collections.abc import Iterator

from fitprobe.analysis.claims import Claim
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.findings import build_retainer_claim, format_container_name
from fitprobe.analysis.results import Cause
from fitprobe.analysis.retainer_growth import RetainerGrowth
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.fields import Location
from fitprobe.tracefile.schema import MemoryKind, Model, ObjectRole, RootKind
from fitprobe.units import format_bytes, format_count


def find_stale_models(context: AnalysisContext) -> Iterator[Claim]:
    for growth in context.list_leaking_retainers(_is_stale):
        roles, kinds = growth.final_retainer.roles, growth.final_retainer.kinds
        counts_text = ", ".join(
            format_count(roles[role], role.value)
            for role in (ObjectRole.MODEL, ObjectRole.OPTIMIZER, ObjectRole.GRAPH)
            if role in roles
        )
        evidence = [
            f"{counts_text} alive, "
            f"with {format_bytes(kinds.get(MemoryKind.VARIABLE, 0))} of variables and optimizer slots"
            if counts_text
            else ""
        ]
        is_library_root = growth.origin is RootKind.LIBRARY
        title = (
            "The framework retains earlier models' graphs and weights"
            if is_library_root
            else "Models of earlier rounds are retained"
        )
        location = growth.stored_at or get_last_model_location(context)
        yield build_retainer_claim(
            context,
            Cause.STALE_MODELS,
            growth,
            title=title,
            remedy=_select_remedy(growth),
            evidence=evidence,
            location=location,
        )


def get_last_model_location(context: AnalysisContext) -> Location | None:
    return next((model.used_at for model in reversed(context.trace.get_records(Model)) if model.used_at), None)


def _is_stale(growth: RetainerGrowth) -> bool:
    has_new_objects = (
        growth.count_new_objects(ObjectRole.MODEL) > 0
        or growth.count_new_objects(ObjectRole.OPTIMIZER) > 0
        or growth.count_new_objects(ObjectRole.GRAPH) > 0
    )
    if (
        growth.count_new_objects(ObjectRole.ITERATOR) > 0
        and growth.get_kind_fraction(MemoryKind.BUFFER) > THRESHOLDS.significant_fraction
    ):
        return False
    return (
        has_new_objects
        and growth.get_kind_fraction(MemoryKind.VARIABLE, MemoryKind.GRAPH) >= THRESHOLDS.significant_fraction
    )


def _select_remedy(growth: RetainerGrowth) -> str:
    container_name, type_name = format_container_name(growth), growth.retainer.type
    if growth.origin in (RootKind.LIBRARY, RootKind.NATIVE):
        return (
            f"A library keeps them, in {container_name}: "
            "build one model and reset its weights, or use a process per round."
        )
    if type_name == "History":
        return f"A History refers to its model: store history.history in {container_name}, which is only the numbers."
    if type_name == "method":
        return (
            f"A bound method refers to its model: store the method's result in {container_name}, "
            "or save the model to disk."
        )
    return f"Store each round's score or file name in {container_name}, not the model or anything that refers to it."
