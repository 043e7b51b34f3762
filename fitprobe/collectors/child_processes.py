"""Measures the private pages of child processes, so that inherited memory counts once, in the parent."""

import mmap
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from msgspec import Struct

from fitprobe.runtime.overhead_budget import Activity, OverheadBudget
from fitprobe.runtime.tuning import TUNING

MAX_PIDS_PER_READ = 256  # limits the memory for expected children; the next search finds any others
FIRST_STATUS_TIMEOUT_SECONDS = 5.0
_MINOR_FAULTS_INDEX = 7  # among the fields of /proc/PID/stat that follow the name

# The fork server and the resource trackers of multiprocessing and loky, which run as `python -c`.
_HELPER_COMMAND = re.compile(r"from (multiprocessing|[\w.]*loky\.backend)\.(forkserver|resource_tracker) import main")
_MAPPING_SIZES = re.compile(rb"\nPrivate_Clean: +(\d+) kB\nPrivate_Dirty: +(\d+) kB\n.*\nAnonymous: +(\d+)")
# Unlinked shared memory, such as PyTorch's shared tensors or `mmap.mmap(-1, size)`.
_UNLINKED_SHARED_MEMORY = re.compile(
    rb" /(?:dev/shm/|dev/zero|memfd:).*\(deleted\)\n(?:.*\n)+?Private_Clean: +(\d+) kB\nPrivate_Dirty: +(\d+)"
)


class _ChildProcess(Struct):
    process: psutil.Process
    inherited_bytes: int  # resident in the child, but shared with its parent
    checked_at: float = 0.0
    profiler_bytes: int = 0
    unshared_bytes: int = 0  # by the snapshots of the traced process
    is_starting: bool = False
    reported_bytes: int = 0
    has_reported: bool = False
    scanned_fault_bytes: int = 0  # the size of its page faults at the last scan
    copied_bytes: int = 0  # of inherited pages, since copying was first noticed
    copy_fraction: float = 0.0  # of its page faults between the last two scans
    estimated_copy_bytes: int = 0  # since the last scan


class ChildProcessCollector:
    """Counting private pages takes 10 ms per child, so between counts it tracks each child's resident size."""

    def __init__(self, budget: OverheadBudget) -> None:
        self._budget = budget
        self._process = psutil.Process()
        self._children: dict[int, _ChildProcess] = {}
        self._next_search_time = 0.0
        self._expected_pids: list[int] = []
        self._has_unknown_pid = False
        self._helpers: set[psutil.Process] = set()
        self._first_status_deadlines: dict[int, float] = {}  # by pid
        self._next_startup_update_time = 0.0
        self._has_added_startup_bytes = False
        self._scan_fault_bytes = TUNING.large_growth_bytes

    @property
    def has_children(self) -> bool:
        return bool(self._children or self._expected_pids)

    @property
    def copied_bytes(self) -> int:
        return sum(child.copied_bytes for child in self._children.values())

    def expect_child(self, pid: int | None) -> None:
        """Register a new child. `pid` is None in a fork hook; the library that forked reports it shortly after."""
        self._has_unknown_pid = pid is None
        if pid is not None and len(self._expected_pids) < MAX_PIDS_PER_READ:
            self._expected_pids.append(pid)

    def expect_status(self, pid: int) -> None:
        """Treat a spawned worker as starting until its monitor reports. Safe on any thread."""
        self._first_status_deadlines[pid] = self._budget.clock() + FIRST_STATUS_TIMEOUT_SECONDS

    def update_worker(self, pid: int, *, is_starting: bool, profiler_bytes: int, inherited_bytes: int | None) -> None:
        """Apply what the monitor inside a worker has reported."""
        if pid not in self._children:
            with suppress(psutil.Error):
                self._add_child(psutil.Process(pid))
        if child := self._children.get(pid):
            self._has_added_startup_bytes |= child.is_starting and not is_starting
            child.is_starting, child.profiler_bytes, child.has_reported = is_starting, profiler_bytes, True
            if inherited_bytes is not None and not child.copied_bytes:
                child.inherited_bytes = inherited_bytes

    @contextmanager
    def exclude_copied_pages(self) -> Iterator[None]:
        """Do not count the pages that become private to a forked child because the block writes to the parent's."""
        forked_children = [child for child in self._children.values() if child.inherited_bytes > 0]
        inherited_sizes = list(map(_read_inherited_bytes_if_alive, forked_children))
        yield
        for child, previous_bytes in zip(forked_children, inherited_sizes, strict=True):
            unshared_bytes = max(0, previous_bytes - _read_inherited_bytes_if_alive(child))
            child.unshared_bytes += unshared_bytes
            child.inherited_bytes -= unshared_bytes

    def pop_startup_flag(self) -> bool:
        """Return whether the total has gained the imports of a worker since the previous call."""
        has_added, self._has_added_startup_bytes = self._has_added_startup_bytes, False
        return has_added

    def read(self, *, exact: bool = False) -> tuple[int, int]:
        """Return the total private bytes of the children, and their number."""
        now = self._budget.clock()
        while self._expected_pids:
            with suppress(psutil.Error):
                self._add_child(psutil.Process(self._expected_pids.pop()))
        is_search_due = now >= self._next_search_time and self._budget.has_time(Activity.CHILD_SEARCH)
        if exact or self._has_unknown_pid or is_search_due:
            with self._budget.charge_time(Activity.CHILD_SEARCH):
                self._search_children()
            self._next_search_time = now + TUNING.max_timer_seconds
        if self._children and (exact or self._budget.has_time(Activity.CHILD_SCAN)):
            least_recently_checked = sorted(
                (child for child in self._children.values() if not child.copied_bytes),
                key=lambda child: child.checked_at,
            )
            for child in least_recently_checked[: MAX_PIDS_PER_READ if exact else 1]:
                child.checked_at = now
                with self._budget.charge_time(Activity.CHILD_SCAN), suppress(psutil.Error, OSError):
                    child.inherited_bytes = read_inherited_bytes(child.process.pid)
                    if _is_helper(child.process):  # it was found between its fork and its exec
                        del self._children[child.process.pid]
        for child in self._children.values():
            if sys.platform == "linux" and child.inherited_bytes >= TUNING.large_growth_bytes:
                with suppress(OSError):
                    self._follow_copied_pages(child)
        for pid, deadline in self._first_status_deadlines.copy().items():
            if pid in self._children and not self._children[pid].has_reported:
                self._children[pid].is_starting = now < deadline
            if now >= deadline:
                del self._first_status_deadlines[pid]
        # Imports are added in a few flagged samples, so that the others show the growth of running workers alone.
        adds_startup_bytes = exact or now >= self._next_startup_update_time
        if adds_startup_bytes:
            self._next_startup_update_time = now + 2 * TUNING.max_timer_seconds
        for pid, child in list(self._children.items()):
            try:
                resident_bytes = _get_anonymous_bytes(child.process.memory_info())
            except psutil.Error:
                resident_bytes = 0
            if not resident_bytes:
                del self._children[pid]
            elif adds_startup_bytes or not child.is_starting:
                self._has_added_startup_bytes |= child.is_starting
                excluded_bytes = child.inherited_bytes + child.profiler_bytes + child.unshared_bytes
                child.reported_bytes = max(0, resident_bytes + child.estimated_copy_bytes - excluded_bytes)
        return sum(child.reported_bytes for child in self._children.values()), len(self._children)

    def _follow_copied_pages(self, child: _ChildProcess) -> None:
        """Scan a forked child after enough page faults: copying a page changes no resident size, but is a fault.

        Temporary allocations fault too, so each scan that finds no copies makes the next one rarer.
        """
        fault_bytes = _read_fault_bytes(child.process.pid)
        new_fault_bytes = fault_bytes - child.scanned_fault_bytes
        interval_bytes = max(TUNING.min_growth_bytes, TUNING.size_error_fraction * child.copied_bytes)
        if new_fault_bytes < (interval_bytes if child.copied_bytes else self._scan_fault_bytes):
            child.estimated_copy_bytes = round(child.copy_fraction * new_fault_bytes)
            return
        previous_bytes, child.inherited_bytes = child.inherited_bytes, read_inherited_bytes(child.process.pid)
        child.scanned_fault_bytes, child.estimated_copy_bytes = fault_bytes, 0
        if (copied_bytes := previous_bytes - child.inherited_bytes) >= TUNING.size_error_fraction * new_fault_bytes:
            child.copied_bytes += copied_bytes
            child.copy_fraction = min(1.0, copied_bytes / new_fault_bytes)
        else:
            child.copied_bytes, child.copy_fraction = 0, 0.0
            self._scan_fault_bytes = round(self._scan_fault_bytes * TUNING.growth_ratio)

    def _search_children(self) -> None:
        """Add all descendant processes. This is slow: psutil reads a file for every process on the machine."""
        self._has_unknown_pid = False
        with suppress(psutil.Error):
            for process in self._process.children(recursive=True) if _has_potential_children() else ():
                self._add_child(process)

    def _add_child(self, process: psutil.Process) -> None:
        if process.pid in self._children or process in self._helpers:
            return
        with suppress(psutil.Error):
            if _is_helper(process):
                self._helpers.add(process)
                return
            parent = _get_fork_parent(process)
            inherited_bytes = (
                min(_get_anonymous_bytes(member.memory_info()) for member in (process, parent)) if parent else 0
            )
            self._children[process.pid] = _ChildProcess(process, inherited_bytes)


def read_inherited_bytes(pid: int) -> int:
    """Return the anonymous bytes that a process shares with others, minus the shared memory that only it maps.

    USS is unsuitable on Linux, where it includes the pages of mapped files.
    """
    if sys.platform != "linux":
        memory = psutil.Process(pid).memory_full_info()
        return _get_anonymous_bytes(memory) - int(memory.uss)
    inherited_kilobytes, pending = 0, b""
    # Read in blocks: the file is megabytes long for a process that has loaded a framework.
    with Path(f"/proc/{pid}/smaps").open("rb") as file:
        while block := file.read(8192):
            mappings, _, pending = (pending + block).rpartition(b"VmFlags:")
            for clean, dirty, anonymous in _MAPPING_SIZES.findall(mappings):
                inherited_kilobytes += max(0, int(anonymous) - int(clean) - int(dirty))
            for clean, dirty in _UNLINKED_SHARED_MEMORY.findall(mappings):
                inherited_kilobytes -= int(clean) + int(dirty)
    return inherited_kilobytes * 1024


def _read_inherited_bytes_if_alive(child: _ChildProcess) -> int:
    try:
        return read_inherited_bytes(child.process.pid)
    except (psutil.Error, OSError):
        return 0


def _read_fault_bytes(pid: int) -> int:
    """Return the size of the pages of all minor faults of a process."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return int(fields[_MINOR_FAULTS_INDEX]) * mmap.PAGESIZE


def _get_fork_parent(process: psutil.Process) -> psutil.Process | None:
    """Return the parent of a process that was forked and has not called exec."""
    parent = process.parent()
    return parent if parent and parent.cmdline() == process.cmdline() else None


def _is_helper(process: psutil.Process) -> bool:
    """Return whether `process` is a fork server or resource tracker. A server's worker has the same command line."""
    return any(map(_HELPER_COMMAND.search, process.cmdline())) and _get_fork_parent(process) is None


def _has_potential_children() -> bool:
    if hasattr(os, "waitid"):
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # WNOWAIT: the job still reaps the child
        except ChildProcessError:
            return False
    return True


def _get_anonymous_bytes(memory: object) -> int:
    return int(memory.rss - getattr(memory, "shared", 0))  # type: ignore[attr-defined]
