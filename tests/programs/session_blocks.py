"""Nested, repeated and concurrent traced blocks. Usage: session_blocks.py SCENARIO"""

import sys
import threading
from unittest import mock

import numpy as np
from process_state import list_state_changes, print_results, read_process_state

import fitprobe
from fitprobe.adapters.base import Adapter
from fitprobe.recording import active_recorder
from fitprobe.tracers import tracemalloc_control


def trace_block(name):
    return fitprobe.trace(path=f"{name}.bin", print_report=False)


def run_nested_blocks():
    with trace_block("outer"):
        fitprobe.mark("before")
        with trace_block("inner"):
            fitprobe.mark("inside")
        fitprobe.mark("after")


def repeat_block():
    for name in ("first", "second"):
        with trace_block("repeated"):
            fitprobe.mark(name)


def run_overlapping_blocks():
    def run_late_block():
        with trace_block("late"):
            barrier.wait()  # both blocks are active
            barrier.wait()  # the early block has ended
            fitprobe.mark("alone")

    barrier = threading.Barrier(2)
    with trace_block("early"):
        (thread := threading.Thread(target=run_late_block)).start()
        barrier.wait()
        fitprobe.mark("both")
    barrier.wait()
    thread.join()


def trace_non_models():
    for model in (3, [], np.zeros(3), print, int, object(), sys):
        with fitprobe.trace(model, snapshot_every=1, print_report=False) as session:
            pass
        assert session.report["complete"], f"the report is incomplete for model={model!r}"


class Network:
    def __init__(self):
        self.outputs = []


def run_nested_block_with_options():
    networks, inner_logs, outer_logs = [Network()], {}, {}
    with trace_block("outer"):
        sink = active_recorder.state.recorder.sink
        fitprobe.mark("before")
        with fitprobe.trace(networks[0], path="inner.bin", snapshot_every=2, epoch_logs=True, print_report=False):
            for _ in range(4):
                networks[0].outputs.append(np.ones(50_000))
                fitprobe.mark("inside")
            sink.prepare_epoch_end(inner_logs)
        sink.prepare_epoch_end(outer_logs)
        assert (sorted(inner_logs), outer_logs) == (["memory_growth_mb", "memory_mb"], {})
        assert sink.get_model() is None


def mark_while_lock_is_held():
    with mock.patch("fitprobe.recording.event_dispatcher.BOUNDARY_LOCK_TIMEOUT_SECONDS", 0.01), trace_block("trace"):
        with active_recorder.state.recorder.dispatcher.lock:
            fitprobe.mark("dropped")
        fitprobe.mark("kept")


def count_diagnoses():
    from fitprobe import diagnosis

    with (
        mock.patch.object(diagnosis, "diagnose_trace", wraps=diagnosis.diagnose_trace) as diagnose_trace,
        fitprobe.trace(snapshot_every=1),
    ):
        for _ in range(30):
            fitprobe.mark("step")
    assert diagnose_trace.call_count <= 5


def grow_until_traced(kept):
    while not tracemalloc_control.is_tracing():
        assert len(kept) < 20
        kept.append(np.ones(1_000_000))
        fitprobe.mark("step")


def stop_growing_while_traced():
    with fitprobe.trace(snapshot_every=1):
        grow_until_traced([])
        for _ in range(5):
            fitprobe.mark("step")


def call_why_while_traced():
    with trace_block("trace"):
        grow_until_traced(kept := [])
        fitprobe.why(kept)
        assert not tracemalloc_control.is_tracing()


def clear_list_periodically():
    scratch = []
    with trace_block("trace"):
        for step in range(60):
            scratch.append(np.ones(750_000))
            if step % 20 == 19:
                scratch.clear()
            fitprobe.mark("step")


def fail_in_adapter():
    class FailingAdapter(Adapter):
        def register_types(self, registry):
            registry.size_functions[Network] = lambda network: 1 / 0

    _network = Network()
    with fitprobe.trace(snapshot_every=1, print_report=False):
        recorder = active_recorder.state.recorder
        recorder._adapters.append(FailingAdapter(recorder.sink))
        for _ in range(3):
            fitprobe.mark("step")


initial_state = read_process_state()
globals()[sys.argv[1]]()
print_results(changes=list_state_changes(initial_state))
