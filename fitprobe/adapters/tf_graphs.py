"""TensorFlow's graphs outside `tf.function`: sessions, the default graph and SavedModel loads."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tensorflow.python.client.session import BaseSession
from tensorflow.python.framework import ops
from tensorflow.python.saved_model import load

from fitprobe.adapters.base import Adapter, EventSink
from fitprobe.adapters.library_state import LibraryStateTracker
from fitprobe.adapters.tf_functions import COPIES_PER_CONSTANT, OPERATION_BYTES, sum_constant_bytes
from fitprobe.collectors.malloc import read_malloc_usage
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.runtime.background_thread import is_background_thread
from fitprobe.runtime.source_names import add_source_names
from fitprobe.tracefile.fields import Record
from fitprobe.tracefile.schema import StateKind
from fitprobe.tracefile.steps import Step

DEFAULT_GRAPH_NAME = "tensorflow.compat.v1.get_default_graph()"


class TfGraphAdapter(Adapter):
    def __init__(self, sink: EventSink) -> None:
        super().__init__(sink)
        self._loads = LibraryStateTracker(sink, StateKind.MODEL_LOADS, "tensorflow")
        self._extensions = LibraryStateTracker(sink, StateKind.GRAPH_EXTENSION, "tensorflow")
        self._run_graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_watching_operations = self._has_loaded = False
        self._get_default_graph: Callable[[], Any] = lambda: None
        add_source_names(["_py_funcs_used_in_graph"])  # another module of TensorFlow sets it on the graph
        self.patch_method(BaseSession, "run", self._run_session)
        self.patch_method(load, "load_partial", self._load_model, outermost_only=True)

    def drain_records(self, sample_index: int) -> Iterator[Record]:
        # Each thread has its own, and snapshots run on fitprobe's thread.
        if (graph := ops._default_graph_stack._global_default_graph) is not None and not is_background_thread():
            self._get_default_graph = weakref.ref(graph)
        return iter(())

    def register_types(self, registry: TypeRegistry) -> None:
        # In eager mode it keeps Python functions permanently, and every dataset refers to it.
        if (graph := self._get_default_graph()) is not None:
            registry.library_roots[DEFAULT_GRAPH_NAME] = graph

    def _run_session(self, run: Callable[..., Any], session: Any, /, *arguments: Any, **keywords: Any) -> Any:
        result = run(session, *arguments, **keywords)
        self._run_graphs.add(session.graph)
        if not self._is_watching_operations:  # only now, so that tracing a `tf.function` is not slowed
            self._is_watching_operations = True
            self.patch_method(ops.Graph, "_create_op_internal", self._create_operation)
        self.sink.count_step(Step.SESSION_RUN)
        return result

    def _create_operation(self, create: Callable[..., Any], graph: Any, /, *arguments: Any, **keywords: Any) -> Any:
        operation = create(graph, *arguments, **keywords)
        if graph in self._run_graphs:
            with self.sink.guard("watching a graph"):
                self._extensions.add_call(OPERATION_BYTES + COPIES_PER_CONSTANT * sum_constant_bytes([operation]))
        return operation

    def _load_model(self, load_model: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if self._has_loaded:  # a step ends as the next load begins, since the old model is alive until that returns
            self.sink.complete_call(Step.MODEL_LOAD)
        self._has_loaded, used_bytes = True, read_malloc_usage()[0]
        with self.sink.calls.short_call:  # the functions that restore it are no steps
            result = load_model(*arguments, **keywords)
        self._loads.add_call(read_malloc_usage()[0] - used_bytes)
        return result
