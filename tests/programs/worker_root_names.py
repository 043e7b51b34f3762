"""Print the retainers that a worker sees in itself. The argument is the start method."""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from fitprobe.heap.snapshots import Snapshotter
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.schema import format_paths

rebound = None


class Store:
    def __init__(self):
        self.rows = [bytes(2_000_000)]


def list_retainers():
    global rebound
    rebound = Store()
    retainers = Snapshotter(UserCodeClassifier()).take_snapshot(TypeRegistry(), max_nodes=100_000).retainers
    return {path: retainer.is_user_type for path, retainer in zip(format_paths(retainers), retainers, strict=True)}


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context(sys.argv[1])) as executor:
        print(json.dumps(executor.submit(list_retainers).result()))
