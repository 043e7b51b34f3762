"""Leaks native memory until fitprobe starts memray. Usage: memray_tracer.py (finish|kill|profile)"""

import contextlib
import cProfile
import ctypes
import os
import signal
import sys
import threading

import fitprobe

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
with cProfile.Profile() if sys.argv[1] == "profile" else contextlib.nullcontext(), fitprobe.trace(print_report=False):
    for _ in range(150):
        ctypes.memset(libc.malloc(2**20), 1, 2**20)
        fitprobe.mark("step")
        if threading.getprofile():
            print("memray", flush=True)
            if sys.argv[1] == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
