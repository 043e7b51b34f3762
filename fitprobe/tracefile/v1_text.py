"""Parses the display text of format 1. Each result formats to the text that it was parsed from.

Text of no known form is kept as a name. Every repetition in a pattern is bounded or unambiguous, so parsing is linear.
"""

import re
from functools import lru_cache

from msgspec.structs import replace

from fitprobe.tracefile.edges import Cycle, CycleLink, Edge, EdgeKind
from fitprobe.tracefile.labels import CTYPES_FRAME, ArgumentChange, ChangeKind, ContentKind, ContentLabel, NativeFrame
from fitprobe.tracefile.schema import RootKind

_ROOT_PREFIXES = {
    "<garbage> ": EdgeKind.GARBAGE,
    "<held by native code> ": EdgeKind.NATIVE_OBJECT,
    "<library> ": EdgeKind.LIBRARY_OBJECT,
}
# IPython's aliases of `Out`, and dunder names, are the only globals with a library origin.
_LOW_PRIORITY_GLOBAL = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|_[oid]h|get_ipython|exit|quit|__\w+__")
_NAME = r"(?:\w++|<[^<>]{0,200}>)"
# The name of each group is that of its `EdgeKind`.
_EDGE = re.compile(
    rf"(?P<ITEM>)\[\*\]|\['(?P<KEY>[^'\\]{{0,200}})'\]|\.<cache>(?P<CACHE>)|\.<\.\.\.>(?P<OMITTED>)"
    rf"|\.<closure>\.(?P<CLOSURE_VARIABLE>{_NAME})|\.<locals>\.(?P<FRAME_VARIABLE>{_NAME})"
    rf"|\.<(?P<INTERNAL>(?:[^<>]|<[^<>]{{0,200}}>){{1,200}}+)>|\.(?P<ATTRIBUTE>\w+)"
)
_DATA_LABEL = re.compile(
    r"(?P<dtype>\S{1,100}) \((?P<shape>[-\d, ]{0,400})\) (?:array|(?P<noun>tensor|variable) on (?P<device>[^\s,]+))"
    r"(?P<suffix>, a view of a larger one| in an autograd graph)?"
)
_CONTENT_KINDS = {
    (None, None): ContentKind.ARRAY,
    ("tensor", None): ContentKind.TENSOR,
    ("tensor", ", a view of a larger one"): ContentKind.TENSOR_VIEW,
    ("tensor", " in an autograd graph"): ContentKind.ACTIVATION,
    ("variable", None): ContentKind.VARIABLE,
}
_CACHE_SIZE = 4096  # successive snapshots repeat most of their text


def parse_step_boundary(text: str) -> tuple[str, int, bool]:
    """Return the step's name and number, and whether the step is about to begin."""
    if match := re.fullmatch(r"fit ([0-9]{1,15}) begin", text):
        return "fit", int(match[1]), True
    name, _, number = text.rpartition(" ")
    return (name, int(number), False) if re.fullmatch("[0-9]{1,15}", number) else (text, 0, False)


@lru_cache(maxsize=_CACHE_SIZE)
def parse_root_edge(text: str, origin: RootKind) -> Edge:
    for prefix, kind in _ROOT_PREFIXES.items():
        if text.startswith(prefix):
            return Edge(kind, text.removeprefix(prefix))
    function, separator, name = text.partition("() local ")
    if separator:
        return Edge(EdgeKind.LOCAL, name, function)
    module, _, name = text.rpartition(".")
    if origin is RootKind.LIBRARY and not _LOW_PRIORITY_GLOBAL.fullmatch(name):
        return Edge(EdgeKind.MODULE, text)
    if text.startswith("<") and text.endswith(">"):
        return Edge(EdgeKind.WORKER_OBJECT, text[1:-1])
    return Edge(EdgeKind.GLOBAL, "" if name == "globals()[*]" else name, module=module)


@lru_cache(maxsize=_CACHE_SIZE)
def parse_edge(text: str) -> Edge:
    link_text = text.removesuffix("...")
    match = _EDGE.fullmatch(link_text)
    edge = _build_edge(match) if match else Edge(EdgeKind.ATTRIBUTE, link_text.removeprefix("."))
    return replace(edge, is_chain=link_text != text)


def _build_edge(match: re.Match[str]) -> Edge:
    kind_name = str(match.lastgroup)
    return Edge(EdgeKind[kind_name], match[kind_name])


def parse_cycle(text: str) -> Cycle | None:
    """Parse a text such as `Scene.regions[*] -> Region.scene -> Scene`."""
    if not text:
        return None
    matches = list(_EDGE.finditer(text))
    ends = [*(match.start() for match in matches), len(text)]
    links = (
        CycleLink(_build_edge(match), text[match.end() : end].removeprefix(" -> "))
        for match, end in zip(matches, ends[1:], strict=True)
    )
    return Cycle(text[: ends[0]], tuple(links))


@lru_cache(maxsize=_CACHE_SIZE)
def parse_content_label(text: str) -> ContentLabel:
    if text.startswith("graph of "):
        return ContentLabel(ContentKind.GRAPH, text.removeprefix("graph of "))
    if match := re.fullmatch(r"(\S{1,100}) ([0-9]{1,15})x([0-9]{1,15}) image", text):
        return ContentLabel(ContentKind.IMAGE, dtype=match[1], shape=(int(match[2]), int(match[3])))
    if (match := _DATA_LABEL.fullmatch(text)) and (kind := _CONTENT_KINDS.get((match["noun"], match["suffix"]))):
        shape = tuple(map(int, re.findall("-?[0-9]{1,18}", match["shape"])))
        return ContentLabel(kind, dtype=match["dtype"], shape=shape, device=match["device"] or "")
    return ContentLabel(ContentKind.OBJECT, text)


def parse_native_frame(text: str) -> NativeFrame | None:
    if text.startswith("TensorFlow's "):
        return NativeFrame(op=text.removeprefix("TensorFlow's "))
    if text == "a C function called through ctypes":
        return CTYPES_FRAME
    symbol, _, library = text.partition(" in ")
    return NativeFrame(library, symbol) if text else None


def parse_argument_change(argument: str, text: str) -> ArgumentChange:
    if text.startswith("Python "):
        return ArgumentChange(argument, ChangeKind.VALUE, text.removeprefix("Python "))
    return ArgumentChange(argument, ChangeKind(text))
