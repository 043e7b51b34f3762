"""Describes PyTorch's first training steps: the sizes before the forward pass, and the activations after it."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from msgspec.structs import replace

from fitprobe.adapters import workloads
from fitprobe.adapters.base import EventSink
from fitprobe.adapters.torch_autograd import iterate_saved_tensors, list_graph_nodes
from fitprobe.adapters.torch_hooks import hide_callback
from fitprobe.adapters.user_objects import UserObjects, read_frame_variables
from fitprobe.heap.introspection import get_type_name, is_instance
from fitprobe.runtime.user_code import iterate_frames
from fitprobe.tracefile.peak_records import Stage, Workload

PROFILED_STEP_COUNT = 2  # the second is the first in which the optimizer's state and the activations coexist
MAX_IGNORED_CALLS = 1_000  # of modules that have no parameters, such as image transforms
_HALF_TYPES = (torch.float16, torch.bfloat16)
_ACTIVITY = "measuring a PyTorch step"

MODULE_CALL_CODE = torch.nn.Module.__call__.__code__
_OPTIMIZER_STEP_CODE = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


class TorchWorkloadProbe:
    def __init__(self, sink: EventSink) -> None:
        self._sink = sink
        self._update_count = self._ignored_call_count = 0
        self._module: Callable[[], Any] = lambda: None
        self._input_specs: Any = None
        self._has_workload = False
        sink.stage_by_code.update({MODULE_CALL_CODE: Stage.FORWARD, _OPTIMIZER_STEP_CODE: Stage.UPDATE})
        sink.monitoring_tool.watch_code(MODULE_CALL_CODE, hide_callback(self._begin_forward))
        sink.monitoring_tool.watch_code(_OPTIMIZER_STEP_CODE, hide_callback(self._end_update), at_return=True)

    def describe_first_backward(self, outputs: Any) -> None:
        with self._sink.guard(_ACTIVITY), torch._C.DisableTorchFunction():
            if not self._has_workload and not self._sink.calls.current:
                self._sink.record_workload(self._describe_state([], None))
            self._sink.record_workload(_describe_activations(outputs))

    def estimate_step(self) -> Workload | None:
        from fitprobe.adapters.torch_estimate import build_module_step, measure_fake_step

        module = self._module()
        if module is None or self._update_count:
            return None
        return Workload(step_bytes=measure_fake_step(*build_module_step(module, *self._input_specs)), is_addition=True)

    def _begin_forward(self) -> None:
        with torch._C.DisableTorchFunction():
            variables = read_call_variables(MODULE_CALL_CODE)
            module, inputs = variables["self"], (variables["args"], variables["kwargs"])
            has_parameters = next(torch.nn.Module.parameters(module), None) is not None
            self._ignored_call_count += not has_parameters
            if has_parameters or self._ignored_call_count > MAX_IGNORED_CALLS:
                self._sink.monitoring_tool.unwatch_code(MODULE_CALL_CODE)
            if has_parameters and not self._sink.calls.current:
                self._has_workload, self._module = True, weakref.ref(module)
                self._input_specs = _describe_inputs(inputs)
                self._sink.record_workload(self._describe_state([module], next(_iterate_tensors(inputs), None)))

    def _end_update(self) -> None:
        self._update_count += 1
        with torch._C.DisableTorchFunction():
            if self._update_count >= PROFILED_STEP_COUNT:
                self._sink.monitoring_tool.unwatch_code(_OPTIMIZER_STEP_CODE, at_return=True)
            optimizers = [
                read_call_variables(_OPTIMIZER_STEP_CODE)["self"],
                *self._search_objects().list_instances(torch.optim.Optimizer),
            ]
            size_bytes = sum(map(_measure_optimizer, {id(optimizer): optimizer for optimizer in optimizers}.values()))
            self._sink.record_workload(Workload(optimizer_bytes=size_bytes, is_addition=True))

    def _search_objects(self) -> UserObjects:
        return UserObjects(self._sink.user, (torch.nn.Module, torch.optim.Optimizer, torch.Tensor))

    def _describe_state(self, modules: list[Any], batch: Any) -> Workload:
        found = self._search_objects()
        tensor_sizes = {
            tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() * multiplicity
            for tensor, multiplicity in found.objects
            if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided and not tensor.grad_fn
        }
        loader_batch_sizes = [
            vars(loader).get("batch_size") for loader in found.list_instances(torch.utils.data.DataLoader)
        ]
        # The batch is not always the first dimension, as for a recurrent layer.
        shape = list(batch.shape) if batch is not None else loader_batch_sizes
        batch_size = next((size for size in (*loader_batch_sizes, *shape) if size in shape and type(size) is int), 0)
        workload = describe_modules(
            [*modules, *found.list_instances(torch.nn.Module)], found.list_instances(torch.optim.Optimizer)
        )
        return replace(
            workload, batch_size=batch_size, dataset_bytes=found.array_bytes + round(sum(tensor_sizes.values()))
        )


def describe_modules(modules: Iterable[Any], optimizers: Iterable[Any]) -> Workload:
    submodules = [submodule for module in modules for submodule in torch.nn.Module.modules(module)]
    tensors = [
        tensor
        for module in submodules
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None and not torch.nn.parameter.is_lazy(tensor)
    ]
    is_training = torch.is_grad_enabled()
    return Workload(
        weight_bytes=_sum_tensor_bytes(tensors),
        gradient_bytes=_sum_tensor_bytes(tensor for tensor in tensors if tensor.requires_grad and is_training),
        optimizer_bytes=sum(map(_measure_optimizer, optimizers)),
        keeps_gradients=True,
        is_low_precision=torch.is_autocast_enabled() or any(tensor.dtype in _HALF_TYPES for tensor in tensors),
    )


def read_call_variables(code: object, *, outermost: bool = False) -> dict[str, Any]:
    return read_frame_variables([frame for frame in iterate_frames() if frame.f_code is code][-outermost])


def _iterate_tensors(inputs: Any) -> Iterator[Any]:
    return (leaf for leaf in torch.utils._pytree.tree_leaves(inputs) if is_instance(leaf, torch.Tensor) and leaf.dim())


def _describe_inputs(inputs: Any) -> Any:
    """Return the arguments of a call with a `TensorSpec` for each tensor, and None for what could be kept alive."""

    def describe_leaf(leaf: Any) -> Any:
        if is_instance(leaf, torch.Tensor):
            return TensorSpec(tuple(leaf.shape), leaf.dtype, leaf.device)
        return leaf if type(leaf) in (bool, int, float) else None

    return torch.utils._pytree.tree_map(describe_leaf, inputs)


class TensorSpec:
    def __init__(self, shape: tuple[int, ...], dtype: Any, device: Any) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device


def _sum_tensor_bytes(tensors: Iterable[Any]) -> int:
    return sum(
        {id(tensor): tensor.numel() * tensor.element_size() for tensor in tensors if not tensor.is_meta}.values()
    )


def _measure_optimizer(optimizer: Any) -> int:
    """Return the bytes of its state or, before its first step, of the state that it will create."""
    if optimizer.state:
        values = [value for state in list(optimizer.state.values()) if type(state) is dict for value in state.values()]
        return _sum_tensor_bytes(value for value in values if is_instance(value, torch.Tensor))
    return sum(
        workloads.count_optimizer_slots(type(optimizer).__name__, group)
        * _sum_tensor_bytes(parameter for parameter in group["params"] if parameter.requires_grad)
        for group in optimizer.param_groups
    )


def _describe_activations(outputs: Any) -> Workload:
    """Return the tensors that the graph of `outputs` keeps for the backward pass, by operation and shape."""
    sizes: Counter[str] = Counter()
    size_by_address: dict[int, int] = {}
    for output in _iterate_outputs(outputs):
        for node, tensor in iterate_saved_tensors(list_graph_nodes(output, {})):
            is_weight = is_instance(tensor, torch.nn.Parameter) or is_instance(tensor._base, torch.nn.Parameter)
            if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or is_weight:
                continue
            if (address := tensor.untyped_storage().data_ptr()) not in size_by_address:
                size_by_address[address] = min(tensor.nbytes, tensor.untyped_storage().nbytes())
                operation = get_type_name(type(node)).partition("Backward")[0]
                sizes[f"{operation} {tuple(tensor.shape)}"] += size_by_address[address]
    return Workload(
        activation_bytes=sizes.total(),
        parts=workloads.select_largest_parts(sizes),
        part_count=len(size_by_address),
        typical_tensor_bytes=sum(size**2 for size in size_by_address.values()) // max(sizes.total(), 1),
        keeps_gradients=True,
        is_addition=True,
    )


def _iterate_outputs(outputs: Any) -> Iterator[Any]:
    return (
        output for output in (outputs if type(outputs) in (tuple, list) else ()) if is_instance(output, torch.Tensor)
    )
