"""fitprobe's background thread, which samples the job between hook calls and runs the memory-intensive tasks.

glibc gives each thread its own arena, so these tasks leave no free blocks in the job's arena. The job would reuse
such blocks without any growth in resident memory.
"""

import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from fitprobe.runtime import fork_hooks
from fitprobe.runtime.installed_packages import is_installed_library
from fitprobe.runtime.resource_limits import read_resource_limits
from fitprobe.runtime.signals import block_signals, is_main_thread
from fitprobe.runtime.tuning import TUNING
from fitprobe.runtime.user_code import get_innermost_frames, iterate_frames
from fitprobe.units import MB

FORK_TIMEOUT_SECONDS = 10
# A thread reserves 72 MB for its stack and malloc arena. That may be a tenth of what `RLIMIT_AS` leaves the job.
MIN_ADDRESS_SPACE_BYTES = 720 * MB


class _ThreadState(threading.local):
    is_background = False


_thread_state = _ThreadState()


def is_background_thread() -> bool:
    return _thread_state.is_background


class _Task:
    """Signals completion through a queue: a `threading.Event` can stay locked when a signal handler raises."""

    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function
        self.is_done = False
        self.done_queue: queue.SimpleQueue[None] = queue.SimpleQueue()


def get_sampling_interval(age_seconds: float) -> float:
    return min(
        max(age_seconds * TUNING.backoff_fraction / TUNING.outlier_ratio, TUNING.min_timer_seconds),
        TUNING.max_timer_seconds,
    )


class BackgroundThread:
    def __init__(
        self, on_timeout: Callable[[], None], *, get_interval: Callable[[float], float] = get_sampling_interval
    ) -> None:
        """`get_interval` maps the seconds since `start` to the seconds until the next call of `on_timeout`."""
        self.interval = TUNING.min_timer_seconds
        self._on_timeout, self._get_interval = on_timeout, get_interval
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._thread = threading.Thread()
        self._started_at = self._deadline = 0.0
        self._has_user_profiler = self._is_stopped = False

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        """Start the thread, unless the address space is too small for it."""
        if any(limit.headroom_bytes < MIN_ADDRESS_SPACE_BYTES for limit in read_resource_limits()):
            return
        # Profile hooks are per thread, and a tracer started on the background thread must detect the job's hook.
        self._has_user_profiler = sys.getprofile() is not None
        self._started_at = time.perf_counter()
        self._schedule_next_call()
        self._start_thread()
        fork_hooks.before_fork_hooks.insert(0, self._pause_for_fork)
        fork_hooks.child_hooks.append(self._remove_fork_hooks)

    def run_task(self, function: Callable[[], None]) -> None:
        """Call `function` on the background thread, if that is running, and wait for it. `function` must not raise."""
        if threading.get_ident() == self._thread.ident or not self.is_running:
            return function()
        task = _Task(function)
        self._tasks.put(task)
        try:
            self._wait_for_task(task)
        finally:
            # Even if a signal handler raises, the job must not resume while a snapshot references its objects.
            self._wait_for_task(task)

    def submit_task(self, function: Callable[[], None]) -> None:
        """Like `run_task`, without waiting. The thread must be running."""
        self._tasks.put(_Task(function))

    def stop(self) -> None:
        self._remove_fork_hooks()
        self._stop_thread(None)

    def _remove_fork_hooks(self) -> None:
        self._is_stopped = True
        with suppress(ValueError):
            fork_hooks.before_fork_hooks.remove(self._pause_for_fork)
            fork_hooks.child_hooks.remove(self._remove_fork_hooks)

    def _start_thread(self) -> None:
        self._tasks = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run_tasks, args=[self._tasks], name="fitprobe", daemon=True)
        vars(self._thread)["has_user_profiler"] = self._has_user_profiler
        with block_signals():
            self._thread.start()

    def _stop_thread(self, timeout_seconds: float | None) -> None:
        self._tasks.put(None)
        if self.is_running and threading.get_ident() != self._thread.ident:
            self._thread.join(timeout_seconds)
            # `join` returns before the kernel removes the thread from the count that `os.fork` reads.
            while not self.is_running and os.path.exists(f"/proc/self/task/{self._thread.native_id}"):
                time.sleep(0.0001)

    def _pause_for_fork(self, after_fork: ExitStack) -> None:
        """Stop the thread until the fork ends, because `os.fork` warns in a multi-threaded process."""
        if is_main_thread():
            after_fork.callback(self._resume_after_fork)
            self._stop_thread(FORK_TIMEOUT_SECONDS)

    def _resume_after_fork(self) -> None:
        with suppress(RuntimeError):  # the interpreter is shutting down, or the limit on threads is reached
            if not self._is_stopped:
                self._start_thread()

    def _wait_for_task(self, task: _Task) -> None:
        while not task.is_done and self.is_running:
            with suppress(queue.Empty):
                task.done_queue.get(timeout=1)

    def _run_tasks(self, tasks: "queue.SimpleQueue[_Task | None]") -> None:
        _thread_state.is_background = True
        while self._run_next_task(tasks):
            self._schedule_next_call()

    def _schedule_next_call(self) -> None:
        """Set the next deadline. It persists across thread restarts, so a job that forks often is still sampled."""
        now = time.perf_counter()
        self.interval = self._get_interval(now - self._started_at)
        self._deadline = now + self.interval

    def _run_next_task(self, tasks: "queue.SimpleQueue[_Task | None]") -> bool:
        try:
            task = tasks.get(timeout=max(0.0, self._deadline - time.perf_counter()))
        except queue.Empty:
            task = _Task(self._on_timeout)
        if task is not None:
            task.function()
            task.is_done = True
            task.done_queue.put(None)
        return task is not None


def is_importing() -> bool:
    """Return whether the main thread is importing an installed library."""
    innermost_frame = get_innermost_frames().get(threading.main_thread().ident or 0)
    filenames = [
        frame.f_code.co_filename for frame in iterate_frames(innermost_frame) if frame.f_code.co_name == "<module>"
    ]
    return any(is_installed_library(filename) for filename in filenames[:-1] if not filename.endswith("__main__.py"))
