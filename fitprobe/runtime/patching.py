"""Replaces methods of other libraries' classes, and restores them."""

import functools
from collections.abc import Callable, Container
from threading import get_ident
from typing import Any, NamedTuple

MethodWrapper = Callable[..., Any]
"""Takes the original function, followed by the arguments of the call."""


class _Patch(NamedTuple):
    owner: Any  # a class or a module
    name: str
    original_entry: Any  # None if `owner` inherited the method
    replacement: Callable[..., Any]


class MethodPatcher:
    """A set of patches that are removed together."""

    def __init__(self) -> None:
        self._patches: list[_Patch] = []
        self._is_installed = True

    def wrap_method(self, owner: Any, name: str, wrapper: MethodWrapper, bypassing_threads: Container[int]) -> None:
        """Route calls of the method through `wrapper`, except on threads whose id is in `bypassing_threads`."""
        original, original_entry = getattr(owner, name), vars(owner).get(name)

        @functools.wraps(original)
        def call_wrapped(*arguments: Any, **keywords: Any) -> Any:
            method = original
            if original_entry is None and arguments and type.__subclasscheck__(owner, type(arguments[0])):
                # With multiple inheritance, the MRO can have an override between `owner` and the defining class.
                method = getattr(super(owner, type(arguments[0])), name)
            if self._is_installed and get_ident() not in bypassing_threads:
                return wrapper(method, *arguments, **keywords)
            return method(*arguments, **keywords)

        self.install_method(owner, name, call_wrapped)

    def install_method(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        self._patches.append(_Patch(owner, name, vars(owner).get(name), replacement))
        setattr(owner, name, replacement)

    def remove(self) -> None:
        """Restore the originals. A patch that other code has since wrapped must stay, and only forwards calls."""
        self._is_installed = False
        while self._patches:
            owner, name, original_entry, replacement = self._patches.pop()
            if vars(owner).get(name) is replacement:
                delattr(owner, name) if original_entry is None else setattr(owner, name, original_entry)
