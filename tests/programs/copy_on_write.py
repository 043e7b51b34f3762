"""A forked worker copies 3 MB of inherited pages in each step, which changes no resident size."""

import multiprocessing

import fitprobe
from fitprobe.runtime.overhead_budget import OverheadBudget

STEP_BYTES, STEP_COUNT = 3_000_000, 50


def write_pages(connection):
    while (step := connection.recv()) is not None:
        table[step * STEP_BYTES : (step + 1) * STEP_BYTES : 4096] = bytes(-(-STEP_BYTES // 4096))
        connection.send(None)


OverheadBudget.has_time = lambda budget, activity: False
table = bytearray(b"x") * (STEP_BYTES * STEP_COUNT)
connection, worker_connection = multiprocessing.Pipe()
with fitprobe.trace():
    multiprocessing.get_context("fork").Process(target=write_pages, args=[worker_connection], daemon=True).start()
    for step in range(STEP_COUNT):
        connection.send(step)
        connection.recv()
        fitprobe.mark("step")
