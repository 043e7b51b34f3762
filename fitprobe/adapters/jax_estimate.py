"""Sizes a jitted training step by compiling it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from fitprobe.adapters.jax_workload import get_array_bytes, get_step_bytes
from fitprobe.adapters.step_estimator import TRIAL_RUN_COUNT, Inputs, StepEstimator
from fitprobe.tracefile.peak_records import HOST, Workload


class JittedStep:
    """A jitted function that is called as `function(*state, *batch)`, compiled once for each batch size."""

    def __init__(self, function: Any, state: Sequence[Any], inputs: Inputs) -> None:
        self._function, self._state, self._inputs = function, state, inputs
        self._executables: dict[int, Any] = {}

    def compute_bytes(self, batch_size: int) -> int:
        """Return the bytes of a batch and of one call, which is compiled and not run."""
        batch = self._list_specs(batch_size)
        self._executables[batch_size] = executable = self._function.lower(*self._state, *batch).compile()
        return get_step_bytes(executable.memory_analysis()) + sum(map(get_array_bytes, batch))

    def prepare_trial(self, batch_size: int) -> Callable[[], object]:
        executable, specs = self._executables[batch_size], self._list_specs(batch_size)
        is_donating = executable.memory_analysis().alias_size_in_bytes > 0 or executable.donate_argnums
        # The function may delete the arguments that are donated to it, so each run gets copies.
        states = [
            jax.tree.map(copy.deepcopy, self._state) if is_donating else self._state for _ in range(TRIAL_RUN_COUNT)
        ]
        return lambda: jax.block_until_ready(
            executable(*states.pop(), *(np.zeros(spec.shape, spec.dtype) for spec in specs))
        )

    def _list_specs(self, batch_size: int) -> list[Any]:
        return [
            jax.ShapeDtypeStruct((batch_size, *shape), jax.dtypes.canonicalize_dtype(dtype or "float32"))
            for shape, dtype in self._inputs
        ]


class JaxStepEstimator(StepEstimator):
    def __init__(self, function: Any, inputs: Inputs, state: Sequence[Any]) -> None:
        super().__init__()
        self._step, self._state = (
            JittedStep(function if hasattr(function, "lower") else jax.jit(function), state, inputs),
            state,
        )
        device = jax.local_devices()[0]
        self.memory_space = HOST if device.platform == "cpu" else f"{device.platform.upper()}:{device.id}"

    def compute_account(self, batch_size: int) -> Workload:
        step_bytes, weight_bytes = self._step.compute_bytes(batch_size), _sum_tree_bytes(self._state[:1])
        return Workload(
            weight_bytes=weight_bytes,
            gradient_bytes=min(step_bytes, weight_bytes),
            optimizer_bytes=self.measure_existing_state_bytes(),
            step_bytes=step_bytes,
        )

    def prepare_trial(self, batch_size: int) -> Callable[[], object]:
        return self._step.prepare_trial(batch_size)

    def measure_existing_state_bytes(self) -> int:
        return _sum_tree_bytes(self._state[1:])


def _sum_tree_bytes(tree: Any) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree))
