"""Differences by type between two snapshots, and between two runs."""

from support.synthetic import get_json_report, write_trace

from fitprobe.analysis.heap_diff import (
    MAX_ROWS,
    diff_type_growth,
    list_grown_types,
    list_type_changes,
    reduce_to_common_scope,
)
from fitprobe.analysis.results import TypeGrowth
from fitprobe.tracefile.edges import Edge, EdgeKind
from fitprobe.tracefile.schema import Retainer, RootKind, Snapshot
from fitprobe.units import KB, MB


def build_snapshot(*type_rows):
    root = Retainer(
        0,
        -1,
        Edge(EdgeKind.GLOBAL, "root"),
        RootKind.USER,
        "list",
        1,
        sum(size_bytes for _, _, size_bytes in type_rows),
    )
    return Snapshot(0, 0.0, 0, type_rows, (root,))


def test_type_changes_include_decreases_and_grown_types_do_not():
    old = build_snapshot(("dict", 5, 9 * MB), ("list", 1, MB), ("set", 1, MB))
    new = build_snapshot(("list", 3, 4 * MB), ("set", 2, MB + KB))
    assert list_type_changes(old, new) == (TypeGrowth("dict", -5, -9 * MB), TypeGrowth("list", 2, 3 * MB))
    assert list_grown_types(old, new) == (TypeGrowth("list", 2, 3 * MB),)


def test_types_with_equal_growth_are_sorted_by_name():
    new = build_snapshot(*((name, 1, MB) for name in "fcaedb"))
    assert [row.type for row in list_grown_types(build_snapshot(), new)] == list("abcdef")


def test_type_growth_is_subtracted_before_truncation():
    common_rows = [(f"Type{index}", 1, 50 * MB) for index in range(MAX_ROWS)]
    before = [build_snapshot(), build_snapshot(*common_rows, ("list", 4, 8 * MB), ("dict", 1, 2 * MB))]
    after = [build_snapshot(("dict", 1, MB)), build_snapshot(*common_rows, ("dict", 4, 6 * MB))]
    assert diff_type_growth(before, after) == (TypeGrowth("list", -4, -8 * MB), TypeGrowth("dict", 2, 3 * MB))


def test_diff_command_counts_run_without_snapshots_as_no_growth(tmp_path):
    before = write_trace(tmp_path / "before.bin")
    after = write_trace(tmp_path / "after.bin", leak=0, snapshot_every=0)
    expected = [{"type": "numpy.ndarray", "count": -10, "bytes": -100 * MB}]
    assert get_json_report("diff", before, after)["types"] == expected


def test_common_scope_excludes_library_roots_of_full_heap_snapshot():
    library_root = Retainer(1, -1, Edge(EdgeKind.GLOBAL, "cache"), RootKind.LIBRARY, "dict", 1, MB)
    user_root = Retainer(2, -1, Edge(EdgeKind.GLOBAL, "kept"), RootKind.USER, "list", 1, MB)
    partial = Snapshot(0, 0.0, 0, (), (user_root,), is_full_heap=False)
    full = Snapshot(0, 0.0, 0, (("dict", 1, MB),), (library_root, user_root))
    assert reduce_to_common_scope(partial, full) == (partial, partial)
