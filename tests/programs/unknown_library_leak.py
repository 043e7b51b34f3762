"""Calls a library that no table entry knows. The test installs it in the working directory."""

import sys

import fitprobe

sys.path.insert(0, "vendor")
import tracking

run = tracking.Run()
with fitprobe.trace():
    for step in range(12):
        run.log_scalar(step)
        if step < 0:
            run.log_image(b"")
        run.log_image(b"x" * (5_000_000 + step))  # the line to change
        fitprobe.mark("round")
