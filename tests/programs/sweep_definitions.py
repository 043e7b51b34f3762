"""Defines the names that the joblib example in docs/several-workers.md uses. The second trial leaks."""

import numpy as np

import fitprobe

grid = [{"keep": False}, {"keep": True}, {"keep": False}]


def train(params):
    outputs = []
    for _ in range(10):
        outputs.append(np.ones(8_000_000 if params["keep"] else 8, "uint8"))
        fitprobe.mark("round")
