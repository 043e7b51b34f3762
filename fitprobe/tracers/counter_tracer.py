"""Finds the lines of user code during which native memory grows."""

import linecache
import re
import sys
import threading
from collections import Counter, defaultdict
from types import CodeType, FrameType, ModuleType

from fitprobe.collectors import malloc
from fitprobe.collectors.process_memory import ProcessMemory
from fitprobe.runtime.libraries import describe_library_file, describe_module
from fitprobe.runtime.source_lines import build_location
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.fields import LibraryFile
from fitprobe.tracefile.schema import Allocation
from fitprobe.tracers import tracemalloc_control
from fitprobe.tracers.line_tracer import Line, LineEventTracer
from fitprobe.units import KB, MB

if sys.platform == "linux":
    import resource

MAX_LINES = 8
MIN_LINE_GROWTH_BYTES = 16 * KB


class CounterTracer(LineEventTracer):
    """Reads the memory counters between lines. This detects what memray misses, such as `malloc` through ctypes."""

    tool = "counters"

    def __init__(self, classifier: UserCodeClassifier) -> None:
        self._classifier, self._process = classifier, ProcessMemory()
        self._current_lines: dict[int, Line] = {}  # by thread id
        foreground_threads = (threading.current_thread(), threading.main_thread())
        self._background_fault_counts: dict[int | None, int | None] = {
            thread.ident: None for thread in threading.enumerate() if thread not in foreground_threads
        }
        self._malloc_growth: Counter[Line] = Counter()
        self._resident_growth: Counter[Line] = Counter()
        self._called_files: dict[Line, Counter[str]] = defaultdict(Counter)
        self._named_modules: dict[Line, list[str]] = {}
        self._counters = self._read_counters()
        tracemalloc_control.start(frames=1)
        super().__init__()

    @staticmethod
    def is_possible() -> bool:
        return LineEventTracer.is_possible() and not tracemalloc_control.is_tracing()

    @staticmethod
    def get_required_bytes() -> int:
        return 100 * MB  # for tracemalloc's table of the job's allocations

    @property
    def has_results(self) -> bool:
        """Whether a line that has ended has left memory behind."""
        sizes = (*self._malloc_growth.copy().values(), *self._resident_growth.copy().values())
        return max(sizes, default=0) >= MIN_LINE_GROWTH_BYTES

    def discard_state(self) -> None:
        super().discard_state()
        tracemalloc_control.stop()
        self._process.close()

    def close(self) -> list[Allocation]:
        owns_tracemalloc = tracemalloc_control.is_started_by_profiler()
        super().close()
        if not owns_tracemalloc:
            return []
        malloc_growth, resident_growth = self._malloc_growth.copy(), self._resident_growth.copy()
        growth = malloc_growth if malloc_growth.total() >= resident_growth.total() / 2 else resident_growth
        return [
            Allocation(build_location(*line), growth_bytes, 0, library=self._find_library(line))
            for line, growth_bytes in growth.most_common(MAX_LINES)
            if growth_bytes >= MIN_LINE_GROWTH_BYTES
        ]

    def _is_target(self, code: CodeType) -> bool:
        return self._classifier.is_user_file(code.co_filename)

    def _should_trace(self, code: CodeType) -> bool:
        """Also count the library functions that each line runs."""
        is_target = super()._should_trace(code)
        if not is_target and (line := self._current_lines.get(threading.get_ident())):
            self._called_files[line][code.co_filename] += 1
        return is_target

    def _find_library(self, line: Line) -> LibraryFile | None:
        """Return the library whose functions the line ran most often or, if they are all native, that it names."""
        called = (describe_library_file(filename) for filename, _ in self._called_files[line].copy().most_common())
        named = map(describe_module, self._named_modules.get(line, ()))
        library = next(filter(None, (*called, *named)), None)
        return library and LibraryFile(library.name, library.version)

    def _handle_event(self, frame: FrameType, event: str) -> None:
        thread_id = threading.get_ident()
        previous_line = self._current_lines.pop(thread_id, None)
        if not self._is_idle_background_thread(thread_id):
            previous_counters, self._counters = self._counters, self._read_counters()
            # Growth before a thread's first line is discarded, not attributed to a line that blocks in another thread.
            if previous_line:
                self._malloc_growth[previous_line] += self._counters[0] - previous_counters[0]
                self._resident_growth[previous_line] += self._counters[1] - previous_counters[1]
        current_frame = self._find_user_frame(frame.f_back) if event == "return" else frame
        if current_frame is not None:
            line = self._current_lines[thread_id] = current_frame.f_code.co_filename, current_frame.f_lineno or 0
            if line not in self._named_modules:
                values = map(current_frame.f_globals.get, re.findall(r"(?<![\w.])(\w+)\.", linecache.getline(*line)))
                self._named_modules[line] = [value.__name__ for value in values if type(value) is ModuleType]

    def _is_idle_background_thread(self, thread_id: int) -> bool:
        """Return whether the thread predates the tracer and has had no page fault since its previous event.

        The counters are process-wide, so a polling thread would otherwise be charged with other threads' growth.
        """
        if thread_id not in self._background_fault_counts:
            return False
        previous_count = self._background_fault_counts[thread_id]
        fault_count = self._background_fault_counts[thread_id] = _read_thread_fault_count()
        return previous_count in (None, fault_count)

    def _read_counters(self) -> tuple[int, int]:
        """Return malloc and resident bytes minus Python's and numpy's, so that temporary arrays do not count."""
        python_bytes = tracemalloc_control.get_traced_bytes() + tracemalloc_control.get_overhead_bytes()
        return malloc.read_malloc_usage()[0] - python_bytes, self._process.read()[0] - python_bytes


def _read_thread_fault_count() -> int:
    """Return the minor page faults of the current thread, or 0 where the system has no per-thread count."""
    if sys.platform == "linux":
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    return 0
