"""Detects a free-threaded build that runs without the GIL, on which the reads in `heap.atomic` rely."""

import sys

GIL_DISABLED_REASON = "the GIL is disabled, so another thread could change the heap while it is read (set PYTHON_GIL=1)"


def is_gil_enabled() -> bool:
    return sys.version_info < (3, 13) or sys._is_gil_enabled()
