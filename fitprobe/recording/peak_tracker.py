"""Notes the line and the stage of the training step at which each memory space reaches a new peak."""

import threading
import time
from collections.abc import Callable, Iterable
from types import CodeType
from typing import NamedTuple

from fitprobe.adapters.call_tracker import CallTracker
from fitprobe.runtime.background_thread import is_background_thread
from fitprobe.runtime.tuning import TUNING
from fitprobe.runtime.user_code import UserCodeClassifier, get_innermost_frames, iterate_frames
from fitprobe.tracefile.fields import Record
from fitprobe.tracefile.peak_records import HOST, Peak, Stage
from fitprobe.tracefile.schema import Device


class Position(NamedTuple):
    """Where the job is running. The source line is read only if the position goes into a record."""

    line: tuple[str, int, str] | None = None  # the file, line number and function
    stage: Stage | None = None


class PeakTracker:
    def __init__(self, user: UserCodeClassifier, calls: CallTracker, enqueue_record: Callable[[Record], None]) -> None:
        self.stage_by_code: dict[CodeType, Stage] = {}  # the frameworks' functions that run each stage
        self.is_rising = False  # the host reached a new peak at the last reading
        self._user, self._calls, self._enqueue_record = user, calls, enqueue_record
        self._recorded: dict[str, tuple[int, Position]] = {}
        self._read_time = self._rise_time = 0.0
        self._max_host_bytes, self._previous_bytes, self._previous_position = 0, 0, Position()

    def observe_host(self, current_bytes: int, peak_bytes: int) -> None:
        """`peak_bytes` is the most since the previous reading."""
        # Only a snapshot makes a long gap so soon after a rise, and the readings that prepare it take time too.
        is_after_gap = time.perf_counter() - self._read_time >= TUNING.max_timer_seconds / 2
        max_age_seconds = TUNING.max_timer_seconds if is_after_gap else TUNING.min_timer_seconds
        was_rising = self._read_time - self._rise_time < max_age_seconds
        self._read_time = time.perf_counter()
        self.is_rising = peak_bytes >= self._max_host_bytes + TUNING.resolution_bytes
        previous_bytes, previous_position = self._previous_bytes, self._previous_position
        if not self.is_rising and abs(current_bytes - previous_bytes) < TUNING.resolution_bytes:
            return
        position = self._previous_position = self.find_position()
        self._previous_bytes = current_bytes
        if not self.is_rising:
            return
        self._max_host_bytes, self._rise_time = peak_bytes, self._read_time
        # A hook ends the work that it reports. A timer may have missed the line, unless memory is still near the peak.
        has_fallen = peak_bytes - current_bytes > max(0, current_bytes - previous_bytes)
        is_at_hook = not is_background_thread() and (position.stage or not was_rising)
        if has_fallen and not is_at_hook and position.line != previous_position.line:
            position = previous_position if was_rising else Position()
        self._record_peak(HOST, peak_bytes, position)

    def observe_devices(self, devices: Iterable[Device]) -> None:
        for device in devices:
            if device.peak >= self._recorded.get(device.name, (0,))[0] + TUNING.resolution_bytes:
                self._record_peak(device.name, device.peak, self.find_position())

    def find_position(self) -> Position:
        """Return the position of the calling thread or, on fitprobe's own, of the thread that trains."""
        thread_id = threading.get_ident()
        if is_background_thread():
            thread_id = next(iter(self._calls.by_thread.copy()), threading.main_thread().ident or 0)
        line, stage = None, None
        for frame in iterate_frames(get_innermost_frames().get(thread_id)):
            code = frame.f_code
            stage = self.stage_by_code.get(code, stage)
            if line is None and self._user.is_user_file(code.co_filename):
                line = code.co_filename, frame.f_lineno or 0, code.co_name
        return Position(line, stage or (Stage.STEP if thread_id in self._calls.by_thread else None))

    def _record_peak(self, memory_space: str, peak_bytes: int, position: Position) -> None:
        """Record geometrically fewer peaks as they rise. The samples have the exact sizes."""
        recorded_bytes, recorded_position = self._recorded.get(memory_space, (0, None))
        min_fraction = TUNING.size_error_fraction / (1 if position == recorded_position else TUNING.outlier_ratio**2)
        if peak_bytes - recorded_bytes >= recorded_bytes * min_fraction / TUNING.outlier_ratio:
            self._recorded[memory_space] = peak_bytes, position
            location = self._user.build_location(*position.line) if position.line else None
            self._enqueue_record(Peak(0, memory_space, peak_bytes, location, position.stage))
