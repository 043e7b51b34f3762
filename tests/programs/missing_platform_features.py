"""Leaks 8 MB per round without some of memray, mallinfo and /proc.

Usage: missing_platform_features.py SCENARIO FEATURE...
"""

import builtins
import ctypes
import os
import pathlib
import sys

import fitprobe  # imports its collectors and tracers on first use, after the features are disabled

frames = []


class LibcWithoutMallinfo(ctypes.PyDLL):
    def __getitem__(self, name):
        if name.startswith(("mallinfo", "malloc_trim")):
            raise AttributeError(name)
        return super().__getitem__(name)


def wrap_open(original_open):
    def open_outside_proc(path, *arguments, **keywords):
        # psutil needs /proc on Linux; on other systems it uses their system calls.
        is_psutil = "psutil" in sys._getframe(1).f_globals.get("__name__", "")
        if str(path).startswith(("/proc", "/sys")) and not is_psutil:
            raise FileNotFoundError(path)
        return original_open(path, *arguments, **keywords)

    return open_outside_proc


def disable_features(features):
    assert not [name for name in sys.modules if name.startswith(("fitprobe.collectors", "fitprobe.tracers"))]
    if "memray" in features:
        sys.modules["memray"] = None
    if "mallinfo" in features:
        ctypes.PyDLL = LibcWithoutMallinfo
    if "proc" in features:
        builtins.open, os.open, pathlib.Path.open = map(wrap_open, (builtins.open, os.open, pathlib.Path.open))


def leak_arrays():
    import numpy as np

    with fitprobe.trace():
        for _ in range(12):
            frames.append(np.ones(8_000_000, "uint8"))  # the line to change
            fitprobe.mark("round")


def leak_native_memory():
    libc = ctypes.CDLL(None)
    text = b"x" * 8_000_000
    with fitprobe.trace():
        for _ in range(30):
            libc.strdup(text)
            fitprobe.mark("round")


disable_features(sys.argv[2:])
globals()[sys.argv[1]]()
