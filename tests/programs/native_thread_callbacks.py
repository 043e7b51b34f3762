"""Starts and stops tracemalloc repeatedly while native threads call into Python."""

import ctypes
import sys
import threading
import time

from process_state import print_results

from fitprobe.tracers import tracemalloc_control

libc, stop_event, calls = ctypes.CDLL(None), threading.Event(), []
callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: calls.append(1))


def run_native_threads():
    while not stop_event.is_set():
        handles = [ctypes.c_ulong() for _ in range(4)]
        for handle in handles:
            libc.pthread_create(ctypes.byref(handle), None, callback, None)
        for handle in handles:
            libc.pthread_join(handle, None)


if __name__ == "__main__":
    sys.setswitchinterval(0.0005)
    for _ in range(2):
        threading.Thread(target=run_native_threads).start()
    try:
        for _ in range(60):
            tracemalloc_control.start(24)
            time.sleep(0.001)
            sum(range(30_000))  # holds the GIL, so that native threads queue for it
            tracemalloc_control.stop()
    finally:
        stop_event.set()
    print_results(call_count=len(calls))
