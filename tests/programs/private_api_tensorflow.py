"""Checks each private TensorFlow name that the adapters use."""

import collections
from importlib import import_module

import numpy as np
import tensorflow as tf
from private_api_checks import find_frame_locals, print_results


def import_private(name):
    return import_module(f"tensorflow.python.{name}")


def get_trace_type(value):
    function = tf.function(lambda value: 0).get_concrete_function(value)
    return function.function_type.parameters["value"].type_constraint


def scale_value(value):
    return 2 * value


def get_tracing_options():
    options = []

    def on_trace(concrete_function):
        options.append(find_frame_locals("_create_concrete_function")["tracing_options"])

    callbacks = import_private("eager.polymorphic_function.transform").CONCRETE_FUNCTION_CALLBACKS
    callbacks.append(on_trace)
    try:
        tf.function(scale_value)(tensor)
    finally:
        callbacks.remove(on_trace)
    return options[-1]


tensor, rows = tf.ones((2, 512)), tf.data.Dataset.range(8)
print_results(
    lambda: type(tensor) is import_private("framework.ops").EagerTensor,
    lambda: (tensor._num_elements(), tensor._shape_tuple()) == (1024, (2, 512)),
    lambda: np.shares_memory(tensor._numpy(), tensor._numpy()),
    lambda: (
        [dimension.size for dimension in tf.Variable(tensor).handle._handle_data.shape_and_type[0].shape.dim]
        == [2, 512]
    ),
    lambda: import_private("eager.context").context_safe()._initialized,
    lambda: isinstance(import_private("eager.context").context(), import_private("eager.context").Context),
    lambda: callable(import_private("eager.context").eager_mode),
    lambda: issubclass(import_private("eager.core")._NotOkStatusException, Exception),
    lambda: type(tf.GradientTape().__enter__()._tape) is import_private("eager.tape").Tape,
    lambda: (
        type(tf.function(scale_value)) is import_private("eager.polymorphic_function.polymorphic_function").Function
    ),
    lambda: (tf.function(scale_value)._python_function, tf.function(scale_value)._name) == (scale_value, "scale_value"),
    lambda: (
        type(tf.function(scale_value).get_concrete_function(tensor).graph)
        is import_private("framework.func_graph").FuncGraph
    ),
    lambda: tf.function(scale_value).get_concrete_function(tensor).graph.num_operations() > 0,
    lambda: get_tracing_options().name == "scale_value" and callable(get_tracing_options().python_function),
    lambda: type(get_trace_type(3)).__name__ == "Literal" and get_trace_type(3).value == 3,
    lambda: (
        type(get_trace_type(scale_value)).__name__ == "Weakref" and get_trace_type(scale_value)._ref() is scale_value
    ),
    lambda: get_trace_type((3,)).components[0].value == get_trace_type([3]).components_tuple.components[0].value == 3,
    lambda: get_trace_type({"a": 3}).mapping["a"].value == 3,
    lambda: get_trace_type(collections.namedtuple("Pair", "a")(3)).attributes.components[0].value == 3,
    lambda: rows.map(scale_value)._map_func.function.graph.name.startswith("Dataset_"),
    lambda: hasattr(import_private("data.ops.structured_function"), "StructuredFunctionWrapper"),
    lambda: type(tf.data.Dataset.from_tensors(tensor)) is import_private("data.ops.from_tensors_op")._TensorDataset,
    lambda: (
        type(rows.from_tensor_slices(tensor)) is import_private("data.ops.from_tensor_slices_op")._TensorSliceDataset
    ),
    lambda: (
        rows.from_tensors(tensor)._tensors[0].shape == rows.from_tensor_slices(tensor)._tensors[0].shape == (2, 512)
    ),
    lambda: type(rows.cache()) is import_private("data.ops.cache_op").CacheDataset and rows.cache()._filename == b"",
    lambda: (
        type(rows.shuffle(3)) is import_private("data.ops.shuffle_op")._ShuffleDataset
        and rows.shuffle(3)._buffer_size == 3
    ),
    lambda: (
        type(rows.prefetch(3)) is import_private("data.ops.prefetch_op")._PrefetchDataset
        and rows.prefetch(3)._buffer_size == 3
    ),
    lambda: all(stage._input_dataset is rows for stage in (rows.cache(), rows.shuffle(3), rows.prefetch(3))),
    lambda: rows.batch(4)._inputs() == [rows] and vars(rows.batch(4))["_batch_size"] == 4,
    lambda: type(iter(rows)) is import_private("data.ops.iterator_ops").OwnedIterator and iter(rows)._create_iterator,
    lambda: "__call__" in vars(import_private("ops.script_ops").FuncRegistry),
)
