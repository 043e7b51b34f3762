"""The blocks that every renderer supports. Their strings are plain text and may come from an untrusted trace."""

import re
from typing import Literal

from msgspec import Struct

from fitprobe.analysis.results import Report, RetainerNode

Severity = Literal["error", "success", "warning", "normal", "muted"]
GraphPaths = tuple[tuple[str, ...], ...]  # the node labels of each path, from a root to the retained memory

_CODE_SPAN = re.compile(r"`(\w[\w.\[\]*'()<> ]*)`(?!`)")


class Title(Struct, frozen=True):
    subject: str
    details: tuple[str, ...] = ()


class Paragraph(Struct, frozen=True):
    text: str
    severity: Severity = "normal"
    label: str = ""  # a short prefix; if set, the severity styles only the label


class Plot(Struct, frozen=True):
    report: Report
    caption: str


class Field(Struct, frozen=True):
    label: str  # empty if the field continues the previous one
    text: str
    is_code: bool = False


class Panel(Struct, frozen=True):
    title: str
    size: str
    fields: tuple[Field, ...]
    series_index: int | None = None  # the index of its finding in the plot
    graph_paths: GraphPaths = ()  # rendered only in HTML


class Table(Struct, frozen=True):
    title: str
    rows: tuple[tuple[str, ...], ...]
    alignment: str  # "<" or ">" for each column
    header: tuple[str, ...] = ()
    bar_fractions: tuple[float, ...] = ()  # one for each row; drawn only in HTML


class Tree(Struct, frozen=True):
    title: str
    nodes: tuple[RetainerNode, ...]


Block = Title | Paragraph | Plot | Panel | Table | Tree


def split_code_spans(text: str) -> list[str]:
    """Return prose at even indices and backtick-quoted names at odd indices; `[text]` if any other backtick occurs."""
    parts = _CODE_SPAN.split(text)
    return [text] if any("`" in part for part in parts) else parts
