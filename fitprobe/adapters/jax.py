"""JAX's arrays, devices and compilations."""

import inspect
import re
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from threading import get_ident
from typing import Any

import jax
from jax._src import monitoring, xla_bridge
from jax._src.array import ArrayImpl
from msgspec.structs import replace

from fitprobe.adapters import jax_workload
from fitprobe.adapters.base import Adapter, EventSink
from fitprobe.adapters.compilations import WARM_UP_TRACES, CompilationStats, CompilationTracker, Signature, get_code
from fitprobe.adapters.device_names import claim_device_name
from fitprobe.adapters.user_objects import UserObjects
from fitprobe.heap.type_registry import Payload, TypeRegistry
from fitprobe.runtime.tuning import TUNING
from fitprobe.runtime.user_code import iterate_frames
from fitprobe.tracefile.labels import ChangeKind
from fitprobe.tracefile.peak_records import Workload
from fitprobe.tracefile.schema import Device, Function
from fitprobe.tracefile.steps import Step

COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"
EXECUTABLE_BYTES = 1_000_000  # an initial estimate, which the analysis scales to the measured malloc growth

MAX_WATCHED_LINES = 32
QUEUE_TIMEOUT_SECONDS = 5
_PRIMITIVE_TYPES = (int, float, bool, str, bytes)


class JaxAdapter(Adapter):
    def __init__(self, sink: EventSink) -> None:
        super().__init__(sink)
        self._compilations = CompilationTracker("jax.jit")
        self._functions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stats_by_executable: dict[int, CompilationStats] = {}  # by address
        self._max_step_bytes = self._watched_line_count = 0
        self._weight_shapes: set[tuple[int, ...]] = set()
        if hasattr(monitoring, "register_scalar_listener"):  # older releases report only the end of a compilation
            monitoring.register_scalar_listener(self._handle_event_start)
        monitoring.register_event_duration_secs_listener(self._handle_event)

    def remove(self) -> None:
        super().remove()
        with suppress(ValueError):  # user code has called `clear_event_listeners`
            monitoring._event_duration_secs_listeners.remove(self._handle_event)
        with suppress(ValueError, AttributeError):
            monitoring._scalar_listeners.remove(self._handle_event_start)

    def list_devices(self) -> Iterator[Device]:
        # Listing the devices would initialize the backends, and the user could no longer configure them.
        for device in jax.local_devices() if xla_bridge.backends_are_initialized() else ():
            if device.platform != "cpu" and (stats := device.memory_stats()):
                name = claim_device_name(_format_device_name(device), "JAX")
                limit_bytes = max(stats.get("bytes_limit", 0), 0)
                yield Device(name, stats["bytes_in_use"], stats.get("peak_bytes_in_use", 0), limit_bytes)

    def wait_for_queued_work(self) -> bool:
        """Poll, since `block_until_ready` has no timeout. What other threads dispatch meanwhile is not awaited."""
        deadline, has_waited = time.monotonic() + QUEUE_TIMEOUT_SECONDS, False
        for array in jax.live_arrays() if xla_bridge.backends_are_initialized() else ():
            with suppress(RuntimeError):  # another thread has donated the array
                while not array.is_ready() and time.monotonic() < deadline:
                    has_waited = True
                    time.sleep(TUNING.min_poll_seconds)
        return has_waited

    def drain_records(self, sample_index: int) -> Iterator[Function]:
        return self._compilations.drain_records(sample_index)

    def register_types(self, registry: TypeRegistry) -> None:
        registry.size_functions[ArrayImpl] = partial(_measure_array, registry)
        registry.add_weight_shapes(self._weight_shapes.copy())

    def _handle_event_start(self, event: str, start_time: float, **details: Any) -> None:
        if event == COMPILATION_EVENT:
            self.sink.calls.compiling_threads.add(get_ident())

    def _handle_event(self, event: str, duration_secs: float, **details: Any) -> None:
        if event != COMPILATION_EVENT:
            return
        self.sink.calls.compiling_threads.discard(get_ident())
        with self.sink.guard("watching jax.jit"):
            caller = self.sink.user.find_calling_line()
            name = str(details.get("fun_name", "a jitted function")).removeprefix("jit(").removesuffix(")")
            # Compiling ahead of time, and the backward pass of a jitted function, have no such frame.
            call_locals = next(
                (frame.f_locals for frame in iterate_frames() if frame.f_code.co_name == "cache_miss"), {}
            )
            code = get_code(call_locals.get("fun"))
            is_user_function = code is not None and self.sink.user.is_user_file(code.co_filename)
            # A `jax.numpy` function is shared by the whole program, so each calling line has its own statistics.
            key = (code.co_filename, code.co_firstlineno) if code and is_user_function else (name, caller)
            stats = self._compilations.get_stats(key, name, code)
            stats.is_framework_code = code is not None and not is_user_function
            if all(variable in call_locals for variable in ("fun", "jit_info", "p", "args", "kwargs")):
                stats.record_signature(_build_signature(call_locals), code)
                if id(function := call_locals["fun"]) not in self._functions:
                    self._functions[id(function)] = function
                    stats.function_count += 1
                if is_user_function:
                    self._record_weight_shapes(call_locals["p"])
                if stats.trace_count < WARM_UP_TRACES and (is_user_function or self.sink.calls.current):
                    self._record_workload(call_locals["p"])
            self._compilations.add_graph(stats, EXECUTABLE_BYTES, caller)
            self._track_executable(stats)
            if (is_user_function or stats.trace_count > WARM_UP_TRACES) and not self.sink.calls.current:
                self._count_calls_of_line()
            if stats.trace_count <= WARM_UP_TRACES:
                self.sink.expect_warm_up()

    def _count_calls_of_line(self) -> None:
        """Count each run of the calling line as a step: a jitted call itself runs no Python code."""
        frames = [frame for frame in iterate_frames() if self.sink.user.is_user_file(frame.f_code.co_filename)]
        if frames and self._watched_line_count < MAX_WATCHED_LINES:
            self._watched_line_count += 1
            count_call = partial(self.sink.count_step, Step.JIT_CALL)
            counter = self.sink.step_counts[Step.JIT_CALL]
            self.sink.monitoring_tool.count_line(frames[0].f_code, frames[0].f_lineno or 0, counter, count_call)

    def _record_weight_shapes(self, parameters: Any) -> None:
        """A tree of arrays that a function returns with the same shapes is a model's parameters."""
        returned_shapes = {getattr(value, "shape", ()) for value in parameters.params["jaxpr"].out_avals}
        for path, value in zip(parameters.arg_names or (), parameters.in_avals, strict=False):
            if re.search(r"\W", path or "") and getattr(value, "shape", ()) in returned_shapes:
                self._weight_shapes.add(tuple(value.shape))

    def _track_executable(self, stats: CompilationStats) -> None:
        """Count only live executables. One can outlive its function, and `jax.clear_caches` frees all."""
        addresses = list(map(id, xla_bridge.get_backend().live_executables()))  # the newest is first
        for address in self._stats_by_executable.keys() - addresses[1:]:
            self._compilations.remove_graph(self._stats_by_executable.pop(address), EXECUTABLE_BYTES)
        self._stats_by_executable.update(dict.fromkeys(addresses[:1], stats))

    def _record_workload(self, parameters: Any) -> None:
        """Record the function that has just been compiled and is about to run, if it is the largest step so far."""
        executables = xla_bridge.get_backend().live_executables()  # the newest is first
        try:
            memory_stats = executables[0].get_compiled_memory_stats()
        except (IndexError, RuntimeError):  # not every backend has this analysis
            return
        step_bytes = jax_workload.get_step_bytes(memory_stats)
        if step_bytes <= self._max_step_bytes:
            return
        if self.sink.calls.current:  # Keras has described the model
            workload = Workload(step_bytes=step_bytes, is_addition=True)
        else:
            outputs = parameters.params["jaxpr"].out_avals
            workload = jax_workload.describe_step(
                parameters.arg_names or (), parameters.in_avals, outputs, memory_stats
            )
            workload = replace(workload, dataset_bytes=UserObjects(self.sink.user).array_bytes)
        if workload.step_bytes:
            self._max_step_bytes = step_bytes
            self.sink.record_workload(workload)


def _build_signature(call_locals: dict[str, Any]) -> Signature:
    leaves = defaultdict(list)
    for path, value in zip(call_locals["p"].arg_names or (), call_locals["p"].in_avals, strict=False):
        leaves[re.split(r"\W", path or "")[0]].append(value)  # the rest of a path can contain the user's keys
    signature: Signature = {}
    for name, values in leaves.items():
        shapes = str([getattr(value, "shape", ()) for value in values])
        dtypes = str([getattr(value, "dtype", "") for value in values])
        if name:
            signature[name] = (ChangeKind.STRUCTURE, ""), shapes, dtypes, hash((shapes, dtypes))
    for name, value in _iterate_static_arguments(call_locals["jit_info"], call_locals["args"], call_locals["kwargs"]):
        items = value if type(value) is tuple else (value,)
        # An object is hashed by address, because its `__hash__` must not run.
        digest = hash(tuple(item if type(item) in _PRIMITIVE_TYPES else id(item) for item in items))
        is_value = type(value) in (*_PRIMITIVE_TYPES, tuple)
        category = (ChangeKind.VALUE, type(value).__name__) if is_value else (ChangeKind.OBJECT, "")
        signature[name] = category, "", "", digest
    return signature


def _iterate_static_arguments(
    options: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Iterator[tuple[str, Any]]:
    function_signature: inspect.Signature | None = options.fun_signature
    names = list(function_signature.parameters) if function_signature else []
    for index in options.static_argnums:
        if -len(arguments) <= index < len(arguments):
            index %= len(arguments)
            yield names[index] if index < len(names) else f"args[{index}]", arguments[index]
    yield from ((name, keywords[name]) for name in options.static_argnames if name in keywords)


def _format_device_name(device: Any) -> str:
    return f"{device.platform.upper()}:{device.id}"


def _measure_array(registry: TypeRegistry, array: Any) -> list[Payload]:
    if array.is_deleted():  # donated to a jitted function
        return []
    is_single_device = len(array.sharding.device_set) == 1
    payloads = []
    for shard in [array] if is_single_device else [shard.data for shard in array.addressable_shards]:
        (device,) = shard.sharding.device_set
        # Reading the address of an array that is not ready would block until it is computed.
        address = shard.unsafe_buffer_pointer() if device.platform in ("cpu", "gpu") and shard.is_ready() else 0
        is_offloaded = str(shard.sharding.memory_kind).endswith("_host")  # "pinned_host" or "unpinned_host"
        device_name = "CPU:0" if is_offloaded and device.platform != "cpu" else _format_device_name(device)
        payloads.append(
            registry.build_tensor_payload(array.dtype.name, array.shape, device_name, shard.nbytes, address)
        )
    # A conversion to numpy that has to copy keeps the copy, which the collector does not report.
    if (host_copy := array._npy_value) is not None:
        copy_address = host_copy.__array_interface__["data"][0]
        copy = registry.build_tensor_payload(array.dtype.name, array.shape, "CPU:0", host_copy.nbytes, copy_address)
        payloads.insert(0, copy)
    return payloads
