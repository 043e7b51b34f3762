"""Estimates the peak of a training step before it runs, and searches for the largest batch size that fits."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from fitprobe.adapters.device_usage import read_device_usage
from fitprobe.adapters.step_estimator import MIN_BATCH_SIZE, Inputs, StepEstimator
from fitprobe.analysis.batch_size import TARGET_FRACTION
from fitprobe.analysis.results import Breakdown, MemoryPeak, PeakPart
from fitprobe.collectors.memory_limit import read_memory_limit
from fitprobe.collectors.process_memory import ProcessMemory
from fitprobe.heap.introspection import get_loaded_global
from fitprobe.tracefile.peak_records import HOST
from fitprobe.units import format_bytes, parse_bytes

MAX_BATCH_SIZE = 2**20
MAX_SEARCH_STEPS = 6
PROBE_BATCH_SIZE = 64


class PeakEstimator:
    def __init__(
        self,
        model: Any,
        *,
        input_shape: Any = None,
        input_dtype: Any = None,
        optimizer: Any = None,
        loss: Callable[[Any], Any] | None = None,
        state: Sequence[Any] | None = None,
    ) -> None:
        self._step_estimator = _create_step_estimator(
            model, _parse_inputs(input_shape, input_dtype), optimizer, loss, state
        )
        self._measure_step = cache(self._step_estimator.measure_step)
        self._memory_space = self._step_estimator.memory_space
        self._used_bytes, self.limit_bytes = _read_usage(self._memory_space)

    def estimate_peak(self, batch_size: int) -> MemoryPeak:
        if type(batch_size) is not int or batch_size < 1:
            raise ValueError(f"batch_size must be an integer >= 1, got {batch_size!r}")
        workload, estimator = self._measure_step(batch_size), self._step_estimator
        other_bytes = max(0, self._used_bytes - workload.weight_bytes - estimator.measure_existing_state_bytes())
        activation_bytes = max(0, workload.step_bytes - workload.gradient_bytes)
        update_bytes = estimator.estimate_update_bytes() * bool(workload.optimizer_bytes)
        is_update_larger = update_bytes > activation_bytes
        breakdown = Breakdown(
            baseline=(other_bytes + estimator.warm_up_bytes) * (self._memory_space == HOST),
            weights=workload.weight_bytes,
            gradients=workload.gradient_bytes,
            optimizer=workload.optimizer_bytes + update_bytes * is_update_larger,
            activations=activation_bytes * (not is_update_larger),
            data=other_bytes * (self._memory_space != HOST),
        )
        return MemoryPeak(
            memory_space=self._memory_space.lower(),
            bytes=breakdown.total_bytes,
            limit_bytes=self.limit_bytes,
            breakdown=breakdown,
            batch_size=batch_size,
            parts=tuple(PeakPart(*part) for part in workload.parts),
        )

    def find_max_batch_size(self, memory_limit: str | int | None) -> int:
        limit_bytes = self._parse_limit(memory_limit)
        if limit_bytes <= self._used_bytes:
            raise ValueError(
                f"memory_limit of {format_bytes(limit_bytes)} is below the {format_bytes(self._used_bytes)} in use"
            )
        smallest = self.estimate_peak(MIN_BATCH_SIZE)
        if smallest.bytes > limit_bytes:
            raise ValueError(
                f"no batch size fits in a memory_limit of {format_bytes(limit_bytes)}: "
                f"a batch of {smallest.batch_size} needs {format_bytes(smallest.bytes)}"
            )
        # The step's size is convex and piecewise linear in the batch size, so a few secants find the limit.
        workload = self._measure_step(MIN_BATCH_SIZE)
        fixed_bytes = (
            smallest.breakdown.baseline + smallest.breakdown.data + workload.weight_bytes + workload.optimizer_bytes
        )
        previous_size, size = MIN_BATCH_SIZE, PROBE_BATCH_SIZE
        for _ in range(MAX_SEARCH_STEPS):
            step_bytes = self._measure_step(size).step_bytes
            slope = (step_bytes - self._measure_step(previous_size).step_bytes) / (size - previous_size)
            root = size + (limit_bytes - fixed_bytes - step_bytes) / slope if slope > 0 else size * PROBE_BATCH_SIZE
            previous_size, size = size, int(min(max(root, MIN_BATCH_SIZE), MAX_BATCH_SIZE))
            if abs(size - previous_size) <= (1 - TARGET_FRACTION) * size:
                break
        return max(1, math.floor(size * TARGET_FRACTION))

    def _parse_limit(self, memory_limit: str | int | None) -> int:
        if memory_limit is None and self.limit_bytes is None:
            raise ValueError(f"the limit of {self._memory_space} is unknown; pass memory_limit, such as '16GB'")
        if type(memory_limit) is int or memory_limit is None:
            return (self.limit_bytes or 0) if memory_limit is None else memory_limit
        try:
            return parse_bytes(str(memory_limit))
        except ValueError as error:
            raise ValueError(f"memory_limit: {error}") from None


def _read_usage(memory_space: str) -> tuple[int, int | None]:
    """Return the bytes in use, and the most that this process can use."""
    if memory_space != HOST:
        return read_device_usage(memory_space)
    process = ProcessMemory()
    resident_bytes = process.read()[0]
    process.close()
    return resident_bytes, resident_bytes + read_memory_limit().headroom


def _parse_inputs(input_shape: Any, input_dtype: Any) -> Inputs:
    if input_shape is None:
        return []
    is_sequence = isinstance(input_shape, list | tuple)
    shapes = (
        input_shape if is_sequence and any(isinstance(shape, list | tuple) for shape in input_shape) else [input_shape]
    )
    if not all(
        isinstance(shape, list | tuple) and all(type(size) is int and size > 0 for size in shape) for shape in shapes
    ):
        raise ValueError(
            f"input_shape must be a tuple of positive integers or a list of such tuples, got {input_shape!r}"
        )
    dtypes = input_dtype if isinstance(input_dtype, list | tuple) else [input_dtype] * len(shapes)
    if len(dtypes) != len(shapes):
        raise ValueError(f"input_dtype has {len(dtypes)} entries, and input_shape has {len(shapes)}")
    names = (str(getattr(dtype, "__name__", dtype or "")).removeprefix("torch.") for dtype in dtypes)
    return list(zip(map(tuple, shapes), names, strict=True))


def _create_step_estimator(model: Any, inputs: Inputs, optimizer: Any, loss: Any, state: Any) -> StepEstimator:
    if any(isinstance(model, get_loaded_global(name, "Model") or ()) for name in ("keras", "tf_keras")):
        from fitprobe.adapters.keras_estimate import KerasStepEstimator

        return KerasStepEstimator(model, inputs, loss)
    is_module = isinstance(model, get_loaded_global("torch.nn", "Module") or ())
    if not is_module and not ("jax" in sys.modules and callable(model)):
        raise TypeError(
            f"model must be a Keras model, a PyTorch module or a JAX training function, got a {type(model).__name__}"
        )
    if not inputs:
        raise ValueError("the model's input shape is not known; pass input_shape, without the batch dimension")
    if is_module:
        from fitprobe.adapters.torch_estimate import TorchStepEstimator

        return TorchStepEstimator(model, inputs, optimizer, loss)
    if not isinstance(state, list | tuple):
        raise ValueError("state must be a tuple of the arguments that precede the batch, such as (params, opt_state)")
    from fitprobe.adapters.jax_estimate import JaxStepEstimator

    return JaxStepEstimator(model, inputs, state)
