"""Finds compiled functions whose graph count keeps growing, and functions that are recreated in a loop."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from fitprobe.analysis.claims import Claim
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.findings import build_growth_claim, build_retainer_claim
from fitprobe.analysis.growth import measure_series_growth
from fitprobe.analysis.results import Cause, FreedBy
from fitprobe.analysis.retainer_growth import RetainerGrowth
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.labels import ChangeKind, ContentKind, ContentLabel
from fitprobe.tracefile.schema import Function, MemoryKind, Model, ObjectRole, RootKind
from fitprobe.trend import PART_COUNT
from fitprobe.units import MB, format_bytes, format_count

_STATIC_CHANGES = (ChangeKind.OBJECT, ChangeKind.VALUE)  # of an argument that is not a tensor


def find_retracing(context: AnalysisContext) -> Iterator[Claim]:
    histories = defaultdict(list)
    for record in context.trace.get_records(Function):
        histories[record.key].append(record)
    candidates = [max(reversed(records), key=lambda record: record.graphs) for records in histories.values()]
    candidates = sorted(
        filter(partial(_has_excess_graphs, context), candidates), key=lambda function: -function.estimate
    )
    for function in candidates:
        if function.compiler != "tf.function":
            yield from _find_native_recompilation(context, function, histories[function.key])
    for growth in context.unclaimed:
        retained_function = _find_retained_function(growth, candidates)
        if retained_function and growth.trend.is_sustained:
            claim = _build_retracing_claim(context, growth, retained_function)
            if claim.finding.bytes >= THRESHOLDS.min_leak_bytes:
                yield claim


def _has_excess_graphs(context: AnalysisContext, function: Function) -> bool:
    """Return whether `function` has enough graphs to be named as the cause of some growth."""
    if function.framework and (function.compiler == "tf.function" or context.trace.get_records(Model)):  # Keras
        return function.graphs > THRESHOLDS.normal_graph_count * function.functions
    return function.graphs > THRESHOLDS.normal_graph_count or function.graphs >= function.traces >= PART_COUNT


def _find_retained_function(growth: RetainerGrowth, candidates: list[Function]) -> Function | None:
    if (
        growth.count_new_objects(ObjectRole.GRAPH) < 1
        or growth.count_new_objects(ObjectRole.MODEL) > 0
        or growth.get_kind_fraction(MemoryKind.VARIABLE) > THRESHOLDS.significant_fraction
    ):
        return None
    if growth.get_kind_fraction(MemoryKind.GRAPH) < THRESHOLDS.significant_fraction / 2:
        return None
    labels = [content.label for content in growth.retainer.contents]
    labelled_functions = (
        function for function in candidates if ContentLabel(ContentKind.GRAPH, function.name) in labels
    )
    is_function = growth.retainer.role is ObjectRole.FUNCTION or growth.origin is RootKind.LIBRARY
    return next(labelled_functions, candidates[0] if candidates and is_function else None)


def _build_retracing_claim(context: AnalysisContext, growth: RetainerGrowth, function: Function) -> Claim:
    if _is_recreated(function):
        stored_at = growth.stored_at if growth.origin is not RootKind.GARBAGE else None
        title, location = f"`{function.name}` is wrapped in tf.function repeatedly", stored_at or function.made_at
        remedy = f"Apply tf.function to `{function.name}` once, outside the loop, and pass what changes as tensors."
    else:
        title, location, remedy = (
            f"`{function.name}` is traced repeatedly",
            function.called_at,
            _select_tf_remedy(function),
        )
    is_name_in_path = any(function.name in edge.name for edge in growth.visible_path[1]) or function.framework
    is_garbage = growth.origin is RootKind.GARBAGE
    return build_retainer_claim(
        context,
        Cause.RETRACING,
        growth,
        title=title,
        remedy=remedy,
        evidence=_describe_graphs(function),
        location=location,
        allocated_at=None,
        retainer=growth.path if is_name_in_path else f"{growth.path} (tf.function {function.name})",
        freed_by=FreedBy(is_garbage, is_garbage and context.clear_session_collects, growth.is_under_model),
        library=None,
    )


def _find_native_recompilation(
    context: AnalysisContext, function: Function, records: list[Function]
) -> Iterator[Claim]:
    """Attribute concurrent native growth to `function`, since Python cannot measure the size of an XLA executable."""
    estimated_bytes = np.zeros(context.timeline.last_index + 1)
    estimated_bytes[[record.sample for record in records]] = [record.estimate for record in records]
    compilation_trend = measure_series_growth(context.timeline, context.phases, np.maximum.accumulate(estimated_bytes))
    if not compilation_trend.is_sustained or function.traces <= THRESHOLDS.normal_graph_count:
        return
    trend = context.measure_native_growth()
    if trend and trend.is_sustained:
        trend = trend.scale_bytes(
            min(1.0, THRESHOLDS.executable_error_factor * function.estimate / max(trend.growth_bytes, 1))
        )
        if trend.growth_bytes >= THRESHOLDS.min_leak_bytes:
            yield build_growth_claim(
                context,
                Cause.RETRACING,
                trend,
                title=f"`{function.name}` is compiled repeatedly",
                remedy=_select_jit_remedy(function),
                evidence=[
                    f"{format_count(function.traces, 'compilation')}, while native memory grew",
                    *_describe_argument_changes(function),
                ],
                retainer=f"{function.compiler} cache of {function.name}",
                location=function.called_at,
                is_native=True,
            )


def _is_recreated(function: Function) -> bool:
    return function.functions >= PART_COUNT and 2 * function.functions >= function.graphs


def _describe_graphs(function: Function) -> Iterator[str]:
    functions_text = (
        f" in {format_count(function.functions, 'tf.function')} made from the same code"
        if _is_recreated(function)
        else ""
    )
    yield f"{format_count(function.graphs, 'graph')} of `{function.name}` alive{functions_text}"
    yield from _describe_argument_changes(function)
    if function.constants >= MB:
        yield f"each graph embeds {format_bytes(function.constants)} of arrays as constants, several times over"


def _describe_argument_changes(function: Function) -> Iterator[str]:
    for change in function.changing:
        verb = "is" if change.kind in _STATIC_CHANGES else "has"
        yield f"argument `{change.argument}` {verb} a new {change.description} at each trace"


def _select_tf_remedy(function: Function) -> str:
    if function.framework and any(change.kind is ChangeKind.OBJECT for change in function.changing):
        return "This version of Keras passes its function a new object at each call: upgrade Keras."
    if function.framework:
        return "Keras traces for each new input shape: pad or bucket the inputs to a few shapes, or call model(x)."
    if not function.changing:
        return "Call it with tensors of fixed shapes and dtypes, or give the tf.function an input_signature."
    change = function.changing[0]
    argument, reason = change.argument, f"each new {change.description} is traced into a new graph"
    if change.value_type in ("float", "int", "bool"):
        return f"Pass `{argument}` as a tensor, as in tf.constant({argument}): {reason}."
    if change.kind is ChangeKind.SHAPE:
        return f"Pad `{argument}`, or give the tf.function an input_signature with None for the dimension that varies."
    if change.kind is ChangeKind.DTYPE:
        return f"Cast `{argument}` to one dtype before the call."
    return f"Pass tensors in place of `{argument}`, or the same one at each call: {reason}."


def _select_jit_remedy(function: Function) -> str:
    argument, change_kind = next(((change.argument, change.kind) for change in function.changing), ("", None))
    if _is_recreated(function) and function.framework and function.called_at:
        return (
            f"Each run of this line makes a new function, which `{function.name}` compiles anew. Apply "
            f"{function.compiler} once to `{function.called_at.function}`, or define the function outside the loop."
        )
    if _is_recreated(function):
        return f"Apply {function.compiler} to `{function.name}` once, outside the loop, and pass what changes to it."
    if change_kind is ChangeKind.SHAPE:
        return f"Pad `{argument}` to a few fixed shapes: {function.compiler} compiles for each new one."
    if change_kind in _STATIC_CHANGES and function.compiler == "torch.compile":
        return f"Pass `{argument}` as a tensor, or the same value at each call: each new one is compiled anew."
    if change_kind in _STATIC_CHANGES:
        return f"Take `{argument}` out of the static arguments and pass it as an array: each value is compiled anew."
    return f"{function.compiler} compiles for each new shape or static argument: pad inputs to a few fixed shapes."
