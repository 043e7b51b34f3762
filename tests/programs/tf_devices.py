"""Prints the reports of a job that leaks on two devices and of a job that runs out of memory.

XLA_CPU stores tensors as an accelerator does but has no memory statistics, so this program mocks them.
"""

import contextlib
import json

import numpy as np
import tensorflow as tf

import fitprobe
from fitprobe.adapters.tf_tensors import read_buffer_address

# Configuring devices raises if tracing has initialized the TensorFlow runtime.
with fitprobe.trace(path="configuration.bin", print_report=False):
    fitprobe.mark()
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

features, host_tensors = [], []
original_get_memory_info = tf.config.experimental.get_memory_info


def get_memory_info(device):
    if device != "XLA_CPU:0":
        return original_get_memory_info(device)
    return {"current": 8_000_000 * len(features), "peak": 8_000_000 * len(features) + 1_000_000}


def make_tensor(device, row_count):
    with tf.device(f"/device:{device}"):
        return tf.identity(np.ones((row_count, 1000), "float32"))


def fail_on_device():
    raise tf.errors.ResourceExhaustedError(None, None, "Out of memory while trying to allocate 4096 bytes.")


def trigger_out_of_memory(allocate):
    embeddings = make_tensor("XLA_CPU:0", 25_000)
    host_array = np.ones(150_000_000, "uint8")
    return embeddings, host_array, allocate()


tf.config.experimental.get_memory_info = get_memory_info

with fitprobe.trace(path="leak.bin", print_report=False) as leak_session:
    for _ in range(8):
        features.append(make_tensor("XLA_CPU:0", 2000))
        host_tensors.append(make_tensor("CPU:1", 1000))
        fitprobe.mark("round")

results = {"leak": leak_session.report}
for name, allocate in (("out_of_memory", lambda: tf.ones([2**24, 2**24])), ("device_out_of_memory", fail_on_device)):
    with contextlib.suppress(tf.errors.ResourceExhaustedError), fitprobe.trace(path=f"{name}.bin") as session:
        trigger_out_of_memory(allocate)
    results[name] = session.report
tensor = tf.range(4096.0)
tensors = [tensor, tf.reshape(tensor, (64, 64)), tensor + 1]
print("RESULTS", json.dumps(results | {"addresses": list(map(read_buffer_address, tensors))}))
