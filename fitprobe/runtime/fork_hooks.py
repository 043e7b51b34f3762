"""Runs fitprobe's hooks around `os.fork` without losing a signal.

Python prints and discards an exception that an at-fork hook raises, `KeyboardInterrupt` included. In the main thread
the job's signal handlers are therefore deferred until `os.fork` has returned.
"""

import ctypes
import logging  # noqa: F401  # must register its fork hook first: that hook takes a lock that fitprobe's imports need
import operator
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import islice, repeat

from fitprobe.runtime.signals import defer_signals, is_main_thread, list_handled_signals
from fitprobe.runtime.user_code import iterate_frames

# Called in reverse order before a fork. A hook pushes the parent's after-fork callbacks onto the `ExitStack`.
before_fork_hooks: list[Callable[[ExitStack], None]] = []
child_hooks: list[Callable[[], None]] = []

_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)


class _ForkCleanup:
    """The callbacks that one thread runs after a fork."""

    def __init__(self) -> None:
        self.signal_stack, self.parent_stack = ExitStack(), ExitStack()
        self.call_site: tuple[int, int] | None = None  # the id and instruction of the frame that called `os.fork`
        self._is_postponed = False

    def __bool__(self) -> bool:
        """Run the callbacks. `PyObject_IsTrue` has the signature of a pending call, and propagates an exception."""
        # `os.fork` itself can run Python code, in a later hook or to show a warning, and discards its exceptions.
        if self.call_site in [
            (id(frame), frame.f_lasti) for frame in islice(iterate_frames(sys._getframe(1)), 1, None)
        ]:
            # From 3.13, the interpreter checks again only if another call was waiting when it took this one.
            for _ in range(1 if self._is_postponed else 2):
                _add_pending_call(ctypes.pythonapi.PyObject_IsTrue, self)
            self._is_postponed = True
            return False
        self.call_site, self._is_postponed = None, False
        with self.signal_stack:
            self.parent_stack.close()
        return False


_main_thread_cleanup = _ForkCleanup()  # never replaced, since a pending call holds no reference
_after_fork_callbacks: dict[int, Callable[[], object]] = {}  # by thread id


def _prepare_fork() -> None:
    if not before_fork_hooks:
        return
    if is_main_thread():
        cleanup = _main_thread_cleanup
        cleanup.call_site = (id(caller), caller.f_lasti) if (caller := sys._getframe().f_back) else None
        _after_fork_callbacks[threading.get_ident()] = partial(
            _add_pending_call, ctypes.pythonapi.PyObject_IsTrue, cleanup
        )
        cleanup.signal_stack.enter_context(defer_signals(list_handled_signals()))
    else:
        cleanup = _ForkCleanup()
        _after_fork_callbacks[threading.get_ident()] = cleanup.parent_stack.close
    for hook in before_fork_hooks[::-1]:
        hook(cleanup.parent_stack)


def _run_child_hooks() -> None:
    _main_thread_cleanup.parent_stack = ExitStack()
    _after_fork_callbacks.clear()
    _after_fork_callbacks[threading.get_ident()] = partial(
        _add_pending_call, ctypes.pythonapi.PyObject_IsTrue, _main_thread_cleanup
    )
    for hook in child_hooks.copy():
        hook()


def _build_final_hook() -> Callable[[], object]:
    """Return a chain of C callables: the pending call would run at the next bytecode of a Python hook."""
    callbacks = map(_after_fork_callbacks.pop, iter(threading.get_ident, 0), repeat(int))  # `int()` does nothing
    return partial(next, map(operator.call, callbacks))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_fork, after_in_child=_run_child_hooks)
    os.register_at_fork(after_in_parent=_build_final_hook(), after_in_child=_build_final_hook())
