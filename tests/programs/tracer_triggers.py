"""Helper module: leaks that make fitprobe start each of its tracers."""

import _tracemalloc
import ctypes
import sys
import threading

import numpy as np
from process_state import list_monitoring_tools

import fitprobe
from fitprobe.tracers.line_events import TOOL_ID

BLOCK_BYTES = 2**20
MAX_STEP_COUNT = 400
M_MMAP_THRESHOLD = -3

leaked_arrays = []

if sys.platform == "linux":
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    # With a dynamic threshold a leak could reuse freed heap pages, and resident memory would not grow.
    libc.mallopt(M_MMAP_THRESHOLD, 100_000)


def leak_array():
    leaked_arrays.append(np.ones(BLOCK_BYTES, "uint8"))


def leak_native_block():
    ctypes.memset(libc.malloc(BLOCK_BYTES), 1, BLOCK_BYTES)


def run_steps(leak, step_count):
    for _ in range(step_count):
        leak()
        fitprobe.mark("step")


def is_counter_tracer_active():
    return threading.gettrace() is not None or "fitprobe" in list_monitoring_tools()[TOOL_ID : TOOL_ID + 1]


def leak_until_tracer_starts(tool):
    leak, is_active = {
        "tracemalloc": (leak_array, _tracemalloc.is_tracing),
        "counters": (leak_native_block, is_counter_tracer_active),
        "memray": (leak_native_block, threading.getprofile),
    }[tool]
    for _ in range(MAX_STEP_COUNT):
        run_steps(leak, 1)
        if is_active():
            return
    raise AssertionError(f"the {tool} tracer did not start in {MAX_STEP_COUNT} steps")
