"""Tracks the graphs of each tf.function: their number, their size and the cause of each retrace."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from threading import get_ident
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.context import executing_eagerly
from tensorflow.python.eager.polymorphic_function import polymorphic_function, transform
from tensorflow.python.framework.func_graph import FuncGraph

from fitprobe.adapters.base import Adapter, EventSink
from fitprobe.adapters.compilations import WARM_UP_TRACES, CompilationStats, CompilationTracker, Signature, get_code
from fitprobe.adapters.library_state import LibraryStateTracker
from fitprobe.heap.type_registry import Payload, TypeRegistry
from fitprobe.runtime.source_names import redact_function_name
from fitprobe.runtime.user_code import iterate_frames
from fitprobe.tracefile.labels import ChangeKind, ContentKind, ContentLabel
from fitprobe.tracefile.schema import Function, MemoryKind, ObjectRole, StateKind
from fitprobe.tracefile.steps import Step

# Estimated native memory of a graph that has run, which the analysis scales to the measured malloc growth.
GRAPH_BYTES = 25_000
OPERATION_BYTES = 4_000
COPIES_PER_CONSTANT = 6


class TfFunctionAdapter(Adapter):
    def __init__(self, sink: EventSink) -> None:
        super().__init__(sink)
        self._compilations = CompilationTracker("tf.function")
        self._xla_state = LibraryStateTracker(sink, StateKind.VARIABLE_SHAPES, "tensorflow")
        self._estimates: dict[int, tuple[int, str, weakref.ref[Any]]] = {}
        self.patch_method(polymorphic_function.Function, "__init__", self._record_creation)
        self._original_call = polymorphic_function.Function.__call__
        self._counting_call = self._wrap_with_step_counter(self._original_call)
        self.install_method(polymorphic_function.Function, "__call__", self._counting_call)
        transform.CONCRETE_FUNCTION_CALLBACKS.append(self._handle_trace)

    def remove(self) -> None:
        super().remove()
        transform.CONCRETE_FUNCTION_CALLBACKS.remove(self._handle_trace)
        self._estimates.clear()

    def suspend_step_hooks(self, is_suspended: bool) -> None:
        current, replacement = (
            (self._counting_call, self._original_call) if is_suspended else (self._original_call, self._counting_call)
        )
        # Otherwise other code has wrapped it since.
        if self._is_installed and polymorphic_function.Function.__call__ is current:
            polymorphic_function.Function.__call__ = replacement

    def drain_records(self, sample_index: int) -> Iterator[Function]:
        return self._compilations.drain_records(sample_index)

    def register_types(self, registry: TypeRegistry) -> None:
        registry.size_functions[FuncGraph] = self._measure_graph
        registry.roles |= {FuncGraph: ObjectRole.GRAPH, polymorphic_function.Function: ObjectRole.FUNCTION}

    def _measure_graph(self, graph: Any) -> list[Payload]:
        estimate = self._estimates.get(id(graph))
        size_bytes = estimate[0] if estimate else GRAPH_BYTES + OPERATION_BYTES * graph.num_operations()
        name = estimate[1] if estimate else redact_function_name(graph.name, None)
        return [Payload(MemoryKind.GRAPH, size_bytes, ContentLabel(ContentKind.GRAPH, name))]

    def _record_creation(self, create: Callable[..., None], function: Any, /, *arguments: Any, **keywords: Any) -> None:
        create(function, *arguments, **keywords)
        with self.sink.guard("watching tf.function"):
            if stats := self._get_stats(function._python_function, function._name):
                stats.function_count += 1
                stats.created_at = self.sink.user.find_calling_line()

    def _wrap_with_step_counter(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Return a wrapper of `call` that counts steps.

        It adds one frame, unlike `patch_method`, because a custom loop makes thousands of these calls per second.
        """
        calls_by_thread, short_call = self.sink.calls.by_thread, self.sink.calls.short_call
        count_step, step = self.sink.count_step, Step.FUNCTION_CALL

        @wraps(call)
        def call_and_count(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if (thread_id := get_ident()) in calls_by_thread or not self._is_installed:
                return call(function, *arguments, **keywords)
            try:
                calls_by_thread[thread_id] = short_call
                result = call(function, *arguments, **keywords)
            finally:
                calls_by_thread.pop(thread_id, None)
            if executing_eagerly():
                count_step(step)
            return result

        return call_and_count

    def _handle_trace(self, concrete_function: Any) -> None:
        with self.sink.guard("watching tf.function"):
            if concrete_function.graph.name.startswith("Dataset_"):
                return
            tracing_frame = next(
                frame for frame in iterate_frames() if frame.f_code.co_name == "_create_concrete_function"
            )
            options = tracing_frame.f_locals["tracing_options"]
            if (stats := self._get_stats(options.python_function, options.name)) is None:
                return
            graph, address = concrete_function.graph, id(concrete_function.graph)
            if (options.attributes or {}).get("_XlaMustCompile") and _has_variable_shapes(graph):
                self._xla_state.set_active(True, name=stats.name)
            stats.constant_bytes = sum_constant_bytes(graph.get_operations())
            stats.record_signature(_build_signature(concrete_function), get_code(options.python_function))
            size_bytes = (
                GRAPH_BYTES + OPERATION_BYTES * graph.num_operations() + COPIES_PER_CONSTANT * stats.constant_bytes
            )
            self._compilations.add_graph(stats, size_bytes, self.sink.user.find_calling_line())
            if stats.trace_count <= WARM_UP_TRACES:
                self.sink.expect_warm_up()

            def remove_graph(_: object) -> None:
                self._estimates.pop(address, None)
                self._compilations.remove_graph(stats, size_bytes)

            self._estimates[address] = size_bytes, stats.name, weakref.ref(graph, remove_graph)

    def _get_stats(self, python_function: Any, name: str) -> CompilationStats | None:
        """Return the statistics of `python_function`, or None for those that tf.data creates and frees in each fit."""
        code = get_code(python_function)
        if code is not None and code.co_filename.endswith("structured_function.py"):
            return None
        stats = self._compilations.get_stats((code.co_filename, code.co_firstlineno) if code else name, str(name), code)
        stats.is_framework_code = code is not None and not self.sink.user.is_user_file(code.co_filename)
        return stats


def _has_variable_shapes(graph: Any) -> bool:
    """Return whether an input has an unknown dimension besides the batch. XLA compiles for each actual shape."""
    shapes = [tensor.shape for tensor in graph.inputs if tensor.dtype is not tf.resource]
    return any(shape.rank and None in shape.as_list()[1:] for shape in shapes)


def sum_constant_bytes(operations: Iterable[Any]) -> int:
    constants = (operation.outputs[0] for operation in operations if operation.type == "Const")
    return sum((constant.shape.num_elements() or 0) * constant.dtype.size for constant in constants)


def _build_signature(concrete_function: Any) -> Signature:
    signature: Signature = {}
    for name, parameter in concrete_function.function_type.parameters.items():
        if (constraint := parameter.type_constraint) is not None:
            signature[name] = _describe_constraint(constraint)
    return signature


def _describe_constraint(constraint: Any) -> tuple[tuple[ChangeKind, str], str, str, int]:
    leaves = _list_leaves(constraint)
    specs = [leaf for leaf in leaves if isinstance(leaf, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec)]
    shapes, dtypes = str([spec.shape for spec in specs]), str([spec.dtype.name for spec in specs])
    literals = [leaf.value for leaf in leaves if type(leaf).__name__ == "Literal"]
    primitives = [value for value in literals if type(value) in (int, float, bool, str, bytes)]
    # Only a hash of the values is stored. An object is hashed by address, because its `__hash__` must not run.
    object_ids = [id(leaf._ref) for leaf in leaves if type(leaf).__name__ == "Weakref"]
    category = ChangeKind.OBJECT if object_ids else ChangeKind.STRUCTURE, ""
    if primitives:
        category = ChangeKind.VALUE, type(primitives[0]).__name__
    return category, shapes, dtypes, hash((shapes, dtypes, *primitives, *object_ids))


def _list_leaves(constraint: Any) -> list[Any]:
    attributes = vars(constraint) if type(constraint).__name__ in ("Tuple", "List", "Dict", "NamedTuple") else {}
    inner_constraint = attributes.get("components_tuple", attributes.get("attributes"))
    if inner_constraint is not None:
        return _list_leaves(inner_constraint)
    if not attributes:
        return [constraint]
    children = attributes["components"] if "components" in attributes else attributes["mapping"].values()
    return [leaf for child in children for leaf in _list_leaves(child)]
