"""Collects the adapters' rules for heap traversals, and leaves out an adapter once it has failed in one."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fitprobe.adapters import images
from fitprobe.adapters.base import Adapter
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.recording.record_queue import RecordQueue
from fitprobe.tracefile.notes import Note, NoteCode


class TypeRegistryBuilder:
    def __init__(self, adapters: Iterable[Adapter], global_state_types: list[type], record_queue: RecordQueue) -> None:
        self._adapters, self._global_state_types, self._record_queue = adapters, global_state_types, record_queue
        self._failed_module_names: set[str] = set()

    def build_registry(self) -> TypeRegistry:
        registry = TypeRegistry(global_state_types=self._global_state_types.copy())
        for register_types in (images.register_types, *(adapter.register_types for adapter in self._adapters)):
            if register_types.__module__ not in self._failed_module_names:
                register_types(registry)
        return registry

    @contextmanager
    def disable_failing_adapter(self) -> Iterator[None]:
        """If the block raises, disable the adapter whose module is innermost in the traceback, and re-raise."""
        try:
            yield
        except Exception as error:
            adapter_names = {images.__name__, *(type(adapter).__module__ for adapter in self._adapters)}
            names = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
            if name := next((name for name in reversed(names) if name in adapter_names), None):
                self._failed_module_names.add(name)
                self._record_queue.enqueue_records(Note(NoteCode.ADAPTER_DISABLED, (name,)))
            raise
