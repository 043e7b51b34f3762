"""The HTML renderer, for browsers and notebooks. The output contains no script and loads no external resource."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import get_args

import jinja2

from fitprobe.analysis.results import RetainerNode
from fitprobe.report import chart
from fitprobe.report.blocks import Block, GraphPaths, Panel, Title, split_code_spans
from fitprobe.report.formatting import format_node_size, format_node_type
from fitprobe.report.retainer_graph import GraphRenderError, render_inline_svgs
from fitprobe.runtime.messages import escape_control_characters
from fitprobe.units import MB

MIN_EXPANDED_GROWTH_BYTES = MB  # a branch of the retainer tree that grew by this much is initially expanded


def render_html(blocks: Iterable[Block]) -> str:
    """Return a complete page, in ASCII."""
    return _render_template("html_page.jinja", list(blocks)).encode("ascii", "xmlcharrefreplace").decode()


def render_fragment(blocks: Iterable[Block]) -> str:
    """Return a style sheet and one element, for embedding in another page."""
    return _render_template("html_fragment.jinja", list(blocks))


def _render_template(template_name: str, blocks: Sequence[Block]) -> str:
    subject = next((block.subject for block in blocks if isinstance(block, Title)), "")
    template = _create_environment().get_template(template_name)
    return template.render(blocks=blocks, subject=subject, svg_by_paths=_render_graphs(blocks))


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fitprobe", "report"),
        autoescape=True,
        finalize=_escape_expression,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(chart=chart, MIN_EXPANDED_GROWTH_BYTES=MIN_EXPANDED_GROWTH_BYTES)
    environment.filters.update(
        format_node_size=format_node_size,
        format_node_type=format_node_type,
        iterate_tree_rows=_iterate_tree_rows,
        split_code_spans=split_code_spans,
    )
    for block_type in get_args(Block):  # enables `block is Title` in a template
        environment.tests[block_type.__name__] = lambda block, expected_type=block_type: type(block) is expected_type
    return environment


def _escape_expression(value: object) -> object:
    """Escape the control characters in the value of a template expression, unless it is already markup."""
    return value if hasattr(value, "__html__") else escape_control_characters(str(value))


def _render_graphs(blocks: Iterable[Block]) -> dict[GraphPaths, str]:
    """Return the SVG of each panel's retainer graph, or none if Graphviz is unavailable: the fields list the paths."""
    graphs = [block.graph_paths for block in blocks if isinstance(block, Panel) and block.graph_paths]
    try:
        return dict(zip(graphs, render_inline_svgs(graphs), strict=True))
    except GraphRenderError:
        return {}


def _iterate_tree_rows(nodes: Sequence[RetainerNode]) -> Iterator[tuple[RetainerNode, bool, int]]:
    """Yield each node, whether it has children, and the number of branches that end after it."""
    open_depths: list[int] = []
    for node, next_depth in zip(nodes, [*(node.depth for node in nodes[1:]), -1], strict=True):
        if next_depth > node.depth:
            open_depths.append(node.depth)
            yield node, True, 0
        else:
            remaining_depths = [depth for depth in open_depths if depth < next_depth]
            yield node, False, len(open_depths) - len(remaining_depths)
            open_depths = remaining_depths
