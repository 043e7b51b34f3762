"""Runs threads of the job during snapshots. Usage: concurrent_threads.py SCENARIO [SNAPSHOT_COUNT]"""

import gc
import sys
import threading
import time
from unittest import mock

import numpy as np
from heap_traversal import traverse_heap
from process_state import print_results

import fitprobe
from fitprobe.heap.retainers import RetainerTreeBuilder


class Container:
    def __init__(self):
        self.array = np.zeros(100_000)


arrays, table, container = [np.zeros(100_000)], {}, Container()


def pause_in_profile_hook():
    def on_profile_event(frame, event, argument):
        if event == "c_call" and frame.f_code is return_batch.__code__:
            barrier.wait()
            barrier.wait()

    def return_batch(batch):
        len(batch)
        return batch

    def run_profiled():
        sys.setprofile(on_profile_event)
        try:
            print_results(batch=return_batch("batch"))
        except NameError as error:
            print_results(batch=repr(error))

    barrier = threading.Barrier(2)
    with fitprobe.trace(snapshot_every=1):
        (thread := threading.Thread(target=run_profiled)).start()
        barrier.wait()
        fitprobe.mark()
        barrier.wait()
        thread.join()


def set_interpreter_settings():
    def build_groups_after_settings(builder, build_groups=RetainerTreeBuilder.build_groups):
        gc.disable()
        gc.set_threshold(1234)
        sys.setswitchinterval(0.02)
        return build_groups(builder)

    patch = mock.patch.object(RetainerTreeBuilder, "build_groups", build_groups_after_settings)
    with fitprobe.trace(snapshot_every=1), patch:
        fitprobe.mark()
    print_results(
        is_collector_enabled=gc.isenabled(),
        threshold=gc.get_threshold()[0],
        switch_interval=round(sys.getswitchinterval(), 5),
    )


def release_gil():
    time.sleep(0.0005)


def build_tuple():
    tuple(release_gil() for _ in range(25))


def call_resize_on_list_item():
    release_gil()
    arrays[0].resize(100_000 + len(arrays[0]) % 7 + 1)


def call_resize_on_local():
    array = np.zeros(100_000)
    release_gil()
    array.resize(200_000)


def call_resize_on_attribute():
    release_gil()
    container.array.resize(100_000 + len(container.array) % 7 + 1)


def mutate_dictionary():
    table[len(table)] = bytearray(30_000)
    if len(table) > 20:
        table.clear()
    release_gil()


def mutate_objects():
    def repeat_operation(operation):
        while not stop_event.is_set():
            try:
                operation()
            except (SystemError, ValueError) as error:
                errors[operation.__name__].append(str(error))

    operations = [
        build_tuple,
        call_resize_on_list_item,
        call_resize_on_local,
        call_resize_on_attribute,
        mutate_dictionary,
    ]
    errors, stop_event = {operation.__name__: [] for operation in operations}, threading.Event()
    threads = [threading.Thread(target=repeat_operation, args=[operation]) for operation in operations]
    with fitprobe.trace(snapshot_every=1):
        for thread in threads:
            thread.start()
        for _ in range(int(sys.argv[2])):
            traverse_heap()
        stop_event.set()
        for thread in threads:
            thread.join()
    print_results(errors=errors)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
