"""Describes a jitted training step from its arguments and from XLA's account of its executable."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from fitprobe.adapters import workloads
from fitprobe.tracefile.peak_records import Workload

_OPTIMIZER_PATH = re.compile(r"opt|\b(mu|nu)\b")  # as optax and Flax name the state


def get_step_bytes(memory_stats: Any) -> int:
    """Return what an executable allocates besides its arguments. A donated argument is also an output."""
    return max(
        0, int(memory_stats.temp_size_in_bytes + memory_stats.output_size_in_bytes - memory_stats.alias_size_in_bytes)
    )


def describe_step(paths: Sequence[str], inputs: Sequence[Any], outputs: Sequence[Any], memory_stats: Any) -> Workload:
    """An argument whose arrays are returned with the same shapes is state. The largest other one is the batch."""
    leaves = defaultdict(list)
    for path, value in zip(paths, inputs, strict=False):
        if getattr(value, "shape", ()):
            leaves[re.split(r"\W", path or "")[0]].append((path or "", value))
    returned_shapes = Counter(getattr(value, "shape", ()) for value in outputs)
    weight_bytes = optimizer_bytes = 0
    weight_shapes: set[tuple[int, ...]] = set()
    batch = []
    for argument in leaves.values():
        shapes = Counter(value.shape for _, value in argument)
        if not shapes <= returned_shapes:
            batch += [value for _, value in argument]
            continue
        returned_shapes -= shapes
        is_copy_of_weights = shapes.keys() <= weight_shapes
        for path, value in argument:
            is_optimizer = is_copy_of_weights or bool(_OPTIMIZER_PATH.search(path))
            optimizer_bytes += is_optimizer * get_array_bytes(value)
            weight_bytes += (not is_optimizer) * get_array_bytes(value)
        weight_shapes |= shapes.keys()
    if not weight_bytes or not batch:
        return Workload()
    step_bytes = get_step_bytes(memory_stats)
    # The new state is as large as the old one, unless that is donated. XLA frees each gradient early.
    return Workload(
        batch_size=max(batch, key=get_array_bytes).shape[0],
        weight_bytes=weight_bytes,
        gradient_bytes=min(step_bytes, max(weight_bytes, step_bytes - memory_stats.temp_size_in_bytes)),
        optimizer_bytes=optimizer_bytes,
        step_bytes=step_bytes + sum(map(get_array_bytes, batch)),
        is_low_precision=any(workloads.get_item_bytes(value.dtype) == 2 for value in batch),
    )


def get_array_bytes(value: Any) -> int:
    return int(value.size * value.dtype.itemsize)
