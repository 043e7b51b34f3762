"""Runs the scenario that the first argument names, and prints its measurements as JSON."""

import json
import mmap
import os
import resource
import sys
import tempfile

import psutil

from fitprobe.collectors.memory_limit import get_address_space_headroom, read_memory_limit
from fitprobe.collectors.process_memory import ProcessMemory
from fitprobe.units import MB

SIZE_BYTES = 200 * MB


def map_anonymous_memory(size_bytes):
    return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)


def measure_file_peak(read_while_mapped):
    with tempfile.TemporaryFile() as file:
        for _ in range(SIZE_BYTES // MB):
            file.write(bytes(MB))
        file.flush()
        memory = ProcessMemory()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
            mapping[: SIZE_BYTES // 2 : mmap.PAGESIZE]
            if read_while_mapped == "yes":
                memory.read()
            mapping[SIZE_BYTES // 2 :: mmap.PAGESIZE]
        resident, peak = memory.read()
    return peak - resident


def measure_anonymous_peak(advice):
    memory = ProcessMemory()
    with map_anonymous_memory(SIZE_BYTES) as mapping:
        mapping.madvise(getattr(mmap, advice))
        for offset in range(0, SIZE_BYTES, mmap.PAGESIZE):
            mapping[offset] = 1
    resident, peak = memory.read()
    return peak - resident


def measure_growth_after_closing_descriptors():
    memory = ProcessMemory()
    before, _ = memory.read()
    descriptor = max(int(name) for name in os.listdir("/proc/self/fd"))
    os.closerange(3, descriptor + 1)
    os.dup2(os.open(__file__, os.O_RDONLY), descriptor)
    retained = b"x" * SIZE_BYTES
    after, _ = memory.read()
    memory.close()
    return {"growth": after - before, "expected": len(retained), "reused_is_open": bool(os.read(descriptor, 1))}


def measure_resource_limit(name):
    unlimited_headroom = get_address_space_headroom()
    usage = psutil.Process().memory_info()
    limit_bytes = (usage.vms if name == "RLIMIT_AS" else usage.data) + 2 * SIZE_BYTES
    resource.setrlimit(getattr(resource, name), (limit_bytes, limit_bytes))
    with map_anonymous_memory(SIZE_BYTES):
        limit, headroom = read_memory_limit(), get_address_space_headroom()
        map_anonymous_memory(headroom - 2 * MB).close()
        try:
            map_anonymous_memory(headroom + 2 * MB)
        except OSError:
            return {"unlimited": unlimited_headroom, "source": limit.source, "headroom": [limit.headroom, headroom]}
    raise AssertionError(f"mapping more than the headroom of {headroom} bytes succeeded")


print("RESULTS", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
