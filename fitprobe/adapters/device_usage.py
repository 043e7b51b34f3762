"""Reads one device's counters outside a recording."""

import sys
from contextlib import suppress


def read_device_usage(name: str) -> tuple[int, int | None]:
    """Return the bytes in use on the device called `name`, and its limit if a loaded framework tells it."""
    if "torch" in sys.modules:
        from fitprobe.adapters.torch_devices import TorchDeviceReader

        for device in TorchDeviceReader().iterate_devices():
            if device.name == name:
                return device.current, device.limit or None
    if "jax" in sys.modules and sys.modules["jax._src.xla_bridge"].backends_are_initialized():
        for device in sys.modules["jax"].local_devices():
            if f"{device.platform.upper()}:{device.id}" == name and (stats := device.memory_stats()):
                return stats["bytes_in_use"], stats.get("bytes_limit")
    with suppress(KeyError, ValueError):
        return sys.modules["tensorflow"].config.experimental.get_memory_info(name)["current"], None
    return 0, None
