"""The outline of the report on several traced processes."""

from collections.abc import Iterator

from msgspec.structs import replace

from fitprobe.analysis.multi_process import MultiProcessReport, WorkerReport, format_name_list
from fitprobe.analysis.results import Verdict
from fitprobe.report.blocks import Block, Field, Paragraph, Table, Title
from fitprobe.report.formatting import (
    build_finding_panel,
    build_graph_paths,
    build_verdict_line,
    format_byte_delta,
    format_rate,
    format_run_length,
    shorten_path,
)
from fitprobe.report.outlines.single_process import build_plot, build_versions_table
from fitprobe.units import format_count


def build_outline(combined_report: MultiProcessReport, *, detailed: bool = False) -> Iterator[Block]:
    scripts = list(dict.fromkeys(shorten_path(worker.report.script) for worker in combined_report.workers))
    yield Title(format_name_list(scripts), (format_count(len(combined_report.workers), "trace"),))
    yield build_verdict_line(combined_report.verdict, combined_report.summary)
    yield Table(
        "Workers",
        tuple(map(_build_worker_row, combined_report.workers)),
        "<<>><",
        ("worker", "verdict", "length", "growth", "steady"),
    )
    retainer_trees = {worker.name: worker.report.retainers for worker in combined_report.workers}
    for number, finding in enumerate(combined_report.findings, start=1):
        graph_paths = build_graph_paths(finding, retainer_trees[finding.workers[0]]) if detailed else ()
        panel = build_finding_panel(finding, f"{number}.", graph_paths=graph_paths)
        yield replace(panel, fields=(Field("in", format_name_list(finding.workers)), *panel.fields))
    for worker in combined_report.workers:
        forecast = worker.report.forecast
        for warning in filter(None, (worker.report.ending, forecast.text if forecast else "")):
            yield Paragraph(warning, "error", label=worker.name)
    for note in dict.fromkeys(
        [*combined_report.unread, *(note for worker in combined_report.workers for note in worker.report.notes)]
    ):
        yield Paragraph(note, "warning", label="Note")
    if detailed:
        fastest_growing = max(combined_report.workers, key=lambda worker: worker.report.steady_bytes)
        yield Paragraph(fastest_growing.name, label="Most growth")
        yield build_plot(fastest_growing.report)
        yield from build_versions_table(fastest_growing.report)


def _build_worker_row(worker: WorkerReport) -> tuple[str, ...]:
    report = worker.report
    rate = format_rate(report.bytes_per_step, report.step) if report.verdict is Verdict.LEAK else ""
    return worker.name, report.verdict.value, format_run_length(report), format_byte_delta(report.growth_bytes), rate
