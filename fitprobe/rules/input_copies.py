"""Finds redundant copies of the training data."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from fitprobe.analysis.claims import Claim
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.findings import build_growth_claim, build_retainer_claim, format_container_name
from fitprobe.analysis.growth import build_one_off_growth
from fitprobe.analysis.results import Cause
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.schema import InputCopy, MemoryKind, Retainer, format_paths
from fitprobe.units import format_bytes

MAX_LISTED_COPIES = 4
MAX_ITEM_SIZE_RATIO = 16  # of a number and its conversion: uint8 and complex128
_COPY_REMEDY = (
    "feed batches from a keras.utils.PyDataset that slices the array, or convert it to a tensor once and drop the array"
)


def find_input_copies(context: AnalysisContext) -> Iterator[Claim]:
    growths = context.list_leaking_retainers(
        lambda growth: growth.get_kind_fraction(MemoryKind.INPUT) >= THRESHOLDS.majority_fraction
    )
    for growth in growths:
        container_name = format_container_name(growth)
        remedy = (
            f"Each dataset in {container_name} holds its own copy of its data: build it once, or drop it after use."
        )
        yield build_retainer_claim(
            context,
            Cause.INPUT_COPIES,
            growth,
            title="Datasets accumulate, each with a copy of its data",
            remedy=remedy,
        )
    if not growths:
        yield from _find_simultaneous_copies(context)
    yield from _find_converted_copies(context)


def _find_converted_copies(context: AnalysisContext) -> Iterator[Claim]:
    """Yield a finding for each array or tensor that user code converts from another while both stay alive."""
    timeline, reported_ids = (
        context.timeline,
        {growth.retainer.id for growth in context.retainer_growths if growth.trend.is_sustained},
    )
    unexplained_bytes = timeline.footprint - timeline.footprint[0] - sum(finding.bytes for finding in context.findings)
    for snapshot in context.snapshots:
        paths = format_paths(snapshot.retainers)
        retainers_with_paths = zip(paths, snapshot.retainers, strict=True)
        arrays = [(path, retainer, shape) for path, retainer in retainers_with_paths if (shape := _get_shape(retainer))]
        for path, copy, shape in arrays:
            source_paths = (
                other_path
                for other_path, retainer, other_shape in arrays
                if other_shape == shape and not retainer.converted_at
                if retainer.bytes * MAX_ITEM_SIZE_RATIO >= copy.bytes
            )
            is_new = (
                copy.id not in reported_ids
                and unexplained_bytes[snapshot.sample :].max() >= (1 - THRESHOLDS.significant_fraction) * copy.bytes
            )
            if (
                copy.converted_at
                and copy.bytes >= THRESHOLDS.min_one_off_bytes
                and is_new
                and (source_path := next(source_paths, None))
            ):
                reported_ids.add(copy.id)
                unexplained_bytes -= copy.bytes
                copied_bytes = np.where(np.arange(timeline.last_index + 1) >= snapshot.sample, float(copy.bytes), 0.0)
                yield build_growth_claim(
                    context,
                    Cause.INPUT_COPIES,
                    build_one_off_growth(timeline, copied_bytes, snapshot.sample),
                    title=f"{source_path} is held 2 times, {format_bytes(copy.bytes)} more",
                    retainer=path,
                    location=copy.converted_at,
                    device_bytes=copy.device_bytes,
                    remedy="Drop the original once it is converted, or convert one batch at a time.",
                    evidence=[f"this line converts or copies, and {path} has the shape {shape} of {source_path}"],
                )


def _get_shape(retainer: Retainer) -> tuple[int, ...] | None:
    """Return the shape if `retainer` is a single array or tensor."""
    if retainer.count != 1 or not retainer.contents or not retainer.type.endswith(("ndarray", "Tensor", "ArrayImpl")):
        return None
    return None if MemoryKind.INPUT in retainer.kinds else retainer.contents[0].label.shape


def _find_simultaneous_copies(context: AnalysisContext) -> Iterator[Claim]:
    copies_by_key: dict[int, InputCopy] = {}
    release_indexes: dict[int, int] = {}
    for copy in context.trace.get_records(InputCopy):
        if copy.released:
            release_indexes[copy.key] = copy.sample
        else:
            copies_by_key[copy.key] = copy
    # A copy that was created and released between two samples counts for one sample.
    end_indexes = {
        key: max(release_indexes.get(key, context.timeline.last_index + 1), copy.sample + 1)
        for key, copy in copies_by_key.items()
    }
    byte_deltas = np.zeros(context.timeline.last_index + 2)
    for key, copy in copies_by_key.items():
        byte_deltas[copy.sample] += copy.bytes
        byte_deltas[end_indexes[key]] -= copy.bytes
    copied_bytes = np.cumsum(byte_deltas)[:-1]
    if copied_bytes.max() < THRESHOLDS.min_one_off_bytes:
        return
    peak_index = int(copied_bytes.argmax())
    copies = sorted(
        (copy for key, copy in copies_by_key.items() if copy.sample <= peak_index < end_indexes[key]),
        key=lambda copy: -copy.bytes,
    )
    largest = copies[0]
    yield build_growth_claim(
        context,
        Cause.INPUT_COPIES,
        build_one_off_growth(context.timeline, copied_bytes, peak_index),
        title=(
            f"{largest.name} is held {1 + _count_identical_copies(copies, largest)} times, "
            f"{format_bytes(copied_bytes[peak_index])} more"
        ),
        retainer=f"{largest.holder}, as a tensor copy of {largest.name}",
        location=largest.location,
        device_bytes=sum(copy.bytes for copy in copies if copy.is_on_device),
        remedy=f"Arrays given to Keras or to from_tensor_slices are copied whole: {_COPY_REMEDY}.",
        evidence=tuple(_describe_copies(copies)),
    )


def _count_identical_copies(copies: list[InputCopy], original: InputCopy) -> int:
    return sum((copy.name, copy.description) == (original.name, original.description) for copy in copies)


def _describe_copies(copies: list[InputCopy]) -> Iterator[str]:
    sizes: dict[tuple[str, str, str], int] = defaultdict(int)
    for copy in copies:
        sizes[copy.holder, copy.name, copy.description] += copy.bytes
    for (holder, name, description), size in list(sizes.items())[:MAX_LISTED_COPIES]:
        yield f"{holder} holds a {description} copy of {name}, {format_bytes(size)}"
