"""Prints, for each leak, its finding's `freed_by` and the fraction of its bytes that each remedy actually frees."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import fitprobe
from fitprobe.collectors.malloc import read_malloc_usage
from fitprobe.units import MB

retained, state = [], {}
inputs = np.ones((8, 1000), "float32")


def build_model(width=2):
    model = keras.Sequential([keras.Input((1000,)), keras.layers.Dense(width)])
    model.compile("sgd", "mse")
    return model


class Node:
    def __init__(self):
        self.pixels, self.parent = np.ones(10 * MB, "uint8"), self


@tf.function
def compute_scaled_sum(factor):
    return tf.reduce_sum(np.ones(MB // 2, "float32") * tf.constant(factor))


def leak_array(step):
    retained.append(np.ones(10 * MB, "uint8"))


def leak_tensor(step):
    retained.append(tf.fill([2500, 1000], float(step)))


def leak_cycle(step):
    Node()


def leak_graph(step):
    compute_scaled_sum(float(step))


def leak_model_attribute(step):
    vars(state["model"]).setdefault("errors", []).append(np.ones(10 * MB, "uint8"))


def leak_model(step):
    retained.append(build_model(2500))
    retained[-1].train_on_batch(inputs, np.ones((8, 2500)))


def allocate_in_subprocess(step):
    subprocess.run([sys.executable, Path(__file__).with_name("allocate_and_exit.py")], check=True)


def delete_model():
    del state["model"]
    gc.collect()


def trace_rounds(run_round):
    with fitprobe.trace(print_report=False) as session:
        for step in range(8):
            run_round(step)
            fitprobe.mark("round")
    return session.report


def measure_remedies(leak):
    """The remedies are applied in order, so each fraction includes what the earlier remedies freed."""
    retained.clear()
    state["model"] = build_model()
    gc.collect()
    gc.disable()
    finding, freed_fractions = trace_rounds(leak)["findings"][0], {}
    initial_bytes = read_malloc_usage()[0]
    remedies = {"gc_collect": gc.collect, "clear_session": keras.backend.clear_session, "del_model": delete_model}
    for name, apply_remedy in remedies.items():
        apply_remedy()
        freed_fractions[name] = (initial_bytes - read_malloc_usage()[0]) / finding["bytes"]
    gc.enable()
    return {"cause": finding["cause"], "freed_by": finding["freed_by"], "freed_fractions": freed_fractions}


leaks = (leak_array, leak_tensor, leak_cycle, leak_graph, leak_model_attribute, leak_model)
results = {leak.__name__: measure_remedies(leak) for leak in leaks}
results["process_per_round_verdict"] = trace_rounds(allocate_in_subprocess)["verdict"]
print("RESULTS", json.dumps(results))
