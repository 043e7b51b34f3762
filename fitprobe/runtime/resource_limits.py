"""Reads the resource limits on this process's address space."""

import sys
from typing import NamedTuple

import psutil

if sys.platform == "linux":
    import resource


class ResourceLimit(NamedTuple):
    limit_bytes: int
    name: str
    headroom_bytes: int


def read_resource_limits() -> list[ResourceLimit]:
    """Return those of `RLIMIT_AS` and `RLIMIT_DATA` that are set. Only Linux is supported."""
    limits: list[ResourceLimit] = []
    if sys.platform == "linux":
        for name, usage_field in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
            soft_limit, _ = resource.getrlimit(getattr(resource, name))
            if soft_limit != resource.RLIM_INFINITY:
                usage_bytes = getattr(psutil.Process().memory_info(), usage_field)
                limits.append(ResourceLimit(soft_limit, name, max(0, soft_limit - usage_bytes)))
    return limits
