"""Finds the retainers in a trace that match a type, variable, attribute or path given by the user."""

import difflib
import re
from collections.abc import Iterator

from msgspec import Struct

from fitprobe.analysis.heap_diff import sum_root_bytes
from fitprobe.analysis.results import RetainerNode
from fitprobe.analysis.sample_range import describe_sample
from fitprobe.tracefile.edges import format_path
from fitprobe.tracefile.fields import Location
from fitprobe.tracefile.labels import ContentKind, ContentLabel
from fitprobe.tracefile.reader import Trace
from fitprobe.tracefile.schema import Retainer, RootKind, Snapshot, format_paths

MAX_PATHS = 5
MAX_SEARCHED_SNAPSHOTS = 50

_PATH_ANNOTATION = re.compile(
    r" in each worker$| \(tf\.function [^()]*\)$"
)  # the suffixes that a report appends to a path
# Content labels describe these types by their data, not by their type name.
_CONTENT_KINDS = {
    "ndarray": (ContentKind.ARRAY,),
    "EagerTensor": (ContentKind.TENSOR, ContentKind.TENSOR_VIEW, ContentKind.ACTIVATION),
    "FuncGraph": (ContentKind.GRAPH,),
}


class RetainerMatch(Struct, frozen=True):
    retainer: str
    origin: str
    path: tuple[RetainerNode, ...]  # from the root
    contents: tuple[tuple[str, int, int], ...]  # description, count, bytes
    also_held_by: tuple[str, ...]
    location: Location | None


class RetainerLookupResult(Struct, frozen=True, kw_only=True):
    schema: int = 1
    name: str
    boundary: str  # of the snapshot that contains the matches
    worker_pid: int = 0  # when that snapshot was taken inside a forked worker
    holders: tuple[RetainerMatch, ...]
    omitted: int


def find_retainers(trace: Trace, name: str) -> RetainerLookupResult | None:
    """Return the matches for `name` from the snapshot in which they are largest, or None if there are none.

    The last snapshot is unsuitable, because it lacks the locals of functions that have returned.
    """
    query = _PATH_ANNOTATION.sub("", name).strip()
    if not query:
        return None
    snapshots = trace.get_records(Snapshot)
    worker_snapshots = [snapshot for snapshot in snapshots if snapshot.worker_pid]
    candidates = [
        candidate
        for group in (trace.snapshots, worker_snapshots)
        for candidate in group[::-1][:: len(group) // MAX_SEARCHED_SNAPSHOTS + 1]
    ]
    matches = [(snapshot, indexes) for snapshot in candidates if (indexes := _find_matching_indexes(snapshot, query))]
    if not matches:
        return None
    snapshot, indexes = max(matches, key=lambda match: sum(match[0].retainers[index].bytes for index in match[1]))
    retainers = snapshot.retainers
    indexes.sort(key=lambda index: (retainers[index].origin is not RootKind.USER, -retainers[index].bytes))
    process_snapshots = [candidate for candidate in snapshots if candidate.worker_pid == snapshot.worker_pid]
    first_full_snapshot = next((candidate for candidate in process_snapshots if candidate.is_full_heap), snapshot)
    baseline_bytes = {
        retainer.id: retainer.bytes
        for retainer in first_full_snapshot.retainers
        if not retainer.origin.is_user_reachable
    }
    baseline_bytes |= {retainer.id: retainer.bytes for retainer in process_snapshots[0].retainers}
    return RetainerLookupResult(
        name=name,
        boundary=describe_sample(trace, snapshot.sample),
        worker_pid=snapshot.worker_pid,
        holders=tuple(_build_match(snapshot, index, baseline_bytes) for index in indexes[:MAX_PATHS]),
        omitted=len(indexes[MAX_PATHS:]),
    )


def list_suggestions(trace: Trace, name: str) -> list[str]:
    """Return names similar to `name`, or else the largest roots."""
    largest_snapshot = max(trace.get_records(Snapshot), key=sum_root_bytes)
    retainers = sorted(largest_snapshot.retainers, key=lambda retainer: -retainer.bytes)
    words = {word for retainer in retainers for word in re.findall(r"\w{1,100}", f"{retainer.edge} {retainer.type}")}
    return (
        difflib.get_close_matches(name, words)
        or [str(retainer.edge) for retainer in retainers if retainer.parent < 0][:3]
    )


def _find_matching_indexes(snapshot: Snapshot, name: str) -> list[int]:
    """Return the indexes of the retainers that match `name`, without descendants of a match, which share its bytes."""
    suffix_pattern = re.compile(rf"(?<!\w){re.escape(name.lstrip('.'))}(['\"]\])?$")
    retainers, paths = snapshot.retainers, format_paths(snapshot.retainers)
    type_name = name.rpartition(".")[2] if any(name == row[0] for row in snapshot.types) else name
    name_matches = {
        index
        for index, retainer in enumerate(retainers)
        if retainer.type == type_name
        or any(
            map(suffix_pattern.search, (paths[index], retainer.type, _format_path_from_owner(retainers, paths, index)))
        )
    }
    # Small objects and a function's graphs have no retainer; they appear in the contents of another retainer.
    content_matches = {
        index
        for index, retainer in enumerate(retainers)
        if any(_matches_label(type_name, content.label) for content in retainer.contents)
    }
    matches = name_matches | content_matches - {
        ancestor for index in content_matches | name_matches for ancestor in _iterate_ancestors(retainers, index)
    }
    return sorted(index for index in matches if matches.isdisjoint(_iterate_ancestors(retainers, index)))


def _matches_label(name: str, label: ContentLabel) -> bool:
    if name in _CONTENT_KINDS:
        return label.kind in _CONTENT_KINDS[name]
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", str(label)) is not None  # any word that a report shows


def _format_path_from_owner(retainers: tuple[Retainer, ...], paths: list[str], index: int) -> str:
    """Return the path from the nearest user-defined type, as a report shows it for a callback: `Logger.rows[*]`."""
    owner_index = next(
        (ancestor for ancestor in _iterate_ancestors(retainers, index) if retainers[ancestor].is_user_type), None
    )
    return "" if owner_index is None else retainers[owner_index].type + paths[index].removeprefix(paths[owner_index])


def _iterate_ancestors(retainers: tuple[Retainer, ...], index: int) -> Iterator[int]:
    while (index := retainers[index].parent) >= 0:
        yield index


def _build_match(snapshot: Snapshot, index: int, baseline_bytes: dict[int, int]) -> RetainerMatch:
    retainers = snapshot.retainers
    path = [retainers[path_index] for path_index in reversed([index, *_iterate_ancestors(retainers, index)])]
    # The line that fills a container is recorded with it or with its entries.
    candidates = [path[-1], *(retainer for retainer in retainers if retainer.parent == index), *reversed(path)]
    return RetainerMatch(
        retainer=format_path(retainer.edge for retainer in path),
        origin=path[0].origin.value,
        path=tuple(
            RetainerNode(
                depth,
                str(retainer.edge),
                retainer.type,
                retainer.count,
                retainer.bytes,
                retainer.bytes - baseline_bytes.get(retainer.id, 0),
            )
            for depth, retainer in enumerate(path)
        ),
        contents=tuple((str(content.label), content.count, content.bytes) for content in path[-1].contents),
        also_held_by=path[-1].also_held_by,
        location=next((retainer.stored_at for retainer in candidates if retainer.stored_at), None),
    )
