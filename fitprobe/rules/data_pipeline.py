"""Finds growth in tf.data caches and buffers, and iterators that are created repeatedly."""

from collections.abc import Iterator

import numpy as np

from fitprobe.analysis.claims import Claim
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.findings import build_growth_claim, build_retainer_claim, format_container_name
from fitprobe.analysis.growth import Growth, build_one_off_growth
from fitprobe.analysis.results import Cause
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.analysis.timeline import Floats
from fitprobe.rules.native import find_user_native_allocation
from fitprobe.tracefile.schema import Buffer, MemoryKind, ObjectRole
from fitprobe.trend import REPEAT_FACTOR
from fitprobe.units import format_bytes, format_count

_UNCOUNTED_ELEMENT_DESCRIPTIONS = {
    "cache": "every element",
    "group_by_window": "the elements of every window that is not yet full",
}
_REMEDIES = {
    "cache": 'Cache to a file, as in cache("tiles.cache"), or cache before the step that makes elements large.',
    "shuffle": "Shuffle file names or indices before loading them, or use a smaller buffer_size.",
    "prefetch": "Prefetch a fixed number of batches, as in prefetch(1): AUTOTUNE can take half of the free memory.",
    "group_by_window": "Each key keeps its elements until its window is full: use few keys, or drop the rare ones.",
    "unique": "unique() remembers every element that it has seen: remove duplicates once, before training.",
}


def find_data_pipeline_growth(context: AnalysisContext) -> Iterator[Claim]:
    buffers = context.trace.get_records(Buffer)
    growths = context.list_leaking_retainers(
        lambda growth: growth.get_kind_fraction(MemoryKind.BUFFER) >= THRESHOLDS.majority_fraction
    )
    for growth in growths:
        # A snapshot records a buffer's capacity; only native memory shows whether it was filled.
        filled_fraction = context.native_memory.get_growth_between(
            growth.trend.first_index, growth.trend.peak_index
        ) / max(growth.trend.measured_bytes, 1)
        filled_fraction += 1 - growth.get_kind_fraction(MemoryKind.BUFFER)
        # The newest buffer is still filling whenever it is measured.
        filled_fraction = 1.0 if filled_fraction >= 1 - THRESHOLDS.significant_fraction else filled_fraction
        if growth.trend.growth_bytes * filled_fraction >= THRESHOLDS.min_leak_bytes:
            noun = "iterator" if growth.count_new_objects(ObjectRole.ITERATOR) > 0 else "cached dataset"
            yield build_retainer_claim(
                context,
                Cause.DATA_PIPELINE,
                growth,
                adjusted_trend=growth.trend.scale_bytes(filled_fraction),
                title=f"Old {noun}s keep their buffers",
                remedy=f"Make one {noun} and reuse it, or drop the old ones from {format_container_name(growth)}.",
                evidence=map(_describe_buffer, buffers[:2]),
            )
    allocation = find_user_native_allocation(context)
    # An endless cache grows on whichever line takes the next element.
    is_in_cache = allocation and allocation.library and allocation.library.name == "tensorflow"
    if buffers and not growths and (allocation is None or (is_in_cache and any(buffer.endless for buffer in buffers))):
        yield from _find_growing_buffer(context, buffers) or _find_filled_buffer(context, buffers)


def _find_growing_buffer(context: AnalysisContext, buffers: list[Buffer]) -> list[Claim]:
    trend = context.measure_native_growth()
    if trend is None or trend.growth_bytes < THRESHOLDS.min_leak_bytes or context.has_incomplete_snapshot:
        return []
    if trend.is_sustained:  # an autotuned prefetch is in most pipelines, and it stops growing
        buffers = [buffer for buffer in buffers if buffer.stage != "prefetch" or buffer.elements]
    if not buffers or context.is_measurement_error(trend):
        return []
    unsized_buffers = [buffer for buffer in buffers if not _get_capacity_bytes(buffer)]
    capacity_bytes = np.inf if unsized_buffers else max(sample.buffers for sample in context.timeline.samples)
    # The growth has stopped, or exceeds the capacity of the buffers.
    if not trend.is_sustained or trend.measured_bytes > REPEAT_FACTOR * capacity_bytes:
        return (
            [_build_buffer_claim(context, unsized_buffers[0], trend)]
            if unsized_buffers and trend.growth_bytes >= THRESHOLDS.min_one_off_bytes
            else []
        )
    buffer = max(
        buffers, key=lambda buffer: (buffer.endless, buffer.stage == "cache", _get_capacity_bytes(buffer) or np.inf)
    )
    return [_build_buffer_claim(context, buffer, trend.scale_bytes(min(1.0, capacity_bytes / trend.growth_bytes)))]


def _find_filled_buffer(context: AnalysisContext, buffers: list[Buffer]) -> list[Claim]:
    """Return a one-off finding sized by capacity: a shuffle buffer fills before the first batch, so it has no trend."""
    timeline = context.timeline
    increase: Floats = np.minimum(timeline.live - timeline.live[0], timeline.footprint - timeline.footprint[0])
    buffered_bytes = np.clip(np.minimum(timeline.get_column(lambda sample: sample.buffers), increase), 0, None)
    if buffered_bytes.max() < THRESHOLDS.min_one_off_bytes:
        return []
    return [
        _build_buffer_claim(
            context,
            max(buffers, key=_get_capacity_bytes),
            build_one_off_growth(timeline, buffered_bytes, int(buffered_bytes.argmax())),
        )
    ]


def _build_buffer_claim(context: AnalysisContext, buffer: Buffer, trend: Growth) -> Claim:
    # A cache of an infinite dataset never fills, regardless of the last samples.
    trend = trend.mark_growing(context.timeline) if buffer.endless and trend.first_index else trend
    endless_remedy = (
        "This cache follows repeat(), so it never fills: remove cache(), or put it before repeat() and any random step."
    )
    return build_growth_claim(
        context,
        Cause.DATA_PIPELINE,
        trend,
        title=f"A tf.data {buffer.stage} buffer {'keeps growing' if trend.is_sustained else 'is large'}",
        remedy=endless_remedy if buffer.endless else _REMEDIES.get(buffer.stage, ""),
        evidence=[_describe_buffer(buffer), "its contents are native memory, which no Python object shows"],
        is_native=True,
        retainer=f"the dataset's {buffer.stage}() buffer",
        location=buffer.location or buffer.iterated_at,
    )


def _get_capacity_bytes(buffer: Buffer) -> int:
    return buffer.elements * buffer.element_bytes


def _describe_buffer(buffer: Buffer) -> str:
    elements_text = (
        "every element of an endless dataset"
        if buffer.endless
        else _UNCOUNTED_ELEMENT_DESCRIPTIONS.get(buffer.stage, "elements")
    )
    elements_text = format_count(buffer.elements, "element") if buffer.elements else elements_text
    size_text = f", {format_bytes(buffer.element_bytes)} each" if buffer.element_bytes else ""
    return f"{buffer.stage}() holds {elements_text}{size_text}"
