"""Text and block builders that several outlines use."""

import os
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from fitprobe.analysis.results import Finding, FindingKind, FreedBy, Report, RetainerNode, Verdict
from fitprobe.report.blocks import Field, GraphPaths, Panel, Paragraph, Severity
from fitprobe.runtime.path_redaction import redact_path
from fitprobe.tracefile.fields import Location
from fitprobe.units import format_bytes, format_count, format_duration

MAX_PATH_CHARACTERS = 48
_SEVERITY_BY_VERDICT: dict[Verdict, Severity] = {
    Verdict.LEAK: "error",
    Verdict.OUT_OF_MEMORY: "error",
    Verdict.CLEAN: "success",
    Verdict.INCONCLUSIVE: "warning",
}


def build_verdict_line(verdict: Verdict, text: str) -> Paragraph:
    return Paragraph(text, _SEVERITY_BY_VERDICT[verdict], label=verdict.value.upper())


def format_byte_delta(size_bytes: float) -> str:
    return format_bytes(size_bytes, signed=True)


def format_rate(bytes_per_step: float, step: str) -> str:
    return f"{format_byte_delta(bytes_per_step)} per {step}"


def format_run_length(report: Report) -> str:
    return format_duration(report.seconds) if report.step in ("", "second") else format_count(report.steps, report.step)


def shorten_path(file: str) -> str:
    """Return `file` relative to the working directory, so that editors can open it, or abbreviated if it is long."""
    try:
        directory = os.getcwd().rstrip(os.sep) + os.sep
    except FileNotFoundError:  # the working directory has been deleted
        return file
    file = redact_path(file).removeprefix(redact_path(directory))
    parts = PurePath(file).parts
    return os.path.join("...", *parts[-2:]) if len(file) > MAX_PATH_CHARACTERS and len(parts) > 3 else file


def format_location(location: Location) -> str:
    function_suffix = f" in {location.function}" if location.function not in ("", "<module>") else ""
    return f"{shorten_path(location.file)}:{location.line}{function_suffix}"


def build_location_fields(label: str, location: Location | None) -> Iterator[Field]:
    if location is not None:
        yield Field(label, format_location(location))
        if location.source.strip():
            yield Field("", location.source.strip(), is_code=True)


def format_node_size(node: RetainerNode) -> str:
    growth_suffix = f" ({format_byte_delta(node.gained)})" if node.gained else ""
    return f"{format_bytes(node.bytes)}{growth_suffix}"


def format_node_type(node: RetainerNode) -> str:
    return node.type if node.count == 1 else f"{node.count:,} x {node.type}"


def _format_finding_size(finding: Finding) -> str:
    is_steady = finding.kind is FindingKind.GROWTH and finding.step
    rate = format_rate(finding.bytes_per_step, finding.step) if is_steady else "once"
    return f"{format_bytes(finding.bytes)}, {rate}"


def build_finding_panel(
    finding: Finding, prefix: str, series_index: int | None = None, graph_paths: GraphPaths = ()
) -> Panel:
    fields = tuple(_build_finding_fields(finding))
    return Panel(f"{prefix} {finding.title}", _format_finding_size(finding), fields, series_index, graph_paths)


def build_graph_paths(finding: Finding, retainer_tree: Sequence[RetainerNode]) -> GraphPaths:
    """Return the paths from the finding's retainer and each `also_held_by` path to one node for its bytes.

    A path that identifies exactly one node of `retainer_tree` has one label per edge; any other is a single label.
    """
    if not finding.retainer:
        return ()
    matches: dict[str, list[list[str]]] = {path: [] for path in (finding.retainer, *finding.also_held_by)}
    node_path: list[RetainerNode] = []
    for node in retainer_tree:
        node_path[node.depth :] = [node]
        if (path := "".join(ancestor.edge for ancestor in node_path)) in matches:
            matches[path].append([f"{ancestor.edge}\n{format_node_type(ancestor)}" for ancestor in node_path])
    target_label = format_byte_delta(finding.bytes)
    return tuple((*(labels[0] if len(labels) == 1 else [path]), target_label) for path, labels in matches.items())


def _format_alternatives(names: list[str]) -> str:
    """Return "a, b or c". `humanize.natural_list` supports only the conjunction "and"."""
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def build_retainer_fields(finding: Finding, remedy_fields: Sequence[Field] = ()) -> Iterator[Field]:
    """Yield the retainer, the line and the remedy first, so that nothing else can push them off the screen."""
    location_fields = list(build_location_fields("line", finding.location))
    if finding.retainer:
        yield Field("retainer", finding.retainer, is_code=True)
    yield from (*location_fields[:1], *remedy_fields)
    yield from (Field("source", field.text, is_code=True) for field in location_fields[1:])
    for index, path in enumerate(finding.also_held_by):
        yield Field("" if index else "also in", path, is_code=True)


def _build_finding_fields(finding: Finding) -> Iterator[Field]:
    remedy_fields = [
        Field("" if index else "fix", line.removeprefix("    "), is_code=line.startswith("  "))
        for index, line in enumerate(finding.remedy.split("\n"))
    ]
    yield from build_retainer_fields(finding, remedy_fields)
    if library := finding.library:
        yield Field("library", ", ".join(filter(None, [f"{library.name} {library.version}".strip(), library.file])))
        if library.known_issue:
            yield Field(
                "reported", library.known_issue + (f", fixed in {library.fixed_in}" if library.fixed_in else "")
            )
    if freed_by := _format_freed_by(finding.freed_by):
        yield Field("freed by", freed_by)
    if finding.device_bytes:
        yield Field("on device", format_bytes(finding.device_bytes))
    allocation, store = finding.allocated_at, finding.location
    if allocation and not (store and (allocation.file, allocation.line) == (store.file, store.line)):
        yield from build_location_fields("allocated", allocation)
    for index, line in enumerate(finding.evidence):
        yield Field("" if index else "evidence", line)


def _format_freed_by(freed_by: FreedBy) -> str:
    remedies = {
        "gc.collect()": freed_by.gc_collect,
        "clear_session()": freed_by.clear_session,
        "del model": freed_by.del_model,
        "a process for each round": freed_by.process_per_round,
    }
    effective = _format_alternatives([name for name, is_effective in remedies.items() if is_effective])
    ineffective = _format_alternatives([name for name, is_effective in remedies.items() if is_effective is False])
    if not effective:
        return ineffective and f"not by {ineffective}"
    return f"{effective}; not by {ineffective}" if ineffective else effective
