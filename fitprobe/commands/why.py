"""`fitprobe why`: shows the paths that retain a type or a variable."""

import argparse
from pathlib import Path

from fitprobe.analysis.retainer_lookup import RetainerLookupResult, find_retainers, list_suggestions
from fitprobe.commands.arguments import Commands, UsageError, add_command
from fitprobe.commands.output import add_output_options, write_output
from fitprobe.report import retainer_graph
from fitprobe.report.outlines.retainer_lookup import build_outline, list_graph_labels
from fitprobe.tracefile.reader import read_trace
from fitprobe.tracefile.schema import Snapshot


def register_command(commands: Commands) -> None:
    parser = add_command(
        commands,
        "why",
        "show the paths that keep a type or a retainer alive",
        execute_command,
        "fitprobe why trace.bin ndarray",
        "fitprobe why trace.bin saved_weights --picture why.svg",
    )
    parser.add_argument("trace", type=Path, metavar="TRACE", help="the trace to search")
    parser.add_argument("name", metavar="NAME", help="a type, a variable, an attribute, or a retainer from a report")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="also draw them, as .dot, .svg or .png")
    add_output_options(parser)


def execute_command(arguments: argparse.Namespace) -> int:
    trace = read_trace(arguments.trace)
    if not trace.get_records(Snapshot):
        raise UsageError(
            f"{arguments.trace} has no snapshot, as a job that does not grow needs none: "
            "force them with snapshot_every=1 or fitprobe run --snapshot-every 1"
        )
    result = find_retainers(trace, arguments.name)
    if result is None:
        suggestions = ", ".join(list_suggestions(trace, arguments.name))
        hint = f"; try {suggestions}" if suggestions else ""
        raise UsageError(f"{arguments.trace} has no type or retainer called {arguments.name!r}{hint}")
    if arguments.picture:
        _save_picture(result, arguments.picture)
    write_output(result, build_outline, arguments)
    return 0


def _save_picture(result: RetainerLookupResult, file: Path) -> None:
    try:
        retainer_graph.save_graph([list_graph_labels(match) for match in result.holders], file)
    except retainer_graph.GraphRenderError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from None
