"""Annotates each growing retainer with the line of user code that stores into it."""

import time
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from fitprobe.attribution.source_index import NameUsage
from fitprobe.attribution.store_candidates import (
    Candidate,
    find_assignments,
    find_conversions,
    find_store_candidates,
    is_stored_by_user,
)
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.edges import ANY_ITEM
from fitprobe.tracefile.fields import Location
from fitprobe.tracefile.schema import MIN_SHARED_OBJECT_COUNT, Allocation, Retainer, RootKind, get_retainer_path
from fitprobe.units import MB

Line = tuple[str, int]

MAX_SEARCH_SECONDS = 1.5  # of CPU time in one snapshot; smaller retainers wait for the next one
MIN_CONVERSION_BYTES = 40 * MB
MAX_AMBIGUOUS_SCORE_GAP = 2.0  # a line tracer decides between candidates this close to the best score


class StoreLocator:
    def __init__(self, classifier: UserCodeClassifier) -> None:
        self._classifier = classifier
        self._candidates: dict[int, list[Candidate]] = {}  # by retainer id
        self._locations: dict[int, Location] = {}  # by retainer id
        self._observed_stores: dict[int, Location] = {}  # by retainer id
        self._user_owned_ids: set[int] = set()
        self._executed_lines: set[Line] = set()
        self._allocated_bytes = Counter[Location]()

    def annotate_retainers(self, retainers: list[Retainer], grown_indexes: list[int]) -> tuple[Retainer, ...]:
        """Return copies of `retainers` with their lines set, and without `defined_in` where the user stores."""
        deadline = time.thread_time() + MAX_SEARCH_SECONDS
        for index in sorted(grown_indexes, key=lambda index: -retainers[index].bytes):
            if time.thread_time() > deadline:
                break
            retainer, path = retainers[index], get_retainer_path(retainers, index)
            if retainer.defined_in and len(path) > 1 and is_stored_by_user(self._classifier, path):
                self._user_owned_ids.add(retainer.id)
            if not self._candidates.get(retainer.id):
                self._candidates[retainer.id] = find_store_candidates(self._classifier, path)
        self._locations = self._select_locations()
        annotated: list[Retainer] = []
        library_calls: list[Location | None] = []  # for each retainer, the user's call that fills it or an ancestor
        for index, retainer in enumerate(retainers):
            if retainer.id in self._user_owned_ids:
                retainer = replace(retainer, defined_in=None)
            parent = retainers[retainer.parent] if retainer.parent >= 0 else None
            inherited_call = library_calls[retainer.parent] if parent and not parent.is_user_type else None
            library_calls.append(self._observed_stores.get(retainer.id) or retainer.stored_at or inherited_call)
            location = library_calls[-1] or self._locations.get(retainer.id) or self._find_creation(retainers, index)
            annotated.append(replace(retainer, stored_at=location, converted_at=self._find_conversion(retainer)))
        return tuple(annotated)

    def needs_observation(self, retainer: Retainer) -> bool:
        """Return whether a library fills `retainer`, on a call that is not yet known."""
        return retainer.defined_in is not None and retainer.id not in self._observed_stores

    def record_observed_stores(self, locations: dict[int, Location]) -> bool:
        """Record the line during which each retainer was seen to grow, and return whether any is new."""
        has_new_locations = not locations.keys() <= self._observed_stores.keys()
        self._observed_stores |= locations
        return has_new_locations

    def get_ambiguous_lines(self) -> set[Line]:
        """Return the candidate lines that static analysis cannot decide between, if none is known to have run."""
        ambiguous_lines: set[Line] = set()
        for candidates in filter(None, self._candidates.values()):
            min_score = max(score for score, _ in candidates) - MAX_AMBIGUOUS_SCORE_GAP
            lines = {(usage.file, usage.line) for score, usage in candidates if score >= min_score}
            if len(lines) > 1 and not lines & self._executed_lines:
                ambiguous_lines |= lines
        return ambiguous_lines

    def record_executed_lines(self, lines: set[Line]) -> bool:
        """Record that `lines` have run, and return whether that changes the location of any retainer."""
        self._executed_lines |= lines
        return self._select_locations() != self._locations

    def record_allocations(self, allocations: Iterable[Allocation]) -> bool:
        """Record a tracer's surviving `allocations`, and return whether that changes the location of any retainer."""
        for allocation in allocations:
            if allocation.location:
                self._allocated_bytes[allocation.location] += allocation.bytes
        return self._select_locations() != self._locations

    def _compute_allocated_fraction(self, usage: NameUsage) -> float:
        """Return the fraction of the recorded bytes that the code which creates the value of `usage` allocated."""
        if (value := usage.stored_value) is None or not self._allocated_bytes.total():
            return 0.0
        file = usage.location.file
        value_bytes = sum(
            size_bytes
            for location, size_bytes in self._allocated_bytes.items()
            if (location.file == file and location.line in value.lines) or location.function in value.callees
        )
        return value_bytes / self._allocated_bytes.total()

    def _select_locations(self) -> dict[int, Location]:
        def compute_score(candidate: Candidate) -> float:
            score, usage = candidate
            score += MAX_AMBIGUOUS_SCORE_GAP * self._compute_allocated_fraction(usage)
            return score + (MAX_AMBIGUOUS_SCORE_GAP + 0.1) * ((usage.file, usage.line) in self._executed_lines)

        return {
            retainer_id: max(candidates, key=compute_score)[1].location
            for retainer_id, candidates in self._candidates.items()
            if candidates
        }

    def _find_creation(self, retainers: list[Retainer], index: int) -> Location | None:
        """Return the line that fills a container of many objects, whose pages a forked worker would copy."""
        retainer = retainers[index]
        if retainer.edge != ANY_ITEM or retainer.count < MIN_SHARED_OBJECT_COUNT or retainer.parent < 0:
            return None
        usages = find_assignments(self._classifier, retainers[retainer.parent].edge)
        return usages[0].location if usages and retainer.origin is RootKind.USER else None

    def _find_conversion(self, retainer: Retainer) -> Location | None:
        if retainer.bytes < MIN_CONVERSION_BYTES or retainer.count > 1 or not retainer.origin.is_user_reachable:
            return None
        usages = find_conversions(self._classifier, retainer.edge)
        return usages[-1].location if usages else None
