"""Leaks 60 MB of arrays or strings into a list, and 60 MB from malloc."""

import ctypes
import sys

import numpy as np

import fitprobe

ROUND_BYTES = 3_000_000
malloc = ctypes.CDLL(None).malloc
malloc.restype = ctypes.c_void_p
kept = []
with fitprobe.trace(print_report=False):
    for _ in range(20):
        if sys.argv[1] == "arrays":
            kept.append(np.ones(ROUND_BYTES, np.uint8))
        else:
            kept.append([f"{number:150}" for number in range(ROUND_BYTES // 200)])
        ctypes.memset(ctypes.c_void_p(malloc(ROUND_BYTES)), 1, ROUND_BYTES)
        fitprobe.mark("round")
