"""Becomes a daemon by forking twice, and leaks once it is traced."""

import os
import time
from pathlib import Path

import fitprobe

if os.fork():
    raise SystemExit
os.setsid()
if os.fork():
    os._exit(0)
os.closerange(0, 256)
for _ in range(3):
    os.open(os.devnull, os.O_RDWR)
deadline, blocks = time.monotonic() + 30, []
while not Path("trace.daemon.bin").exists() and time.monotonic() < deadline:
    time.sleep(0.05)
time.sleep(0.2)
for number in range(12):
    blocks.append(b"x" * (5_000_000 + number))  # the line to change
    fitprobe.mark("step")
