"""Leaks 5 MB a round, without a trace block. Usage: marked_leak.py [--kill], which ends with SIGKILL."""

import os
import signal
import sys

import numpy as np

import fitprobe

kept = []
for _ in range(10):
    kept.append(np.ones(5_000_000, "uint8"))  # the line to change
    fitprobe.mark("round")
if "--kill" in sys.argv:
    os.kill(os.getpid(), signal.SIGKILL)
