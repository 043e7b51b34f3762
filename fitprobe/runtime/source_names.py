"""Distinguishes names from data: a name is an identifier or a complete string literal in source code.

All user source is indexed, but only those library files that a caller passes. An index is a sorted array of hashes,
so it takes 8 bytes per name and stores no text.
"""

import bisect
import functools
import linecache
import operator
import os
import re
import sys
import threading
import tokenize
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from fitprobe.runtime.user_code import (
    get_innermost_frames,
    get_module_globals,
    is_user_file,
    iterate_frames,
    seen_user_files,
)

MAX_NAME_LENGTH = 64
MAX_INDEXED_FILES = 256
REDACTED_NAME = "*"

# Not `tokenize`, which is several times slower, inside a snapshot. The two differ only in f-strings: here the
# fields are skipped, and a literal nested in the same quotes is read as identifiers.
_TOKEN_PATTERN = re.compile(
    r"""\w++|\#.*+"""
    r"""|'''(?:[^'\\]++|\\[\s\S]|'(?!''))*+'''|\"\"\"(?:[^"\\]++|\\[\s\S]|"(?!""))*+\"\"\""""
    r"""|'(?:[^'\\\n]++|\\[\s\S])*+'?|"(?:[^"\\\n]++|\\[\s\S])*+"?"""
)


class _NameIndex:
    """An append-only index of user names, so a name displayed in one snapshot is displayed in all later ones.

    It also owns the cache of library files, because snapshots exclude what instances of fitprobe's classes reference.
    """

    def __init__(self) -> None:
        self.index_file = functools.lru_cache(maxsize=MAX_INDEXED_FILES)(_index_file)
        self._hashes = array("q")
        self._versions: dict[object, int] = {}
        self._source_counts = (0, 0, 0)
        self._searches_modules = True

    def has_user_name(self, name: str) -> bool:
        if _has_hash(self._hashes, name):
            return True
        if self._source_counts == _count_sources():
            return False
        self.refresh_names()
        return _has_hash(self._hashes, name)

    def disable_module_search(self) -> None:
        """Index only `seen_user_files` and cells: a forked worker would copy the pages of all modules."""
        self._searches_modules = False

    def refresh_names(self) -> None:
        source_counts = _count_sources()
        modules = sys.modules.copy() if self._searches_modules else {}
        module_files = (get_module_globals(module).get("__file__") for module in modules.values())
        cell_files = (filename for filename in linecache.cache.copy() if _get_cell_lines(filename))
        filenames = {name for name in (*module_files, *cell_files) if type(name) is str and is_user_file(name)}
        for filename in filenames | seen_user_files:
            version = 0
            with suppress(OSError, ValueError):
                version = os.stat(filename).st_mtime_ns
            if self._versions.get(filename) != version:
                self.add_names(_scan_names(_read_source(filename)))
                self._versions[filename] = version
        # From Python 3.13, the statements of the interactive interpreter.
        for key, entry in getattr(linecache, "_interactive_cache", {}).copy().items():
            if key not in self._versions:
                self.add_names(_scan_names("".join(entry[2])))
                self._versions[key] = 0
        for code in _find_main_code():
            self.add_names(_list_code_names(code))
        self._source_counts = source_counts

    def add_names(self, names: Iterable[str]) -> None:
        for name in names:
            if not _has_hash(self._hashes, name):
                bisect.insort(self._hashes, hash(name))


def is_source_name(name: object, filenames: Iterable[str] = ()) -> bool:
    """Return whether `name` is an identifier or string literal in one of `filenames` or in the user's source."""
    if type(name) is not str or not 0 < len(name) <= MAX_NAME_LENGTH:
        return False
    return any(is_name_in_file(name, filename) for filename in filenames) or _index.has_user_name(name)


def is_name_in_file(name: str, filename: str) -> bool:
    return _has_hash(_index.index_file(filename), name)


def redact_code_name(name: str, code: CodeType) -> str:
    """Return a function or variable name of `code`, or `REDACTED_NAME` if generated code has data as that name."""
    is_generated = code.co_filename.startswith("<") and not code.co_filename.startswith(("<frozen ", "<dynamic-code>"))
    return name if not is_generated or name.startswith("<") or is_source_name(name) else REDACTED_NAME


def redact_function_name(name: str, code: CodeType | None) -> str:
    """Return `name`, which `__name__` can set to any data, or else the name in the definition of `code`."""
    if code is None:
        return name if is_source_name(name) else "<function>"
    is_alias = name != code.co_name and is_source_name(name, [code.co_filename])
    return name if is_alias else redact_code_name(code.co_name, code)


def redact_module_name(name: str, namespace: dict[str, Any] | None = None) -> str:
    """Replace each part of a dotted `name` that is neither the name of the module's file nor in source code."""
    if name in sys.builtin_module_names or name in sys.stdlib_module_names or name == "__main__":
        return name
    filename = (get_module_globals(sys.modules.get(name)) if namespace is None else namespace).get("__file__")
    package, _, last_part = name.rpartition(".")
    if type(filename) is str and any(
        os.sep + name.replace(".", os.sep) + suffix in filename for suffix in (os.sep, ".")
    ):
        return name
    is_file_name = type(filename) is str and os.path.basename(filename).startswith(f"{last_part}.")
    last_part = last_part if is_file_name or is_source_name(last_part) else "<module>"
    return f"{redact_module_name(package)}.{last_part}" if package else last_part


def list_code_strings(code: CodeType) -> Iterator[str]:
    """Yield the string constants of `code` and of the code nested in it."""
    pending = list(code.co_consts)
    while pending:
        constant = pending.pop()
        if type(constant) is str:
            yield constant
        elif type(constant) in (tuple, frozenset):
            pending += constant
        elif type(constant) is CodeType:
            pending += constant.co_consts


def _list_code_names(code: CodeType) -> Iterator[str]:
    pending = [code]
    while pending:
        nested_code = pending.pop()
        yield from (nested_code.co_name, *nested_code.co_names, *nested_code.co_varnames, *nested_code.co_cellvars)
        pending += [constant for constant in nested_code.co_consts if type(constant) is CodeType]
    if code.co_filename.startswith("<"):  # a file is scanned instead, since the compiler joins constants
        yield from list_code_strings(code)


def _find_main_code() -> Iterator[CodeType]:
    """Yield code whose source may be unreadable: that of `python -c`, of standard input, or of an edited script."""
    for frame in iterate_frames(get_innermost_frames().get(threading.main_thread().ident or 0)):
        if is_user_file(frame.f_code.co_filename) or (frame.f_back is None and frame.f_code.co_filename == "<string>"):
            yield frame.f_code


def _count_sources() -> tuple[int, int, int]:
    return len(sys.modules), len(linecache.cache), len(seen_user_files)


def _has_hash(hashes: "array[int]", name: str) -> bool:
    index = bisect.bisect_left(hashes, value := hash(name))
    return index < len(hashes) and hashes[index] == value


def _index_file(filename: str) -> "array[int]":
    return array("q", sorted(map(hash, _scan_names(_read_source(filename)))))


def _scan_names(source: str) -> Iterator[str]:
    for token in set(map(operator.itemgetter(0), _TOKEN_PATTERN.finditer(source))):
        if token[0] in "'\"":
            yield token.strip(token[0])
        elif token.isidentifier():
            yield token


def _get_cell_lines(filename: str) -> list[str]:
    """Return the lines of an IPython cell, which `linecache` stores with no modification time, or an empty list."""
    entry: Any = linecache.cache.get(filename, ())
    return entry[2] if len(entry) == 4 and entry[1] is None else []


def _read_source(filename: str) -> str:
    """Return the source text, or "" if it is unreadable. `linecache.getlines` would keep every file in memory."""
    if lines := _get_cell_lines(filename):
        return "".join(lines)
    if os.path.isfile(filename) and not filename.endswith((".so", ".pyd", ".pyc")):
        with suppress(OSError, SyntaxError, ValueError), tokenize.open(filename) as file:
            return file.read()
    return ""


_index = _NameIndex()
add_source_names = _index.add_names
refresh_user_names = _index.refresh_names
disable_module_search = _index.disable_module_search
