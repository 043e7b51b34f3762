"""Pauses the garbage collector while fitprobe reads the heap."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CellType

MAX_SWITCH_INTERVAL_SECONDS = 0.0002
SPARE_CELL_COUNT = 20_000
_spare_cells: list[CellType] = []
_saved_settings: list[tuple[int, float]] = []  # generation 0 threshold and switch interval


@contextmanager
def pause_collector() -> Iterator[None]:
    """Suspend automatic garbage collection and shorten the thread switch interval in the block.

    A collection triggered by fitprobe's allocations would free the garbage that a snapshot measures, and would change
    the time of the job's next collection.
    """
    initial_count = gc.get_count()[0]
    _saved_settings.append((gc.get_threshold()[0], sys.getswitchinterval()))
    gc.set_threshold(0)  # `gc.disable()` would be indistinguishable from the job's call on another thread
    # numpy releases the GIL in every call; with another busy thread, each reacquisition would take 5 ms.
    sys.setswitchinterval(min(sys.getswitchinterval(), MAX_SWITCH_INTERVAL_SECONDS))
    try:
        yield
    finally:
        if len(_saved_settings) == 1:
            _offset_allocations(initial_count, _saved_settings[0][0])
        _restore_settings()


def _offset_allocations(initial_count: int, threshold: int) -> None:
    """Keep the objects that fitprobe has retained from bringing the job's next collection forward.

    The collector counts allocations less deallocations. Cells that were allocated just before an unavoidable
    collection lower that count as they are freed.
    """
    added_count = gc.get_count()[0] - initial_count
    if 0 <= added_count <= len(_spare_cells):
        del _spare_cells[len(_spare_cells) - added_count :]
    elif initial_count + added_count > threshold > 0:
        _spare_cells.extend(CellType() for _ in range(SPARE_CELL_COUNT - len(_spare_cells)))


def resume_collector() -> None:
    """End every pause, in a child that another thread forked during a snapshot."""
    while _saved_settings:
        _restore_settings()


def _restore_settings() -> None:
    if _saved_settings:
        threshold, switch_interval = _saved_settings.pop()
        if sys.getswitchinterval() <= MAX_SWITCH_INTERVAL_SECONDS:
            sys.setswitchinterval(switch_interval + 1e-7)  # it is stored in whole microseconds, rounded down
        if not gc.get_threshold()[0]:
            gc.set_threshold(threshold)
