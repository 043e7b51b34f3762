"""Runs one scenario under a line event tracer and prints the result as JSON. Usage: line_tracers.py SCENARIO"""

import ctypes
import json
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracers.counter_tracer import CounterTracer
from fitprobe.tracers.line_tracer import LineTracer

BLOCK_BYTES = 2**20
BLOCK_COUNT = 20

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


def mark_as_library_code(function):
    function.__code__ = function.__code__.replace(co_filename="site-packages/library.py")
    return function


@mark_as_library_code
def leak_block():
    libc.malloc(BLOCK_BYTES)
    time.sleep(0.02)


@mark_as_library_code
def call_and_leak(function):
    with suppress(ValueError):
        function()
    leak_block()


def find_line(label):
    lines = Path(__file__).read_text().splitlines()
    return __file__, next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {label}"))


def find_largest_growth(function):
    tracer = CounterTracer(UserCodeClassifier())
    function()
    allocation = tracer.close()[0]
    return {"source": allocation.location.source, "blocks": allocation.bytes / BLOCK_BYTES}


def leak_in_loop():
    for _ in range(BLOCK_COUNT):
        leak_block()


def raise_error():
    raise ValueError


def yield_value():
    yield None


def trace_after_exception():
    def leak_after_exception():
        for _ in range(BLOCK_COUNT):
            call_and_leak(raise_error)

    return find_largest_growth(leak_after_exception)


def trace_after_yield():
    def leak_after_yield():
        for generator in [yield_value() for _ in range(BLOCK_COUNT)]:
            next(generator), leak_block()

    return find_largest_growth(leak_after_yield)


def trace_with_polling_thread():
    def poll_forever():
        while True:
            time.sleep(0.002)

    threading.Thread(target=poll_forever, daemon=True).start()
    return find_largest_growth(leak_in_loop)


def trace_existing_thread():
    start_event = threading.Event()

    def wait_and_leak():
        start_event.wait()
        leak_in_loop()

    (thread := threading.Thread(target=wait_and_leak)).start()
    return find_largest_growth(lambda: (start_event.set(), thread.join()))


def run_branch(is_first):
    if is_first:
        return 1  # first
    return 2  # second


def trace_consecutive_targets():
    lines = {label: find_line(label) for label in ("first", "second")}
    results = []
    for labels in ([], ["first"], ["first", "second"]):
        tracer = LineTracer({lines[label] for label in labels})
        is_exclusive = not LineTracer.is_possible()
        run_branch(is_first=len(labels) < 2)
        tracer.close()
        executed = [label for label, line in lines.items() if line in tracer.lines]
        results.append([executed, is_exclusive, LineTracer.is_possible()])
    return results


def trace_running_comprehension():
    line, tracers = find_line("comprehension"), []
    [tracers or tracers.append(LineTracer({line})) for _ in range(3)]  # comprehension
    tracers[0].close()
    return tracers[0].lines == {line}


if __name__ == "__main__":
    print(json.dumps(globals()[f"trace_{sys.argv[1]}"]()))
