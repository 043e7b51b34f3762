"""The memory limit of the forecast, read from synthetic cgroup directories."""

import sys
from types import SimpleNamespace

import psutil
import pytest
from support.cgroup_files import write_cgroup_files

from fitprobe.collectors.memory_limit import MemoryLimit, read_memory_limit
from fitprobe.units import GB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups require Linux")

MACHINE_LIMIT = MemoryLimit(64 * GB, "machine", 40 * GB)
SWAP_BYTES = 16 * GB
V1_UNLIMITED = 2**63 - 4096


@pytest.fixture
def read_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=40 * GB))

    def read_limit(membership, directories, swap_bytes=0):
        write_cgroup_files(tmp_path, membership, directories)
        (tmp_path / "proc/meminfo").write_text(f"SwapTotal: {swap_bytes // 1024} kB\nSwapFree: {swap_bytes // 1024} kB")
        return read_memory_limit(tmp_path)

    return read_limit


def build_v2_files(limit, used=GB, cache=0):
    return {"memory.max": limit, "memory.current": used, "memory.stat": f"anon 1\ninactive_file {cache}"}


def build_v1_files(limit, used=GB, cache=0):
    stat = f"inactive_file 0\ntotal_inactive_file {cache}"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


def test_version_2_headroom_includes_page_cache(read_limit):
    assert read_limit("0::/job\n", {"job": build_v2_files(8 * GB, 5 * GB, 2 * GB)}) == MemoryLimit(
        8 * GB, "cgroup", 5 * GB
    )


def test_version_1_limit_is_found_among_other_controllers(read_limit):
    membership = "5:cpu,cpuacct:/other\n4:memory:/slurm/job:1\n0::/\n"
    assert read_limit(membership, {"memory/slurm/job:1": build_v1_files(8 * GB, 5 * GB, 2 * GB)}) == MemoryLimit(
        8 * GB, "cgroup", 5 * GB
    )


def test_container_cgroup_is_read_from_mount_root(read_limit):
    assert read_limit("4:memory:/docker/abc\n", {"memory": build_v1_files(4 * GB)}) == MemoryLimit(
        4 * GB, "cgroup", 3 * GB
    )


def test_parent_cgroup_with_less_headroom_applies(read_limit):
    directories = {"pod": build_v2_files(16 * GB, 14 * GB), "pod/job": build_v2_files(8 * GB)}
    assert read_limit("0::/pod/job\n", directories) == MemoryLimit(16 * GB, "cgroup", 2 * GB)


def test_cgroup_over_limit_has_zero_headroom(read_limit):
    assert read_limit("0::/\n", {"": build_v2_files(4 * GB, 5 * GB)}).headroom == 0


def test_limit_applies_without_memory_stat(read_limit):
    files = {"memory.limit_in_bytes": 4 * GB, "memory.usage_in_bytes": GB}
    assert read_limit("4:memory:/\n", {"memory": files}) == MemoryLimit(4 * GB, "cgroup", 3 * GB)


@pytest.mark.parametrize(
    ("membership", "directories"),
    [
        ("0::/\n", {"": build_v2_files("max")}),
        ("4:memory:/\n", {"memory": build_v1_files(V1_UNLIMITED)}),
        ("0::/\n", {"": build_v2_files(60 * GB)}),
        ("0::/gone\n", {}),
        (None, {}),
    ],
    ids=["no limit in v2", "no limit in v1", "machine has less headroom", "no directory", "no cgroups"],
)
def test_machine_limit_applies_without_tighter_cgroup(read_limit, membership, directories):
    assert read_limit(membership, directories) == MACHINE_LIMIT


def test_version_1_limit_of_invisible_ancestor_applies(read_limit):
    files = build_v1_files(V1_UNLIMITED) | {"memory.stat": f"hierarchical_memory_limit {2 * GB}"}
    assert read_limit("4:memory:/pod/job\n", {"memory": files}) == MemoryLimit(2 * GB, "cgroup", GB)


@pytest.mark.parametrize("hard_limit", ["max", 8 * GB])
def test_memory_high_is_a_limit(read_limit, hard_limit):
    assert read_limit("0::/\n", {"": build_v2_files(hard_limit) | {"memory.high": 2 * GB}}) == MemoryLimit(
        2 * GB, "cgroup", GB
    )


def test_reclaimable_slab_counts_as_headroom(read_limit):
    files = build_v2_files(4 * GB, 4 * GB) | {"memory.stat": f"slab_reclaimable {2 * GB}\nslab_unreclaimable {GB}"}
    assert read_limit("0::/\n", {"": files}).headroom == 2 * GB


@pytest.mark.parametrize(
    ("swap_limit", "swap_used", "machine_swap", "expected"),
    [
        (3 * GB, GB, SWAP_BYTES, MemoryLimit(7 * GB, "cgroup", 5 * GB)),
        (0, 0, SWAP_BYTES, MemoryLimit(4 * GB, "cgroup", 3 * GB)),
        ("max", 0, SWAP_BYTES, MemoryLimit(20 * GB, "cgroup", 19 * GB)),
        (3 * GB, 0, 0, MemoryLimit(4 * GB, "cgroup", 3 * GB)),
    ],
    ids=["limited", "forbidden", "unlimited", "no swap device"],
)
def test_version_2_limit_includes_usable_swap(read_limit, swap_limit, swap_used, machine_swap, expected):
    parent = {"memory.swap.max": swap_limit, "memory.swap.current": swap_used}
    assert read_limit("0::/pod/job\n", {"pod": parent, "pod/job": build_v2_files(4 * GB)}, machine_swap) == expected


@pytest.mark.parametrize(
    ("swappiness", "expected"),
    [(60, MemoryLimit(6 * GB, "cgroup", 4 * GB)), (0, MemoryLimit(4 * GB, "cgroup", 3 * GB))],
)
def test_version_1_limit_includes_usable_swap(read_limit, swappiness, expected):
    swap = {"memory.memsw.limit_in_bytes": 6 * GB, "memory.memsw.usage_in_bytes": 2 * GB}
    files = build_v1_files(4 * GB) | swap | {"memory.swappiness": swappiness}
    assert read_limit("4:memory:/\n", {"memory": files}, SWAP_BYTES) == expected


def test_machine_limit_includes_swap(read_limit):
    assert read_limit(None, {}, SWAP_BYTES) == MemoryLimit(80 * GB, "machine", 56 * GB)
