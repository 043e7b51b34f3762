"""Finds the lines of user code during which a library's container grows."""

import threading
from collections import Counter, defaultdict
from collections.abc import Mapping
from types import CodeType, FrameType

from fitprobe.heap.library_containers import ContainerProbe
from fitprobe.runtime.source_lines import build_location
from fitprobe.runtime.user_code import UserCodeClassifier, get_innermost_frames
from fitprobe.tracefile.fields import Location
from fitprobe.tracefile.schema import Allocation
from fitprobe.tracers.line_tracer import LineEventTracer

Position = tuple[str, int, str]  # file name, line number and function


class ContainerTracer(LineEventTracer):
    """Compares the containers' lengths between lines, so the line that it finds has really run."""

    tool = "container lengths"

    def __init__(self, classifier: UserCodeClassifier, probes: Mapping[int, ContainerProbe]) -> None:
        """`probes` are by retainer id."""
        self._classifier, self._probes = classifier, probes
        self._lengths = {retainer_id: probe.count_entries() for retainer_id, probe in probes.items()}
        self._changes: dict[int, Counter[Position]] = defaultdict(Counter)
        self._positions: dict[int, Position | None] = {}  # by thread id
        super().__init__()
        main_id = threading.main_thread().ident or 0
        self._positions[main_id] = _get_position(self._find_user_frame(get_innermost_frames().get(main_id)))
        self._latest_thread_id = main_id

    @property
    def has_results(self) -> bool:
        self._compare_lengths(self._latest_thread_id)
        return self._changes.keys() == self._probes.keys()

    def close(self) -> list[Allocation]:
        self._compare_lengths(self._latest_thread_id)  # the line may still be running, as `fit` is
        return super().close()

    def get_store_locations(self) -> dict[int, Location]:
        return {
            retainer_id: build_location(*changes.most_common(1)[0][0])
            for retainer_id, changes in self._changes.copy().items()
            if changes
        }

    def _is_target(self, code: CodeType) -> bool:
        return self._classifier.is_user_file(code.co_filename)

    def _handle_event(self, frame: FrameType, event: str) -> None:
        thread_id = self._latest_thread_id = threading.get_ident()
        self._compare_lengths(thread_id)
        self._positions[thread_id] = _get_position(self._find_user_frame(frame.f_back) if event == "return" else frame)

    def _compare_lengths(self, thread_id: int) -> None:
        for retainer_id, probe in self._probes.items():
            previous_length, self._lengths[retainer_id] = self._lengths[retainer_id], probe.count_entries()
            if self._lengths[retainer_id] > previous_length and (position := self._positions.get(thread_id)):
                self._changes[retainer_id][position] += 1


def _get_position(frame: FrameType | None) -> Position | None:
    return frame and (frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
