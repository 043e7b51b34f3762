"""Snapshots of the test process itself, in which the objects of a test are the largest."""

import numpy as np
import pytest

from fitprobe.heap.snapshots import Snapshotter
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.schema import format_paths
from fitprobe.units import MB


def allocate_array(megabytes=2):
    """Return a zero-filled array. Its pages are never touched, so the allocation is fast."""
    return np.zeros(megabytes * MB, "uint8")


def approximate_bytes(size_bytes):
    return pytest.approx(size_bytes, rel=0.02, abs=20_000)


class Heap:
    """`roots` are named as if they were a script's globals."""

    def __init__(self, registry=None, **roots):
        self.roots, self._registry = roots, registry or TypeRegistry()
        self._snapshotter = Snapshotter(UserCodeClassifier(), roots.copy)

    def take(self, **options):
        """Take a snapshot and return its retainers by path."""
        self.heap_summary = self._snapshotter.take_snapshot(self._registry, **options)
        return dict(zip(format_paths(self.heap_summary.retainers), self.heap_summary.retainers, strict=True))


def find_retainers(**roots):
    return Heap(**roots).take()
