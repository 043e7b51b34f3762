"""A shallow search of the user's variables. It takes a few milliseconds, whatever the size of the heap."""

from collections import deque
from itertools import chain, islice
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from fitprobe.heap import atomic
from fitprobe.heap.introspection import is_native
from fitprobe.runtime.user_code import UserCodeClassifier, iterate_frames

MAX_OBJECTS, MAX_ITEMS, MAX_DEPTH = 2_000, 64, 5
_IGNORED_TYPES = (type, ModuleType, FunctionType, MethodType, str, int, float, type(None))


def read_frame_variables(frame: FrameType) -> dict[str, Any]:
    """Return the local variables, with None for each numpy array."""
    [names], batch = atomic.read_variables([frame])
    return dict(zip(names, batch.objects, strict=True))


class UserObjects:
    """The objects near the variables of this thread's user frames. Nothing inside `leaf_types` is visited."""

    def __init__(self, user: UserCodeClassifier, leaf_types: tuple[type, ...] = ()) -> None:
        # Each has the number of objects that it stands for, since only the first items of a container are visited.
        self.objects: list[tuple[Any, float]] = []
        self._array_sizes: dict[int, float] = {}
        frames = [frame for frame in iterate_frames() if user.is_user_file(frame.f_code.co_filename)]
        pending = deque([(atomic.read_variables([*frames, *(frame.f_globals for frame in frames)])[1], 1.0, 0)])
        visited_ids: set[int] = set()
        while pending:
            batch, multiplicity, depth = pending.popleft()
            self._add_arrays(batch.arrays, multiplicity)
            for obj in batch.objects:
                if id(obj) in visited_ids or issubclass(type(obj), _IGNORED_TYPES) or len(visited_ids) >= MAX_OBJECTS:
                    continue
                visited_ids.add(id(obj))
                self.objects.append((obj, multiplicity))
                if depth < MAX_DEPTH and not issubclass(type(obj), leaf_types):
                    referents, scale = _read_referents(obj)
                    pending.append((referents, multiplicity * scale, depth + 1))

    @property
    def array_bytes(self) -> int:
        """The size of the numpy arrays that own their memory, or that a view keeps alive."""
        return round(sum(self._array_sizes.values()))

    def list_instances(self, base: type) -> list[Any]:
        return [obj for obj, _ in self.objects if issubclass(type(obj), base)]

    def _add_arrays(self, arrays: atomic.ArrayColumns, multiplicity: float) -> None:
        for address, size_bytes, base in zip(arrays.addresses, arrays.nbytes, arrays.bases, strict=True):
            if base is None:
                self._array_sizes.setdefault(address, size_bytes * multiplicity)
            elif type(base) is np.ndarray and base.base is None:
                self._array_sizes[id(base)] = base.nbytes


def _read_referents(obj: Any) -> tuple[atomic.Batch, float]:
    """Return the attributes or the first items of `obj`, and how many each stands for. None of its code runs."""
    cls = type(obj)
    if cls is list or cls is tuple or cls is dict:
        items = chain.from_iterable(map(dict.values, [obj]) if cls is dict else [obj])
        return atomic.Batch.read_iterable(islice(items, MAX_ITEMS)), max(1, len(obj) / MAX_ITEMS)
    is_plain_instance = not is_native(cls) and not issubclass(cls, (list, tuple, dict, set, deque))
    return atomic.read_referents([obj]) if is_plain_instance else atomic.Batch(), 1
