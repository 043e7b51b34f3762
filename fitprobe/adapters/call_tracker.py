"""Tracks which threads are inside a framework call. Only the outermost call counts as a step."""

from collections.abc import Sequence
from threading import get_ident

from msgspec import Struct

from fitprobe.tracefile.steps import Step

NamedShapes = Sequence[tuple[str, tuple[int, ...]]]


class Call(Struct):
    """A context manager that registers itself as the current thread's call."""

    by_thread: dict[int, "Call"]
    step: Step | None = None
    arrays: NamedShapes = ()  # the parameter name and shape of each array argument

    def __enter__(self) -> None:
        self.by_thread[get_ident()] = self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self.by_thread.pop(get_ident(), None)


class CallTracker:
    def __init__(self) -> None:
        self.by_thread: dict[int, Call] = {}
        self.short_call = Call(self.by_thread)
        self.compiling_threads: set[int] = set()  # a compilation has temporaries as a call does, but is no step

    @property
    def current(self) -> Call | None:
        return self.by_thread.get(get_ident())

    @property
    def is_any_running(self) -> bool:
        return bool(self.by_thread or self.compiling_threads)

    def create_call(self, step: Step, arrays: NamedShapes) -> Call:
        return Call(self.by_thread, step, arrays)
