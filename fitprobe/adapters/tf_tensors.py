"""TensorFlow's tensors, variables, tapes and allocators."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from tensorflow.python.eager import context, core, tape
from tensorflow.python.framework import ops

from fitprobe.adapters.base import Adapter, EventSink
from fitprobe.adapters.device_names import claim_device_name
from fitprobe.heap.type_registry import Payload, TypeRegistry
from fitprobe.tracefile.labels import ContentKind, ContentLabel
from fitprobe.tracefile.schema import Device, MemoryKind, ObjectRole
from fitprobe.tracefile.steps import Step

if TYPE_CHECKING:
    from fitprobe.heap.addresses import IntArray
    from fitprobe.heap.heap_view import HeapView

HANDLE_BYTES = 300  # runtime overhead of a tensor, excluding its buffer
STRING_BYTES = 24
MAX_COPIED_STRINGS = 256
MIN_SHARED_BUFFER_BYTES = 1024

_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class TfTensorAdapter(Adapter):
    def __init__(self, sink: EventSink) -> None:
        super().__init__(sink)
        sink.monitoring_tool.error_types += (tf.errors.ResourceExhaustedError, tf.errors.InternalError)
        self._has_pool = True
        self._device_names: list[str] | None = None
        self.patch_method(tf.GradientTape, "gradient", self._count_gradient)

    def get_pool_bytes(self) -> tuple[int, int]:
        if self._has_pool and _is_runtime_initialized():
            try:
                usage = tf.config.experimental.get_memory_info("CPU:0")
                return usage["current"], usage["peak"]
            except ValueError:  # without oneDNN there is no pool, and malloc sees every tensor
                self._has_pool = False
        return 0, 0

    def list_devices(self) -> Iterator[Device]:
        if self._device_names is None and _is_runtime_initialized():
            specs = (tf.DeviceSpec.from_string(device.name) for device in tf.config.list_logical_devices())
            self._device_names = sorted(
                {f"{spec.device_type}:{spec.device_index}" for spec in specs if spec.device_type != "CPU"}
            )
        for name in self._device_names or ():
            with suppress(ValueError):  # a remote device, or one that keeps no statistics
                usage = tf.config.experimental.get_memory_info(name)
                yield Device(claim_device_name(name, "TensorFlow"), usage["current"], usage["peak"])

    def register_types(self, registry: TypeRegistry) -> None:
        registry.size_functions[ops.EagerTensor] = partial(_measure_tensor, registry)
        registry.roles[tape.Tape] = ObjectRole.TAPE
        registry.global_state_types.append(context.Context)
        registry.ownership_hooks.append(_find_tape_tensors)

    def _count_gradient(self, gradient: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = gradient(*arguments, **keywords)
        if tf.executing_eagerly():
            self.sink.count_step(Step.GRADIENT)
        return result


def get_tensor_bytes(tensor: Any) -> int:
    return int(tensor._num_elements() * tensor.dtype.size)


def _find_tape_tensors(view: "HeapView") -> tuple["IntArray", "IntArray"]:
    from fitprobe.adapters.tf_tapes import find_tape_tensors  # loads the heap traversal

    return find_tape_tensors(view)


def _is_runtime_initialized() -> bool:
    """Return whether the runtime has started. A query would start it, and the user could no longer configure it."""
    runtime = context.context_safe()
    return runtime is not None and bool(runtime._initialized)


def _measure_tensor(registry: TypeRegistry, tensor: Any) -> list[Payload]:
    try:
        return _build_payloads(registry, tensor)
    except (tf.errors.OpError, core._NotOkStatusException):  # the result of an asynchronous op that failed
        return []


def _build_payloads(registry: TypeRegistry, tensor: Any) -> list[Payload]:
    dtype = tensor.dtype
    if dtype is tf.resource:
        return _measure_variable(tensor)
    size_bytes, device, buffer_address = get_tensor_bytes(tensor), _shorten_device_name(tensor.backing_device), 0
    if dtype is tf.string:
        size_bytes = _measure_string_bytes(tensor)
    elif size_bytes >= MIN_SHARED_BUFFER_BYTES and device.startswith("CPU"):  # elsewhere `_numpy` would copy
        buffer_address = tensor._numpy().__array_interface__["data"][0]
    elif size_bytes >= MIN_SHARED_BUFFER_BYTES and device.startswith("GPU"):
        buffer_address = read_buffer_address(tensor)
    payload = registry.build_tensor_payload(
        dtype.name, tensor._shape_tuple(), device, size_bytes + (0 if buffer_address else HANDLE_BYTES), buffer_address
    )
    return [payload._replace(kind=MemoryKind.INPUT) if id(tensor) in registry.input_addresses else payload]


def read_buffer_address(tensor: Any) -> int:
    """Return the address that tensors share after `identity` or `reshape`, or 0 for a type that DLPack lacks."""
    try:
        capsule = tf.experimental.dlpack.to_dlpack(tensor)
    except (tf.errors.OpError, core._NotOkStatusException):
        return 0
    return ctypes.c_void_p.from_address(_get_capsule_pointer(capsule, b"dltensor")).value or 0  # the first field


def _measure_string_bytes(tensor: Any) -> int:
    string_count = int(tensor._num_elements())
    if string_count > MAX_COPIED_STRINGS:  # `_numpy` copies every string, and this can be a whole corpus
        with context.eager_mode(), tf.device(tensor.backing_device):
            return int(tf.raw_ops.StringLength(input=tensor)._numpy().sum()) + STRING_BYTES * string_count
    text = tensor._numpy()
    return (len(text) if isinstance(text, bytes) else sum(map(len, text.flat))) + STRING_BYTES * string_count


def _measure_variable(handle: Any) -> list[Payload]:
    """Measure a variable from its handle: reading it can copy it, and a graph can refer to only the handle."""
    handle_data = handle._handle_data
    device = _shorten_device_name(handle.device)
    # A mirrored variable has a composite handle besides the one on each device.
    if handle_data is None or not handle_data.shape_and_type or device.startswith("COMPOSITE"):
        return []
    shape_and_type = handle_data.shape_and_type[0]
    shape, dtype = tuple(max(dim.size, 0) for dim in shape_and_type.shape.dim), tf.as_dtype(shape_and_type.dtype)
    label = ContentLabel(ContentKind.VARIABLE, dtype=dtype.name, shape=shape, device=device)
    return [Payload(MemoryKind.VARIABLE, math.prod(shape) * dtype.size, label, on_device=not device.startswith("CPU"))]


def _shorten_device_name(device: str) -> str:
    return device.rpartition("device:")[2] or "CPU:0"
