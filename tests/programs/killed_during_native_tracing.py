"""Leaks native memory until memray traces it, and then sends SIGKILL to itself or to its process group."""

import ctypes
import os
import signal
import sys
import threading
import time

import fitprobe

libc = ctypes.CDLL(None)
text = b"x" * 4_000_000
for _ in range(150):
    libc.strdup(text)
    if threading.getprofile() is not None:  # memray sets this hook while it traces
        os.kill(0 if sys.argv[1] == "group" else os.getpid(), signal.SIGKILL)
    time.sleep(0.02)
    fitprobe.mark("round")
sys.exit("memray was never started")
