"""Leaks through objects that hold secrets, or are named after them.

The environment variable SECRETS is a JSON object from locations to secrets. Only three secrets are written here,
since an identifier or a string literal of this file may be shown as a name.
"""

import json
import os
import sys
import types

import numpy as np
import tensorflow as tf
from process_state import print_results

import fitprobe


class AttributeDict(dict):
    def __init__(self):
        self.__dict__ = self


def allocate_array():
    return np.ones(1_500_000, "uint8")


def run_step(token, **keywords):
    return tf.constant(1)


secrets = json.loads(os.environ["SECRETS"])
sys.argv.append(secrets["command line"])
sys.orig_argv.append(secrets["command line"])
values, lines, long_text, table = [], [], [], {secrets["dict key"]: []}
namespace, settings = types.SimpleNamespace(**{secrets["attribute"]: []}), AttributeDict()
settings[secrets["key of an attribute dict"]] = []
globals()[secrets["global"]] = []
model = tf.keras.Sequential([tf.keras.Input((100,)), tf.keras.layers.Dense(100)], name=secrets["model name"])
run_step.__name__ = secrets["function name"]
compiled_step = tf.function(run_step)


def train_model(password):
    for index in range(6):
        values.append(secrets["string"] * 100_000)
        values.append(np.array([secrets["array"]] * 30_000))
        values.append(np.ones(200_000, [(secrets["dtype field"], "f8")]))
        values.append(tf.constant([secrets["tensor"] * 100_000]))
        for container in (table, vars(namespace), settings):
            next(iter(container.values())).append(allocate_array())
        globals()[secrets["global"]].append(allocate_array())
        lines.append((allocate_array(), ["jane_doe_source_line"]))  # jane_doe_comment
        len("""
            jane_doe_long_string"""), long_text.append(allocate_array())  # fmt: skip
        compiled_step(password + str(index), **{secrets["keyword"]: index})
        model(np.ones((1, 100), "float32"))
        fitprobe.mark("round " + secrets["mark"])
    raise ValueError(secrets["exception"])


try:
    with fitprobe.trace(snapshot_every=2) as session:
        train_model(secrets["argument"])
except ValueError:
    print_results(report=session.report)
