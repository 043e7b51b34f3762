"""Drops objects after a snapshot, with the garbage collector disabled, and prints whether each was freed."""

import gc
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
from heap_traversal import traverse_heap
from process_state import print_results
from tracer_triggers import leak_until_tracer_starts

import fitprobe
from fitprobe.tracers.line_events import MonitoringEventSource


class Buffer:
    def __init__(self):
        self.payload = bytearray(300_000)


def wait_until_freed(reference):
    """Return False after 10 seconds. A snapshot may still be running on the background thread."""
    for _ in range(200):
        if reference() is None:
            return True
        time.sleep(0.05)
    return False


def drop_local(create_object, inspect_process=traverse_heap):
    obj = create_object()
    reference = weakref.ref(obj)
    inspect_process()
    del obj
    return wait_until_freed(reference)


def drop_generator_local():
    def yield_reference():
        obj = Buffer()
        yield weakref.ref(obj)
        del obj
        yield

    generator = yield_reference()
    reference = next(generator)
    traverse_heap()
    traverse_heap()
    next(generator)
    return wait_until_freed(reference)


def drop_thread_local():
    def wait_for_traversal():
        barrier.wait()
        barrier.wait()

    barrier, results = threading.Barrier(2), []
    (thread := threading.Thread(target=lambda: results.append(drop_local(Buffer, wait_for_traversal)))).start()
    barrier.wait()
    traverse_heap()
    barrier.wait()
    thread.join()
    return results[0]


def drop_global():
    global global_buffer
    global_buffer = Buffer()
    reference = weakref.ref(global_buffer)
    traverse_heap()
    del global_buffer
    return wait_until_freed(reference)


def drop_local_of_subprocess_caller():
    def start_subprocess():
        obj = Buffer()
        subprocess.run([sys.executable, "-c", ""], check=True)
        return weakref.ref(obj)

    return wait_until_freed(start_subprocess())


def drop_local_of_tracer_caller():
    def start_tracer():
        obj = Buffer()
        source = MonitoringEventSource(lambda code: False, lambda frame, event: None)
        source.start()
        source.stop()
        return weakref.ref(obj)

    return wait_until_freed(start_tracer())


def record_finalization_order():
    events = []

    class Cycle(Buffer):
        def __del__(self):
            events.append("finalized")

    cycle = Cycle()
    cycle.self_reference = cycle
    del cycle
    traverse_heap()
    events.append("traversed")
    gc.collect()
    return events


def read_captured_local():
    threshold = 5  # noqa: F841
    frame_locals = (lambda: sys._getframe(1).f_locals)()  # as pandas does for df.query("a > @threshold")
    traverse_heap()
    return frame_locals.get("threshold")


gc.disable()
gc.set_threshold(1234)
initial_threshold, collection_phases, is_freed = gc.get_threshold(), [], {}
gc.callbacks.append(lambda phase, _: collection_phases.append(phase))
with fitprobe.trace(snapshot_every=1):
    is_freed["local"] = drop_local(Buffer)
    is_freed["local_array"] = drop_local(lambda: np.ones(300_000))
    is_freed["generator_local"] = drop_generator_local()
    is_freed["thread_local"] = drop_thread_local()
    is_freed["global"] = drop_global()
    is_freed["local_of_subprocess_caller"] = drop_local_of_subprocess_caller()
    captured_local = read_captured_local()
    collection_count = collection_phases.count("start")
    finalization_order = record_finalization_order()
with fitprobe.trace(model := Buffer()):
    model_reference = weakref.ref(model)
    del model
    is_freed["model_argument"] = wait_until_freed(model_reference)
    if sys.platform == "linux":
        is_freed["local_under_line_events"] = drop_local(Buffer, lambda: leak_until_tracer_starts("counters"))
if sys.version_info >= (3, 12):
    is_freed["local_of_tracer_caller"] = drop_local_of_tracer_caller()
print_results(
    is_freed=is_freed,
    captured_local=captured_local,
    collection_count=collection_count,
    finalization_order=finalization_order,
    is_collector_enabled=gc.isenabled(),
    initial_threshold=initial_threshold,
    final_threshold=gc.get_threshold(),
)
