"""Takes snapshots inside a worker process. Imported only by a worker that has grown, or before workers are forked."""

import os
import time
from typing import Any

from fitprobe.adapters.worker_types import build_worker_type_registry
from fitprobe.heap.sampling import WorkerHeapSampler
from fitprobe.heap.snapshots import Snapshotter
from fitprobe.runtime.source_names import disable_module_search
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.schema import Snapshot
from fitprobe.units import MB

MAX_NODES = 8_000
MAX_PAGE_BYTES = MB


class WorkerSnapshotter:
    def __init__(self, user: UserCodeClassifier) -> None:
        disable_module_search()
        self._snapshotter = Snapshotter(user)

    def take_snapshot(self, modules: dict[str, Any], max_bytes: int) -> Snapshot:
        start_time, sampler = time.perf_counter(), WorkerHeapSampler(MAX_PAGE_BYTES, modules)
        summary = self._snapshotter.take_snapshot(
            build_worker_type_registry(), max_nodes=MAX_NODES, max_bytes=max_bytes, create_sampler=lambda: sampler
        )
        return Snapshot(0, time.perf_counter() - start_time, summary.objects, (), tuple(summary.retainers), os.getpid())
