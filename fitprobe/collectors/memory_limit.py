"""The memory limit of this process: that of the machine, a cgroup or a resource limit."""

from operator import attrgetter
from pathlib import Path

import psutil
from msgspec import Struct

from fitprobe.collectors.cgroup import FILESYSTEM_ROOT, Cgroup, Quota, find_cgroup_directories, read_counters
from fitprobe.runtime.resource_limits import read_resource_limits


class MemoryLimit(Struct, frozen=True):
    bytes: int
    source: str  # "machine", "cgroup", "RLIMIT_AS" or "RLIMIT_DATA"
    headroom: int


def read_memory_limit(root: Path = FILESYSTEM_ROOT) -> MemoryLimit:
    """Return the limit with the least headroom: of the machine, of a cgroup above this process, or a resource limit.

    The machine's and the cgroups' limits include the swap space that the process may use, as resident bytes do.
    """
    machine, counters = psutil.virtual_memory(), read_counters(root / "proc/meminfo")
    cgroups = [Cgroup(directory) for directory in find_cgroup_directories(root)]
    # psutil.swap_memory() issues a warning where /proc/vmstat is incomplete.
    machine_swap = Quota(counters.get("SwapTotal", 0) * 1024, counters.get("SwapFree", 0) * 1024)
    swap = min([machine_swap, *filter(None, map(Cgroup.get_swap_quota, cgroups))], key=attrgetter("available_bytes"))
    limits = [MemoryLimit(machine.total + swap.limit_bytes, "machine", machine.available + swap.available_bytes)]
    for cgroup in cgroups:
        if memory := cgroup.get_memory_quota():
            headroom = memory.available_bytes + swap.available_bytes
            limits.append(MemoryLimit(memory.limit_bytes + swap.limit_bytes, "cgroup", headroom))
        if combined := cgroup.get_combined_quota():
            limits.append(MemoryLimit(combined.limit_bytes, "cgroup", combined.available_bytes))
    limits += [MemoryLimit(*limit) for limit in read_resource_limits()]
    return min(limits, key=attrgetter("headroom"))


def get_address_space_headroom() -> int | None:
    """Return the bytes that can still be mapped under `RLIMIT_AS` and `RLIMIT_DATA`, or None if neither is set.

    Both count a private writable mapping at its full size, whether or not its pages are resident.
    """
    return min((limit.headroom_bytes for limit in read_resource_limits()), default=None)
