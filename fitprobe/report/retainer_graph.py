"""Renders retainer paths as a graph. Each path is a sequence of node labels, from a root to the retained object."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from fitprobe.runtime.messages import escape_control_characters

LabelPaths = Sequence[Sequence[str]]

IMAGE_SUFFIXES = (".svg", ".png")
# A horizontal layout, with colors that are legible on both light and dark pages.
_INLINE_SVG_OPTIONS = ("-Grankdir=LR", "-Gbgcolor=transparent", "-Ecolor=#888888", "-Nfontname=monospace")
_SVG_ELEMENT = re.compile(r"<svg\b.*?</svg>", re.DOTALL)
# Ids would collide between the graphs of one page; titles and comments contain the addresses of placeholder nodes.
_SVG_METADATA = re.compile(r'(?<=<g) id="\w+"|<title>.*?</title>\n?|<!--.*?-->\n?', re.DOTALL)


class GraphRenderError(RuntimeError):
    """The graph cannot be rendered. The message is a single line for the user."""


def render_dot(paths: LabelPaths) -> str:
    return _run_objgraph([paths])


def render_inline_svgs(graphs: Sequence[LabelPaths]) -> list[str]:
    """Return one `<svg>` element per graph, using one objgraph process and one Graphviz process in total."""
    if not graphs:
        return []
    output = _run_graphviz(graphs, ".svg", *_INLINE_SVG_OPTIONS).decode()
    elements = [_SVG_METADATA.sub("", element) for element in _SVG_ELEMENT.findall(output)]
    if len(elements) != len(graphs):
        raise GraphRenderError(f"Graphviz rendered {len(elements)} of {len(graphs)} graphs")
    return elements


def save_graph(paths: LabelPaths, output_path: Path) -> None:
    suffix = output_path.suffix.lower()
    if suffix == ".dot":
        output_path.write_text(render_dot(paths), "utf-8")
    elif suffix in IMAGE_SUFFIXES:
        output_path.write_bytes(_run_graphviz([paths], suffix))
    else:
        raise GraphRenderError(f"unsupported suffix {suffix!r} in {output_path.name!r}; expected .dot, .svg or .png")


def _run_objgraph(graphs: Sequence[LabelPaths]) -> str:
    """Return the concatenated DOT sources of `graphs`.

    objgraph runs in a subprocess because it calls `gc.collect()`, and uncollected garbage is evidence of a leak.
    """
    escaped_graphs = [[list(map(_escape_label, path)) for path in paths if path] for paths in graphs]
    command = [sys.executable, "-m", "fitprobe.report.objgraph_renderer"]
    # Files in the user's working directory could shadow the modules that the subprocess imports.
    package_parent = Path(__file__).parents[2]
    return _run_program("objgraph", command, json.dumps(escaped_graphs).encode(), cwd=package_parent).decode()


def _escape_label(label: str) -> str:
    return "\n".join(map(escape_control_characters, label.split("\n")))


def _run_graphviz(graphs: Sequence[LabelPaths], suffix: str, *options: str) -> bytes:
    executable = shutil.which("dot")
    if executable is None:
        raise GraphRenderError(f"{suffix} output requires the dot program: install Graphviz, or save a .dot file")
    return _run_program("Graphviz", [executable, f"-T{suffix[1:]}", *options], _run_objgraph(graphs).encode())


def _run_program(program_name: str, command: list[str], stdin_data: bytes, cwd: Path | None = None) -> bytes:
    try:
        result = subprocess.run(command, input=stdin_data, capture_output=True, cwd=cwd)
    except OSError as error:
        raise GraphRenderError(f"cannot start {program_name}: {error.strerror}") from None
    if result.returncode:
        last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = last_line or f"exit status {result.returncode}"
        raise GraphRenderError(f"{program_name} failed to render the graph: {reason}")
    return result.stdout
