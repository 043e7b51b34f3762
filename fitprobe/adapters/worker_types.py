"""The library types that a snapshot inside a worker process measures."""

from functools import partial
from typing import Any

from fitprobe.adapters import images
from fitprobe.heap.introspection import get_loaded_global
from fitprobe.heap.type_registry import Payload, TypeRegistry


def build_worker_type_registry() -> TypeRegistry:
    """Register only the types that are measured without a framework's locks, which may have been held at the fork."""
    registry = TypeRegistry()
    images.register_types(registry)
    if tensor_type := get_loaded_global("torch", "Tensor"):
        registry.size_functions[tensor_type] = partial(_measure_torch_tensor, TypeRegistry())
    return registry


def _measure_torch_tensor(registry: TypeRegistry, tensor: Any) -> list[Payload]:
    from fitprobe.adapters.torch import measure_storage

    with get_loaded_global("torch._C", "DisableTorchFunction")():  # a subclass's hooks must not run
        return measure_storage(registry, tensor)
