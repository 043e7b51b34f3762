"""A removable import hook that invokes a callback after each of the given top-level modules is imported."""

import importlib.util
import random
import sys
import threading
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType


class PostImportHook:
    def __init__(self, names: Iterable[str], on_import: Callable[[ModuleType], None]) -> None:
        self._on_import = on_import
        self._pending_names = {name for name in names if sys.modules.get(name) is None}
        self._active_searches = threading.local()
        for name in names:
            if name not in self._pending_names:
                on_import(sys.modules[name])
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        self._pending_names.clear()
        # Assign a new list: an import in progress on another thread would skip a finder if the old list shrank.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._pending_names or vars(self._active_searches).get(name):
            return None
        vars(self._active_searches)[name] = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            del vars(self._active_searches)[name]
        if spec is None or spec.origin is None or spec.loader is None or not _can_wrap_loader(spec.loader):
            return spec
        loader, exec_module = spec.loader, spec.loader.exec_module

        def execute_and_notify(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            exec_module(module)
            if name in self._pending_names and module.__name__ == name:
                self._pending_names.remove(name)
                self._on_import(module)

        vars(loader)["exec_module"] = execute_and_notify
        return spec


def _can_wrap_loader(loader: object) -> bool:
    return not isinstance(loader, type) and hasattr(loader, "exec_module") and hasattr(loader, "__dict__")


def import_rich_preserving_random_state() -> None:
    """Import rich without advancing the global random generator, which the job may have seeded.

    `rich.style` draws a random number on import, and both the report and memray import it.
    """
    if "rich.style" in sys.modules:
        return
    original_getrandbits, random.getrandbits = random.getrandbits, random.Random().getrandbits
    try:
        importlib.import_module("rich.style")
    finally:
        random.getrandbits = original_getrandbits
