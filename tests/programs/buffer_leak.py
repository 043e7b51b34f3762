"""Leaks 2 MB a step. Usage: buffer_leak.py [--disable-gil], which makes any build report a disabled GIL."""

import sys
import time

import fitprobe

if sys.argv[1:]:
    sys._is_gil_enabled = lambda: False
leaked = []
with fitprobe.trace():
    for _ in range(40):
        leaked.append(b"x" * (2_000_000 + len(leaked)))
        time.sleep(0.005)
        fitprobe.mark("step")
print(fitprobe.why(leaked))
