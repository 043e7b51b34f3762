"""Prints the bytes attributed to each gradient tape, beside a 40 MB tensor that other native code holds."""

import ctypes
import json
from unittest.mock import MagicMock

import tensorflow as tf
from msgspec.structs import replace

from fitprobe.adapters.tf_tensors import TfTensorAdapter
from fitprobe.heap.snapshots import Snapshotter
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.runtime.user_code import UserCodeClassifier

ROOT_NAMES = ("tape", "large_tape", "active_tape", "empty_tape", "<held by native code> EagerTensor")


def measure_root_bytes(registry):
    roots = [root for root in Snapshotter(UserCodeClassifier()).take_snapshot(registry).retainers if root.parent < 0]
    return {name: sum(root.bytes for root in roots if str(root.edge) == name) for name in ROOT_NAMES}


def record_forward_pass(element_count):
    """The tape saves two tensors of `element_count` elements: an input that it does not watch, and the output."""
    return tf.reduce_sum(tf.exp(scale * tf.ones(element_count)))


scale = tf.Variable(0.0)
with tf.GradientTape(persistent=True) as tape:
    loss = record_forward_pass(1_000_000)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(tf.ones(10_000_000)))
with tf.GradientTape() as large_tape:
    record_forward_pass(3_000_000)
with tf.GradientTape() as empty_tape:
    pass

registry = TypeRegistry()
TfTensorAdapter(MagicMock()).register_types(registry)
with tf.GradientTape() as active_tape:
    record_forward_pass(250_000)
    results = {"with_hook": measure_root_bytes(registry)}
    doubled = 2 * scale  # the snapshot has left this tape active
results["without_hook"] = measure_root_bytes(replace(registry, ownership_hooks=[]))["tape"]
results["gradients"] = [float(active_tape.gradient(doubled, scale)), float(tape.gradient(loss, scale))]

del large_tape, empty_tape
compiled_forward_pass = tf.function(lambda values: tf.reduce_sum(tf.sin(scale * values)))
with tf.GradientTape() as tape:
    loss = compiled_forward_pass(tf.ones(1_000_000))
results["compiled"] = measure_root_bytes(registry)["tape"]
print("RESULTS", json.dumps(results))
