"""Names the library that a source file belongs to."""

import functools
import os
import sys
from contextlib import suppress

from fitprobe.runtime.installed_packages import find_installation_directory, is_installed_library
from fitprobe.runtime.user_code import get_module_globals, is_profiler_file
from fitprobe.tracefile.fields import LibraryFile


@functools.lru_cache(maxsize=1024)
def describe_library_file(filename: str) -> LibraryFile | None:
    """Return None for user code, the standard library and fitprobe."""
    if is_profiler_file(filename) or not is_installed_library(filename):
        return None
    relative_path = filename.removeprefix(find_installation_directory(filename))
    name = relative_path.partition(os.sep)[0].partition(".")[0]
    return LibraryFile(name, _get_version(name), relative_path)


def describe_module(name: str) -> LibraryFile | None:
    filename = get_module_globals(sys.modules.get(name)).get("__file__")
    return describe_library_file(filename) if type(filename) is str else None


@functools.cache
def _get_version(package: str) -> str:
    version = get_module_globals(sys.modules.get(package)).get("__version__")
    if issubclass(type(version), str):
        return str.__str__(version)
    from importlib import metadata

    with suppress(ImportError, OSError, KeyError):
        return metadata.version(package) or ""
    return ""
