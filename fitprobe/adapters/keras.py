"""Reports every fit, evaluate, predict and epoch of one Keras module (2, 3 or tf_keras), without a callback."""

import math
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

from msgspec.structs import replace

from fitprobe.adapters import keras_workload
from fitprobe.adapters.base import Adapter, EventSink
from fitprobe.adapters.batch_counter import PhaseCounter
from fitprobe.adapters.user_objects import UserObjects
from fitprobe.heap import introspection
from fitprobe.heap.type_registry import Payload, SizeFunction, TypeRegistry
from fitprobe.runtime.source_lines import escape_surrogates
from fitprobe.runtime.source_names import is_source_name
from fitprobe.tracefile.peak_records import Workload
from fitprobe.tracefile.schema import MemoryKind, Model, ObjectRole
from fitprobe.tracefile.steps import Step

MIN_BATCHES_TO_SUSPEND_HOOKS = 100
MAX_MODELS = 2_000
MAX_WORKLOADS = 200
MAX_DATASET_SEARCHES = 3

_LONG_CALLS = (Step.FIT, Step.EVALUATE, Step.PREDICT)
_SHORT_CALLS = (Step.TRAIN_ON_BATCH, Step.TEST_ON_BATCH, Step.PREDICT_ON_BATCH)
_DATA_ARGUMENTS = ("x", "y", "sample_weight", "validation_data")
_ARRAY_TYPES = (("numpy", "ndarray"), ("pandas", "DataFrame"), ("pandas", "Series"))
_GUARD_ACTIVITY = "monitoring Keras"

Method = Callable[..., Any]


class KerasAdapter(Adapter):
    def __init__(self, sink: EventSink, keras: Any) -> None:
        super().__init__(sink)
        self._keras = keras
        self._registered_models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._pending_models: deque[tuple[str, int, Any]] = deque()
        self._model_count = self._dataset_bytes = 0
        self._workload_keys: set[tuple[int, Step, int, bool]] = set()
        self._latest_training: tuple[Callable[[], Any], int] = (lambda: None, 0)  # the model and the batch size
        self._weight_shapes: set[tuple[int, ...]] = set()
        self._variables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        for steps, wrapper in ((_LONG_CALLS, self._run_long_call), (_SHORT_CALLS, self._run_short_call)):
            for step in steps:
                self.patch_method(keras.Model, step.value, partial(wrapper, step), outermost_only=True)
        callback_list = keras.callbacks.CallbackList
        self.patch_method(callback_list, "on_epoch_end", self._end_epoch)
        for phase, step in (("train", Step.FIT), ("test", Step.EVALUATE), ("predict", Step.PREDICT)):
            self._install_batch_hook(callback_list, f"on_{phase}_batch_end", sink.batches.phase_counters[step])
        if keras.backend.backend() == "tensorflow":  # the other backends' compilers would trace the hook itself
            self.patch_method(keras.Model, "__call__", self._call_model, outermost_only=True)
        elif keras.backend.backend() == "jax":
            self.patch_method(keras.Variable, "__init__", self._init_variable)

    def drain_records(self, sample_index: int) -> Iterator[Model]:
        while self._pending_models:
            yield Model(sample_index, *self._pending_models.popleft())

    def register_types(self, registry: TypeRegistry) -> None:
        self.register_model(self.sink.get_model())
        registry.roles |= {self._keras.Model: ObjectRole.MODEL, self._keras.optimizers.Optimizer: ObjectRole.OPTIMIZER}
        if legacy := getattr(self._keras.optimizers, "legacy", None):  # Keras 2 has two optimizer base classes
            registry.roles[legacy.Optimizer] = ObjectRole.OPTIMIZER
        registry.add_weight_shapes(self._weight_shapes.copy())
        # JAX has no variable type: a weight is a plain array that a Keras variable references.
        variables = (reference() for reference in self._variables.valuerefs())
        if value_ids := {id(vars(variable).get("_value")) for variable in variables if variable is not None}:
            for cls, size_function in registry.size_functions.items():
                registry.size_functions[cls] = partial(_measure_as_variable, value_ids, size_function)

    def register_model(self, model: Any) -> None:
        if id(model) in self._registered_models or self._model_count >= MAX_MODELS:
            return
        if not introspection.is_instance(model, self._keras.Model) or not model.built:
            return
        self._registered_models[id(model)] = model
        self._model_count += 1
        weights = [weight for weight in model.weights if keras_workload.has_static_shape(weight)]
        shapes = [tuple(weight.shape) for weight in weights]
        flattened_shape = (sum(map(math.prod, shapes)),)
        self._weight_shapes.update([*shapes, flattened_shape])
        name = "model" if model is self.sink.get_model() else _redact_model_name(model)
        self._pending_models.append(
            (name, keras_workload.sum_weight_bytes(weights), self.sink.user.find_calling_line())
        )

    def estimate_step(self) -> Workload | None:
        from fitprobe.adapters.keras_estimate import KerasStepEstimator

        get_model, batch_size = self._latest_training
        model = get_model()
        is_measured = self.sink.batches.ended_count or self._keras.backend.backend() == "jax"
        if model is None or not batch_size or is_measured:
            return None
        return Workload(
            step_bytes=KerasStepEstimator(model, [], None).measure_step(batch_size).step_bytes, is_addition=True
        )

    def _record_workload(self, model: Any, step: Step, batch_size: int, *, is_addition: bool = False) -> None:
        key, is_training = (id(model), step, batch_size, bool(model.built)), step in (Step.FIT, Step.TRAIN_ON_BATCH)
        if key in self._workload_keys or len(self._workload_keys) >= MAX_WORKLOADS:
            return
        self._workload_keys.add(key)
        if is_training:
            self._latest_training = weakref.ref(model), batch_size
        if len(self._workload_keys) <= MAX_DATASET_SEARCHES:
            self._dataset_bytes = UserObjects(self.sink.user, (self._keras.layers.Layer,)).array_bytes
        workload = keras_workload.describe_model(model, batch_size, is_training=is_training)
        self.sink.record_workload(replace(workload, dataset_bytes=self._dataset_bytes, is_addition=is_addition))

    def _run_long_call(self, step: Step, method: Method, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        sink = self.sink
        arrays: list[tuple[str, tuple[int, ...]]] = []
        batch_size = 0
        with sink.guard(_GUARD_ACTIVITY):
            inputs = dict(zip(("x", "y", "batch_size", "epochs"), arguments, strict=False)) | keywords
            arrays = [(name, shape) for name in _DATA_ARGUMENTS for shape in _iterate_array_shapes(inputs.get(name))]
            sink.begin_call(step, _count_planned_epochs(inputs))
            sink.batches.set_batches_per_call(keras_workload.get_steps_per_execution(model))
            # Only `fit` and `evaluate` take `y` before the batch size.
            requested_size = keywords.get("batch_size", next(iter(arguments[1 + (step is not Step.PREDICT) :]), None))
            has_arrays = any(name == "x" for name, _ in arrays) or hasattr(type(inputs.get("x")), "__array__")
            batch_size = keras_workload.find_batch_size(inputs.get("x"), requested_size, has_arrays)
            del inputs
            self._record_workload(model, step, batch_size)
        try:
            with sink.calls.create_call(step, arrays):
                try:
                    result = method(model, *arguments, **keywords)
                finally:
                    sink.exit_call()
        except BaseException as error:
            sink.handle_error(error)
            raise
        finally:
            with sink.guard(_GUARD_ACTIVITY):
                self._record_workload(model, step, batch_size, is_addition=True)  # the call may have built it
        with sink.guard(_GUARD_ACTIVITY):
            self.register_model(model)
        sink.complete_call(step)
        return result

    def _run_short_call(self, step: Step, method: Method, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        sink = self.sink
        if not sink.step_counts[step].count:
            sink.expect_warm_up()
            with sink.guard(_GUARD_ACTIVITY):
                shapes = _iterate_array_shapes(arguments[0] if arguments else keywords.get("x"))
                if step is not Step.MODEL_CALL:
                    self._record_workload(model, step, next((shape[0] for shape in shapes if shape), 0))
                del shapes
        try:
            with sink.calls.short_call:
                result = method(model, *arguments, **keywords)
        except BaseException as error:
            sink.handle_error(error)
            raise
        if sink.sampling_gate.sampling_enabled:
            with sink.guard(_GUARD_ACTIVITY):
                self.register_model(model)
        sink.count_step(step)
        return result

    def _call_model(self, method: Method, /, *arguments: Any, **keywords: Any) -> Any:
        if not sys.modules["tensorflow"].executing_eagerly():
            return method(*arguments, **keywords)
        return self._run_short_call(Step.MODEL_CALL, method, *arguments, **keywords)

    def _init_variable(self, init: Callable[..., None], variable: Any, /, *arguments: Any, **keywords: Any) -> None:
        init(variable, *arguments, **keywords)
        self._variables[id(variable)] = variable

    def _install_batch_hook(self, callback_list: type, name: str, counter: PhaseCounter) -> None:
        """Install the hook directly: the frames and argument packing of `patch_method` add 1% to fast batches."""
        method, gate = getattr(callback_list, name), self.sink.sampling_gate

        @wraps(method)
        def on_batch_end(callbacks: Any, batch: int, logs: Any = None) -> Any:
            result = method(callbacks, batch, logs)
            # With `steps_per_execution`, one call stands for several batches.
            counter.ended_count += counter.batches_per_call
            if gate.sampling_enabled and self._is_installed:
                gate.submit_batch()
                if self.sink.calls.current and type(batch) is int and batch >= MIN_BATCHES_TO_SUSPEND_HOOKS:
                    self.sink.suspend_step_hooks(True)
            return result

        self.install_method(callback_list, name, on_batch_end)

    def _end_epoch(self, method: Method, callbacks: Any, epoch: int, logs: Any = None) -> Any:
        self.sink.prepare_epoch_end(logs)
        result = method(callbacks, epoch, logs)
        is_last, epoch_count = False, None
        with self.sink.guard(_GUARD_ACTIVITY):
            model = callbacks.model
            self.register_model(model)
            epoch_count = (callbacks.params or {}).get("epochs")
            is_last = epoch > 0 and (epoch + 1 == epoch_count or bool(model.stop_training))
        self.sink.end_epoch(is_last=is_last, is_only_epoch=epoch_count == 1 and bool(self.sink.calls.current))
        return result


def _count_planned_epochs(inputs: dict[str, Any]) -> int:
    last_epoch, first_epoch = inputs.get("epochs", 1), inputs.get("initial_epoch", 0)
    return last_epoch - first_epoch if type(last_epoch) is int and type(first_epoch) is int else 1


def _redact_model_name(model: Any) -> str:
    """Return the name if it is in source code, or is Keras's default: the class name in snake case and a counter."""
    name = str(model.name)
    stem = re.sub(r"_\d{1,4}$", "", name).replace("_", "")
    is_default = stem in ("model", introspection.get_type_name(type(model)).replace("_", "").lower())
    return escape_surrogates(name) if is_default or is_source_name(name) else "a model"


def _measure_as_variable(value_ids: set[int], size_function: SizeFunction, obj: Any) -> list[Payload]:
    payloads = size_function(obj)
    return [payload._replace(kind=MemoryKind.VARIABLE) for payload in payloads] if id(obj) in value_ids else payloads


def _iterate_array_shapes(value: Any, max_depth: int = 2) -> Iterator[tuple[int, ...]]:
    array_types = (introspection.get_loaded_global(*name) for name in _ARRAY_TYPES)
    if any(introspection.is_instance(value, cls) for cls in array_types if cls):
        yield tuple(value.shape)
    elif max_depth and type(value) in (list, tuple, dict) and len(value) <= 256:
        for item in value.values() if type(value) is dict else value:
            yield from _iterate_array_shapes(item, max_depth - 1)
