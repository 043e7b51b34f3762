"""Prints the roots of a full-heap snapshot that exceed 9 MB while the profiler's caches and a library's grew."""

import json

from fitprobe.attribution import source_index
from fitprobe.heap.snapshots import Snapshotter
from fitprobe.heap.type_registry import Payload, TypeRegistry
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.schema import MemoryKind
from fitprobe.units import MB

snapshotter = Snapshotter(UserCodeClassifier())
snapshotter.take_snapshot(TypeRegistry())
source_index._build_index("train.py", "items.append(1)  # " + "x" * 10 * MB)
payloads = [Payload(MemoryKind.OBJECT, 0, "x" * 10 * MB)]
source_index.shared_data = json.shared_data = bytes(10 * MB)
retainers = snapshotter.take_snapshot(TypeRegistry(), full_scan=True).retainers
print("RESULTS", json.dumps([str(root.edge) for root in retainers if root.parent < 0 and root.bytes > 9 * MB]))
