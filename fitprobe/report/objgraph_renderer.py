"""A program that reads graphs as JSON lists of label paths, and writes objgraph's DOT source for each graph."""

import io
import json
import sys
from collections import defaultdict
from itertools import pairwise

import objgraph

NodeKey = tuple[str, ...]


class PlaceholderNode:
    """Base class of the objects that objgraph draws: it shows the class name and repr, and follows the slots."""

    __slots__ = ()

    def __repr__(self) -> str:
        return ""


def draw_graph(paths: list[list[str]]) -> str:
    # Paths share the nodes of a common prefix, and paths with the same last label share their target node.
    key_paths = [[*(("prefix", *path[:end]) for end in range(1, len(path))), ("target", path[-1])] for path in paths]
    children: dict[NodeKey, dict[NodeKey, None]] = defaultdict(dict)
    for key_path in key_paths:
        for parent, child in pairwise(key_path):
            children[parent][child] = None
    nodes = {key: _create_placeholder(key[-1], len(children[key])) for key_path in key_paths for key in key_path}
    for key, node in nodes.items():
        for slot, child in enumerate(children[key]):
            setattr(node, f"child{slot}", nodes[child])
    targets = {nodes[key_path[-1]] for key_path in key_paths}
    dot_source = io.StringIO()
    objgraph.show_refs(
        list(dict.fromkeys(nodes[key_path[0]] for key_path in key_paths)),
        max_depth=3 * max(map(len, paths), default=1),  # objgraph darkens nodes as they approach this depth
        too_many=len(nodes) + 1,
        filter=lambda node: isinstance(node, PlaceholderNode),
        highlight=targets.__contains__,
        output=dot_source,
    )
    return dot_source.getvalue()


def _create_placeholder(label: str, child_count: int) -> object:
    slots = [f"child{slot}" for slot in range(child_count)]
    # Graphviz decodes entities such as "&lt;" in a label.
    return type(label.replace("&", "&amp;"), (PlaceholderNode,), {"__slots__": slots})()


if __name__ == "__main__":
    sys.stdout.buffer.write("".join(map(draw_graph, json.load(sys.stdin))).encode())
