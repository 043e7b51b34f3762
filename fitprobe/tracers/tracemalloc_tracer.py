"""Uses tracemalloc to find the user's lines that made the surviving allocations."""

import ctypes
import sys
from _tracemalloc import _get_object_traceback, _get_traces
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fitprobe.heap import atomic, introspection
from fitprobe.heap.addresses import WORD_BYTES, get_addresses, get_type_addresses
from fitprobe.heap.resize_guard import delay_array_resize
from fitprobe.runtime.gc_control import pause_collector
from fitprobe.runtime.source_lines import build_location
from fitprobe.runtime.user_code import UserCodeClassifier, is_profiler_file
from fitprobe.tracefile.schema import Allocation
from fitprobe.tracers import tracemalloc_control

MAX_FRAMES = 24
MAX_LINES = 8
MAX_OBJECTS = 10_000
MAX_OVERHEAD_BYTES = 36_000_000

Frames = Sequence[tuple[str, int]]  # innermost first


class TracemallocTracer:
    tool = "tracemalloc"

    def __init__(self, classifier: UserCodeClassifier, target_type: str) -> None:
        """`target_type` is the type name of the objects that a retainer gains; their creation line is reported."""
        self._classifier, self._target_type = classifier, target_type
        self.lines: set[tuple[str, int]] = set()  # every user line on the stack of a surviving allocation
        tracemalloc_control.start(MAX_FRAMES)

    @staticmethod
    def is_possible() -> bool:
        return not tracemalloc_control.is_tracing()

    @staticmethod
    def get_required_bytes() -> int:
        """Return the memory for the traces, their copy as Python objects, and the lists of heap objects."""
        return 4 * MAX_OVERHEAD_BYTES + 16 * sys.getallocatedblocks()

    @staticmethod
    def is_full() -> bool:
        return tracemalloc_control.get_overhead_bytes() > MAX_OVERHEAD_BYTES

    def discard_state(self) -> None:
        tracemalloc_control.stop()

    def close(self) -> list[Allocation]:
        if not tracemalloc_control.is_started_by_profiler():
            return []
        try:
            with pause_collector(), delay_array_resize():  # a finalizer could release the GIL during the read
                creation_stacks = self._list_target_stacks()
            traces = _get_traces()
        finally:
            tracemalloc_control.stop()
        sizes: Counter[tuple[str, int]] = Counter()
        counts: Counter[tuple[str, int]] = Counter()
        lines_by_stack_id: dict[int, tuple[str, int] | None] = {}  # equal stacks are one object
        for _, size_bytes, frames, *_ in traces:
            if id(frames) not in lines_by_stack_id:
                lines_by_stack_id[id(frames)] = self._find_user_line(frames)
            if line := lines_by_stack_id[id(frames)]:
                sizes[line] += size_bytes
                counts[line] += 1
        creation_counts = Counter(filter(None, map(self._find_user_line, creation_stacks)))
        return [
            *(
                Allocation(build_location(*line), size_bytes, counts[line])
                for line, size_bytes in sizes.most_common(MAX_LINES)
            ),
            *(
                Allocation(build_location(*line), 0, count, made_type=self._target_type)
                for line, count in creation_counts.most_common(1)
            ),
        ]

    def _find_user_line(self, frames: Frames) -> tuple[str, int] | None:
        if is_profiler_file(frames[0][0]):
            return None
        lines = [frame for frame in frames if self._classifier.is_user_file(frame[0])]
        self.lines.update(lines)
        return lines[0] if lines else None

    def _list_target_stacks(self) -> list[Frames]:
        if not self._target_type:
            return []
        # Use bulk operations: one allocation per heap object would be traced too.
        objects = atomic.list_tracked_objects()
        types = get_type_addresses(get_addresses(objects))
        distinct_types, first_indexes = np.unique(types, return_index=True)
        is_target = [
            introspection.get_type_name(type(objects[index])) == self._target_type for index in first_indexes.tolist()
        ]
        newest_indexes = np.flatnonzero(np.isin(types, distinct_types[is_target]))[-MAX_OBJECTS:]
        return list(filter(None, (_get_allocation_stack(objects[index]) for index in newest_indexes.tolist())))


def _get_allocation_stack(obj: object) -> Frames | None:
    """Return the stack that allocated `obj`.

    Python 3.11 looks up an instance by the wrong address: it omits the two words of a managed dictionary.
    """
    if sys.version_info[:2] == (3, 11) and introspection.has_managed_dictionary(type(obj)):
        get_traceback = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_uint, ctypes.c_size_t)
        return get_traceback(("_PyTraceMalloc_GetTraceback", ctypes.pythonapi))(0, id(obj) - 4 * WORD_BYTES)  # type: ignore[no-any-return]
    return _get_object_traceback(obj)
