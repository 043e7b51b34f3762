"""Measures a PyTorch training step on fake tensors, which have sizes and no memory."""

import copy
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fitprobe.adapters import workloads
from fitprobe.adapters.step_estimator import Inputs, StepEstimator
from fitprobe.adapters.torch_workload import TensorSpec, describe_modules
from fitprobe.tracefile.peak_records import HEAP_FRAGMENTATION_FACTOR, HOST, MAX_HEAP_BLOCK_BYTES, Workload

_DATA_DEPENDENT_ERRORS = (DataDependentOutputException, DynamicOutputShapeException)


class _StorageTracker(TorchDispatchMode):  # type: ignore[misc]
    """Follows the total size of the storages that operations have created and that are still alive."""

    def __init__(self, existing: Sequence[Any], heap_factor: float) -> None:
        super().__init__()
        self._heap_factor = heap_factor
        self.current_bytes = self.peak_bytes = 0
        self._references: dict[int, object] = {id(tensor.untyped_storage()): tensor for tensor in existing}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided:
                self._add_storage(tensor.untyped_storage())
        self.peak_bytes = max(self.peak_bytes, self.current_bytes)
        return result

    def _add_storage(self, storage: Any) -> None:
        key, size_bytes = id(storage), storage.nbytes()
        size_bytes = round(size_bytes * (self._heap_factor if size_bytes < MAX_HEAP_BLOCK_BYTES else 1))

        def release_storage(_: object) -> None:
            del self._references[key]
            self.current_bytes -= size_bytes

        if key not in self._references:
            self._references[key] = weakref.ref(storage, release_storage)
            self.current_bytes += size_bytes


def compute_default_loss(outputs: Any) -> Any:
    """Return a loss that needs as much memory as a cross-entropy of the outputs."""
    tensors = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if not tensors:
        raise ValueError("model returns no tensor that requires a gradient")
    return sum(
        torch.nn.functional.nll_loss(logits.log_softmax(-1), logits.new_zeros(len(logits), dtype=torch.long))
        for logits in (tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1) for tensor in tensors)
    )


StepFunction = Callable[[Callable[[Any], Any]], None]
"""Runs a forward and a backward pass. Its argument converts each tensor of the state, and each `TensorSpec`."""


def _convert_source(copies: dict[int, Any], source: Any) -> Any:
    if isinstance(source, TensorSpec):
        return torch.zeros(source.shape, dtype=source.dtype, device=source.device)
    return copies[id(source)]


def measure_fake_step(state: Sequence[Any], run_step: StepFunction, heap_factor: float = 1) -> int:
    """Return the peak, in which the storages that malloc would take from its heap count `heap_factor` times."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    fakes = {id(tensor): mode.from_tensor(tensor.detach()).requires_grad_(tensor.requires_grad) for tensor in state}
    with mode, torch.enable_grad(), _StorageTracker(list(fakes.values()), heap_factor) as tracker:
        run_step(partial(_convert_source, fakes))
    return int(tracker.peak_bytes)


def prepare_real_step(state: Sequence[Any], run_step: StepFunction) -> Callable[[], None]:
    clones = {id(tensor): tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in state}

    def run_trial() -> None:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            run_step(partial(_convert_source, clones))
        for clone in clones.values():
            clone.grad = None

    return run_trial


def build_module_step(module: Any, arguments: Any, keywords: Any, loss: Any = None) -> tuple[list[Any], StepFunction]:
    """Return the state of `module` and a step of a copy of it, so that nothing it stores reaches the original."""
    module = getattr(module, "_orig_mod", module)  # `torch.compile` would compile the copy
    state = [*module.parameters(), *module.buffers()]

    def run_step(convert: Callable[[Any], Any]) -> None:
        module_copy = copy.deepcopy(module, {id(tensor): convert(tensor) for tensor in state}).train()
        new_arguments, new_keywords = tree_map_only(TensorSpec, convert, (arguments, keywords))
        (loss or compute_default_loss)(module_copy(*new_arguments, **new_keywords)).backward()

    return state, run_step


class TorchStepEstimator(StepEstimator):
    def __init__(self, module: Any, inputs: Inputs, optimizer: Any, loss: Any) -> None:
        super().__init__()
        if (parameter := next(module.parameters(), None)) is None:
            raise ValueError("model has no parameters")
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            raise ValueError("model has lazy parameters; call it once on a small batch first")
        self._module, self._inputs, self._optimizer, self._loss = module, inputs, optimizer, loss
        self._device, self._dtype = parameter.device, parameter.dtype
        is_on_host = self._device.type == "cpu"
        self.memory_space = HOST if is_on_host else f"{self._device.type.upper()}:{self._device.index or 0}"

    def compute_account(self, batch_size: int) -> Workload:
        with torch.enable_grad():
            workload = describe_modules([self._module], filter(None, [self._optimizer]))
        if self._optimizer is None:
            workload = replace(
                workload, optimizer_bytes=workloads.count_optimizer_slots("Adam", {}) * workload.gradient_bytes
            )
        # A model that branches on its data cannot run on fake tensors. On the host, the trial then measures it alone.
        with suppress(*(_DATA_DEPENDENT_ERRORS if self.memory_space == HOST else ())):
            return replace(workload, step_bytes=measure_fake_step(*self._build_step(batch_size)))
        return replace(workload, step_bytes=workload.gradient_bytes)

    def estimate_fragmentation_bytes(self, batch_size: int, step_bytes: int) -> int:
        with suppress(*_DATA_DEPENDENT_ERRORS):
            if self.memory_space == HOST:
                return measure_fake_step(*self._build_step(batch_size), HEAP_FRAGMENTATION_FACTOR) - step_bytes
        return 0

    def prepare_trial(self, batch_size: int) -> Callable[[], None]:
        return prepare_real_step(*self._build_step(batch_size))

    def _build_step(self, batch_size: int) -> tuple[list[Any], StepFunction]:
        specs = [
            TensorSpec((batch_size, *shape), getattr(torch, dtype) if dtype else self._dtype, self._device)
            for shape, dtype in self._inputs
        ]
        return build_module_step(self._module, specs, {}, self._loss)

    def measure_existing_state_bytes(self) -> int:
        """Return the gradients and optimizer state that are allocated already."""
        gradient_bytes = sum(weight.grad.nbytes for weight in self._module.parameters() if weight.grad is not None)
        has_state = self._optimizer is not None and self._optimizer.state
        return int(gradient_bytes + (describe_modules([], [self._optimizer]).optimizer_bytes if has_state else 0))

    def estimate_update_bytes(self) -> int:
        """Return two temporaries for one parameter at a time or, on a device, one for all parameters at once."""
        sizes = [weight.nbytes for weight in self._module.parameters() if weight.requires_grad]
        return int(2 * max(sizes, default=0) if self.memory_space == HOST else sum(sizes))
