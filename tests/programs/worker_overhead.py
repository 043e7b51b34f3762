"""Print the private bytes of a worker that grows by 60 MB. Usage: worker_overhead.py START_METHOD MODE [MODULE]"""

import contextlib
import ctypes
import importlib
import multiprocessing
import re
import sys
import time
from pathlib import Path

import fitprobe

# When the kernel merges the parent's pages into a huge page, up to 2 MB become private to the worker, traced or not.
PR_SET_THP_DISABLE = 41
ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)

START_METHOD, MODE, *PRELOADED_MODULES = sys.argv[1:]
for name in PRELOADED_MODULES:
    importlib.import_module(name)
records = [{"label": str(number), "box": [number + 0.5]} for number in range(300_000)]


def fill_cache(connection):
    cache = []
    for _ in range(15):
        time.sleep(0.1)
        cache.append(b"x" * 4_000_000)
    time.sleep(1)
    connection.send(1024 * int(re.search(r"Private_Dirty: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1]))


if __name__ == "__main__":
    context = multiprocessing.get_context(START_METHOD)
    receiver, sender = context.Pipe()
    with fitprobe.trace(print_report=False) if MODE == "traced" else contextlib.nullcontext():
        worker = context.Process(target=fill_cache, args=[sender])
        worker.start()
        print(receiver.recv())
        worker.join()
