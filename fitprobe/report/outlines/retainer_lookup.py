"""The outline of `fitprobe why`: the paths in a trace that retain a type or match a retainer."""

from collections.abc import Iterator

from fitprobe.analysis.retainer_lookup import RetainerLookupResult, RetainerMatch
from fitprobe.report.blocks import Block, Field, Panel, Paragraph, Title
from fitprobe.report.formatting import build_location_fields, format_node_size, format_node_type
from fitprobe.units import format_bytes, format_count

MAX_TITLE_CHARACTERS = 56


def build_outline(result: RetainerLookupResult, *, detailed: bool = False) -> Iterator[Block]:
    path_count = format_count(len(result.holders) + result.omitted, "path")
    worker_details = [f"in worker process {result.worker_pid}"] if result.worker_pid else []
    yield Title(f"why {result.name}", (f"{path_count} at {result.boundary}", *worker_details))
    for number, match in enumerate(result.holders, start=1):
        yield Panel(
            f"{number}. {_format_title(match)}", format_node_size(match.path[-1]), tuple(_build_match_fields(match))
        )
    if result.omitted:
        yield Paragraph(f"Not shown: {format_count(result.omitted, 'other path')}.", "muted")


def list_graph_labels(match: RetainerMatch) -> list[str]:
    return [f"{node.edge}\n{format_node_type(node)}\n{format_bytes(node.bytes)}" for node in match.path]


def _format_title(match: RetainerMatch) -> str:
    """Return the retainer path, abbreviated if it is long; the panel's fields list every edge."""
    is_long = len(match.retainer) > MAX_TITLE_CHARACTERS and len(match.path) > 3
    return f"{match.path[0].edge} ... {match.path[-1].edge}" if is_long else match.retainer


def _build_match_fields(match: RetainerMatch) -> Iterator[Field]:
    for node in match.path:
        yield Field(
            "" if node.depth else "path", f"{'  ' * node.depth}{node.edge}  ({format_node_type(node)})", is_code=True
        )
    if match.origin != "user":
        yield Field("root", match.origin)
    for index, (description, count, size_bytes) in enumerate(match.contents):
        yield Field("" if index else "holds", f"{count:,} x {description}, {format_bytes(size_bytes)}")
    for index, other_path in enumerate(match.also_held_by):
        yield Field("" if index else "also by", other_path, is_code=True)
    yield from build_location_fields("line", match.location)
