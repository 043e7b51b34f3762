"""Unique names for allocators. TensorFlow and JAX each have their own on the device that both call `GPU:0`."""

_framework_by_device: dict[str, str] = {}


def claim_device_name(device: str, framework: str) -> str:
    """Return `device` for the first framework that reports it, so that no name changes during a run."""
    return device if _framework_by_device.setdefault(device, framework) == framework else f"{device} ({framework})"
