"""Tracks the input copies and the buffers of tf.data, which no Python object exposes."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from msgspec import Struct
from msgspec.structs import replace
from tensorflow.python.data.ops import (
    cache_op,
    from_tensor_slices_op,
    from_tensors_op,
    group_by_window_op,
    prefetch_op,
    shuffle_op,
    unbatch_op,
    unique_op,
)
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.data.ops.multi_device_iterator_ops import OwnedMultiDeviceIterator
from tensorflow.python.ops import script_ops

from fitprobe.adapters.base import Adapter, EventSink
from fitprobe.adapters.tf_tensors import get_tensor_bytes
from fitprobe.attribution import store_candidates
from fitprobe.heap.type_registry import Payload, TypeRegistry
from fitprobe.runtime.user_code import iterate_frames
from fitprobe.tracefile.fields import Location, Record
from fitprobe.tracefile.labels import ContentKind, ContentLabel
from fitprobe.tracefile.schema import Buffer, InputCopy, MemoryKind, ObjectRole
from fitprobe.tracers.line_tracer import join_active_tracer
from fitprobe.units import MB

MIN_COPY_BYTES = MB
MIN_BUFFER_BYTES = MB
MAX_BUFFER_BYTES = 2**48

_STAGES = {
    cache_op.CacheDataset: "cache",
    shuffle_op._ShuffleDataset: "shuffle",
    prefetch_op._PrefetchDataset: "prefetch",
    group_by_window_op._GroupByWindowDataset: "group_by_window",
    unique_op._UniqueDataset: "unique",
}


class _TrackedObject(Struct, frozen=True):
    reference: weakref.ref[Any]
    size_bytes: int = 0
    location: Location | None = None


class TfDataAdapter(Adapter):
    def __init__(self, sink: EventSink) -> None:
        super().__init__(sink)
        self._pending_records: deque[Buffer | InputCopy] = deque()
        self._keys = itertools.count()
        self._inputs: dict[int, _TrackedObject] = {}
        self._stages: dict[int, _TrackedObject] = {}
        self._buffers: dict[int, _TrackedObject] = {}  # a cache belongs to its dataset, the others to an iterator
        self._unconfirmed_copies: list[tuple[InputCopy, weakref.ref[Any], weakref.ref[Any]]] = []
        self._reported_buffers: set[Buffer] = set()
        for source in (from_tensor_slices_op._TensorSliceDataset, from_tensors_op._TensorDataset):
            self.patch_method(source, "__init__", self._record_source)
        for stage in _STAGES:
            self.patch_method(stage, "__init__", self._record_stage)
        self.patch_method(OwnedIterator, "_create_iterator", self._record_iterator)
        self.patch_method(OwnedMultiDeviceIterator, "__init__", self._record_distributed_iterator)
        self.patch_method(script_ops.FuncRegistry, "__call__", _call_python_function)

    def remove(self) -> None:
        super().remove()
        for table in (self._inputs, self._stages, self._buffers, self._unconfirmed_copies):
            table.clear()

    def get_buffer_bytes(self) -> int:
        return min(MAX_BUFFER_BYTES, sum(buffer.size_bytes for buffer in self._buffers.copy().values()))

    def drain_records(self, sample_index: int) -> Iterator[Record]:
        while self._pending_records:
            record = self._pending_records.popleft()
            is_release = isinstance(record, InputCopy) and record.released
            yield replace(record, sample=sample_index, **({"released": sample_index} if is_release else {}))

    def register_types(self, registry: TypeRegistry) -> None:
        registry.input_addresses.update(self._inputs.copy())
        registry.roles[OwnedIterator] = ObjectRole.ITERATOR
        registry.size_functions |= dict.fromkeys((OwnedIterator, cache_op.CacheDataset), self._measure_buffer)

    def _measure_buffer(self, owner: Any) -> list[Payload]:
        buffer = self._buffers.get(id(owner))
        return (
            [Payload(MemoryKind.BUFFER, buffer.size_bytes, ContentLabel(ContentKind.OBJECT, "tf.data buffer"))]
            if buffer
            else []
        )

    def _record_source(
        self, create: Callable[..., None], dataset: Any, element: Any, /, *arguments: Any, **keywords: Any
    ) -> None:
        create(dataset, element, *arguments, **keywords)
        with self.sink.guard("watching tf.data"):
            large_tensors = [
                tensor
                for tensor in dataset._tensors
                if hasattr(tensor, "_numpy") and get_tensor_bytes(tensor) >= MIN_COPY_BYTES
            ]
            if large_tensors:
                self._record_copies(
                    large_tensors, [leaf for leaf in tf.nest.flatten(element) if isinstance(leaf, np.ndarray)]
                )

    def _record_copies(self, tensors: list[Any], arrays: list[Any]) -> None:
        call, location = self.sink.calls.current, self.sink.user.find_calling_line()
        arguments = list(call.arrays) if call else []
        for tensor in tensors:
            shape = tuple(tensor.shape)
            description = f"{tensor.dtype.name} {shape}"
            copy = InputCopy(0, "", description, get_tensor_bytes(tensor), "", location, key=next(self._keys))
            copy = replace(copy, is_on_device="CPU:" not in tensor.backing_device)
            source = next((array for array in arrays if array.shape == shape), None)
            # With validation_split, Keras copies an argument in two parts.
            candidates = [entry for entry in arguments if entry[1][1:] == shape[1:] and entry[1] >= shape]
            if candidates:
                argument = min(candidates, key=lambda entry: entry[1])
                if argument[1] == shape:
                    arguments.remove(argument)
                self._confirm_copy(replace(copy, name=argument[0], holder="Keras's data adapter"), tensor)
            elif source is not None:
                copy = replace(copy, name="the array", holder="the dataset")
                self._unconfirmed_copies.append((copy, weakref.ref(tensor), weakref.ref(source)))

    def _confirm_copy(self, copy: InputCopy, tensor: Any) -> None:
        self._pending_records.append(copy)
        _track_object(self._inputs, tensor, on_release=lambda: self._pending_records.append(replace(copy, released=1)))

    def _record_stage(self, create: Callable[..., None], dataset: Any, /, *arguments: Any, **keywords: Any) -> None:
        create(dataset, *arguments, **keywords)
        with self.sink.guard("watching tf.data"):
            is_added = type(dataset) is prefetch_op._PrefetchDataset and (
                self.sink.calls.current or self._is_distributing()
            )
            _track_object(self._stages, dataset, location=None if is_added else self.sink.user.find_calling_line())

    def _is_distributing(self) -> bool:
        """Return whether the innermost line of user code has called a distribution strategy."""
        is_user_file = self.sink.user.is_user_file
        frames = itertools.takewhile(lambda frame: not is_user_file(frame.f_code.co_filename), iterate_frames())
        return any(str(frame.f_globals.get("__name__")).startswith("tensorflow.python.distribute") for frame in frames)

    def _record_iterator(self, create: Callable[..., None], iterator: Any, dataset: Any, /) -> None:
        create(iterator, dataset)
        self._record_buffers(iterator, dataset)

    def _record_distributed_iterator(
        self, create: Callable[..., None], iterator: Any, /, dataset: Any = None, *arguments: Any, **keywords: Any
    ) -> None:
        create(iterator, dataset, *arguments, **keywords)
        if dataset is not None:
            self._record_buffers(iterator, dataset)

    def _record_buffers(self, iterator: Any, dataset: Any) -> None:
        with self.sink.guard("watching tf.data"):
            if not tf.executing_eagerly():
                return
            # If the source array is freed before the first iteration, the tensor is the only copy of the data.
            while self._unconfirmed_copies:
                copy, tensor_reference, source_reference = self._unconfirmed_copies.pop(0)
                if tensor_reference() is not None and source_reference() is not None:
                    self._confirm_copy(copy, tensor_reference())
            iterator_bytes = 0
            for stage in _iterate_upstream_stages(dataset):
                if (buffer := self._describe_buffer(stage)) is None:
                    continue
                size_bytes = min(MAX_BUFFER_BYTES, buffer.elements * buffer.element_bytes)
                if buffer.stage == "cache":
                    _track_object(self._buffers, stage, size_bytes)
                else:
                    iterator_bytes += size_bytes
                if buffer not in self._reported_buffers:
                    self._reported_buffers.add(buffer)
                    self._pending_records.append(buffer)
            if iterator_bytes:
                _track_object(self._buffers, iterator, iterator_bytes)

    def _describe_buffer(self, stage: Any) -> Buffer | None:
        name = _STAGES.get(type(stage))
        if name is None or (name == "cache" and stage._filename.numpy()):
            return None
        capacity = int(stage._buffer_size.numpy()) if name in ("shuffle", "prefetch") else 0
        tracked_stage = self._stages.get(id(stage))
        if name == "prefetch" and tracked_stage and tracked_stage.location is None:  # Keras or a strategy added it
            return None
        is_autotuned = capacity == tf.data.AUTOTUNE
        is_uncounted = is_autotuned or name in ("group_by_window", "unique")  # the number of keys is unknown
        cardinality = 0 if is_uncounted else int(stage._input_dataset.cardinality().numpy())
        element_count = min([count for count in (capacity, cardinality) if count > 0], default=0)
        element_bytes = _compute_element_bytes(stage._input_dataset)
        is_small_prefetch = name == "prefetch" and not element_count and element_bytes < MIN_BUFFER_BYTES
        if is_small_prefetch or 0 < element_count * element_bytes < MIN_BUFFER_BYTES:
            return None
        caller = self.sink.user.find_calling_line()
        if id(stage) not in self._stages:
            _track_object(self._stages, stage, location=self._find_unique_call(name))
        location = self._stages[id(stage)].location
        is_infinite = name == "cache" and cardinality == tf.data.INFINITE_CARDINALITY
        return Buffer(0, name, min(element_count, MAX_BUFFER_BYTES), element_bytes, is_infinite, location, caller)

    def _find_unique_call(self, method: str) -> Location | None:
        """Return the location of the only call of `method` in user code, for a dataset created before tracing began."""
        calls = [
            usage
            for usage in store_candidates.find_calls(self.sink.user, method)
            if not {"random", "rng"}.intersection(usage.names)
        ]
        return calls[0].location if len(calls) == 1 else None


def _call_python_function(call: Callable[..., Any], /, *arguments: Any) -> Any:
    """Join the active tracer, because generators and `numpy_function` run on TensorFlow's own threads."""
    join_active_tracer()
    return call(*arguments)


def _track_object(
    table: dict[int, _TrackedObject],
    obj: Any,
    size_bytes: int = 0,
    location: Location | None = None,
    on_release: Callable[[], None] = lambda: None,
) -> None:
    address = id(obj)

    def remove_entry(_: object) -> None:
        table.pop(address, None)
        on_release()

    table[address] = _TrackedObject(weakref.ref(obj, remove_entry), size_bytes, location)


def _iterate_upstream_stages(dataset: Any) -> Iterator[Any]:
    visited, pending = {id(dataset)}, [dataset]
    while pending:
        yield (stage := pending.pop())
        inputs = [source for source in stage._inputs() if id(source) not in visited]
        visited.update(map(id, inputs))
        pending += inputs


def _find_batch_size(dataset: Any) -> int:
    """Return the size that the nearest `batch` or `rebatch` gives, or 0 if there is none after an `unbatch`."""
    for stage in _iterate_upstream_stages(dataset):
        if type(stage) is unbatch_op._UnbatchDataset:
            break
        if (sizes := vars(stage).get("_batch_size", vars(stage).get("_batch_sizes"))) is not None:
            return int(np.max(sizes))
    return 0


def _compute_element_bytes(dataset: Any) -> int:
    """Return the bytes of one element, or 0 if a dimension other than the batch is unknown."""
    batch_size = _find_batch_size(dataset)
    total_bytes = 0
    for spec in tf.nest.flatten(dataset.element_spec):
        if not isinstance(spec, tf.TensorSpec) or spec.shape.rank is None or not spec.dtype.size:
            return 0
        element_count = spec.shape.num_elements() or batch_size * (spec.shape[1:].num_elements() or 0)
        if not element_count:
            return 0
        total_bytes += element_count * spec.dtype.size
    return min(total_bytes, MAX_BUFFER_BYTES)
