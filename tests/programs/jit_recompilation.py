"""Recompile a jitted function for each new shape. The environment variable NAME names the function and a keyword."""

import os

import jax
import numpy as np

import fitprobe


def scale_batch(batch, **keywords):
    return batch * 2


scale_batch.__name__ = os.environ["NAME"]
jitted = jax.jit(scale_batch)
with fitprobe.trace(print_report=False):
    for length in range(1, 11):
        jitted(np.ones(length), **{os.environ["NAME"]: np.ones(length)})
        fitprobe.mark("step")
