"""The edges of retainer paths and reference cycles. `str` gives their display text, which no code parses."""

from collections.abc import Iterable

from fitprobe.tracefile.fields import ArrayStruct, OpenIntEnum

CHAIN_SUFFIX = "..."


class EdgeKind(OpenIntEnum):
    # The first edge of a path.
    GLOBAL = 1
    LOCAL = 2
    MODULE = 3
    # The same, for an object without a variable. `Edge.name` is its type or function.
    WORKER_OBJECT = 4
    LIBRARY_OBJECT = 5
    NATIVE_OBJECT = 6
    GARBAGE = 7
    # From one object to another.
    ATTRIBUTE = 8
    KEY = 9
    ITEM = 10  # any entry of a container, or an attribute whose name is not stored
    CLOSURE_VARIABLE = 11
    FRAME_VARIABLE = 12  # of a generator, or of a frame that a traceback references
    CACHE = 13  # of `functools.lru_cache`
    INTERNAL = 14  # a reference that Python code cannot name; `Edge.name` is the target's type
    OMITTED = 15  # the rest of a long path


EDGE_TEMPLATES = {
    EdgeKind.GLOBAL: "{name}",
    EdgeKind.LOCAL: "{function}() local {name}",
    EdgeKind.MODULE: "{name}",
    EdgeKind.WORKER_OBJECT: "<{name}>",
    EdgeKind.LIBRARY_OBJECT: "<library> {name}",
    EdgeKind.NATIVE_OBJECT: "<held by native code> {name}",
    EdgeKind.GARBAGE: "<garbage> {name}",
    EdgeKind.ATTRIBUTE: ".{name}",
    EdgeKind.KEY: "[{name!r}]",
    EdgeKind.ITEM: "[*]",
    EdgeKind.CLOSURE_VARIABLE: ".<closure>.{name}",
    EdgeKind.FRAME_VARIABLE: ".<locals>.{name}",
    EdgeKind.CACHE: ".<cache>",
    EdgeKind.INTERNAL: ".<{name}>",
    EdgeKind.OMITTED: ".<...>",
}


class Edge(ArrayStruct, frozen=True):
    kind: EdgeKind
    name: str = ""  # empty for a global whose name is not stored
    function: str = ""  # of a local
    module: str = ""  # of a global outside the main script
    is_chain: bool = False  # it repeats, as in a linked list

    def __str__(self) -> str:
        name = self.name or ("globals()[*]" if self.kind is EdgeKind.GLOBAL else "")
        text = EDGE_TEMPLATES.get(self.kind, ".<{name}>").format(name=name, function=self.function)
        return (f"{self.module}." if self.module else "") + text + CHAIN_SUFFIX * self.is_chain


ANY_ITEM = Edge(EdgeKind.ITEM)


def format_path(edges: Iterable[Edge]) -> str:
    return "".join(map(str, edges))


class CycleLink(ArrayStruct, frozen=True):
    edge: Edge
    target: str = ""  # the type that `edge` leads to; empty for a builtin


class Cycle(ArrayStruct, frozen=True):
    """A reference cycle, such as `Scene.regions[*] -> Region.scene -> Scene`."""

    head: str  # the type or function at which it starts
    links: tuple[CycleLink, ...]  # the last leads back to `head`, and has it as its target

    def __str__(self) -> str:
        return self.head + "".join(
            f"{link.edge} -> {link.target}" if link.target else str(link.edge) for link in self.links
        )
