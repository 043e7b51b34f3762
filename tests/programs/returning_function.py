"""Leaks into a local variable in a reference cycle, which becomes garbage before the block ends."""

import numpy as np

import fitprobe


def train():
    kept = []
    kept.append(kept)
    for _ in range(12):
        kept.append(np.ones(5_000_000, np.uint8))
        fitprobe.mark("round")


with fitprobe.trace(print_report=False):
    train()
