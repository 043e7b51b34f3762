"""Counts the graphs compiled from each function, for any compiler."""

import inspect
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from types import CodeType
from typing import Any

from msgspec import Struct, field

from fitprobe.runtime.source_names import is_source_name, redact_function_name
from fitprobe.tracefile.fields import Location
from fitprobe.tracefile.labels import ArgumentChange, ChangeKind
from fitprobe.tracefile.schema import Function

WARM_UP_TRACES = 3  # Keras traces a first fit this often: once more for new variables, once for the last batch
MAX_TRACKED_FUNCTIONS = 10_000

Signature = dict[str, tuple[tuple[ChangeKind, str], Hashable, Hashable, Hashable]]
"""Per argument: the kind and value type of a change in neither shape nor dtype, its shapes, its dtypes, and a hash
of everything that the graph is specialized on."""


class CompilationStats(Struct):
    key: int
    name: str
    compiler: str
    is_framework_code: bool = False
    trace_count: int = 0
    function_count: int = 0
    graph_count: int = 0
    estimated_bytes: int = 0
    constant_bytes: int = 0
    created_at: Location | None = None
    callers: Counter[Location] = field(default_factory=Counter)
    changes: Counter[ArgumentChange] = field(default_factory=Counter)
    signature: Signature = field(default_factory=dict)

    def record_signature(self, signature: Signature, code: CodeType | None) -> None:
        signature = {_redact_argument_name(name, code): value for name, value in signature.items()}
        for name, (category, shapes, dtypes, digest) in signature.items():
            if (previous := self.signature.get(name)) and previous[3] != digest:
                if previous[1] != shapes:
                    category = ChangeKind.SHAPE, ""
                elif previous[2] != dtypes:
                    category = ChangeKind.DTYPE, ""
                self.changes[ArgumentChange(name, *category)] += 1
        self.signature = signature


class CompilationTracker:
    def __init__(self, compiler: str) -> None:
        self._compiler = compiler
        self._stats_by_key: dict[Hashable, CompilationStats] = {}
        self._changed_stats: dict[int, CompilationStats] = {}

    def get_stats(self, key: Hashable, name: str, code: CodeType | None) -> CompilationStats:
        if key in self._stats_by_key:
            return self._stats_by_key[key]
        if len(self._stats_by_key) >= MAX_TRACKED_FUNCTIONS:
            key, name = None, "other functions"
        else:
            name = redact_function_name(name, code)
        return self._stats_by_key.setdefault(key, CompilationStats(len(self._stats_by_key), name, self._compiler))

    def add_graph(self, stats: CompilationStats, estimated_bytes: int, caller: Location | None) -> None:
        stats.trace_count += 1
        stats.graph_count += 1
        stats.estimated_bytes += estimated_bytes
        if caller:
            stats.callers[caller] += 1
        self._changed_stats[stats.key] = stats

    def remove_graph(self, stats: CompilationStats, estimated_bytes: int) -> None:
        stats.graph_count -= 1
        stats.estimated_bytes -= estimated_bytes
        self._changed_stats[stats.key] = stats

    def drain_records(self, sample_index: int) -> Iterator[Function]:
        while self._changed_stats:
            stats = self._changed_stats.popitem()[1]
            changes, callers = stats.changes.copy(), stats.callers.copy()
            yield Function(
                sample=sample_index,
                key=stats.key,
                name=stats.name,
                traces=stats.trace_count,
                functions=max(stats.function_count, 1),
                graphs=max(stats.graph_count, 0),
                estimate=max(stats.estimated_bytes, 0),
                constants=stats.constant_bytes,
                changing=tuple(
                    change for change, count in changes.most_common(3) if 3 * count >= stats.trace_count - 1
                ),
                called_at=callers.most_common(1)[0][0] if callers else None,
                made_at=stats.created_at,
                framework=stats.is_framework_code,
                compiler=stats.compiler,
            )


def _redact_argument_name(name: str, code: CodeType | None) -> str:
    """Return `name` if it is in source code, else "**", because the keys of `**keywords` can be data.

    The items of `*args` are named `args_0` or `args[0]`.
    """
    stem = re.sub(r"(_\d\d?|\[\d\d?\])$", "", name)
    filenames = [code.co_filename] if code else []
    is_parameter = code is not None and stem in code.co_varnames and not code.co_filename.startswith("<")
    return (
        name
        if is_parameter or stem == "args" or any(is_source_name(candidate, filenames) for candidate in (name, stem))
        else "**"
    )


def get_code(function: Any) -> CodeType | None:
    """Return the code object of `function`, or None.

    Decorators are unwrapped through plain functions only, because other callables are user-defined objects.
    """
    while True:
        if inspect.ismethod(function):
            function = function.__func__
        if not inspect.isfunction(function):
            return None
        if "__wrapped__" not in vars(function):
            return function.__code__
        function = vars(function)["__wrapped__"]
