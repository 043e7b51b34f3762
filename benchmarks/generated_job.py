"""A job that combines a leak, or none, with behaviour that is no leak. Usage: generated_job.py SEED TRACE

The seed decides everything, so `generate_plan(seed)` gives the expected result without running the job.
"""

import ctypes
import functools
import mmap
import multiprocessing
import random
import sys
import time
from dataclasses import dataclass

import numpy as np

import fitprobe

MB = 10**6
# The part of the first finding's retainer that names each kind of leak. Native memory has no retainer.
LEAK_RETAINERS = {
    "arrays": "leaked_arrays",
    "bytes": "leaked_table",
    "objects": "leaked_rows",
    "attribute": "history",
    "local": "leaked_locally",
    "mapping": "leaked_mappings",
    "native": None,
    "worker": "leaked_arrays",
}
BEHAVIOURS = (
    "dataset",
    "cache",
    "lru_cache",
    "scratch",
    "temporary",
    "jump",
    "release",
    "validation",
    "evaluation",
    "idle",
)


@dataclass(frozen=True)
class Plan:
    step_count: int
    leak_kind: str | None
    onset_step: int
    period_steps: int
    increment_bytes: int
    behaviours: dict[str, tuple[int, int]]  # a step number or count, and a size in bytes

    @property
    def leak_steps(self):
        return range(self.onset_step, self.step_count, self.period_steps) if self.leak_kind else range(0)

    @property
    def leak_bytes(self):
        return len(self.leak_steps) * self.increment_bytes


def generate_plan(seed):
    generator = random.Random(seed)
    step_count = generator.randint(30, 120)
    onset_step = generator.choice([0, generator.randint(0, step_count * 6 // 10)])
    period_steps = min(generator.choice([1, 1, 2, 5]), (step_count - onset_step) // 6)
    leak_kind = generator.choice(list(LEAK_RETAINERS)) if generator.random() < 0.6 else None
    increment_bytes = generator.randint(40, 160) * MB * period_steps // (step_count - onset_step)
    step_ranges = {
        "scratch": (2, step_count // 5),
        "temporary": (1, step_count // 2),
        "jump": (1, step_count - 5),
        "release": (1, step_count - 5),
    }
    behaviours = {
        name: (generator.randint(*step_ranges.get(name, (3, step_count // 2))), generator.randint(20, 200) * MB)
        for name in generator.sample(BEHAVIOURS, generator.randint(0, 3))
    }
    return Plan(step_count, leak_kind, onset_step, period_steps, increment_bytes, behaviours)


class Monitor:
    def __init__(self):
        self.history = []


libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
leaked_arrays, leaked_table, leaked_rows, leaked_mappings, monitor = [], {}, [], [], Monitor()
cache, scratch, tables = {}, [], {}


def allocate_array(size_bytes):
    return np.ones(size_bytes, "uint8")


def serve_requests(connection):
    while size_bytes := connection.recv():
        leaked_arrays.append(allocate_array(size_bytes))
        connection.send(None)


def leak_increment(kind, size_bytes, step, connection):
    if kind == "arrays":
        leaked_arrays.append(allocate_array(size_bytes))
    elif kind == "bytes":
        leaked_table[step] = b"x" * size_bytes
    elif kind == "objects":
        leaked_rows.extend(bytearray(b"x" * 920) for _ in range(size_bytes // 1000))
    elif kind == "attribute":
        monitor.history.append({"step": step, "outputs": allocate_array(size_bytes)})
    elif kind == "mapping":
        leaked_mappings.append(mmap.mmap(-1, size_bytes))
        leaked_mappings[-1].write(allocate_array(size_bytes))
    elif kind == "native":
        ctypes.memset(libc.malloc(ctypes.c_size_t(size_bytes)), 1, size_bytes)
    elif kind == "worker":
        connection.send(size_bytes)
        connection.recv()


def run_behaviour(name, count, size_bytes, step, load_item):
    if name == "cache" and step < count:
        cache[step] = allocate_array(size_bytes // count)
    elif name == "lru_cache":
        load_item(step, size_bytes // count)
    elif name == "scratch":
        scratch.append(allocate_array(size_bytes // count))
        if len(scratch) == count:
            scratch.clear()
    elif name == "temporary":
        tables["temporary"] = allocate_array(size_bytes // 4) if step % count == 0 else None
    elif name == "jump" and step == count:
        tables["embeddings"] = allocate_array(size_bytes)
    elif name == "release" and step == count:
        del tables["raw"]
    elif name == "validation" and step % count == count - 1:
        run_evaluation(5)


def run_evaluation(step_count):
    for _ in range(step_count):
        allocate_array(MB).sum()
        fitprobe.mark("evaluate")


def run_training(plan, connection):
    leaked_locally = []

    @functools.lru_cache(maxsize=plan.behaviours.get("lru_cache", (1,))[0])
    def load_item(index, size_bytes):
        return allocate_array(size_bytes)

    for step in range(plan.step_count):
        for name, (count, size_bytes) in plan.behaviours.items():
            run_behaviour(name, count, size_bytes, step, load_item)
        if step in plan.leak_steps:
            leak_increment(plan.leak_kind, plan.increment_bytes, step, connection)
            if plan.leak_kind == "local":
                leaked_locally.append(allocate_array(plan.increment_bytes))
        time.sleep(0.02 if connection else 0.003)
        fitprobe.mark("train")


def run_plan(plan, trace_path):
    for name, table_name in (("dataset", "dataset"), ("release", "raw")):
        if name in plan.behaviours:
            tables[table_name] = allocate_array(plan.behaviours[name][1])
    with fitprobe.trace(path=trace_path, print_report=False):
        connection = None
        if plan.leak_kind == "worker":
            connection, worker_connection = multiprocessing.Pipe()
            context = multiprocessing.get_context("fork")
            context.Process(target=serve_requests, args=[worker_connection], daemon=True).start()
        run_training(plan, connection)
        if "evaluation" in plan.behaviours:
            run_evaluation(2 * plan.behaviours["evaluation"][0])
        if "idle" in plan.behaviours:
            time.sleep(0.6)


if __name__ == "__main__":
    run_plan(generate_plan(int(sys.argv[1])), sys.argv[2])
