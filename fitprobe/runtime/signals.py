"""Preserves the job's signal handling while fitprobe's code runs."""

import _signal  # `signal` wraps each call in enums, at ten times the cost
import inspect
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, TracebackType

from fitprobe.runtime.user_code import is_profiler_file

SignalHandler = Callable[[int, FrameType | None], object]

# The kernel sends these to the thread that caused them, where `faulthandler` must still run.
_SYNCHRONOUS_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")


def is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def list_handled_signals() -> list[int]:
    """Return the signals that have a Python handler."""
    return [signal_number for signal_number in _signal.valid_signals() if callable(_signal.getsignal(signal_number))]


@contextmanager
def defer_signals(signal_numbers: Iterable[int] = (signal.SIGINT,)) -> Iterator[None]:
    """Defer the handlers of `signal_numbers` to the end of the block, so that none leaves a lock held or a tracer on.

    A second SIGINT is delivered immediately.
    """
    with ExitStack() as cleanup:
        for signal_number in signal_numbers if is_main_thread() else ():
            handler = _signal.getsignal(signal_number)
            if callable(handler) and type(handler) is not _DeferredSignalHandler:
                deferred = _DeferredSignalHandler(signal_number, handler)
                cleanup.callback(deferred.restore_handler)
                _signal.signal(signal_number, deferred)
        yield


class _DeferredSignalHandler:
    def __init__(self, signal_number: int, handler: SignalHandler) -> None:
        self._signal_number, self._handler = signal_number, handler
        self._pending_pid = 0  # a forked child does not inherit a pending signal
        self._is_restored = False

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        pid = os.getpid()
        # A pending call can restore the handler between the interpreter's lookup and this line.
        if self._is_restored or (signal_number == signal.SIGINT and self._pending_pid == pid):
            self._pending_pid = 0
            self._handler(signal_number, frame)
        else:
            self._pending_pid = pid

    def restore_handler(self) -> None:
        if _signal.getsignal(self._signal_number) is self:
            _signal.signal(self._signal_number, self._handler)
        self._is_restored = True
        if self._pending_pid and self._pending_pid == os.getpid():
            self._handler(self._signal_number, sys._getframe())


@contextmanager
def block_signals() -> Iterator[None]:
    """Block signals in this thread, so that threads started in the block never receive one that the job has blocked."""
    if sys.platform == "win32":
        yield
        return
    # Read in a call of its own: `pthread_sigmask` runs pending handlers, which may raise after it has set the mask.
    mask = _signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        synchronous = {getattr(signal, name) for name in _SYNCHRONOUS_SIGNALS}
        _signal.pthread_sigmask(signal.SIG_BLOCK, _signal.valid_signals() - synchronous)
        yield
    finally:
        _signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def is_raised_by_signal_handler(error_traceback: TracebackType | None) -> bool:
    """Return whether a signal handler raised the exception. Such an exception, a timeout for example, is the job's."""
    handlers = (signal.getsignal(signal_number) for signal_number in signal.valid_signals())
    handler_codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    return any(
        frame.f_code in handler_codes or _has_caller_frame_argument(frame)
        for frame, _ in traceback.walk_tb(error_traceback)
    )


def _has_caller_frame_argument(frame: FrameType) -> bool:
    """Return whether `frame` received its caller's frame as an argument, as a signal handler does.

    This detects a handler that is a callable object, or that has already restored the previous handler.
    """
    if is_profiler_file(frame.f_code.co_filename) or frame.f_back is None:
        return False
    names, varargs_name, _, local_variables = inspect.getargvalues(frame)
    varargs = local_variables.get(varargs_name or "")
    arguments = [*map(local_variables.get, names), *(varargs if type(varargs) is tuple else ())]
    return any(argument is frame.f_back for argument in arguments)
