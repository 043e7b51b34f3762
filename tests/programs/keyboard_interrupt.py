"""Sends itself SIGINT at one point of a recording. Usage: keyboard_interrupt.py SCENARIO"""

import os
import pkgutil
import signal
import sys
import time
from contextlib import ExitStack
from functools import partial
from unittest import mock

from process_state import list_state_changes, print_results, read_process_state
from tracer_triggers import MAX_STEP_COUNT, leak_array, leak_native_block, leak_until_tracer_starts, run_steps

import fitprobe

patches = ExitStack()


def interrupt_after(target):
    """Patch `target`, a dotted name in fitprobe, to send SIGINT at the end of its next call."""
    original, is_sent = pkgutil.resolve_name(f"fitprobe.{target}"), False

    def call_and_interrupt(*arguments, **keywords):
        nonlocal is_sent
        result = original(*arguments, **keywords)
        if not is_sent:
            is_sent = True
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)
        return result

    patches.enter_context(mock.patch(f"fitprobe.{target}", call_and_interrupt))


def interrupt_leak(target, leak=leak_array):
    interrupt_after(target)
    with fitprobe.trace():
        for _ in range(MAX_STEP_COUNT):
            run_steps(leak, 1)
            time.sleep(0.002)


def interrupt_exit(target):
    with fitprobe.trace():
        run_steps(leak_array, 3)
        interrupt_after(target)


def interrupt_tracer(tool):
    with fitprobe.trace():
        leak_until_tracer_starts(tool)
        signal.raise_signal(signal.SIGINT)


SCENARIOS = {
    "block_entry": partial(interrupt_leak, "runtime.import_hooks.PostImportHook.__init__"),
    "snapshot": partial(interrupt_leak, "heap.retainers.RetainerTreeBuilder.build_groups"),
    "tracemalloc_start": partial(interrupt_leak, "tracers.tracemalloc_tracer.TracemallocTracer.__init__"),
    "counters_start": partial(interrupt_leak, "tracers.counter_tracer.CounterTracer.__init__", leak_native_block),
    "memray_start": partial(interrupt_leak, "tracers.memray_tracer.MemrayTracer.__init__", leak_native_block),
    "tracemalloc_read": partial(interrupt_leak, "tracers.tracemalloc_tracer._get_traces"),
    "tracemalloc_active": partial(interrupt_tracer, "tracemalloc"),
    "counters_active": partial(interrupt_tracer, "counters"),
    "memray_active": partial(interrupt_tracer, "memray"),
    "block_exit": partial(interrupt_exit, "recording.recorder.Recorder.end_range"),
    "diagnosis": partial(interrupt_exit, "diagnosis.diagnose_trace"),
}

initial_state, is_interrupted = read_process_state(), False
try:
    with patches:
        SCENARIOS[sys.argv[1]]()
except KeyboardInterrupt:
    is_interrupted = True
print_results(is_interrupted=is_interrupted, changes=list_state_changes(initial_state))
