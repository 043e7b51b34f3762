"""Runs a job with and without a tool concurrently, each on half the cores, and swaps the halves periodically.

A shared machine's speed drifts by far more than the 2% to be measured, and differently on each core. In a paired
run both jobs see the same drift, and neither has an idle core that would hide the cost of a tool's threads.
"""

import os
import random
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks import isolated_process

T = TypeVar("T")

SWAP_INTERVAL_SECONDS = 0.25
SWAPS_PER_MEMORY_SAMPLE = 9
READY, GO, DONE, BOTH_DONE = "ready", "go", "done", "both done"


class OverrunError(Exception):
    """The traced job exceeded `max_slowdown` and was stopped."""


def split_cores() -> list[set[int]]:
    cores = sorted(os.sched_getaffinity(0))
    half_count = len(cores) // 2
    return [set(cores[:half_count]), set(cores[half_count : 2 * half_count])]


@contextmanager
def sync_with_peer() -> Iterator[None]:
    """Make both jobs enter the block together; the first to finish busy-waits for the other, to keep its load."""
    Path(READY).touch()
    _wait_for_marker(GO)
    yield
    Path(DONE).write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))
    _wait_for_marker(BOTH_DONE)


def run_pair(
    function: Callable[..., T], baseline_arguments: list[object], traced_arguments: list[object], max_slowdown: float
) -> list[tuple[T, int]]:
    """Return each call's result and peak bytes. Raise `OverrunError` at `max_slowdown` times the baseline's time."""
    core_sets, peaks = split_cores(), [0, 0]
    with ExitStack() as stack:
        calls = [
            stack.enter_context(isolated_process.start_call(function, *arguments, cores=cores))
            for arguments, cores in zip((baseline_arguments, traced_arguments), core_sets, strict=True)
        ]
        while not all(_has_marker(call, READY) for call in calls):
            time.sleep(SWAP_INTERVAL_SECONDS)
        start_time, swap_count = _create_markers(calls, GO), 0
        while not all(_has_marker(call, DONE) for call in calls):
            done_path = calls[0].directory / DONE
            if done_path.exists() and time.time() - start_time > max_slowdown * (
                done_path.stat().st_mtime - start_time
            ):
                raise OverrunError
            time.sleep(SWAP_INTERVAL_SECONDS)
            swap_count += 1
            session_pids = [_list_session_pids(call.process.pid) for call in calls]
            # The job that moves first briefly shares a core, so the order is random.
            for job_index in random.sample([0, 1], 2):
                _set_affinity(session_pids[job_index], core_sets[(job_index + swap_count) % 2])
            if swap_count % SWAPS_PER_MEMORY_SAMPLE == 0:
                peaks = [max(peak, _measure_memory_bytes(pids)) for peak, pids in zip(peaks, session_pids, strict=True)]
        _create_markers(calls, BOTH_DONE)
        return [
            (call.wait_for_result(), max(peak, int((call.directory / DONE).read_text())))
            for call, peak in zip(calls, peaks, strict=True)
        ]


def _wait_for_marker(marker: str) -> None:
    while not os.path.exists(marker):
        pass


def _has_marker(call: isolated_process.IsolatedCall[T], marker: str) -> bool:
    if call.process.poll() is not None:
        call.wait_for_result()  # raises `CrashError` with the end of the output
    return (call.directory / marker).exists()


def _create_markers(calls: list[isolated_process.IsolatedCall[T]], marker: str) -> float:
    for call in calls:
        (call.directory / marker).touch()
    return time.time()


def _list_session_pids(leader_pid: int) -> list[int]:
    """Return the pids in the session, `leader_pid` first. psutil's `children` would take 4% of a core from a job."""
    pids = [leader_pid]
    for pid in psutil.pids():
        with suppress(OSError):
            pids += [pid] if pid != leader_pid and os.getsid(pid) == leader_pid else []
    return pids


def _set_affinity(pids: list[int], cores: set[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            for thread_id in os.listdir(f"/proc/{pid}/task"):
                with suppress(OSError):
                    os.sched_setaffinity(int(thread_id), cores)


def _measure_memory_bytes(pids: list[int]) -> int:
    """Return the job's resident bytes plus its children's private bytes, so that inherited pages count once."""
    with suppress(psutil.Error):
        job, *children = map(psutil.Process, pids)
        return job.memory_info().rss + sum(child.memory_full_info().uss for child in children)
    return 0
