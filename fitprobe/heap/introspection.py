"""Class attributes, read through the descriptors of `type` so that no metaclass code runs."""

import builtins
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from fitprobe.runtime.source_names import is_source_name, redact_module_name
from fitprobe.runtime.user_code import get_module_globals, is_user_file

MAIN_MODULES = frozenset({"__main__", "__mp_main__"})  # the second is the script in a spawned worker
# `frozendict` is new in Python 3.15, and is no subclass of `dict`.
DICTIONARY_TYPES: tuple[Any, ...] = (dict, *filter(None, [getattr(builtins, "frozendict", None)]))
CONTAINER_TYPES: tuple[Any, ...] = (*DICTIONARY_TYPES, list, tuple, set, frozenset, deque)

_TYPE_DESCRIPTORS = vars(type)
_MANAGED_WEAKREF_FLAG = 1 << 3
_MANAGED_DICT_FLAG = 1 << 4
_IMMUTABLE_TYPE_FLAG = 1 << 8
_HEAP_TYPE_FLAG = 1 << 9
_HAVE_GC_FLAG = 1 << 14
_POINTER_BYTES = 8


def get_mro(cls: type) -> tuple[type, ...]:
    return _TYPE_DESCRIPTORS["__mro__"].__get__(cls) or (cls,)


def get_namespace(cls: type) -> Mapping[str, Any]:
    return _TYPE_DESCRIPTORS["__dict__"].__get__(cls)  # type: ignore[no-any-return]


def get_type_name(cls: type) -> str:
    """Return the name of `cls` or, if that is not in source code, a description by its nearest named base class."""
    named_base = next(filter(_has_source_name, get_mro(cls)), object)
    return _get_raw_name(cls) if named_base is cls else f"<subclass of {_get_raw_name(named_base)}>"


def is_native(cls: type) -> bool:
    """Return whether `cls` is immutable, which only a class defined in C can be."""
    return bool(_TYPE_DESCRIPTORS["__flags__"].__get__(cls) & _IMMUTABLE_TYPE_FLAG)


def list_source_files(cls: type) -> list[str]:
    """Return the files that define `cls`. Libraries often set `__module__` to a package that only exports it."""
    if is_native(cls):
        return []
    filenames = [code.co_filename for code in _list_method_code(cls)] + [
        get_loaded_global(get_module_name(cls), "__file__")
    ]
    return list(dict.fromkeys(filename for filename in filenames if type(filename) is str))


def _get_raw_name(cls: type) -> str:
    return str.__str__(_TYPE_DESCRIPTORS["__name__"].__get__(cls))


def _has_source_name(cls: type) -> bool:
    """Return whether source code names `cls`. Runs for every class, so the checks that read no file come first."""
    if is_native(cls):
        return True
    name, module_globals = _get_raw_name(cls), get_module_globals(sys.modules.get(get_module_name(cls)))
    filename = module_globals.get("__file__")
    if module_globals.get(name) is cls and type(filename) is str and not is_user_file(filename):
        return True  # part of a library's interface
    return any(
        name in code.co_qualname.split(".") and not code.co_filename.startswith("<") for code in _list_method_code(cls)
    ) or is_source_name(name, list_source_files(cls))


def _list_method_code(cls: type) -> Iterator[CodeType]:
    members = get_namespace(cls).copy().values()  # type: ignore[attr-defined]
    return (member.__code__ for member in members if type(member) is FunctionType)


def get_module_name(cls: type) -> str:
    try:
        module = _TYPE_DESCRIPTORS["__module__"].__get__(cls)
    except AttributeError:
        return ""
    return module if type(module) is str else ""


def is_profiler_module(name: object) -> bool:
    return type(name) is str and name.partition(".")[0] == "fitprobe"


def get_qualified_name(cls: type) -> str:
    module = get_module_name(cls)
    return (
        get_type_name(cls)
        if module in ("", "builtins", *MAIN_MODULES)
        else f"{redact_module_name(module)}.{get_type_name(cls)}"
    )


def get_fixed_size(cls: type) -> int:
    """Return the bytes of an instance without items, including the headers that precede it."""
    has_pre_header = bool(_TYPE_DESCRIPTORS["__flags__"].__get__(cls) & (_MANAGED_DICT_FLAG | _MANAGED_WEAKREF_FLAG))
    header_bytes = 2 * _POINTER_BYTES * (is_collectable(cls) + has_pre_header)
    return int(_TYPE_DESCRIPTORS["__basicsize__"].__get__(cls)) + header_bytes


def count_fixed_references(cls: type) -> int:
    """Return how many of the references that the collector reports for an instance fit in its fixed size."""
    # An instance of a heap type reports its class. Inline attribute values have a header of the same size.
    class_count = bool(_TYPE_DESCRIPTORS["__flags__"].__get__(cls) & _HEAP_TYPE_FLAG) - has_managed_dictionary(cls)
    if _TYPE_DESCRIPTORS["__itemsize__"].__get__(cls):
        return class_count
    return class_count + (int(_TYPE_DESCRIPTORS["__basicsize__"].__get__(cls)) - object.__basicsize__) // _POINTER_BYTES


def is_collectable(cls: type) -> bool:
    return bool(_TYPE_DESCRIPTORS["__flags__"].__get__(cls) & _HAVE_GC_FLAG)


def has_instance_dictionary(cls: type) -> bool:
    return bool(_TYPE_DESCRIPTORS["__dictoffset__"].__get__(cls))


def has_managed_dictionary(cls: type) -> bool:
    return bool(_TYPE_DESCRIPTORS["__flags__"].__get__(cls) & _MANAGED_DICT_FLAG)


def is_instance(obj: object, base: type) -> bool:
    """Return `isinstance(obj, base)` without reading `obj.__class__`."""
    return type.__subclasscheck__(base, type(obj))


def get_loaded_global(module: str, name: str) -> Any:
    """Return the global `name` of `module` if that is already imported, else None."""
    return get_module_globals(sys.modules.get(module)).get(name)
