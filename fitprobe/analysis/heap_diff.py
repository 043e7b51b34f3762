"""Computes the differences between snapshots, by type and by retainer."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import astuple, replace
from pympler import summary

from fitprobe.analysis.results import LedgerEntry, RetainerNode, TypeGrowth
from fitprobe.tracefile.schema import Retainer, Snapshot, format_paths
from fitprobe.units import KB

MAX_ROWS = 10
MAX_TREE_NODES = 60
MIN_TYPE_CHANGE_BYTES = 100 * KB


class HeapDiff(Struct, frozen=True):
    first: str  # the boundaries of the two snapshots, which are the nearest to the requested ones
    last: str
    retainers: tuple[LedgerEntry, ...]  # increases and decreases, largest first; no byte is in two entries
    types: tuple[TypeGrowth, ...]


def sum_root_bytes(snapshot: Snapshot) -> int:
    return sum(root.bytes for root in snapshot.retainers if root.parent < 0)


def select_first_and_largest(snapshots: list[Snapshot]) -> tuple[Snapshot, Snapshot]:
    """Return the first snapshot that has the scope of the largest, and the largest.

    With different scopes, every object that only the full-heap snapshot includes would count as growth.
    """
    largest = max(reversed(snapshots), key=sum_root_bytes)
    return next(snapshot for snapshot in snapshots if snapshot.is_full_heap == largest.is_full_heap), largest


def reduce_to_common_scope(old: Snapshot, new: Snapshot) -> tuple[Snapshot, Snapshot]:
    """Return both snapshots with one scope, so that objects that only one of them covers do not count as changes."""
    if old.is_full_heap == new.is_full_heap:
        return old, new
    return _filter_user_reachable(old), _filter_user_reachable(new)


def list_grown_types(old: Snapshot, new: Snapshot) -> tuple[TypeGrowth, ...]:
    return _select_largest_changes(row for row in _diff_type_rows(old.types, new.types) if row.bytes > 0)


def list_type_changes(old: Snapshot, new: Snapshot) -> tuple[TypeGrowth, ...]:
    """Return the types that grew or shrank most."""
    return _select_largest_changes(_diff_type_rows(old.types, new.types))


def diff_type_growth(before: list[Snapshot], after: list[Snapshot]) -> tuple[TypeGrowth, ...]:
    """Return the growth by type over the snapshots `after` minus that over `before`, largest changes first.

    The rows are subtracted before they are truncated. A run without snapshots counts as having no growth, since it is
    growth that triggers a snapshot.
    """
    before_rows, after_rows = (map(astuple, _measure_type_growth(snapshots)) for snapshots in (before, after))
    return _select_largest_changes(_diff_type_rows(before_rows, after_rows))


def list_retainer_changes(old: Snapshot, new: Snapshot, min_change_bytes: int) -> tuple[LedgerEntry, ...]:
    """Return the retainers whose bytes, excluding those of their children, changed most."""
    changes: Counter[int] = Counter()
    paths: dict[int, str] = {}
    for snapshot, sign in ((old, -1), (new, 1)):
        for retainer, path in zip(snapshot.retainers, format_paths(snapshot.retainers), strict=True):
            paths[retainer.id] = path
            changes[retainer.id] += sign * retainer.bytes
            if retainer.parent >= 0:
                changes[snapshot.retainers[retainer.parent].id] -= sign * retainer.bytes
    entries = [LedgerEntry(paths[key], change) for key, change in changes.items() if abs(change) >= min_change_bytes]
    return tuple(sorted(entries, key=lambda entry: -abs(entry.bytes))[:MAX_ROWS])


def build_retainer_tree(old: Snapshot, new: Snapshot) -> tuple[RetainerNode, ...]:
    old_bytes = {retainer.id: retainer.bytes for retainer in old.retainers}
    indexes = sorted(range(len(new.retainers)), key=lambda index: (-new.retainers[index].bytes, index))[:MAX_TREE_NODES]
    children = defaultdict(list)
    for index in indexes:
        if new.retainers[index].bytes >= new.retainers[indexes[0]].bytes / 100:
            children[new.retainers[index].parent].append(index)

    def iterate_nodes(parent_index: int, depth: int) -> Iterator[RetainerNode]:
        for index in children[parent_index]:
            retainer = new.retainers[index]
            growth_bytes = retainer.bytes - old_bytes.get(retainer.id, 0)
            yield RetainerNode(depth, str(retainer.edge), retainer.type, retainer.count, retainer.bytes, growth_bytes)
            yield from iterate_nodes(index, depth + 1)

    return tuple(iterate_nodes(-1, 0))


def _diff_type_rows(old: Iterable[tuple[str, int, int]], new: Iterable[tuple[str, int, int]]) -> list[TypeGrowth]:
    return [TypeGrowth(*row) for row in summary.get_diff(old, new)]  # type: ignore[no-untyped-call]


def _measure_type_growth(snapshots: list[Snapshot]) -> list[TypeGrowth]:
    if not snapshots:
        return []
    first, largest = select_first_and_largest(snapshots)
    return _diff_type_rows(first.types, largest.types)


def _select_largest_changes(rows: Iterable[TypeGrowth]) -> tuple[TypeGrowth, ...]:
    """Sort by absolute size and then by name, since the order of pympler's rows depends on the hash seed."""
    significant_rows = [row for row in rows if abs(row.bytes) >= MIN_TYPE_CHANGE_BYTES]
    return tuple(sorted(significant_rows, key=lambda row: (-abs(row.bytes), row.type))[:MAX_ROWS])


def _filter_user_reachable(snapshot: Snapshot) -> Snapshot:
    new_indexes = {-1: -1}
    retainers: list[Retainer] = []
    for index, retainer in enumerate(snapshot.retainers):
        if retainer.origin.is_user_reachable and retainer.parent in new_indexes:
            new_indexes[index] = len(retainers)
            retainers.append(replace(retainer, parent=new_indexes[retainer.parent]))
    return replace(snapshot, retainers=tuple(retainers), types=(), is_full_heap=False)
