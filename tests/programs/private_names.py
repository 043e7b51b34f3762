"""Print the text of a snapshot of objects that are named from data. Also runs through `python -c` and stdin.

The environment variable NAME is the data.
"""

import collections
import dataclasses
import functools
import json
import logging
import os
import sys
import types

from fitprobe.heap.snapshots import Snapshotter
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.schema import format_paths


def allocate_list():
    return [bytes(1_500_000)]


name = os.environ["NAME"]  # such as jane_doe
keyed = {name: allocate_list()}
attributed = types.SimpleNamespace(**{name: allocate_list()})
slotted = dataclasses.make_dataclass("Record", [name], slots=True)(allocate_list())
typed = type(name, (list,), {"__module__": name})(allocate_list())
fields = collections.namedtuple(name, [name])(allocate_list())
globals()[name] = allocate_list()
sys.modules[name] = types.ModuleType(name)
sys.modules[name].__file__ = "plugin.py"
sys.modules[name].rows = allocate_list()
exec(f"def {name}({name}):\n    yield", generated := {})
generator = generated[name](allocate_list())

données = {"trainLoss": allocate_list(), "val_trainLoss": allocate_list()}
handler = logging.StreamHandler()
handler.addFilter(allocate_list())
wrapper = functools.wraps(collections.UserList(allocate_list()))(lambda: None)
ordered = collections.ChainMap({0: allocate_list()})

heap_summary = Snapshotter(UserCodeClassifier()).take_snapshot(TypeRegistry())
print(json.dumps({"paths": format_paths(heap_summary.retainers), "text": repr(heap_summary)}))
