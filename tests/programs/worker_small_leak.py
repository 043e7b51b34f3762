"""One worker that leaks. Usage: worker_small_leak.py START_METHOD MEGABYTES"""

import multiprocessing
import sys
import time

import fitprobe

cache = []


def fill_cache(item_count):
    time.sleep(0.2)
    for _ in range(item_count):
        cache.append(b"x" * 1_000_000)  # the line to change
        time.sleep(0.1)
    time.sleep(0.1)


if __name__ == "__main__":
    with fitprobe.trace(print_report=False):
        worker = multiprocessing.get_context(sys.argv[1]).Process(target=fill_cache, args=[int(sys.argv[2])])
        worker.start()
        worker.join()
