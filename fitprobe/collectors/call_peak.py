"""Measures the host memory that one call needs, from a thread that polls while it runs."""

import threading
import time
from collections.abc import Callable
from contextlib import closing

from fitprobe.collectors import malloc
from fitprobe.collectors.process_memory import ProcessMemory


def measure_call_peak(function: Callable[[], object]) -> tuple[int, int]:
    """Call `function`. Return the ranges of malloc's bytes in use and of resident bytes while it ran."""
    malloc.release_free_pages()  # the call would reuse them with no growth in resident bytes
    is_done = threading.Event()
    with closing(ProcessMemory()) as process:
        readings = [(malloc.read_malloc_usage()[0], process.read()[0])]

        def poll_usage() -> None:
            read_seconds = 0.0
            while not is_done.wait(malloc.get_poll_interval(read_seconds)):
                start_time = time.perf_counter()
                readings.append((malloc.read_malloc_usage()[0], process.read()[1]))
                read_seconds = time.perf_counter() - start_time

        thread = threading.Thread(target=poll_usage, name="fitprobe", daemon=True)
        thread.start()
        try:
            function()
        finally:
            is_done.set()
            thread.join()
    # The lowest reading may follow the start: an asynchronous runtime frees the previous call's buffers late.
    malloc_bytes, resident_bytes = (max(sizes) - min(sizes) for sizes in zip(*readings, strict=True))
    return malloc_bytes, resident_bytes
