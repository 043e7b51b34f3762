"""Leaks Python floats in a process that has imported Keras, and so has a large heap of library objects."""

import keras  # noqa: F401
import numpy as np

import fitprobe

losses = []
with fitprobe.trace():
    for _ in range(30):
        losses.extend(np.random.rand(60_000).tolist())  # the line to change
        fitprobe.mark("round")
