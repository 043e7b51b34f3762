"""Runs a documentation example with a model that leaks 40 MB per epoch. Usage: epoch_logs.py EXAMPLE_FILE"""

import runpy
import sys

import keras
import numpy as np

import fitprobe

retained = []


def fit_with_leak(*data, callbacks, **options):
    leak = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: retained.append(np.ones(40_000_000, "uint8")))
    return type(model).fit(model, *data, callbacks=[leak, *callbacks], **options)


x = np.ones((8, 1), "float32")
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit = fit_with_leak
runpy.run_path(sys.argv[1], {"fitprobe": fitprobe, "keras": keras, "model": model, "x": x, "y": x})
