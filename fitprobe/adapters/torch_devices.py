"""PyTorch's counters of device memory and pinned host memory. No query initializes a device."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from fitprobe.tracefile.schema import Device


class TorchDeviceReader:
    def __init__(self) -> None:
        self._limit_by_device: dict[int, int] = {}

    def iterate_devices(self) -> Iterator[Device]:
        with suppress(RuntimeError):  # a pluggable allocator keeps no statistics, and the host is still sampled
            for device_type, index, stats in _iterate_statistics():
                usage, reserved_bytes = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]["current"]
                if usage["peak"]:  # a process commonly sees all GPUs of a machine and uses one
                    if index not in self._limit_by_device and device_type == "cuda":
                        self._limit_by_device[index] = read_device_limit(index, reserved_bytes)
                    name, limit_bytes = f"{device_type.upper()}:{index}", self._limit_by_device.get(index, 0)
                    yield Device(name, usage["current"], usage["peak"], limit_bytes, reserved_bytes)

    def read_pinned_bytes(self) -> tuple[int, int]:
        """Return the current and peak bytes of pinned tensors, which CUDA allocates outside malloc."""
        with suppress(RuntimeError, AttributeError, KeyError):  # older releases have no such counter
            if torch.cuda.is_initialized():
                usage = torch.cuda.host_memory_stats_as_nested_dict()["active_bytes"]
                return usage["current"], usage["peak"]
        return 0, 0


def _iterate_statistics() -> Iterator[tuple[str, int, Any]]:
    if torch.cuda.is_initialized():
        for index in range(torch.cuda.device_count()):
            yield "cuda", index, torch.cuda.memory_stats_as_nested_dict(index)
    elif hasattr(torch._C, "_accelerator_isAllocatorInitialized") and (device := _get_other_accelerator()):
        for index in range(torch.accelerator.device_count()) if torch._C._accelerator_isAllocatorInitialized() else ():
            yield device.type, index, torch._C._accelerator_getDeviceStats(index)


def _get_other_accelerator() -> Any:
    """Return the accelerator that PyTorch was built for, such as XPU or MPS, unless that is CUDA."""
    device = torch._C._accelerator_getAccelerator()
    return device if device is not None and device.type not in ("cpu", "cuda") else None


def read_device_limit(index: int, reserved_bytes: int) -> int:
    """Return the bytes that the allocator can reach on a device that it already uses, or 0 if the query fails."""
    try:
        free_bytes, total_bytes = torch.cuda.mem_get_info(index)
        has_fraction = hasattr(torch.cuda, "get_per_process_memory_fraction")  # absent from older releases
        fraction = torch.cuda.get_per_process_memory_fraction(index) if has_fraction else 1.0
    except RuntimeError:
        return 0
    return int(min(free_bytes + reserved_bytes, fraction * total_bytes))
