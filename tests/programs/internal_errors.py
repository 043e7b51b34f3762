"""Runs a job in which one function of fitprobe raises. Usage: internal_errors.py SCENARIO"""

import importlib
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from process_state import list_state_changes, print_results, read_process_state
from tracer_triggers import leak_array, leak_native_block, leak_until_tracer_starts, run_steps

import fitprobe

patches = ExitStack()


def inject_error(target):
    return patches.enter_context(mock.patch(f"fitprobe.{target}", side_effect=ZeroDivisionError("private")))


def leak_arrays():
    run_steps(leak_array, 40)


def wait_for_poll():
    while not failing_function.called:
        time.sleep(0.05)


def leak_under_memray():
    leak_until_tracer_starts("memray")
    run_steps(leak_native_block, 2)


def fail_in_line_event():
    leak_until_tracer_starts("counters")
    inject_error("tracers.tracemalloc_control.get_traced_bytes")  # the tracer also calls it when it starts
    run_steps(leak_native_block, 2)


def import_framework():
    Path("tf_keras.py").touch()
    sys.path.insert(0, "")
    with mock.patch("fitprobe.adapters.registry.attach_adapters"):
        importlib.import_module("tf_keras")


# The function that raises from the start of the block, and the body of the block.
SCENARIOS = {
    "sample": ("adapters.subprocesses.SubprocessAdapter.drain_records", leak_arrays),
    "poll": ("recording.sampler.Sampler.poll_memory_bytes", wait_for_poll),
    "thread_start": ("runtime.background_thread.BackgroundThread.start", leak_arrays),
    "process_metadata": ("recording.recorder.describe_job", leak_arrays),
    "snapshot": ("heap.heap_view.measure_sizes", leak_arrays),
    "tracer_start": ("tracers.tracemalloc_tracer.TracemallocTracer.__init__", leak_arrays),
    "tracer_read": ("tracers.tracemalloc_tracer._get_traces", leak_arrays),
    "tracer_poll": ("tracers.memray_tracer.MemrayTracer.is_full", leak_under_memray),
    "line_event": (None, fail_in_line_event),
    "framework_import": ("adapters.registry.get_versions", import_framework),
    "diagnosis": ("diagnosis.diagnose_trace", leak_arrays),
}

target, run_body = SCENARIOS[sys.argv[1]]
failing_function = target and inject_error(target)
initial_state = read_process_state()
with patches, fitprobe.trace():
    run_body()
print_results(changes=list_state_changes(initial_state))
