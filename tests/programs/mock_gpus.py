"""Traces an empty block while GPU 1 reports 5 bytes in use, a peak of 7 and a limit of 90.

Usage: mock_gpus.py jax|torch [pluggable]
"""

import sys
from unittest import mock

import fitprobe

if sys.argv[1] == "jax":
    import jax

    jax.devices()
    usage = {"bytes_in_use": 5, "peak_bytes_in_use": 7, "bytes_limit": 90}
    jax.local_devices = lambda: [mock.Mock(platform="gpu", id=1, memory_stats=lambda: usage)]
else:
    import torch

    usage = [{"current": 0, "peak": 0}, {"current": 5, "peak": 7}]
    torch.cuda.is_initialized, torch.cuda.device_count = lambda: True, lambda: 2
    torch.cuda.memory_stats_as_nested_dict = lambda index: {
        "allocated_bytes": {"all": usage[index]},
        "reserved_bytes": {"all": {"current": 10}},
    }
    torch.cuda.mem_get_info = mock.Mock(side_effect=[(80, 100)])  # a second query raises
    torch.cuda.get_per_process_memory_fraction = lambda index: 1.0

    if sys.argv[2:] == ["pluggable"]:
        torch.cuda.memory_stats_as_nested_dict = mock.Mock(side_effect=RuntimeError("no getDeviceStats"))
    torch.cuda.host_memory_stats_as_nested_dict = lambda: {"active_bytes": {"current": 3, "peak": 4}}

with fitprobe.trace():
    pass
