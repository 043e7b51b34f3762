"""The memory controller of this process's cgroups, in versions 1 and 2."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

FILESYSTEM_ROOT = Path("/")

# Counted as used, but the kernel frees these before it kills a process. Version 1 has no counter for slab.
_RECLAIMABLE_COUNTERS = ("active_file", "inactive_file", "slab_reclaimable")


class Quota(NamedTuple):
    limit_bytes: int
    available_bytes: int


class Cgroup:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._statistics = read_counters(directory / "memory.stat")  # sandboxes such as gVisor have none
        self._reclaimable_bytes = sum(
            self._statistics.get(f"total_{name}", self._statistics.get(name, 0)) for name in _RECLAIMABLE_COUNTERS
        )

    def get_memory_quota(self) -> Quota | None:
        """Return the limit on RAM. `memory.high` counts, since above it the kernel throttles a process severely."""
        limits = [self._read_integer(f"memory.{name}") for name in ("max", "high", "limit_in_bytes")]
        # Version 1 reports here the limits of ancestors, whose directories a container does not see.
        limits.append(self._statistics.get("hierarchical_memory_limit"))
        usage_bytes = self._read_integer("memory.current") or self._read_integer("memory.usage_in_bytes")
        return _build_quota(limits, usage_bytes, self._reclaimable_bytes)

    def get_swap_quota(self) -> Quota | None:
        if self._read_integer("memory.swappiness") == 0:
            return Quota(0, 0)  # version 1 then never swaps to stay within its limit
        limits = [self._read_integer(f"memory.swap.{name}") for name in ("max", "high")]
        return _build_quota(limits, self._read_integer("memory.swap.current"))

    def get_combined_quota(self) -> Quota | None:
        """Return version 1's limit on the sum of RAM and swap."""
        limits = [self._read_integer("memory.memsw.limit_in_bytes"), self._statistics.get("hierarchical_memsw_limit")]
        return _build_quota(limits, self._read_integer("memory.memsw.usage_in_bytes"), self._reclaimable_bytes)

    def _read_integer(self, name: str) -> int | None:
        with suppress(OSError, ValueError):  # the file contains "max" when there is no limit
            return int((self._directory / name).read_bytes())
        return None


def find_cgroup_directories(root: Path = FILESYSTEM_ROOT) -> Iterator[Path]:
    """Yield the visible directories of this process's memory cgroup and its ancestors, innermost first."""
    try:
        lines = (root / "proc/self/cgroup").read_text("utf-8", "surrogateescape").splitlines()
    except OSError:
        return
    names = {controllers: name for _, controllers, name in (line.split(":", 2) for line in lines)}
    # A controller belongs to one hierarchy: a version 1 hierarchy that names it, or else the version 2 one.
    hierarchy = next((controllers for controllers in names if "memory" in controllers.split(",")), "")
    innermost_path = Path(names.get(hierarchy, "").lstrip("/"))
    for relative_path in (innermost_path, *innermost_path.parents):
        with suppress(OSError):
            if (directory := root / "sys/fs/cgroup" / hierarchy / relative_path).is_dir():
                yield directory


def read_oom_kill_count(root: Path = FILESYSTEM_ROOT) -> int | None:
    """Return the number of out-of-memory kills in this process's cgroup, or None if there is no such counter."""
    for directory in find_cgroup_directories(root):
        for name in ("memory.events", "memory.oom_control"):
            if (count := read_counters(directory / name).get("oom_kill")) is not None:
                return count
    return None


def read_counters(path: Path) -> dict[str, int]:
    """Parse a kernel file of `name value` or `name: value unit` lines. An unreadable file has no counters."""
    with suppress(OSError):
        return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", path.read_text("ascii"), re.M)}
    return {}


def _build_quota(limits: list[int | None], usage_bytes: int | None, reclaimable_bytes: int = 0) -> Quota | None:
    limit = min((limit for limit in limits if limit is not None), default=None)
    if limit is None or usage_bytes is None:
        return None
    return Quota(limit, max(0, limit - max(0, usage_bytes - reclaimable_bytes)))
