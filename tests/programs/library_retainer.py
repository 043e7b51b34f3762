"""Leaks arrays through the registry of the `logging` module, in a process that has imported Keras."""

import logging

import keras  # noqa: F401
import numpy as np

import fitprobe

with fitprobe.trace():
    for index in range(30):
        logger = logging.getLogger(f"round {index}")  # the line to change
        rows = np.ones(500_000)
        vars(logger).update(rows=rows)
        fitprobe.mark("round")
