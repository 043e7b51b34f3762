"""Counts the epochs of a `DataLoader`, and the calls of a model that is not being trained."""

import time
import weakref
from collections.abc import Callable, Iterator
from functools import wraps
from threading import get_ident
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from fitprobe.adapters.base import Adapter, EventSink
from fitprobe.adapters.torch_hooks import hide_callback
from fitprobe.adapters.torch_workload import MODULE_CALL_CODE, read_call_variables
from fitprobe.heap.introspection import get_mro, get_namespace
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.runtime.tuning import TUNING
from fitprobe.runtime.user_code import iterate_frames
from fitprobe.tracefile.fields import Record
from fitprobe.tracefile.steps import Step

MAX_WATCHED_FUNCTIONS = 16


class TorchStepAdapter(Adapter):
    """Watches only the `forward` of outermost modules, since a hook on every module would slow a small model."""

    def __init__(self, sink: EventSink) -> None:
        super().__init__(sink)
        self._models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._forward_codes: set[CodeType] = set()
        self._gradient_counter = sink.step_counts[Step.GRADIENT]
        self._gradient_count = self._untrained_call_count = 0
        self._next_search_time = 0.0
        self._on_module_return = hide_callback(self._register_outermost_module)
        self._on_forward = hide_callback(self._count_model_call)
        # By dataset id: the number of gradient steps at the first and at the last fetch of the current pass.
        self._first_counts: dict[int, int] = {}
        self._last_counts: dict[int, int] = {}
        self.install_method(_BaseDataLoaderIter, "__next__", self._create_fetch_hook(_BaseDataLoaderIter.__next__))
        self._watch_next_call()

    def drain_records(self, sample_index: int) -> Iterator[Record]:
        if (now := time.monotonic()) >= self._next_search_time:  # the job may have built another model
            self._next_search_time = now + 2 * TUNING.max_timer_seconds
            self._watch_next_call()
        return iter(())

    def register_types(self, registry: TypeRegistry) -> None:
        with torch._C.DisableTorchFunction():
            for model in list(self._models.values()):
                parameters = torch.nn.Module.parameters(model)
                registry.add_weight_shapes(
                    tuple(parameter.shape) for parameter in parameters if not torch.nn.parameter.is_lazy(parameter)
                )

    def _create_fetch_hook(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return one closure: a step evicts the CPU caches, so each further frame or attribute costs a cache miss."""
        gradient_counter, calls = self._gradient_counter, self.sink.calls.by_thread
        first_counts, last_counts = self._first_counts, self._last_counts

        @wraps(fetch)
        def fetch_batch(iterator: Any) -> Any:
            if not self._is_installed or (calls and get_ident() in calls):
                return fetch(iterator)
            key = id(iterator._dataset)
            if not iterator._num_yielded:
                self._end_epoch(key)  # Lightning stops at the loader's length, and never sees `StopIteration`
            last_counts[key] = gradient_count = gradient_counter.count
            first_counts.setdefault(key, gradient_count)
            try:
                return fetch(iterator)
            except StopIteration:
                self._end_epoch(key)
                raise

        return fetch_batch

    def _end_epoch(self, key: int) -> None:
        """Count the pass over a dataset, if the model was trained between its first and last fetch."""
        if self._first_counts.pop(key, 0) < self._last_counts.pop(key, 0):
            self.sink.end_epoch(is_last=False, is_only_epoch=False)

    def _watch_next_call(self) -> None:
        if self._is_installed:
            self.sink.monitoring_tool.watch_code(MODULE_CALL_CODE, self._on_module_return, at_return=True)

    def _register_outermost_module(self) -> None:
        self.sink.monitoring_tool.unwatch_code(MODULE_CALL_CODE, at_return=True)
        if self.sink.calls.current:
            return
        model = read_call_variables(MODULE_CALL_CODE, outermost=True)["self"]
        if next(torch.nn.Module.parameters(model), None) is None:  # a loss or a transform
            return
        self._models[id(model)] = model
        forward = next(filter(None, (get_namespace(base).get("forward") for base in get_mro(type(model)))))
        while type(forward) is FunctionType and "__wrapped__" in vars(forward):  # a decorator's code is shared
            forward = vars(forward)["__wrapped__"]
        if type(forward) is FunctionType and len(self._forward_codes) < MAX_WATCHED_FUNCTIONS:
            self._forward_codes.add(forward.__code__)
            self.sink.monitoring_tool.watch_code(forward.__code__, self._on_forward)

    def _count_model_call(self) -> None:
        """A training step can call its models a few times, with activations alive; those calls are no steps."""
        if self._gradient_count != (gradient_count := self._gradient_counter.count):
            self._gradient_count, self._untrained_call_count = gradient_count, 1
            return
        if sum(frame.f_code is MODULE_CALL_CODE for frame in iterate_frames()) != 1:
            return
        self._untrained_call_count += 1
        if self._untrained_call_count > TUNING.repeat_count and not self._is_unrolled_step():
            self.sink.count_step(Step.MODEL_CALL)

    def _is_unrolled_step(self) -> bool:
        """Return whether a training step is calling its model many times, as for a recurrent cell."""
        is_training = any(vars(model).get("training") for model in list(self._models.values()))
        return bool(self._gradient_count) and is_training and torch.is_grad_enabled()
