"""Describes the step of a Keras call from the model's static shapes, before it runs."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from fitprobe.adapters import workloads
from fitprobe.heap.introspection import get_type_name
from fitprobe.runtime.source_lines import escape_surrogates
from fitprobe.runtime.source_names import is_source_name
from fitprobe.tracefile.peak_records import Workload

DEFAULT_BATCH_SIZE = 32
MAX_DATASET_DEPTH = 32


def describe_model(model: Any, batch_size: int, *, is_training: bool) -> Workload:
    if not model.built:
        return Workload(batch_size=batch_size)
    gradient_bytes = sum_weight_bytes(model.trainable_weights) if is_training else 0
    outputs = Counter(dict(_iterate_output_bytes(model, batch_size)))
    optimizer_bytes = _count_slots(getattr(model, "optimizer", None)) * gradient_bytes
    return Workload(
        batch_size=batch_size,
        weight_bytes=sum_weight_bytes(model.weights),
        gradient_bytes=gradient_bytes,
        optimizer_bytes=optimizer_bytes,
        update_bytes=estimate_update_bytes(model) * bool(optimizer_bytes),
        activation_bytes=outputs.total() if is_training else 0,
        parts=workloads.select_largest_parts(outputs),
        part_count=len(outputs),
        is_low_precision=workloads.get_item_bytes(model.compute_dtype) == 2,
    )


def estimate_update_bytes(model: Any) -> int:
    """Return the temporaries of the update of an optimizer that has state: two copies of the largest weight."""
    return 2 * max((sum_weight_bytes([weight]) for weight in model.trainable_weights), default=0)


def find_batch_size(data: Any, requested_size: Any, has_arrays: bool) -> int:
    """Return the batch size of a call, or 0 if `data` does not show it."""
    if has_arrays:
        return requested_size if type(requested_size) is int else DEFAULT_BATCH_SIZE
    for _ in range(MAX_DATASET_DEPTH):  # a tf.data pipeline, from its last stage backwards
        attributes = getattr(data, "__dict__", {})
        size: Any = attributes.get("batch_size", attributes.get("_batch_size"))
        if type(size) is int or type(size).__name__ == "EagerTensor":
            return max(0, int(size))
        data = attributes.get("_input_dataset")
    return 0


def has_static_shape(weight: Any) -> bool:
    """Return False for a lookup table or a variable of unknown shape, both of which Keras 2 lists as weights."""
    shape = getattr(weight, "shape", None)
    return isinstance(shape, tuple) or (shape is not None and bool(shape.is_fully_defined()))


def sum_weight_bytes(weights: Iterable[Any]) -> int:
    return sum(
        math.prod(weight.shape) * workloads.get_item_bytes(weight.dtype)
        for weight in weights
        if has_static_shape(weight)
    )


def _count_slots(optimizer: Any) -> int:
    if optimizer is None:
        return 0
    optimizer = vars(optimizer).get("inner_optimizer", optimizer)  # under mixed precision
    return workloads.count_optimizer_slots(type(optimizer).__name__, vars(optimizer))


def _iterate_output_bytes(model: Any, batch_size: int) -> Iterator[tuple[str, int]]:
    """Yield each layer that has a static output shape. A subclassed model's layers have none."""
    for index, layer in enumerate(model._flatten_layers(include_self=False)):
        nodes = vars(layer).get("_inbound_nodes")
        if not nodes or hasattr(type(layer), "layers") or type(layer).__name__ == "InputLayer":
            continue
        outputs: Any = getattr(nodes[-1], "output_tensors", ())
        size_bytes = sum(
            batch_size * math.prod(output.shape[1:]) * workloads.get_item_bytes(output.dtype)
            for output in (outputs if isinstance(outputs, list) else [outputs])
            if hasattr(output, "shape") and None not in tuple(output.shape[1:])
        )
        class_name = get_type_name(type(layer))
        yield (
            (
                f"{escape_surrogates(layer.name)} ({class_name})"
                if is_source_name(layer.name)
                else f"{class_name}, layer {index}"
            ),
            size_bytes,
        )


def get_steps_per_execution(model: Any) -> int:
    """Keras 2 has a variable or None, and Keras 3 a number."""
    count = vars(model).get("steps_per_execution", vars(model).get("_steps_per_execution"))
    return 1 if count is None else int(count.numpy() if hasattr(count, "numpy") else count)
