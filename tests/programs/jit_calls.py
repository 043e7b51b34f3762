"""Calls two jitted functions for long enough that most calls are only counted, and prints their number."""

import time

import jax
from process_state import print_results

import fitprobe

scale, shift = jax.jit(lambda values: values * 2), jax.jit(lambda values: values + 1)


def validate(values):
    shift(values)


with fitprobe.trace(print_report=False):
    values, call_count, end_time = jax.numpy.ones(8), 0, time.monotonic() + 5
    while time.monotonic() < end_time:
        for _ in range(100):
            scale(values)
        validate(values)
        call_count += 101
print_results(call_count=call_count)
