"""Attaches each profiler to a job as its documentation shows.

Every tool is imported inside its context manager, so its time includes its imports, eager or lazy.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

BASELINE = "none"


@dataclass
class Attachment:
    """The per-epoch hook and the results of a tool that is attached to a job."""

    after_epoch: Callable[[], object] = lambda: None
    # Known once the block has ended, and only for a tool that reports them.
    own_seconds: float | None = None
    verdict: str | None = None


@dataclass(frozen=True)
class Tool:
    attach: Callable[[object], AbstractContextManager[Attachment]]  # takes the model, or None
    package: str | None = None  # the distribution that must be installed


@contextmanager
def _attach_baseline(model: object) -> Iterator[Attachment]:
    yield Attachment()


@contextmanager
def _attach_fitprobe(model: object) -> Iterator[Attachment]:
    start_time = time.perf_counter()
    import fitprobe

    attachment = Attachment()
    with fitprobe.trace(model) as session:
        yield attachment
    # The report's duration excludes the imports before the trace starts, and the rendering of the report.
    unreported_seconds = time.perf_counter() - start_time - session.report["seconds"]
    attachment.own_seconds = session.report["cost_seconds"] + session.report["slowed_seconds"] + unreported_seconds
    attachment.verdict = session.report["verdict"]


@contextmanager
def _attach_client(model: object) -> Iterator[Attachment]:
    """Run `fitprobe attach` on this process, which polls since it must execute Python code to respond."""
    with Path("client.txt").open("w") as output:
        command = [sys.executable, "-m", "fitprobe", "attach", str(os.getpid())]
        client = subprocess.Popen(command, stdout=output, stderr=output)
    while client.poll() is None and "tracing process" not in Path("client.txt").read_text():
        time.sleep(0.01)
    if client.returncode:
        raise RuntimeError(Path("client.txt").read_text())
    yield Attachment()
    client.send_signal(signal.SIGINT)
    while client.poll() is None:
        time.sleep(0.01)


@contextmanager
def _attach_memray(model: object, native: bool) -> Iterator[Attachment]:
    """Record only: memray's reports are separate commands, and are not timed."""
    import memray

    with memray.Tracker("memray.bin", native_traces=native):
        yield Attachment()


@contextmanager
def _attach_tracemalloc(model: object) -> Iterator[Attachment]:
    import tracemalloc

    tracemalloc.start()
    previous = tracemalloc.take_snapshot()

    def print_snapshot_diff() -> None:
        nonlocal previous
        current = tracemalloc.take_snapshot()
        print(*current.compare_to(previous, "lineno")[:10], sep="\n")
        previous = current

    # Left running, since stop() can crash a process whose native threads call into Python.
    yield Attachment(print_snapshot_diff)


@contextmanager
def _attach_pympler(model: object) -> Iterator[Attachment]:
    from pympler import muppy, summary

    yield Attachment(lambda: summary.print_(summary.summarize(muppy.get_objects())))


@contextmanager
def _attach_objgraph(model: object) -> Iterator[Attachment]:
    import objgraph

    yield Attachment(objgraph.show_growth)


@contextmanager
def _attach_heapwise(model: object) -> Iterator[Attachment]:
    """Sample and print the summary, like `heapwise run --no-html`. A plain `profile()` records every allocation."""
    import heapwise

    with heapwise.profile(heapwise.DEFAULT_SAMPLE_RATE) as captures:
        yield Attachment()
    print(captures[0].summary("benchmark", heapwise.default_exclude(), os.getcwd(), 10))


TOOLS = {
    BASELINE: Tool(_attach_baseline),
    "fitprobe": Tool(_attach_fitprobe, "fitprobe"),
    "fitprobe-attach": Tool(_attach_client, "fitprobe"),
    "memray": Tool(partial(_attach_memray, native=False), "memray"),
    "memray-native": Tool(partial(_attach_memray, native=True), "memray"),
    "tracemalloc": Tool(_attach_tracemalloc),
    "pympler": Tool(_attach_pympler, "pympler"),
    "objgraph": Tool(_attach_objgraph, "objgraph"),
    "heapwise": Tool(_attach_heapwise, "heapwise"),
}
