"""The roots of retainer paths: active frames and modules, with user code preferred to libraries."""

import re
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any

from msgspec.structs import replace

from fitprobe.heap import atomic, introspection
from fitprobe.heap.addresses import get_addresses
from fitprobe.heap.graph import GraphBuilder, TraversalFilter
from fitprobe.runtime.libraries import describe_library_file
from fitprobe.runtime.source_names import is_source_name, redact_code_name, redact_module_name, refresh_user_names
from fitprobe.runtime.user_code import (
    UserCodeClassifier,
    get_innermost_frames,
    get_module_globals,
    is_profiler_file,
    iterate_frames,
)
from fitprobe.tracefile.edges import Edge, EdgeKind
from fitprobe.tracefile.fields import LibraryFile
from fitprobe.tracefile.schema import RootKind

# IPython binds each result to several of these names; `Out` is the one to report.
_SHELL_ALIASES = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|_[oid]h|get_ipython|exit|quit|__\w+__")
_INTERPRETER_GLOBALS = re.compile(r"In|Out|_{1,3}|_i{1,3}|_i?\d{1,4}|_[oid]h|__builtins__|__doc__")
_RERUN_SUFFIX = " (run again)"
_STORED_TRACEBACKS = ("last_traceback", "last_value", "last_exc")


@dataclass(frozen=True, slots=True)
class Root:
    edge: Edge
    node: int
    origin: RootKind
    library: LibraryFile | None = None  # of the function that has this local
    caller: tuple[str, int, str] | None = None  # the user's file, line and function that called it


@dataclass(frozen=True)
class Roots:
    named: list[Root]  # in order of preference
    namespaces: list[int]  # the nodes of all modules' dictionaries
    user_modules: frozenset[str]


def add_roots(
    builder: GraphBuilder,
    classifier: UserCodeClassifier,
    named_objects: Mapping[str, object],
    library_objects: Mapping[str, object],
    *,
    include_libraries: bool,
) -> Roots:
    """Add the roots to `builder`. Without `include_libraries`, it skips module namespaces and library classes."""
    modules = {name: get_module_globals(module) for name, module in builder.get_modules().items() if type(name) is str}
    user_namespaces = {
        name: module_globals
        for name, module_globals in modules.items()
        if name == "__main__" or classifier.is_user_module(module_globals)
    }
    user_namespaces.pop("__mp_main__", None)  # an alias of `__main__`
    frames = list(_iterate_active_frames())
    # Code run by runpy or exec has globals that no module owns.
    frame_globals = [frame.f_globals for frame in frames if classifier.is_user_file(frame.f_code.co_filename)]
    for namespace in (*_find_spawned_script_globals(modules.get("__main__", {})), *frame_globals):
        if not any(namespace is module_globals for module_globals in user_namespaces.values()):
            name = namespace.get("__name__")
            name = name if type(name) is str else "globals"
            user_namespaces[name if name not in user_namespaces else name + _RERUN_SUFFIX] = namespace
    frames = [frame for frame in frames if atomic.has_readable_locals(frame.f_code)]

    refresh_user_names()

    # The first item is the edge to a variable of the scope, without its name.
    scopes: list[tuple[Edge, RootKind, CodeType | None, FrameType | dict[str, Any]]] = []
    for name, module_globals in user_namespaces.items():
        is_main = name.removesuffix(_RERUN_SUFFIX) in introspection.MAIN_MODULES
        scopes.append(
            (
                Edge(EdgeKind.GLOBAL, module="" if is_main else _format_module(name, module_globals)),
                RootKind.USER,
                None,
                module_globals,
            )
        )
    for frame in frames:
        code = frame.f_code
        origin = RootKind.USER if classifier.is_user_file(code.co_filename) else RootKind.LIBRARY_CALL
        scopes.append((Edge(EdgeKind.LOCAL, function=redact_code_name(code.co_name, code)), origin, code, frame))
    extra_roots, tracebacks = (
        dict(named_objects),
        {name: vars(sys)[name] for name in _STORED_TRACEBACKS if name in vars(sys)},
    )
    scopes.append((Edge(EdgeKind.GLOBAL), RootKind.USER, None, extra_roots))
    scopes.append((Edge(EdgeKind.GLOBAL, module="sys"), RootKind.USER, None, tracebacks))

    all_namespaces, user_modules = modules | user_namespaces, frozenset(user_namespaces) | introspection.MAIN_MODULES
    if not include_libraries:
        builder.set_filter(_build_library_filter(list(all_namespaces.values()), user_modules))
    calls_by_frame = {
        id(frame): (describe_library_file(frame.f_code.co_filename), _find_user_caller(frame, classifier))
        for frame in frames
        if not classifier.is_user_file(frame.f_code.co_filename)
    }
    names, values = atomic.read_variables([scope for *_, scope in scopes])
    nodes = iter(builder.add_batch(values).tolist())
    named_roots = [
        Root(
            replace(edge, name=name if scope is extra_roots or scope is tracebacks else _redact_variable(name, code)),
            node,
            RootKind.LIBRARY if _is_low_priority_name(name, origin, code) else origin,
            *calls_by_frame.get(id(scope), ()),
        )
        for (edge, origin, code, scope), keys in zip(scopes, names, strict=True)
        for name, node in zip(keys, nodes, strict=False)
        if type(name) is str
    ]
    library_nodes = builder.add_batch(atomic.Batch(list(library_objects.values()))).tolist()
    named_roots += [
        Root(Edge(EdgeKind.MODULE, name), node, RootKind.USER)
        for name, node in zip(library_objects, library_nodes, strict=True)
    ]
    namespaces = builder.add_batch(atomic.Batch(list(all_namespaces.values()))).tolist()
    if include_libraries:
        named_roots += [
            Root(Edge(EdgeKind.MODULE, _format_module(name, module_globals)), node, RootKind.LIBRARY)
            for (name, module_globals), node in zip(all_namespaces.items(), namespaces, strict=True)
        ]
    return Roots(named_roots, namespaces, user_modules)


def _find_user_caller(frame: FrameType, classifier: UserCodeClassifier) -> tuple[str, int, str] | None:
    for caller in iterate_frames(frame):
        if classifier.is_user_file(caller.f_code.co_filename):
            return caller.f_code.co_filename, caller.f_lineno or 0, caller.f_code.co_name
    return None


def _find_spawned_script_globals(main_globals: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the globals of the script's functions in a spawn or forkserver worker.

    multiprocessing runs the script in a temporary module, and `__main__` is only a copy of its initial globals.
    """
    if main_globals.get("__name__") != "__mp_main__":
        return
    for value in atomic.read_variables([main_globals])[1].objects:
        is_class = introspection.is_instance(value, type)
        for member in list(introspection.get_namespace(value).values()) if is_class else [value]:
            if type(member) is FunctionType and member.__globals__.get("__name__") == "__mp_main__":
                yield member.__globals__


def _format_module(key: str, namespace: dict[str, Any]) -> str:
    name = key.removesuffix(_RERUN_SUFFIX)
    return redact_module_name(name, namespace) + key.removeprefix(name)


def _redact_variable(name: str, code: CodeType | None) -> str:
    """`code` is None for a global variable, whose redacted name is empty."""
    if code is not None:
        return redact_code_name(name, code)
    return name if _INTERPRETER_GLOBALS.fullmatch(name) or (name.isidentifier() and is_source_name(name)) else ""


def _is_low_priority_name(name: str, origin: RootKind, code: CodeType | None) -> bool:
    if origin is RootKind.LIBRARY_CALL:
        return name in ("args", "kwargs")  # of a decorator; the function that it wraps has better names
    return code is None and _SHELL_ALIASES.fullmatch(name) is not None


def _build_library_filter(namespaces: list[dict[str, Any]], user_modules: frozenset[str]) -> TraversalFilter:
    return TraversalFilter(
        get_addresses(namespaces), lambda cls: introspection.get_module_name(cls) not in user_modules
    )


def _iterate_active_frames() -> Iterator[FrameType]:
    """Yield the active frames, main thread and outermost first, because their variables live longest."""
    innermost_frames = get_innermost_frames()
    for thread_id in sorted(innermost_frames, key=lambda ident: ident != threading.main_thread().ident):
        stack: list[FrameType] = []
        frame: FrameType | None = innermost_frames[thread_id]
        while frame is not None:
            if not is_profiler_file(frame.f_code.co_filename):
                stack.append(frame)
            frame = frame.f_back
        yield from reversed(stack)
