"""Classifies source files as user code, library code or fitprobe's code."""

import functools
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from fitprobe.runtime.installed_packages import is_installed_library
from fitprobe.runtime.source_lines import build_location
from fitprobe.tracefile.fields import Location

_PROFILER_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB_DIRECTORIES = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep)
_SCRIPTS_DIRECTORY = sysconfig.get_path("scripts")  # of console scripts
_INTERACTIVE_PREFIXES = ("<stdin>", "<ipython-input", "<python-input")
_read_module_dictionary = vars(ModuleType)["__dict__"].__get__

seen_user_files: set[str] = set()
"""The files that any classifier has identified as user code, including those that no module was loaded from."""


def is_profiler_file(filename: str) -> bool:
    return filename.startswith(_PROFILER_DIRECTORY)


def is_user_file(filename: str, user_packages: tuple[str, ...] = ()) -> bool:
    """`user_packages` are the directories of installed packages that count as the user's."""
    if filename.startswith("<"):
        return filename.startswith(_INTERACTIVE_PREFIXES)
    is_compiled = filename.endswith((".pyx", ".pxi", ".so", ".pyd"))
    if is_compiled or is_profiler_file(filename) or "__autograph_generated" in filename:
        return False
    return not _is_library_file(filename) or filename.startswith(user_packages)


@functools.cache
def _is_library_file(filename: str) -> bool:
    is_standard = filename.startswith(_STDLIB_DIRECTORIES) and "-packages" not in filename
    return is_standard or os.path.dirname(filename) == _SCRIPTS_DIRECTORY or is_installed_library(filename)


def get_module_globals(module: object) -> dict[str, Any]:
    """Return the `__dict__` of `module` without an attribute lookup, which can make a lazy module import something."""
    return _read_module_dictionary(module) if type.__subclasscheck__(ModuleType, type(module)) else {}


class UserCodeClassifier:
    def __init__(self, caller: FrameType | None = None) -> None:
        """The package of the `caller` frame counts as user code, even if it is installed in site-packages."""
        self._is_user_by_filename: dict[str, bool] = {}
        self.build_location = functools.lru_cache(maxsize=256)(build_location)
        package = sys.modules.get(str(caller.f_globals.get("__name__")).partition(".")[0]) if caller else None
        is_test_runner = package is not None and package.__name__ in ("pluggy", "_pytest", "contextlib", "fitprobe")
        directories = [] if package is None or is_test_runner else vars(package).get("__path__", [])
        self.package_directories = tuple(directory + os.sep for directory in directories)

    def is_user_file(self, filename: str) -> bool:
        is_user = self._is_user_by_filename.get(filename)
        if is_user is None:
            is_user = self._is_user_by_filename[filename] = is_user_file(filename, self.package_directories)
            if is_user:
                seen_user_files.add(filename)
        return is_user

    def is_user_module(self, namespace: dict[str, Any]) -> bool:
        filename = namespace.get("__file__")
        return type(filename) is str and self.is_user_file(filename)

    def list_files(self) -> list[str]:
        """Return the files classified as user code so far."""
        return [filename for filename, is_user in self._is_user_by_filename.copy().items() if is_user]

    def find_calling_line(self, innermost_frame: FrameType | None = None) -> Location | None:
        """Return the innermost line of user code on a stack, by default the current thread's."""
        for frame in iterate_frames(innermost_frame):
            if self.is_user_file(frame.f_code.co_filename):
                return self.build_location(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        return None


def get_innermost_frames() -> dict[int, FrameType]:
    """Return each thread's frame by its id. For this thread it is the frame that called the caller.

    A frame that refers to itself through a local would outlive its call, and so would the locals of its callers.
    """
    return sys._current_frames() | {threading.get_ident(): sys._getframe(2)}


def iterate_frames(innermost_frame: FrameType | None = None) -> Iterator[FrameType]:
    frame = innermost_frame or sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back  # type: ignore[assignment]
