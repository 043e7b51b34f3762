"""Leaks 4 MB in each step, while JAX still runs earlier steps with temporaries of over 100 MB."""

import time
from unittest import mock

import jax
import numpy as np
from process_state import print_results

import fitprobe
from fitprobe.adapters import jax as jax_adapter
from fitprobe.recording import active_recorder
from fitprobe.recording.snapshot_controller import SnapshotController


@jax.jit
def run_step(values):
    return (
        jax.numpy.sort(jax.numpy.outer(values, values)[:, ::8], axis=0).sum(axis=1)
        + (jax.numpy.outer(values, values).cumsum(axis=0)[-1])
    )


def check_compilation(event, start_time, **details):
    if event.endswith("backend_compile_duration"):
        states_in_compilation.append(calls.is_any_running)


def take_checked_snapshot(controller, sample, *arguments, take_snapshot=SnapshotController.take_snapshot, **options):
    if sample.boundary:
        ready_states.append(values.is_ready())
    take_snapshot(controller, sample, *arguments, **options)


jax_adapter.QUEUE_TIMEOUT_SECONDS = 100  # a busy machine can take longer than the default
values, kept, states_in_compilation, ready_states = jax.numpy.zeros(4000), [], [], []
with mock.patch.object(SnapshotController, "take_snapshot", take_checked_snapshot), fitprobe.trace(print_report=False):
    calls = active_recorder.state.recorder.sink.calls
    jax.monitoring.register_scalar_listener(check_compilation)
    for _ in range(12):
        values = run_step(values)
        kept.append(np.ones(4_000_000, np.uint8))
        time.sleep(0.02)
        fitprobe.mark("step")
    values.block_until_ready()
print_results(
    ready_states=ready_states, states_in_compilation=states_in_compilation, is_running_afterwards=calls.is_any_running
)
