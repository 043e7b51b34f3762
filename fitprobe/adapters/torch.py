"""PyTorch's tensors and devices, and the activations that an autograd graph keeps."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from msgspec.structs import replace

from fitprobe.adapters.base import Adapter, EventSink
from fitprobe.adapters.library_state import LibraryStateTracker
from fitprobe.adapters.torch_autograd import NodeOwners, iterate_saved_tensors, list_graph_nodes
from fitprobe.adapters.torch_devices import TorchDeviceReader
from fitprobe.adapters.torch_hooks import hide_callback, hide_wrapper
from fitprobe.adapters.torch_workload import TorchWorkloadProbe
from fitprobe.heap.introspection import get_loaded_global, is_instance
from fitprobe.heap.type_registry import Payload, TypeRegistry
from fitprobe.tracefile.labels import ContentKind, ContentLabel
from fitprobe.tracefile.peak_records import Stage, Workload
from fitprobe.tracefile.schema import Device, MemoryKind, ObjectRole, StateKind
from fitprobe.tracefile.steps import Step

if TYPE_CHECKING:
    from fitprobe.heap.graph import Graph
    from fitprobe.heap.heap_view import HeapView
    from fitprobe.heap.roots import Roots

NODE_BYTES = 500  # of an autograd node, with the metadata of the tensors that it saves
MAX_MEASURED_NODES, RUN_COUNT = 2_000, 8
_FLAT_ADDRESS_DEVICE_TYPES = ("cpu", "cuda")  # elsewhere a pointer can be a handle, and ranges would overlap by chance
_ROW_COMPRESSED_GETTERS = (torch.Tensor.crow_indices, torch.Tensor.col_indices, torch.Tensor.values)
_COLUMN_COMPRESSED_GETTERS = (torch.Tensor.ccol_indices, torch.Tensor.row_indices, torch.Tensor.values)
_SPARSE_COMPONENT_GETTERS = {
    torch.sparse_coo: (torch.Tensor._indices, torch.Tensor._values),
    torch.sparse_csr: _ROW_COMPRESSED_GETTERS,
    torch.sparse_bsr: _ROW_COMPRESSED_GETTERS,
    torch.sparse_csc: _COLUMN_COMPRESSED_GETTERS,
    torch.sparse_bsc: _COLUMN_COMPRESSED_GETTERS,
}


class TorchAdapter(Adapter):
    def __init__(self, sink: EventSink) -> None:
        super().__init__(sink)
        self._graph_lock = threading.RLock()
        self._active_backward_passes: list[None] = []  # unlike a counter, it changes atomically
        self._device_reader, self._probe = TorchDeviceReader(), TorchWorkloadProbe(sink)
        self._profiler_state = LibraryStateTracker(sink, StateKind.PROFILER, "torch")
        self.patch_method(torch.autograd.profiler.profile, "_start_trace", partial(self._switch_profiler, True))
        self.patch_method(torch.autograd.profiler.profile, "__exit__", partial(self._switch_profiler, False))
        self._has_backward_hook = hasattr(torch.autograd, "_engine_run_backward")  # from PyTorch 2.3
        if self._has_backward_hook:
            hook = self._create_backward_hook(torch.autograd._engine_run_backward)
            sink.stage_by_code[hook.__code__] = Stage.BACKWARD
            self.install_method(torch.autograd, "_engine_run_backward", hide_wrapper(hook))

    def list_devices(self) -> Iterator[Device]:
        return self._device_reader.iterate_devices()

    def get_pool_bytes(self) -> tuple[int, int]:
        return self._device_reader.read_pinned_bytes()

    def estimate_step(self) -> Workload | None:
        return self._probe.estimate_step()

    def register_types(self, registry: TypeRegistry) -> None:
        nodes_by_tensor: dict[int, list[Any]] = {}
        registry.graph_hooks.append(partial(self._assign_graph_nodes, nodes_by_tensor))
        registry.size_functions[torch.Tensor] = partial(self._measure_tensor, registry, nodes_by_tensor)
        # `registry` is in a reference cycle, so it would keep the graphs and their parameters until a collection.
        registry.classification_hooks.append(lambda _: nodes_by_tensor.clear())
        registry.roles |= {torch.nn.Module: ObjectRole.MODEL, torch.optim.Optimizer: ObjectRole.OPTIMIZER}
        if keras_layer := get_loaded_global("keras.layers", "Layer"):  # a module when PyTorch is the backend
            registry.roles[keras_layer] = None
        registry.classification_hooks += [_clear_submodule_roles, _mark_optimizer_state]

    def _switch_profiler(self, is_active: bool, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self._profiler_state.set_active(is_active)
        return method(*arguments, **keywords)

    def _create_backward_hook(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        """Return one closure: a step evicts the CPU caches, so each further frame or attribute costs a cache miss."""
        graph_lock, active_passes, calls = self._graph_lock, self._active_backward_passes, self.sink.calls.by_thread
        count_step, gradient_step, is_first = self.sink.count_step, Step.GRADIENT, True
        describe_backward = hide_callback(self._probe.describe_first_backward)
        count_gradient_step = hide_callback(lambda: count_step(gradient_step))

        def run_counted_backward(*arguments: Any, **keywords: Any) -> Any:
            nonlocal is_first
            # A checkpoint runs a backward pass within another.
            is_step = self._is_installed and not (active_passes and torch._C._current_graph_task_id() != -1)
            if is_first and self._is_installed and arguments:
                is_first = False
                describe_backward(arguments[0])
            with graph_lock:
                active_passes.append(None)
            try:
                result = run_backward(*arguments, **keywords)
            finally:
                active_passes.pop()
            if is_step and not (calls and threading.get_ident() in calls):
                count_gradient_step()
            return result

        return run_counted_backward

    @property
    def _is_graph_stable(self) -> bool:
        """A backward pass frees activations and replaces gradients without holding the GIL."""
        return self._has_backward_hook and not self._active_backward_passes

    def _assign_graph_nodes(self, nodes_by_tensor: dict[int, list[Any]], graph: "Graph", roots: "Roots") -> None:
        """Give each autograd node to the oldest tensor that keeps it, among those that Python code refers to.

        A recurrent state then owns its history, and not the latest output that was computed from it.
        """
        import numpy as np

        is_referenced = np.zeros(graph.size, bool)
        is_referenced[graph.targets] = is_referenced[[root.node for root in roots.named]] = True
        nodes = graph.select_nodes_by_type([type.__subclasscheck__(torch.Tensor, cls) for cls in graph.types])
        node_owners: NodeOwners = {}
        with torch._C.DisableTorchFunction(), self._graph_lock:
            tensors = [
                tensor
                for node in (nodes.tolist() if self._is_graph_stable else ())
                if (tensor := graph.objects[node]).grad_fn is not None
                if is_referenced[node] or tensor._use_count() == 1
            ]
            for tensor in sorted(tensors, key=lambda tensor: tensor.grad_fn._sequence_nr()):
                nodes_by_tensor[id(tensor)] = list_graph_nodes(tensor, node_owners)

    def _measure_tensor(
        self, registry: TypeRegistry, nodes_by_tensor: dict[int, list[Any]], tensor: Any
    ) -> list[Payload]:
        with torch._C.DisableTorchFunction(), self._graph_lock:  # a subclass's hooks must not run
            is_graph_stable, nodes = self._is_graph_stable, nodes_by_tensor.get(id(tensor))
            payloads = measure_storage(registry, tensor)
            if is_instance(tensor, torch.nn.Parameter):
                gradient = tensor.grad if is_graph_stable and tensor.is_leaf else None
                payloads += [] if gradient is None else measure_storage(registry, gradient)
                return [payload._replace(kind=MemoryKind.VARIABLE) for payload in payloads]
            if tensor._use_count() > 1 and not nodes:
                # A graph, a view or a parameter refers to it in C++, which keeps its Python wrapper alive.
                # A shared buffer is attributed to the longer payload, so one byte less selects that referrer.
                return [payload._replace(bytes=max(payload.bytes - 1, 0)) for payload in payloads]
            if is_graph_stable and nodes:
                payloads += _measure_graph(registry, nodes)
            return sorted(payloads, key=lambda payload: payload.bytes)  # the last describes the node


def _list_values(dictionary: Any) -> list[Any]:
    return list(dict.values(dictionary)) if is_instance(dictionary, dict) else []


def _iterate_attributes(view: "HeapView", base: type, name: str) -> Iterator[Any]:
    """Yield the attribute `name`, or None, of each instance of `base`. No code of a subclass runs."""
    instances = view.graph.iterate_objects(view.select_instances(base))
    return (dict.get(namespace, name) for namespace in map(vars(base)["__dict__"].__get__, instances))


def _clear_submodule_roles(view: "HeapView") -> None:
    """Count only the outermost modules as models. Keras' adapter decides the role of a Keras layer."""
    keras_layer = get_loaded_global("keras.layers", "Layer")
    addresses = [
        id(submodule)
        for submodules in _iterate_attributes(view, torch.nn.Module, "_modules")
        for submodule in _list_values(submodules)
        if not (keras_layer and is_instance(submodule, keras_layer))
    ]
    view.sizes.role[view.find_nodes(addresses)] = -1


def _mark_optimizer_state(view: "HeapView") -> None:
    addresses = [
        id(value)
        for state in _iterate_attributes(view, torch.optim.Optimizer, "state")
        for parameter_state in _list_values(state)
        for value in _list_values(parameter_state)
        if is_instance(value, torch.Tensor)
    ]
    nodes = view.find_nodes(addresses).tolist()
    labels = view.sizes.labels
    activations = {node for node in nodes if node in labels and labels[node].kind is ContentKind.ACTIVATION}
    view.set_memory_kind([node for node in nodes if node not in activations], MemoryKind.VARIABLE)


def measure_storage(registry: TypeRegistry, tensor: Any) -> list[Payload]:
    if getters := _SPARSE_COMPONENT_GETTERS.get(tensor.layout):
        with torch.no_grad():  # `values` is differentiable
            return [payload for getter in getters for payload in measure_storage(registry, getter(tensor))]
    if tensor.layout is not torch.strided:
        return []
    storage = tensor.untyped_storage()
    device = storage.device
    if device.type == "meta":  # includes the compiler's fake tensors
        return []
    dtype, device_name = str(tensor.dtype).removeprefix("torch."), f"{device.type.upper()}:{device.index or 0}"
    address = storage.data_ptr() if device.type in _FLAT_ADDRESS_DEVICE_TYPES else 0
    payload = registry.build_tensor_payload(dtype, tuple(tensor.shape), device_name, storage.nbytes(), address)
    if payload.bytes > tensor.nbytes:  # its shape is unrelated to the storage that it keeps alive
        return [payload._replace(kind=MemoryKind.TENSOR, label=replace(payload.label, kind=ContentKind.TENSOR_VIEW))]
    return [payload]


def _measure_graph(registry: TypeRegistry, nodes: list[Any]) -> list[Payload]:
    """Measure a long graph from runs of consecutive nodes, since neighbors save the same tensors."""
    run_length, step = MAX_MEASURED_NODES // RUN_COUNT, len(nodes) // RUN_COUNT
    measured_nodes = nodes
    if len(nodes) > MAX_MEASURED_NODES:
        measured_nodes = [node for run in range(RUN_COUNT) for node in nodes[run * step : run * step + run_length]]
    payloads = [
        payload
        for _, tensor in iterate_saved_tensors(measured_nodes)
        for payload in _measure_activation(registry, tensor)
    ]
    # The graph also keeps each leaf that is no parameter, with its gradient. One byte less favors another referrer.
    leaves = [node.variable for node in measured_nodes if type(node).__name__ == "AccumulateGrad"]
    payloads += [
        payload._replace(bytes=max(payload.bytes - 1, 0))
        for leaf in leaves
        for tensor in (leaf, leaf.grad)
        if tensor is not None and not is_instance(leaf, torch.nn.Parameter)
        for payload in _measure_activation(registry, tensor)
    ]
    label = ContentLabel(ContentKind.OBJECT, "autograd node")
    if payloads and measured_nodes is not nodes:
        # A tensor that many nodes save, such as a mask, is not one for each node.
        counts = Counter(payload.buffer_address for payload in payloads)
        sizes = {payload.buffer_address: payload.bytes for payload in payloads}
        own_bytes = sum(size for address, size in sizes.items() if counts[address] <= RUN_COUNT)
        largest = max(payloads, key=lambda payload: payload.bytes)
        payloads.append(
            largest._replace(bytes=own_bytes * len(nodes) // len(measured_nodes) - own_bytes, buffer_address=0)
        )
    is_on_host = not any(payload.on_device for payload in payloads)
    return [*payloads, Payload(MemoryKind.TENSOR, NODE_BYTES * len(nodes) * is_on_host, label)]


def _measure_activation(registry: TypeRegistry, tensor: Any) -> Iterator[Payload]:
    base = tensor._base
    if is_instance(tensor, torch.nn.Parameter) or is_instance(base, torch.nn.Parameter):
        return
    for payload in measure_storage(registry, tensor):
        # A batch: the graph does not own the whole dataset.
        if payload.buffer_address and base is not None and base.grad_fn is None:
            payload = payload._replace(bytes=min(payload.bytes, tensor.nbytes), buffer_address=tensor.data_ptr())
        yield payload._replace(kind=MemoryKind.TENSOR, label=replace(payload.label, kind=ContentKind.ACTIVATION))
