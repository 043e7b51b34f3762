"""`fitprobe.why(obj)`: the reference paths that keep an object alive."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from fitprobe.heap import introspection
from fitprobe.heap.heap_view import HeapView
from fitprobe.heap.resize_guard import delay_array_resize
from fitprobe.heap.snapshots import describe_cycle
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.report import retainer_graph
from fitprobe.runtime.gc_control import pause_collector
from fitprobe.runtime.gil import GIL_DISABLED_REASON, is_gil_enabled
from fitprobe.runtime.source_names import refresh_user_names
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.schema import RootKind

MAX_PATHS = 5
MAX_COMPARED_INSTANCES = 200


@dataclass(frozen=True)
class ReferrerPaths:
    """The result of `why`. Contains only strings, so it keeps no object alive."""

    type: str
    edges_by_path: tuple[tuple[tuple[str, str], ...], ...]  # per path, the label and the target type of each edge
    cycle: str = ""
    skip_reason: str = ""
    instance_count: int = 1

    @property
    def paths(self) -> list[str]:
        return ["".join(edge for edge, _ in path) for path in self.edges_by_path]

    def __repr__(self) -> str:
        if self.skip_reason:
            return f"The heap was not searched for this {self.type}: {self.skip_reason}."
        subject = f"This {self.type} is" if self.instance_count == 1 else f"{self.instance_count:,} x {self.type} are"
        if self.edges_by_path:
            return "\n".join([f"{subject} held by", *(f"  {path}" for path in self.paths)])
        if self.cycle:
            return f"{subject} garbage that waits for the collector, in the cycle {self.cycle}"
        return f"No Python name leads to this {self.type}: only this call, or native code, holds it."

    def dot(self) -> str:
        return retainer_graph.render_dot(self._format_labels())

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write the graph to `file`: .dot, or .svg or .png if Graphviz is installed."""
        retainer_graph.save_graph(self._format_labels(), Path(file))

    def _format_labels(self) -> list[list[str]]:
        return [[*(f"{edge}: {type_name}" for edge, type_name in path), self.type] for path in self.edges_by_path] or [
            [self.type]
        ]


def find_referrers(container: list[object], own_types: list[type]) -> ReferrerPaths:
    """Return the paths to the only item of `container`, which is cleared so that it does not count as a referrer.

    No path from a user variable passes through an instance of `own_types`.
    """
    refresh_user_names()
    type_name, address = introspection.get_type_name(type(container[0])), id(container[0])
    if not is_gil_enabled():
        return ReferrerPaths(type_name, (), skip_reason=GIL_DISABLED_REASON)
    registry = TypeRegistry(global_state_types=own_types)
    with pause_collector(), delay_array_resize():
        container.clear()
        return _build_referrer_paths(HeapView.traverse_heap(UserCodeClassifier(), registry, {}), address, type_name)


def _build_referrer_paths(view: HeapView, address: int, type_name: str) -> ReferrerPaths:
    """Return the paths to the object at `address`.

    This is a separate function because a cell for `view` that existed during the traversal would be in the view,
    forming a reference cycle with the heap.
    """
    node = view.graph.find_node(address)
    if node < 0 or view.get_type_name(node) != type_name:
        return ReferrerPaths(type_name, ())
    nodes = [node]
    if (
        introspection.is_instance(cls := view.graph.objects[node], type)
        and (instances := view.select_instances(cls)).size
    ):
        type_name, nodes = introspection.get_type_name(cls), instances.tolist()
    is_garbage = view.has_origin(RootKind.GARBAGE)
    if not (live_nodes := [node for node in nodes if not is_garbage[node]]):
        cycle = describe_cycle(view, view.forest.get_path(nodes[0])[0])
        return ReferrerPaths(type_name, (), str(cycle or ""), instance_count=len(nodes))
    # The search takes a pass over the heap, so it is made for one instance on each distinct path.
    step = math.ceil(len(live_nodes) / MAX_COMPARED_INSTANCES)
    nodes_by_path = {}
    for node in live_nodes[::step]:
        path = view.forest.get_path(node)
        nodes_by_path[path[0], *(edge for edge, _ in view.list_edges(path))] = node
    paths = dict.fromkeys(
        tuple((str(edge), view.get_type_name(target)) for edge, target in path)
        for node in list(nodes_by_path.values())[:MAX_PATHS]
        for _, path in view.find_referrer_paths(
            node, view.forest_builder.build_from_roots(excluded_node=node), MAX_PATHS
        )
    )
    return ReferrerPaths(type_name, tuple(paths)[:MAX_PATHS], instance_count=len(live_nodes))
