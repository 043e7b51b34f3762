"""Runs 20 healthy steps, then replaces itself with the program that its argument names. Python then leaks."""

import os
import sys
import time
from contextlib import suppress

import fitprobe

if sys.argv[1] == "leak":
    leaked = []
    for number in range(20):
        leaked.append(b"x" * (3_000_000 + number))
        fitprobe.mark("step")
    sys.exit()
for _ in range(20):
    time.sleep(0.02)
    fitprobe.mark("step")
if not (child_pid := os.fork()):
    os._exit(0)  # not the exit of the job
os.waitpid(child_pid, 0)
with suppress(FileNotFoundError):
    os.execlp(sys.argv[1], sys.executable, __file__, "leak")
