"""Marks ten epochs without significant growth, and ignores its arguments. It is `train.py` in the docs' commands."""

import numpy as np

import fitprobe

history = []
for _ in range(10):
    history.append(np.ones(10, "uint8"))
    fitprobe.mark("epoch")
