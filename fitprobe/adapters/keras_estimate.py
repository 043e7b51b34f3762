"""Measures a Keras 3 training step through `stateless_call`, which changes no weight and no random state."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import keras
from msgspec.structs import replace

from fitprobe.adapters import keras_workload, workloads
from fitprobe.adapters.step_estimator import Inputs, StepEstimator
from fitprobe.tracefile.peak_records import HOST, Workload

if TYPE_CHECKING:
    from fitprobe.adapters.jax_estimate import JittedStep


class KerasStepEstimator(StepEstimator):
    def __init__(self, model: Any, inputs: Inputs, loss: Any) -> None:
        super().__init__()
        if not hasattr(model, "stateless_call"):
            raise ValueError("model is a Keras 2 model, whose step cannot run without changing it; use Keras 3")
        if not model.built:
            raise ValueError("model is not built; call it once on a small batch first")
        self._model, self._loss, self._backend = model, loss, keras.backend.backend()
        self._inputs = [(shape, dtype or "float32") for shape, dtype in inputs] or _list_static_inputs(model)
        self.memory_space = self._find_memory_space()

    def _find_memory_space(self) -> str:
        value = self._model.weights[0].value if self._model.weights else None
        if self._backend == "jax":
            device = next(iter(value.devices())) if value is not None else None
            name = f"{device.platform}:{device.id}" if device else "cpu"
        else:
            name = str(getattr(value, "device", "cpu")).rpartition("device:")[2]
        return HOST if name.lower().startswith("cpu") else name.upper()

    def compute_account(self, batch_size: int) -> Workload:
        workload = keras_workload.describe_model(self._model, batch_size, is_training=True)
        if getattr(self._model, "optimizer", None) is None:
            workload = replace(
                workload, optimizer_bytes=workloads.count_optimizer_slots("Adam", {}) * workload.gradient_bytes
            )
        if self._backend == "tensorflow":  # it cannot size a step without running it, so the trial adds most of it
            step_bytes = workload.gradient_bytes + workload.activation_bytes
        elif self._backend == "jax":
            step_bytes = self._jitted_step.compute_bytes(batch_size)
        else:
            from fitprobe.adapters.torch_estimate import measure_fake_step

            step_bytes = measure_fake_step(*self._build_torch_step(batch_size))
        return replace(workload, step_bytes=step_bytes)

    def prepare_trial(self, batch_size: int) -> Callable[[], object]:
        if self._backend == "jax":
            return self._jitted_step.prepare_trial(batch_size)
        if self._backend == "torch":
            from fitprobe.adapters.torch_estimate import prepare_real_step

            return prepare_real_step(*self._build_torch_step(batch_size))
        from fitprobe.adapters.tf_estimate import prepare_gradient_step

        inputs = [((batch_size, *shape), dtype) for shape, dtype in self._inputs]
        is_compiled = bool(getattr(self._model, "jit_compile", False))
        return prepare_gradient_step(self._compute_loss, *self._list_values(), inputs, is_compiled=is_compiled)

    def measure_trial(self, batch_size: int) -> int:
        if self._backend == "tensorflow":
            from fitprobe.adapters.tf_estimate import measure_pool_peak

            device = "CPU:0" if self.memory_space == HOST else self.memory_space
            if (size_bytes := measure_pool_peak(device, self.prepare_trial(batch_size))) is not None:
                return size_bytes
        return super().measure_trial(batch_size)

    def measure_existing_state_bytes(self) -> int:
        optimizer = getattr(self._model, "optimizer", None)
        return keras_workload.sum_weight_bytes(optimizer.variables) if optimizer is not None else 0

    def estimate_update_bytes(self) -> int:
        return keras_workload.estimate_update_bytes(self._model)

    def _compute_loss(self, trainable: Any, non_trainable: Any, inputs: list[Any]) -> Any:
        model = self._model
        structure = getattr(model, "_inputs_struct", None)
        is_nested = keras.tree.is_nested(structure)
        arguments = (
            keras.tree.pack_sequence_as(structure, inputs) if is_nested else inputs[0] if len(inputs) == 1 else inputs
        )
        options = {"training": True} if model._call_has_training_arg else {}
        outputs, _ = model.stateless_call(trainable, non_trainable, arguments, **options)
        if self._loss:
            return self._loss(outputs)
        # It needs about as much memory as a cross-entropy.
        return sum(
            keras.ops.mean(keras.ops.square(keras.ops.cast(output, "float32")))
            for output in keras.tree.flatten(outputs)
        )

    def _list_values(self) -> tuple[list[Any], list[Any]]:
        model = self._model
        return [weight.value for weight in model.trainable_variables], [
            weight.value for weight in model.non_trainable_variables
        ]

    @cached_property
    def _jitted_step(self) -> "JittedStep":
        import jax

        from fitprobe.adapters.jax_estimate import JittedStep

        function = jax.jit(
            jax.grad(lambda trainable, others, *inputs: self._compute_loss(trainable, others, list(inputs)))
        )
        return JittedStep(function, self._list_values(), self._inputs)

    def _build_torch_step(self, batch_size: int) -> tuple[list[Any], Callable[[Any], None]]:
        import torch

        from fitprobe.adapters.torch_workload import TensorSpec

        trainable, non_trainable = self._list_values()
        specs = [
            TensorSpec((batch_size, *shape), getattr(torch, dtype), trainable[0].device)
            for shape, dtype in self._inputs
        ]

        def run_step(convert: Any) -> None:
            self._compute_loss(*(list(map(convert, values)) for values in (trainable, non_trainable, specs))).backward()

        return [*trainable, *non_trainable], run_step


def _list_static_inputs(model: Any) -> Inputs:
    inputs = [(tuple(tensor.shape[1:]), str(tensor.dtype)) for tensor in getattr(model, "inputs", None) or ()]
    if not inputs or any(None in shape for shape, _ in inputs):
        raise ValueError("the model's input shape is not fully known; pass input_shape, without the batch dimension")
    return inputs
